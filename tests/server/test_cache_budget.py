"""The disk cache's size: what it refuses, what it leases, and what counts against it."""

import numpy as np
import pytest
import safetensors.numpy
from grpc import StatusCode

from modelkiln import BuildError, Client
from modelkiln.requests import Document
from modelkiln.v1 import compiler_pb2 as pb
from tests.server.harness import linear, of_megabytes, pushback_ms, refused, wait_for

FULL = (
    "the server is busy: its cache is full of files that are leased, being read or being written "
    "(max_cache_bytes is 15,000,000)"
)


def checkpoint(megabytes):
    rows = 512 * megabytes
    return safetensors.numpy.save({"fc.weight": np.ones((rows, 512), "f4"), "fc.bias": np.ones(rows, "f4")})


def on_disk(server):
    return sum(path.stat().st_size for path in (server.cache / "store-v1").rglob("*") if path.is_file())


def test_the_cache_keeps_to_its_size_by_evicting_what_was_used_longest_ago(start):
    server = start("--max-cache-bytes=15MB", "--max-artifact-bytes=5MB", "--lease-seconds=0")

    def is_hit(seed):
        return server.compile(of_megabytes(4), seed=seed, omit_chunks=True).result.cache_hit

    assert [is_hit(seed) for seed in (1, 2, 3, 1, 4, 1, 2)] == [False, False, False, True, False, True, False]
    assert on_disk(server) <= 15e6
    assert server.metric("cache_evictions_total") >= 2
    message = "the upload has more than 5,000,000 bytes, which is max_artifact_bytes"
    with refused(StatusCode.RESOURCE_EXHAUSTED, message):
        server.upload(bytes(6_000_000))


def test_what_the_cache_cannot_keep_is_refused_before_anything_is_built_or_evicted(start):
    server = start("--max-cache-bytes=15MB", "--lease-seconds=0")
    server.compile(of_megabytes(4))
    with Client(server.address) as kiln, pytest.raises(BuildError) as caught:
        kiln.compile(Document(of_megabytes(15).document.content.decode()))
    assert [(each.code, each.message) for each in caught.value.diagnostics] == [
        (
            "limit-exceeded",
            "safetensors cannot be kept: it has 15,759,360 bytes of weights, and max_cache_bytes is 15,000,000",
        )
    ]
    message = "the upload has more than 15,000,000 bytes, which is max_cache_bytes"
    with refused(StatusCode.RESOURCE_EXHAUSTED, message) as caught:
        server.upload(checkpoint(15))
    assert not pushback_ms(caught.value)
    assert (server.metric("builds_total"), server.metric("cache_evictions_total")) == (1, 0)

    together = server.compile(of_megabytes(8), formats=["safetensors", "torchscript", "recipe"]).result
    assert [file.format for file in together.manifest.files] == ["recipe", "safetensors"]
    assert "torchscript cannot be kept: it has 8,404,992 bytes of weights beside 8,405," in together.failures[0].message


@pytest.mark.parametrize("omit_chunks", [True, False])
def test_a_build_that_was_handed_out_outlasts_those_that_come_after_it(start, omit_chunks):
    server = start("--max-cache-bytes=15MB")
    first = server.compile(of_megabytes(6), seed=1, omit_chunks=omit_chunks)
    server.compile(of_megabytes(6), seed=2, omit_chunks=omit_chunks)
    for newcomer in (lambda: server.compile(of_megabytes(6), seed=3), lambda: server.upload(checkpoint(6))):
        with refused(StatusCode.RESOURCE_EXHAUSTED, FULL) as caught:
            newcomer()
        assert int(pushback_ms(caught.value)) > 10_000
    assert server.compile(linear()).files, "what fits is still built"
    assert server.compile(manifest_digest=first.result.manifest_digest).digest == first.digest
    assert server.compile(of_megabytes(6), seed=1).result.cache_hit
    assert on_disk(server) <= 15e6


@pytest.mark.integration
def test_a_client_waits_for_a_lease_to_end(start):
    server = start("--max-cache-bytes=15MB", "--lease-seconds=2")
    first = server.compile(of_megabytes(8), omit_chunks=True)
    with Client(server.address) as kiln:
        assert kiln.compile(Document(of_megabytes(8).document.content.decode()), seed=1).manifest.files
    assert not server.blob(first.digest).exists()


def test_pinning_a_recipe_leases_the_checkpoint_that_it_points_into(start):
    unleased = start("--lease-seconds=0")
    source = pb.Checkpoint(digest=unleased.upload(checkpoint(8)).digest)
    digest = unleased.compile(of_megabytes(8), formats=["recipe"], checkpoint=source).result.manifest_digest
    server = start("--max-cache-bytes=15MB")
    server.compile(manifest_digest=digest, omit_chunks=True)
    with refused(StatusCode.RESOURCE_EXHAUSTED, FULL):
        server.compile(of_megabytes(8))
    assert server.read_tensors(digest, ("fc.bias", (0, 1)))[0].data == np.float32(1).tobytes()
    server.blob(source.digest).unlink()
    with refused(StatusCode.NOT_FOUND, "the checkpoint of that build is no longer stored: compile it again"):
        server.compile(manifest_digest=digest, omit_chunks=True)


def test_a_pinned_build_is_kept_whole_while_it_is_sent(start):
    server = start("--max-cache-bytes=60MB", "--lease-seconds=0")
    built = server.compile(of_megabytes(40), formats=["safetensors", "python"])
    call = server.start_compile(manifest_digest=built.result.manifest_digest)
    next(event for event in call if event.file.name == "model.safetensors")
    server.compile(of_megabytes(1))
    server.compile(of_megabytes(16))
    assert server.metric("cache_evictions_total")
    assert all(server.blob(file.digest).exists() for file in built.result.manifest.files)
    call.cancel()


@pytest.mark.integration
def test_an_upload_in_flight_counts_in_full_and_one_that_stalls_gives_its_room_back(start):
    server = start("--max-cache-bytes=15MB", "--max-stall-seconds=3")
    with server.stalled_upload(checkpoint(10)[: 1 << 20]) as upload:
        wait_for(lambda: server.metric("cache_reserved_bytes") > 10e6)
        with refused(StatusCode.RESOURCE_EXHAUSTED, FULL):
            server.compile(of_megabytes(8))
        assert upload.exception().code() is StatusCode.UNAVAILABLE
    assert server.compile(of_megabytes(8)).files
    wait_for(lambda: not server.staged_files())
