import json
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import safetensors.numpy
from grpc import StatusCode

from modelkiln.v1 import compiler_pb2 as pb
from tests.server.harness import Compiled, digest_of, document, linear, of_megabytes, refused, wait_for

UNKNOWN_DIGEST = "sha256:" + "0" * 64


def test_a_miss_streams_the_file_as_it_is_made_and_a_hit_sends_the_same(server):
    built, found = (server.compile(of_megabytes(9), seed=1) for _ in range(2))
    assert (built.events[0], built.events[-1]) == ("report", "result")
    assert (built.result.cache_hit, found.result.cache_hit) == (False, True)
    assert [start.digest for start in built.starts + found.starts] == ["", built.digest]
    assert built.files == found.files
    assert built.result.manifest_digest == found.result.manifest_digest
    assert "progress" not in found.events


def test_the_manifest_locates_every_tensor_and_checks_every_chunk(server):
    compiled = server.compile(linear(40, 30), seed=2**64 - 1)
    manifest, data = compiled.result.manifest, bytes(compiled.files["model.safetensors"])
    tensors = safetensors.numpy.load(data)
    assert {each.name: data[each.offset_bytes :][: each.size_bytes] for each in manifest.tensors} == {
        name: array.tobytes() for name, array in tensors.items()
    }
    size = manifest.files[0].checksum_chunk_bytes
    chunks = [data[start : start + size] for start in range(0, len(data), size)]
    assert manifest.files[0].chunk_checksums == b"".join(zlib.crc32(chunk).to_bytes(4) for chunk in chunks)

    saved = json.loads(compiled.result.manifest_json)
    assert set(saved) == set(manifest.DESCRIPTOR.fields_by_name)
    assert (saved["seed"], saved["parameter_count"], saved["checkpoint"]) == (2**64 - 1, 1230, None)
    assert saved["outputs"] == [{"name": "output", "shape": ["B", 30], "dtype": "float32", "optional": False}]


def test_the_manifest_is_enough_to_build_it_again(server):
    source = linear()
    source.overrides.add(key="fc.out_features", text="7")
    first = server.compile(source, seed=3, dtype="bfloat16").result.manifest
    again = server.compile(document(first.spec_json), seed=first.seed, dtype=first.dtype).result
    assert again.cache_hit
    assert (again.manifest.files, again.manifest.plan_digest) == (first.files, first.plan_digest)
    assert first.parameter_count == 63


def test_64_clients_at_once_cause_one_build(server):
    before = server.metric("builds_total")
    with ThreadPoolExecutor(64) as threads:
        results = list(threads.map(lambda _: server.compile(of_megabytes(2), seed=64).result, range(64)))
    assert len({result.manifest_digest for result in results}) == 1
    assert server.metric("builds_total") == before + 1


def test_each_format_is_cached_apart_and_their_order_does_not_matter(server):
    server.compile(linear(), seed=5, omit_chunks=True)
    before = server.metric("builds_total", format="safetensors")
    one = server.compile(linear(), seed=5, formats=["safetensors", "python", "python"])
    other = server.compile(linear(), seed=5, formats=["python", "safetensors"], omit_chunks=True)
    assert server.metric("builds_total", format="safetensors") == before
    assert set(one.files) == {"model.safetensors", "model.py"}
    assert other.events == ["report", "result"]
    assert one.result.manifest_digest == other.result.manifest_digest


def test_a_manifest_digest_serves_exactly_that_build(server):
    built = server.compile(linear(), seed=6, formats=["safetensors", "python"])
    digest = built.result.manifest_digest
    pinned = server.compile(manifest_digest=digest, seed=7)
    assert (pinned.files, pinned.result.manifest) == (built.files, built.result.manifest)
    assert "report" not in pinned.events
    assert list(server.compile(manifest_digest=digest, formats=["python"]).files) == ["model.py"]
    assert server.read(digest) == built.result.manifest_json

    with refused(StatusCode.NOT_FOUND, "that build has no 'onnx' file: it has python, safetensors"):
        server.compile(manifest_digest=digest, formats=["onnx"])
    weights = digest_of(built.files["model.safetensors"])
    with refused(StatusCode.INVALID_ARGUMENT, f"{weights} is the digest of a file, and not of a manifest"):
        server.compile(manifest_digest=weights)
    server.blob(weights).unlink()
    with refused(StatusCode.NOT_FOUND, "model.safetensors of that build is no longer stored: compile it again"):
        server.compile(manifest_digest=digest, omit_chunks=True)


def test_an_invalid_spec_gets_every_diagnostic_in_the_body_and_a_short_status(server):
    nodes = "".join(f"  - {{id: n{n}, type: Nowhere{'é' * 300}, inputs: x}}\n" for n in range(60))
    call = server.start_compile(document(f"modelkiln: 1\ninputs: {{x: {{shape: [B]}}}}\nnodes:\n{nodes}"))
    report = next(call).report
    assert [each.code for each in report.diagnostics].count("unknown-type") == 60
    with refused(StatusCode.INVALID_ARGUMENT) as caught:
        next(call)
    assert caught.value.details().startswith("error[unknown-type]: ")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"formats": ["pickle"]}, "there is no format 'pickle': choose from safetensors, "),
        ({"dtype": "int8"}, "there is no dtype 'int8': choose from float32, bfloat16, float16, float64"),
        ({"mode": "test"}, "there is no mode 'test': choose from train, eval"),
        ({"checkpoint": {"digest": "../x"}}, "'../x' is not a digest, which is 'sha256:' and 64 lower-case hex"),
    ],
)
def test_a_wrong_option_is_named(server, fields, message):
    with refused(StatusCode.INVALID_ARGUMENT) as caught:
        server.compile(linear(), **fields)
    assert caught.value.details().startswith(message)


def test_ranges_come_in_the_order_asked(server):
    compiled = server.compile(of_megabytes(3))
    data, digest = compiled.files["model.safetensors"], compiled.digest
    assert server.read(digest) == data
    assert server.read(digest, (2_000_001, 0), (5, 3), (1_000_000, 100_000)) == (
        data[2_000_001:] + data[5:8] + data[1_000_000:1_100_000]
    )
    assert server.read(digest, (len(data), 0)) == b""
    for beyond in [(len(data), 1), (len(data) + 1, 0), (2**64 - 1, 2**64 - 1)]:
        with refused(StatusCode.OUT_OF_RANGE):
            server.read(digest, beyond)
    with refused(StatusCode.NOT_FOUND):
        server.read(UNKNOWN_DIGEST)
    with refused(StatusCode.INVALID_ARGUMENT):
        server.read("sha256:../entries")


def test_an_uploaded_checkpoint_replaces_the_seeded_weights(server):
    trained = safetensors.numpy.load(bytes(server.compile(of_megabytes(2), seed=8).files["model.safetensors"]))
    upload = safetensors.numpy.save({f"module.{name}": array * 2 for name, array in trained.items()})
    checkpoint = pb.Checkpoint(digest=digest_of(upload), renames=[pb.KeyRename(from_prefix="module.")])
    with refused(StatusCode.NOT_FOUND, f"this server has no checkpoint {checkpoint.digest}: upload it"):
        server.compile(of_megabytes(2), checkpoint=checkpoint)

    reply = server.upload(upload)
    assert (reply.digest, reply.size_bytes) == (checkpoint.digest, len(upload))
    assert server.upload(upload[:10], digest=checkpoint.digest) == reply
    compiled = server.compile(of_megabytes(2), checkpoint=checkpoint)
    loaded = safetensors.numpy.load(bytes(compiled.files["model.safetensors"]))
    assert (loaded["fc.weight"] == trained["fc.weight"] * 2).all()
    assert json.loads(compiled.result.manifest_json)["checkpoint"] == {
        "digest": checkpoint.digest,
        "renames": [{"original": "module.", "renamed": ""}],
        "partial": False,
    }


def test_formats_that_can_be_built_are_delivered_beside_those_that_cannot(server):
    checkpoint = pb.Checkpoint(digest=server.compile(linear(3, 3)).digest)
    some = server.compile(linear(), checkpoint=checkpoint, formats=["safetensors", "python"])
    assert [file.name for file in some.result.manifest.files] == ["model.py"]
    assert {failure.code for failure in some.result.failures} == {"checkpoint-mismatch"}

    none = Compiled()
    with refused(StatusCode.FAILED_PRECONDITION):
        none.take(server.start_compile(linear(), checkpoint=checkpoint))
    assert none.result.failures == some.result.failures


def test_a_warning_is_stored_with_its_build_and_read_back_from_a_pinned_manifest(server):
    upload = safetensors.numpy.save({"fc.bias": numpy.ones(4, "float32")})
    checkpoint = pb.Checkpoint(digest=server.upload(upload).digest, partial=True)
    built, found = (server.compile(linear(), checkpoint=checkpoint).result for _ in range(2))
    assert [each["code"] for each in json.loads(built.manifest_json)["warnings"]] == ["checkpoint-partial"]
    assert found.manifest == built.manifest == server.compile(manifest_digest=built.manifest_digest).result.manifest


def test_what_is_not_a_whole_safetensors_file_is_refused_and_not_kept(server):
    whole = bytes(server.compile(linear(), seed=9).files["model.safetensors"])
    before = set(server.blobs.iterdir())
    for data, digest, words in [
        (b"PK\x03\x04" + bytes(100), "", "it is a pickle"),
        (whole[:-1], "", "it was cut short"),
        (b"", "", "it is empty"),
        (whole, UNKNOWN_DIGEST, "was announced"),
    ]:
        with refused(StatusCode.INVALID_ARGUMENT) as caught:
            server.upload(data, digest)
        assert words in caught.value.details()
    assert set(server.blobs.iterdir()) == before
    wait_for(lambda: not server.staged_files())
