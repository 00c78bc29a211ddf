"""What workers may hold: memory, across pools, and temporary files."""

import asyncio
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest
from grpc import StatusCode

from modelkiln_service.locks import in_use
from modelkiln_service.server.config.settings import read_settings
from modelkiln_service.server.errors import StatusError
from modelkiln_service.server.workers import temporary_folder
from modelkiln_service.server.workers.memory import MemoryMonitor
from modelkiln_service.server.workers.pool import WorkerPool
from tests.server.harness import linear

JOBS = """
import pathlib, tempfile, time

def hold(mebibytes, until, context):
    data = b"x" * (mebibytes << 20)
    context.emit("holding")
    while not pathlib.Path(until).exists():
        time.sleep(0.01)
    return len(data) >> 20

def litter(context):
    return tempfile.mkstemp()[1]
"""


def settings(total, each):
    flags = [f"--max-total-worker-memory-bytes={total}MiB", f"--max-worker-memory-bytes={each}MiB"]
    return read_settings(["--private", *flags], os.environ)


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    (tmp_path / "worker_jobs.py").write_text(JOBS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    yield __import__("worker_jobs")
    del sys.modules["worker_jobs"]


class Worker:
    def __init__(self, mebibytes):
        self.mebibytes, self.stopped_by = mebibytes, None

    def memory_bytes(self):
        return self.mebibytes << 20

    def stop(self, error):
        self.stopped_by = error


class Pool:
    def __init__(self, idle, busy):
        self.idle, self.busy = list(map(Worker, idle)), list(map(Worker, busy))
        self.release = self.idle.remove


SHARED = "as the largest of several that together held over 100 MiB, which is max_total_worker_memory_bytes"


@pytest.mark.parametrize(
    ("idle", "busy", "kept", "stopped"),
    [
        ([10, 20], [30, 40], [10, 20], {}),
        ([10, 25], [30, 40], [10], {}),
        ([10, 25], [50, 50], [], {}),
        ([10, 25], [50, 60], [10, 25], {60: SHARED}),
        ([10, 45], [50, 60], [10], {60: SHARED}),
        ([], [60, 70, 80], [], {70: SHARED, 80: SHARED}),
        ([10], [5, 110], [10], {110: "for holding over 100 MiB, which is max_total_worker_memory_bytes"}),
        ([10], [5, 130], [10], {130: "for holding over 120 MiB, which is max_worker_memory_bytes"}),
    ],
)
def test_no_more_is_stopped_than_must_be(idle, busy, kept, stopped):
    monitor = MemoryMonitor(settings(total=100, each=120))
    monitor.pools = [Pool(idle, busy[:1]), Pool([], busy[1:])]
    for _ in range(2):  # A stopped worker holds its memory for a moment more.
        monitor.enforce()
    errors = {each.mebibytes: each.stopped_by for pool in monitor.pools for each in pool.busy if each.stopped_by}
    assert [each.mebibytes for each in monitor.pools[0].idle] == kept
    assert {size: error.message.removeprefix("the job was stopped ") for size, error in errors.items()} == stopped
    assert all(bool(error.retry_seconds) == (SHARED in error.message) for error in errors.values())


def test_the_total_holds_across_real_pools(jobs, tmp_path):
    async def scenario():
        limits = settings(total=240, each=240)
        monitor, holding = MemoryMonitor(limits), asyncio.Event()
        first, second = (WorkerPool(name, 1, limits, may_import=False, memory=monitor) for name in "ab")
        try:
            job = partial(jobs.hold, 140, tmp_path / "go")
            large = asyncio.create_task(first.run(job, lambda event: event == "holding" and holding.set()))
            await holding.wait()
            small = asyncio.create_task(second.run(partial(jobs.hold, 100, tmp_path / "go")))
            with pytest.raises(StatusError) as caught:
                await large
            assert caught.value.code is StatusCode.RESOURCE_EXHAUSTED and caught.value.retry_seconds
            assert "max_total_worker_memory_bytes" in caught.value.message
            (tmp_path / "go").touch()
            assert (await small, await first.run(job)) == (100, 140)
        finally:
            await close(first, second)

    asyncio.run(asyncio.wait_for(scenario(), 120))


async def close(*pools):
    exits = [worker._exit for pool in pools for worker in (*pool.idle, *pool.busy)]
    for pool in pools:
        pool.close()
    await asyncio.gather(*exits)


def test_temporary_files_go_with_their_worker(jobs):
    async def scenario():
        limits = settings(total=1000, each=1000)
        pool = WorkerPool("a", 1, limits, may_import=False, memory=MemoryMonitor(limits))
        file = Path(await pool.run(jobs.litter))
        assert file.exists()
        await close(pool)
        return file

    assert not asyncio.run(scenario()).parent.exists()


def test_and_with_their_server(start, tmp_path):
    (folder := tmp_path / "tmp").mkdir()
    server = start(TMPDIR=str(folder))
    server.compile(linear())
    assert list(folder.iterdir())
    server.process.terminate()
    assert server.process.wait() == 0
    assert not list(folder.iterdir())


def test_those_of_a_killed_server_go_when_the_next_starts_a_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    dead, live, other = (tmp_path / name for name in ("modelkiln-worker-a", "modelkiln-worker-b", "other"))
    for folder in (dead, live, other):
        folder.mkdir()
        os.utime(folder, (0, 0))
    temporary_folder._remove_those_of_killed_servers.cache_clear()
    with in_use(live), temporary_folder.temporary_folder() as variables:
        assert set(tmp_path.iterdir()) == {live, other, Path(variables["TMPDIR"])}
