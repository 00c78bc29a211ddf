"""Several servers on one real object store."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.numpy

from modelkiln import Client
from modelkiln.v1 import compiler_pb2 as pb
from tests.server.harness import digest_of, linear, of_megabytes, wait_for
from tests.server.seaweed import SECRET


@pytest.fixture
def replicas(start, seaweed):
    return lambda count: [
        start(f"--store={seaweed.url}", name=f"replica{n}", **seaweed.variables) for n in range(count)
    ]


@pytest.mark.integration
def test_what_one_replica_built_or_was_sent_is_there_for_the_others(replicas):
    first, second, third = replicas(3)
    built = first.compile(of_megabytes(20), formats=["safetensors", "python"])
    found = second.compile(of_megabytes(20), formats=["safetensors", "python"])
    pinned = third.compile(manifest_digest=built.result.manifest_digest)
    assert found.result.cache_hit
    assert built.files == found.files == pinned.files
    assert found.result.manifest_digest == built.result.manifest_digest
    assert [each.metric("builds_total") for each in (first, second, third)] == [2, 0, 0]

    upload = safetensors.numpy.save(safetensors.numpy.load(bytes(built.files["model.safetensors"])))
    checkpoint = pb.Checkpoint(digest=first.upload(upload).digest)
    loaded = second.compile(of_megabytes(20), seed=1, checkpoint=checkpoint)
    assert loaded.files["model.safetensors"] == built.files["model.safetensors"]


@pytest.mark.integration
def test_replicas_that_race_serve_the_same_torchscript(replicas):
    servers = replicas(3)
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(lambda server: server.compile(linear(), formats=["torchscript"]), servers))
    assert sum(server.metric("builds_total") for server in servers) > 1
    assert len({each.result.manifest_digest for each in results}) == 1
    assert len({bytes(each.files["model.pt"]) for each in results}) == 1


@pytest.mark.integration
def test_killing_a_replica_during_downloads_loses_no_request(replicas, tmp_path):
    servers = replicas(3)
    expected = servers[0].compile(of_megabytes(60), omit_chunks=True).digest
    (tmp_path / "model.yaml").write_bytes(of_megabytes(60).document.content)

    def download(number):
        kiln.compile(tmp_path / "model.yaml").save(tmp_path / f"out{number}")
        file = tmp_path / f"out{number}" / "model.safetensors"
        digest = digest_of(file.read_bytes())
        file.unlink()
        return digest

    victim = servers[0]
    with Client(f"ipv4:{','.join(each.address for each in servers)}") as kiln, ThreadPoolExecutor(12) as threads:
        downloads = threads.map(download, range(12))
        wait_for(lambda: victim.metric("sent_bytes_total") and victim.metric("requests_in_flight"))
        victim.process.kill()
        assert set(downloads) == {expected}
    assert sum(each.metric("builds_total") for each in servers[1:]) == 0


@pytest.mark.integration
@pytest.mark.parametrize("damage", ["flipped", "deleted"])
def test_a_blob_lost_in_the_store_is_rebuilt_and_replaced(replicas, seaweed, damage):
    first, second, third = replicas(3)
    seed = len(damage) + ord(damage[0])
    built = first.compile(of_megabytes(1), seed=seed)
    path, data = f"v1/blobs/{built.digest.removeprefix('sha256:')}", bytearray(built.files["model.safetensors"])
    data[5000] ^= 1
    seaweed.bucket.put(path, bytes(data)) if damage == "flipped" else seaweed.bucket.delete(path)

    rebuilt, found = (each.compile(of_megabytes(1), seed=seed) for each in (second, third))
    assert (rebuilt.result.cache_hit, found.result.cache_hit) == (False, True)
    assert built.files == rebuilt.files == found.files


@pytest.mark.integration
def test_compiling_goes_on_while_the_store_hangs_and_is_published_after(replicas, seaweed):
    first, second = replicas(2)
    seaweed.process.send_signal(signal.SIGSTOP)
    try:
        built = first.compile(linear(), seed=500)
        assert first.compile(linear(), seed=500).result.cache_hit
        assert first.metric("store_up") == 0 < first.metric("store_errors_total")
    finally:
        seaweed.process.send_signal(signal.SIGCONT)
    wait_for(lambda: first.metric("store_up") and second.metric("store_up"))
    wait_for(lambda: not first.metric("store_unpublished"))
    assert second.compile(manifest_digest=built.result.manifest_digest).files == built.files
    assert SECRET not in first.log_file.read_text()


def test_compiling_goes_on_when_nothing_listens_for_the_store(start):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        server = start(
            "--store=s3://kiln", AWS_ENDPOINT_URL=endpoint, AWS_ACCESS_KEY_ID="k", AWS_SECRET_ACCESS_KEY=SECRET
        )
        built, found = server.compile(linear()), server.compile(linear())
    assert (found.result.cache_hit, found.files) == (True, built.files)
    assert server.metric("store_errors_total") > 0 == server.metric("store_up")
    assert wait_for(lambda: server.logged("the object store failed; going on from disk"))
    assert SECRET not in server.log_file.read_text()
