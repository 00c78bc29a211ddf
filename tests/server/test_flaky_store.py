"""Replicas whose object store, a real one, throttles, stalls and refuses."""

import itertools
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
from grpc import StatusCode

from modelkiln import Client
from modelkiln.requests import Document
from tests.server.harness import digest_of, linear, of_megabytes, pushback_ms, refused, wait_for
from tests.server.store_proxy import StoreProxy

pytestmark = pytest.mark.integration


@pytest.fixture
def proxy(seaweed):
    with StoreProxy(seaweed.variables["AWS_ENDPOINT_URL"]) as proxy:
        yield proxy


@pytest.fixture
def replica(start, seaweed, proxy):
    def replica(name, *flags, **variables):
        variables = seaweed.variables | {"AWS_ENDPOINT_URL": proxy.endpoint} | variables
        return start(f"--store={seaweed.url}", *flags, name=name, **variables)

    return replica


def refusing_writes(method, path):
    return 403 if method in ("PUT", "POST") else None


def assert_readable(server, built):
    wait_for(lambda: server.metric("store_up"))
    assert server.compile(manifest_digest=built.result.manifest_digest).files == built.files


def test_a_part_that_is_throttled_is_retried_within_the_call(replica, proxy):
    first, second = replica("first"), replica("second")
    tries = itertools.count()
    proxy.fault = lambda method, path: 503 if "partNumber=2" in path and next(tries) < 5 else None
    built = first.compile(of_megabytes(20), seed=1)
    assert (proxy.faults, built.result.unshared) == (5, False)
    assert_readable(second, built)


def test_a_slow_completion_is_waited_for_in_the_background_and_the_caller_is_told(replica, proxy):
    first, second = replica("first"), replica("second")
    proxy.fault = lambda method, path: 33.0 if method == "POST" and "uploadId" in path else None
    spec = Document(of_megabytes(20).document.content.decode())
    with Client(first.address) as kiln:
        result = kiln.compile(spec, seed=2)
        assert (result.shared, [each.code for each in result.warnings]) == (False, ["not-shared"])
        wait_for(lambda: kiln.compile(result.manifest.digest).shared)
    assert proxy.faults == 1
    assert second.compile(manifest_digest=result.manifest.digest).files


def test_publishing_goes_on_after_the_caller_has_left_and_after_a_restart(replica, proxy):
    first, second = replica("first"), replica("second")
    proxy.fault = refusing_writes
    built = first.compile(of_megabytes(10), seed=3)
    upload = first.upload(safetensors.numpy.save(safetensors.numpy.load(bytes(built.files["model.safetensors"]))))
    assert (built.result.unshared, upload.unshared) == (True, True)
    first.stop()
    proxy.fault = lambda method, path: None

    restarted = replica("first")
    wait_for(lambda: not restarted.metric("store_unpublished"))
    assert_readable(second, built)
    assert second.compile(of_megabytes(10), seed=3).result.cache_hit
    assert digest_of(second.read(upload.digest)) == upload.digest


def test_a_stopping_server_finishes_publishing(replica, proxy):
    first, second = replica("first", "--drain-seconds=100"), replica("second")
    proxy.fault = refusing_writes
    built = first.compile(linear(), seed=4)
    first.process.send_signal(signal.SIGTERM)
    wait_for(lambda: first.health() == "NOT_SERVING")
    proxy.fault = lambda method, path: None
    assert first.process.wait() == 0
    assert_readable(second, built)


def test_a_digest_that_was_handed_out_is_shared_even_if_another_build_has_won(replica, proxy):
    # TorchScript's bytes follow the order of sets, and the classes that its worker has scripted before.
    first, second = replica("first", PYTHONHASHSEED="1"), replica("second", PYTHONHASHSEED="2")
    second.compile(linear(6), formats=["torchscript"])
    proxy.fault = refusing_writes
    builds = [each.compile(linear(5), formats=["torchscript"]) for each in (first, second)]
    assert builds[0].files != builds[1].files
    proxy.fault = lambda method, path: None
    wait_for(lambda: not first.metric("store_unpublished") + second.metric("store_unpublished"))
    third = replica("third")
    for built in builds:
        assert_readable(third, built)


def test_every_digest_becomes_readable_on_every_replica_through_random_faults(replica, proxy):
    servers, chance = [replica(f"replica{n}") for n in range(3)], random.Random(0)
    proxy.fault = lambda method, path: chance.choices([None, 503, 0.5, 7.0], [70, 22, 5, 3])[0]
    with ThreadPoolExecutor(6) as threads:
        builds = list(threads.map(lambda n: servers[n % 3].compile(of_megabytes(1 + 2 * n), seed=5), range(12)))
    wait_for(lambda: not sum(each.metric("store_unpublished") for each in servers))
    assert proxy.faults > 20

    def assert_read(server, built):
        with Client(server.address, retries=20) as kiln:
            folder = server.cache.parent / built.digest
            assert (
                kiln.compile(built.result.manifest_digest, output=folder).paths[0].read_bytes()
                == built.files["model.safetensors"]
            )

    with ThreadPoolExecutor(36) as threads:
        list(threads.map(lambda pair: assert_read(*pair), itertools.product(servers, builds)))


def test_a_bucket_that_hides_missing_keys_never_looks_healthy(replica, proxy):
    proxy.missing_status = 403
    server = replica("first")
    assert "s3:ListBucket" in wait_for(lambda: server.logged("the object store failed; going on from disk"))[0]["hint"]
    wait_for(lambda: sum("probe/absent" in path for _, path, _, _ in proxy.requests) > 1)
    assert (server.metric("store_up"), server.logged("the object store is back")) == (0, [])
    assert server.compile(linear(), seed=6).result.unshared
    with refused(StatusCode.UNAVAILABLE) as caught:
        server.read(digest_of(b"absent"))
    assert pushback_ms(caught.value)


def test_a_checkpoint_reaches_the_replica_that_builds_while_nothing_can_be_shared(replica, proxy, tmp_path):
    servers = [replica(f"replica{n}") for n in range(4)]
    tensors = {"fc.weight": np.ones((4, 7), "f4"), "fc.bias": np.ones(4, "f4")}
    safetensors.numpy.save_file(tensors, path := tmp_path / "weights.safetensors")
    proxy.fault = lambda method, path: 403
    with Client(f"ipv4:{','.join(each.address for each in servers)}") as kiln:
        assert not kiln.compile(Document(linear(7).document.content.decode()), ["recipe"], weights=path).shared


def test_http_settings_come_from_the_environment(replica, proxy):
    replica("first", AWS_USER_AGENT="kiln-test").compile(of_megabytes(10), seed=7)
    assert {headers["User-Agent"] for _, _, headers, _ in proxy.requests} == {"kiln-test"}


def test_ranges_are_served_from_the_store_until_half_of_a_blob_is_wanted(replica, proxy):
    first, second, small = replica("first"), replica("second"), replica("small", "--max-cache-bytes=10MB")
    built = first.compile(of_megabytes(40), seed=8)
    content, box = built.files["model.safetensors"], ("fc.weight", (100, 200), (8, 16))
    assert second.read(built.digest, (30_000_001, 1000)) == content[30_000_001:30_001_001]
    assert second.read_tensors(built.result.manifest_digest, box) == first.read_tensors(
        built.result.manifest_digest, box
    )
    assert proxy.bytes_read(built.digest) < 300_000
    assert not second.blob(built.digest).exists()

    assert second.read(built.digest) == small.read(built.digest) == content
    wait_for(second.blob(built.digest).exists)
    assert not small.blob(built.digest).exists()


@pytest.mark.parametrize("damage", ["flipped", "cut short", "deleted"])
def test_a_range_that_is_damaged_in_the_store_is_never_served(replica, seaweed, damage):
    first, second = replica("first"), replica("second")
    seed = 10 + ord(damage[0])
    built = first.compile(of_megabytes(20), seed=seed)
    second.compile(manifest_digest=built.result.manifest_digest, omit_chunks=True)
    path, data = f"v1/blobs/{built.digest.removeprefix('sha256:')}", bytearray(built.files["model.safetensors"])
    data[15_000_000] ^= 1
    if damage == "deleted":
        seaweed.bucket.delete(path)
    else:
        seaweed.bucket.put(path, bytes(data if damage == "flipped" else data[:10_000_000]))
    with refused(StatusCode.DATA_LOSS if damage == "flipped" else StatusCode.NOT_FOUND):
        second.read(built.digest, (15_000_000, 1))
    with refused(StatusCode.NOT_FOUND):
        second.compile(manifest_digest=built.result.manifest_digest, omit_chunks=True)
    rebuilt = second.compile(of_megabytes(20), seed=seed)
    assert (rebuilt.result.cache_hit, rebuilt.files) == (False, built.files)


def test_a_large_blob_that_has_no_checksums_in_the_store_is_fetched_whole(replica, seaweed):
    built = replica("first").compile(of_megabytes(20), seed=9)
    seaweed.bucket.delete(f"v1/checksums/{built.digest.removeprefix('sha256:')}")
    assert replica("second").read(built.digest, (5, 9)) == built.files["model.safetensors"][5:14]
