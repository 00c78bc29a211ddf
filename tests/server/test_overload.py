import signal

import pytest
from grpc import StatusCode

from modelkiln.v1 import compiler_pb2 as pb
from modelkiln.v1.compiler_pb2_grpc import ModelCompilerStub
from tests.server.harness import (
    PATIENCE_SECONDS,
    Compiled,
    is_gone,
    linear,
    of_megabytes,
    pushback_ms,
    refused,
    wait_for,
)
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


@pytest.mark.integration
def test_a_burst_that_finds_the_server_paused_is_answered_and_counted_in_full(start):
    """gRPC itself would cancel some of the calls past the thousandth that it has not yet handed over."""
    server, count = start("--max-concurrent-calls=4"), 3500
    server.validate(linear())
    request = pb.ValidateRequest(source=linear(9))
    server.process.send_signal(signal.SIGSTOP)
    calls = [server.stub.Validate.future(request, timeout=PATIENCE_SECONDS) for _ in range(count)]
    server.process.send_signal(signal.SIGCONT)
    failed = [call.exception() for call in calls if call.exception()]
    assert all(each.code() is StatusCode.RESOURCE_EXHAUSTED and pushback_ms(each) for each in failed)
    assert server.metric("requests_total", method="Validate") == 1 + count


@pytest.mark.integration
def test_callers_are_told_to_stay_away_for_longer_as_the_calls_in_flight_grow_older(start):
    server = start("--max-concurrent-calls=1")
    call, _ = server.freeze_a_build()

    def delay_ms():
        with refused(StatusCode.RESOURCE_EXHAUSTED) as caught:
            server.validate(linear())
        return int(pushback_ms(caught.value))

    assert wait_for(lambda: delay_ms() > 1500)
    call.cancel()


def test_a_client_that_fills_the_analysis_queue_holds_another_up_by_a_job_or_two(start):
    server = start("--analysis-workers=1", "--max-queue=4")
    server.validate(chain(3000))
    (worker,) = server.workers()
    worker.suspend()
    ended, calls = [], []
    for number, stub in enumerate([server.stub] * 5 + [ModelCompilerStub(server.connect())]):
        calls.append(stub.Validate.future(pb.ValidateRequest(source=chain(3001 + number))))
        calls[-1].add_done_callback(lambda _, number=number: ended.append(number))
        wait_for(lambda number=number: server.metric("queue_length") + server.metric("workers", state="busy") > number)
    worker.resume()
    assert all(call.result().report.valid for call in calls)
    wait_for(lambda: len(ended) == 6)
    assert ended == [0, 1, 5, 2, 3, 4]
