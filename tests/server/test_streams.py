"""Streams that stall, large manifests, and builds that are silent."""

import gzip
import json

import psutil
import pytest
import safetensors.numpy
from google.protobuf import json_format
from grpc import StatusCode

from modelkiln import Client
from modelkiln.v1 import compiler_pb2 as pb
from modelkiln.v1.compiler_pb2_grpc import ModelCompilerStub
from modelkiln.v1.manifest_pb2 import StoredTensor
from tests.server.harness import Compiled, digest_of, document, linear, of_megabytes, pushback_ms, refused, wait_for

MANY_TENSORS = (
    "modelkiln: 1\ninputs: {x: {shape: [B, 2]}}\nnodes: [{type: Linear, repeat: 4000, params: {out_features: 2}}]"
)


def stream(server, method, built):
    """A call that is never read, on a connection of its own."""
    stub, digest = ModelCompilerStub(server.connect()), built.result.manifest_digest
    requests = {
        "ReadArtifact": pb.ReadArtifactRequest(digest=built.digest),
        "ReadTensors": pb.ReadTensorsRequest(manifest_digest=digest, boxes=[{"name": "fc.weight"}]),
        "Compile": pb.CompileRequest(manifest_digest=digest),
    }
    return getattr(stub, method)(requests[method])


@pytest.mark.parametrize("method", ["ReadArtifact", "ReadTensors", "Compile"])
def test_a_stream_that_is_not_read_is_ended_and_its_blob_can_be_evicted(start, method):
    server = start("--max-stall-seconds=1", "--max-cache-bytes=60MB", "--lease-seconds=0")
    built = server.compile(of_megabytes(40), omit_chunks=True)
    call = stream(server, method, built)
    wait_for(lambda: server.metric("stalled_calls_total") == 1)
    assert server.metric("requests_in_flight") == 0
    assert server.compile(of_megabytes(40), seed=1, omit_chunks=True).digest
    with refused(StatusCode.UNAVAILABLE, "the stream stood still for 1 s, which is max_stall_seconds: resume it"):
        list(call)


@pytest.mark.parametrize("method", ["ReadArtifact", "Compile"])
@pytest.mark.integration
def test_a_stalled_stream_gives_way_to_a_new_call(start, method):
    server = start("--max-concurrent-calls=1", "--max-concurrent-streams=1")
    built = server.compile(of_megabytes(40), omit_chunks=True)
    call = stream(server, method, built)
    wait_for(lambda: server.metric("sent_bytes_total", method=method))
    with Client(server.address) as kiln:
        manifest = kiln.compile(built.result.manifest_digest).manifest
        assert kiln.read_tensors(manifest, {"fc.bias": slice(3)})["fc.bias"].shape == (3,)
    assert server.metric("stalled_calls_total") == 1
    with refused(StatusCode.RESOURCE_EXHAUSTED, "the server is busy, and this stream stood still: resume it") as caught:
        list(call)
    assert pushback_ms(caught.value)


def test_a_stalled_client_that_leaves_is_no_fault(start):
    server = start("--max-stall-seconds=1")
    built = server.compile(of_megabytes(40), omit_chunks=True)
    stub = ModelCompilerStub(server.connect(options=[("grpc.http2.bdp_probe", 0)]))
    calls = [stub.ReadArtifact(pb.ReadArtifactRequest(digest=built.digest)) for _ in range(50)]
    wait_for(lambda: server.metric("stalled_calls_total") == len(calls))
    for call in calls:
        call.cancel()
    wait_for(lambda: len(next(stub.ReadArtifact(pb.ReadArtifactRequest(digest=built.digest))).data) == 1 << 20)
    assert '"level": "error"' not in server.log_file.read_text()


@pytest.mark.integration
def test_hundreds_of_stalled_readers_take_little_memory_and_hold_up_nobody(start):
    server = start()
    built = server.compile(of_megabytes(40))
    front, count = psutil.Process(server.process.pid), 600
    before = front.memory_info().rss
    # A small window, so that this process does not buffer megabytes for each.
    stub = ModelCompilerStub(server.connect(options=[("grpc.http2.bdp_probe", 0)]))
    calls = [stub.ReadArtifact(pb.ReadArtifactRequest(digest=built.digest)) for _ in range(count)]
    wait_for(lambda: server.metric("streams_in_flight") == count)
    assert server.validate(linear()).valid
    assert server.compile(of_megabytes(40)).files == built.files
    assert len(next(stream(server, "ReadArtifact", built)).data) == 1 << 20
    boxes = [{"name": "fc.bias"}, {"name": "fc.weight"}]
    replies = list(stub.ReadTensors(pb.ReadTensorsRequest(manifest_digest=built.result.manifest_digest, boxes=boxes)))
    assert (len(replies[0].data), len(replies[-2].data)) == (64 << 10, 1 << 20), "one that reads earns large messages"
    tensors = safetensors.numpy.load(bytes(built.files["model.safetensors"]))
    assert b"".join(each.data for each in replies) == tensors["fc.bias"].tobytes() + tensors["fc.weight"].tobytes()
    assert front.memory_info().rss - before < 250 << 20
    assert server.metric("requests_total", code="RESOURCE_EXHAUSTED") == 0
    assert digest_of(b"".join(reply.data for reply in calls[-1])) == built.digest


def test_a_large_manifest_is_the_same_built_read_back_and_compressed(start):
    first, second = start(), start()
    built = first.compile(document(MANY_TENSORS), formats=["recipe"]).result
    again = first.compile(document(MANY_TENSORS), formats=["recipe"]).result
    pinned = second.compile(manifest_digest=built.manifest_digest).result
    assert (built.cache_hit, again.cache_hit) == (False, True)
    assert (pinned, pinned.manifest, pinned.manifest_json) == (again, built.manifest, built.manifest_json)
    listed = json.loads(built.manifest_json)["tensors"]
    assert list(pinned.manifest.tensors) == [json_format.ParseDict(each, StoredTensor()) for each in listed]

    *_, last = second.start_compile(manifest_digest=built.manifest_digest, accept_gzip_manifest=True)
    assert gzip.decompress(last.result.manifest_json_gzip) == built.manifest_json
    assert last.ByteSize() < len(built.manifest_json) / 10
    with Client(second.address) as kiln:
        assert kiln.compile(built.manifest_digest).manifest.content == built.manifest_json


def test_a_silent_build_sends_heartbeats(server):
    call, worker = server.freeze_a_build(400, seed=301)
    previous = None
    while (event := next(call)) != previous:
        previous = event
    assert event.progress.stage == "building"
    worker.resume()
    assert Compiled().take(call).digest
