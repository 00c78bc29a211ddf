"""A costly spec leaves the analysis thread to others, whatever part of the work is the costly one."""

import asyncio
import gc
import json
import mmap
import sys
import threading
from contextlib import asynccontextmanager, suppress

import pytest

from benchmarks import graphs
from modelkiln.v1 import compiler_pb2 as pb
from modelkiln_service import spelling
from modelkiln_service.server.config.settings import read_settings
from modelkiln_service.server.jobs import queries
from modelkiln_service.server.rpc import attempt_queue
from modelkiln_service.server.rpc.attempt_queue import SMALL_SECONDS, AttemptQueue, Queued
from modelkiln_service.server.rpc.dispatcher import Dispatcher
from modelkiln_service.server.rpc.interruption import Interrupted, interrupt
from modelkiln_service.server.rpc.usage import Usage
from tests.server.harness import PATIENCE_SECONDS, document, linear, wait_for

FROM_WORKER = b"from a worker"


class Pool:
    def __init__(self):
        self.jobs = 0

    async def run(self, job, **options):
        self.jobs += 1
        return FROM_WORKER


class Endless:
    """A query that has no checks of its own, and ends only if it is stopped."""

    __name__ = "endless"

    def __init__(self, bytes_a_step=0):
        self.starts = self.steps = 0
        self.started = threading.Event()
        self._bytes_a_step = bytes_a_step

    def __call__(self, request, context):
        self.starts += 1
        self.started.set()
        held = []
        while self.steps < 100_000:
            self.steps += 1
            held.append(b"x" * self._bytes_a_step)
            spelling.typos("convolution", ["convolutions"] * 100)
        pytest.fail("it was never stopped")


@pytest.fixture
def pool():
    return Pool()


@pytest.fixture
def dispatcher(tmp_path, pool):
    return Dispatcher(read_settings([f"--cache-dir={tmp_path}"], {}), pool, Pool())


@pytest.fixture
def no_time_limit(monkeypatch):
    monkeypatch.setattr(AttemptQueue, "allowed_seconds", lambda self, running: PATIENCE_SECONDS)


def echo(request, context):
    return request


def validation(spec):
    return pb.ValidateRequest(source=document(json.dumps(spec))).SerializeToString()


@asynccontextmanager
async def thread_held(dispatcher):
    release = threading.Event()
    holding = asyncio.create_task(dispatcher.run_in_front(lambda context: release.wait(PATIENCE_SECONDS)))
    await asyncio.sleep(0)
    try:
        yield holding
    finally:
        release.set()
        await holding


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


@pytest.mark.parametrize("make", [graphs.many_long_lists, graphs.long_repeat])
def test_costly_values_go_to_a_worker_and_leave_the_front_sound(dispatcher, make):
    async def main():
        assert await dispatcher.run(queries.validate, validation(make(0))) == FROM_WORKER
        reply = await dispatcher.run(queries.validate, validation(graphs.long_lists(0, 1)))
        assert pb.ValidateResponse.FromString(reply).report.valid

    asyncio.run(main())
    assert gc.isenabled()


def test_a_worker_gives_the_report_that_the_front_gave_up_on(server):
    before = server.metric("queue_duration_seconds_count", pool="analysis")
    assert server.validate(linear(8, 77)).valid
    assert server.validate(document(json.dumps(graphs.long_lists(0)))).valid
    assert server.metric("queue_duration_seconds_count", pool="analysis") == before + 1


def test_work_with_no_checks_is_stopped_and_not_attempted_again(dispatcher, pool, monkeypatch):
    async def refuse(job, **options):
        raise ConnectionRefusedError

    async def main():
        with monkeypatch.context() as patch, pytest.raises(ConnectionRefusedError):
            patch.setattr(pool, "run", refuse)
            await dispatcher.run(query, b"")
        assert await dispatcher.run(query, b"") == FROM_WORKER

    query = Endless()
    asyncio.run(main())
    assert query.starts == 1


@pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
@pytest.mark.usefixtures("no_time_limit")
def test_work_that_takes_much_memory_is_stopped(dispatcher):
    query = Endless(bytes_a_step=256 << 10)
    assert asyncio.run(dispatcher.run(query, b"")) == FROM_WORKER
    assert query.steps < 4000


@pytest.mark.usefixtures("no_time_limit")
def test_work_stops_when_its_last_caller_leaves(dispatcher, pool):
    async def main():
        calls = [asyncio.create_task(dispatcher.run(query, request)) for request in (b"runs", b"runs", b"waits")]
        await asyncio.to_thread(query.started.wait)
        for call in calls:
            call.cancel()
        assert await dispatcher.run(echo, b"next") == b"next"

    query = Endless()
    asyncio.run(main())
    assert (query.starts, pool.jobs) == (1, 0)
    assert query.steps < 100_000


@pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
def test_a_job_stays_too_large_once_it_has_freed_its_memory():
    usage = Usage(threading.get_ident())
    usage.sample()
    with mmap.mmap(-1, 64 << 20) as memory:
        memory[:: mmap.PAGESIZE] = bytes(len(memory) // mmap.PAGESIZE)
        usage.sample()
    usage.sample()
    assert usage.is_too_large


def test_a_cached_reply_does_not_wait_for_the_thread(dispatcher):
    async def main():
        await dispatcher.run(echo, b"seen")
        async with thread_held(dispatcher) as holding:
            assert await dispatcher.run(echo, b"seen") == b"seen"
            assert not holding.done()

    asyncio.run(main())


def test_equal_requests_are_analysed_once_even_if_the_first_caller_leaves(dispatcher):
    def counted(request, context):
        runs.append(request)
        return request

    async def main():
        async with thread_held(dispatcher):
            first, *others = [asyncio.create_task(dispatcher.run(counted, b"same")) for _ in range(1000)]
            await settle()
            first.cancel()
        assert set(await asyncio.gather(*others)) == {b"same"}

    runs = []
    asyncio.run(main())
    assert runs == [b"same"]


def test_a_small_query_amid_costly_ones_ends_before_most_are_judged(dispatcher, pool):
    async def main():
        async with thread_held(dispatcher):
            calls = [asyncio.create_task(dispatcher.run(echo if n == 25 else query, b"%d" % n)) for n in range(50)]
            await settle()
        assert await calls[25] == b"25"
        assert pool.jobs < 25

    query = Endless()
    asyncio.run(main())


def test_the_queue_favours_a_peer_with_few_attempts_and_starves_none():
    queue, flood, light = AttemptQueue(), [Queued(peer="flood") for _ in range(100)], Queued(peer="light")
    for each in (*flood[:50], light, *flood[50:]):
        queue.add(each)
    assert [queue.pop() for _ in range(4)] == [flood[0], light, flood[1], flood[-1]]
    assert queue.allowed_seconds(flood[0]) < SMALL_SECONDS / 10 < SMALL_SECONDS <= queue.allowed_seconds(light)


@pytest.mark.parametrize(("seconds", "retries"), [(PATIENCE_SECONDS, 0), (0, 1)])
def test_a_retry_waits_for_first_tries_but_not_for_ever(monkeypatch, seconds, retries):
    monkeypatch.setattr(attempt_queue, "_RETRY_EVERY_SECONDS", seconds)
    queue = AttemptQueue()
    queue.add(Queued(retries=1))
    queue.add(Queued())
    assert queue.pop().retries == retries


@pytest.mark.parametrize("within", ["an import", "the registry", "neither"])
def test_only_stateless_code_is_interrupted(tmp_path, monkeypatch, within):
    def wait():
        """Holds the thread in `spelling`, which is stateless: the iterator has no Python frame."""
        spelling.same_names("name", iter(gate.acquire, True))

    def run():
        with suppress(Interrupted):
            if within == "an import":
                __import__("slow_to_import")
            else:
                exec("wait()", {"__name__": f"modelkiln_service.{package}.any", "wait": wait})
            ended.append(True)

    gate, ended, package = threading.Lock(), [], "registry" if within == "the registry" else "analysis"
    (tmp_path / "slow_to_import.py").write_text("import builtins\nbuiltins.wait_at_the_gate()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("builtins.wait_at_the_gate", wait, raising=False)
    with gate:
        (thread := threading.Thread(target=run)).start()
        wait_for(lambda: sys._current_frames()[thread.ident].f_globals is vars(spelling))
        if within == "neither":
            wait_for(lambda: interrupt(thread.ident))
        else:
            assert not interrupt(thread.ident)
    thread.join()
    sys.modules.pop("slow_to_import", None)
    assert bool(ended) == (within != "neither")
