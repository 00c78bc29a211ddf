import pytest
from grpc import StatusCode

from tests.server.harness import Compiled, is_gone, linear, of_megabytes, pushback_ms, refused, wait_for
from tests.server.test_queries import chain


def test_a_full_queue_says_when_to_retry_and_holds_up_nothing_else(start):
    server = start("--build-workers=1", "--max-queue=1", "--max-concurrent-calls=3")
    server.compile(linear(), seed=1)
    running, _ = server.freeze_a_build()
    queued = server.start_compile(linear(), seed=2)
    wait_for(lambda: server.metric("queue_length", pool="build") == 1)

    message = "the server is busy: its build queue is full (max_queue is 1)"
    with refused(StatusCode.RESOURCE_EXHAUSTED, message) as caught:
        server.compile(linear(), seed=3)
    assert int(pushback_ms(caught.value)) > 0
    assert server.compile(linear(), seed=1).result.cache_hit
    assert server.validate(linear()).valid
    assert server.validate(chain(3000)).valid

    sharing = server.start_compile(linear(), seed=2)
    wait_for(lambda: server.metric("requests_in_flight") == 3)
    with refused(StatusCode.RESOURCE_EXHAUSTED, "the server is busy: max_concurrent_calls is 3"):
        server.validate(linear())
    assert server.health() == "SERVING"

    running.cancel()
    assert Compiled().take(queued).files == Compiled().take(sharing).files


def test_a_build_stops_when_its_last_waiter_leaves_and_not_before(server):
    first, worker = server.freeze_a_build()
    second = server.start_compile(of_megabytes(2000), omit_chunks=True)
    next(event for event in second if event.progress.stage == "building")
    first.cancel()
    wait_for(lambda: server.metric("requests_in_flight") == 1)
    assert not is_gone(worker)

    before = server.metric("requests_total", code="DEADLINE_EXCEEDED")
    third = server.start_compile(of_megabytes(2000), omit_chunks=True, timeout=2)
    next(event for event in third if event.progress.stage == "building")
    second.cancel()
    with refused(StatusCode.DEADLINE_EXCEEDED):
        list(third)
    wait_for(lambda: is_gone(worker) and not server.staged_files())
    assert server.metric("requests_total", code="DEADLINE_EXCEEDED") == before + 1


def test_a_worker_that_hangs_is_stopped_at_max_build_seconds(start):
    server = start("--max-build-seconds=4")
    call, worker = server.freeze_a_build()
    with refused(StatusCode.RESOURCE_EXHAUSTED, "the job was stopped after 4 s, which is max_build_seconds") as caught:
        list(call)
    assert not pushback_ms(caught.value)
    wait_for(lambda: is_gone(worker))
    assert server.metric("worker_restarts_total", reason="timeout") == 1


@pytest.mark.integration
def test_a_worker_that_passes_its_memory_cap_is_stopped(start):
    server = start("--max-worker-memory-bytes=400MiB")
    message = "the job was stopped for holding over 400 MiB, which is max_worker_memory_bytes"
    with refused(StatusCode.RESOURCE_EXHAUSTED, message):
        server.compile(of_megabytes(2000), formats=["torchscript"])
    assert server.compile(of_megabytes(500), omit_chunks=True).digest, "safetensors stream, whatever their size"


def test_the_cache_keeps_to_its_size_by_evicting_what_was_used_longest_ago(start):
    server = start("--max-cache-bytes=15MB", "--max-artifact-bytes=5MB")

    def is_hit(seed):
        return server.compile(of_megabytes(4), seed=seed, omit_chunks=True).result.cache_hit

    assert [is_hit(seed) for seed in (1, 2, 3, 1, 4, 1, 2)] == [False, False, False, True, False, True, False]
    on_disk = sum(path.stat().st_size for path in (server.cache / "store-v1").rglob("*") if path.is_file())
    assert on_disk <= 15e6
    assert server.metric("cache_evictions_total") >= 2
    with refused(
        StatusCode.RESOURCE_EXHAUSTED, "the upload has more than 5,000,000 bytes, which is max_artifact_bytes"
    ):
        server.upload(bytes(6_000_000))
