"""The worker pool, in the front process: a bounded queue and a few workers, each running one job at a time.

There is one way to stop a job, whether it is cancelled, too slow or too large: its worker is killed. That needs no
help from the job, so it works on a plugin that hangs as well as on our own code. Workers start when first needed.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from grpc import StatusCode

from modelkiln_service.server.config.settings import Settings
from modelkiln_service.server.errors import StatusError, exhausted
from modelkiln_service.server.telemetry import metrics
from modelkiln_service.server.workers.handle import NeverStarted, WorkerHandle, WorkerLost
from modelkiln_service.server.workers.memory import MemoryMonitor
from modelkiln_service.server.workers.protocol import Job, JobOutcome, WorkerSetup
from modelkiln_service.store.fair_semaphore import FairSemaphore

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_RESTART_REASONS = ("crash", "timeout", "memory", "cancelled", "stale", "grown")

_RECYCLE_BYTES = 1 << 30
"""torch never frees a scripted class, so an idle worker that holds this much is replaced."""


class WorkerPool:
    def __init__(self, name: str, size: int, settings: Settings, *, may_import: bool, memory: MemoryMonitor) -> None:
        """Pools that share `memory` share max_total_worker_memory_bytes."""
        self._name = name
        self._size = size
        self._settings = settings
        self._may_import = may_import
        self._slots = FairSemaphore(size)
        self.idle: list[WorkerHandle] = []
        self.busy: set[WorkerHandle] = set()
        self._typical_seconds = 1.0
        self._closed = False
        self._waiting = 0
        self._memory = memory
        self._memory.pools.append(self)
        metrics.QUEUE_LENGTH.labels(name).set_function(lambda: self._waiting)
        metrics.WORKERS.labels(name, "idle").set_function(lambda: len(self.idle))
        metrics.WORKERS.labels(name, "busy").set_function(lambda: len(self.busy))
        metrics.start_at_zero(metrics.WORKER_RESTARTS, [name], _RESTART_REASONS)
        self.keep_one_ready()

    def close(self) -> None:
        self._closed = True
        for worker in (*self.idle, *self.busy):
            worker.kill()

    def release(self, worker: WorkerHandle) -> None:
        """Ends an idle worker, whose memory a job needs."""
        worker.kill()
        self.idle.remove(worker)
        metrics.WORKER_RESTARTS.labels(self._name, "grown").inc()

    async def run(
        self,
        job: Job[Result],
        on_event: Callable[[Any], None] = lambda event: None,
        *,
        affinity: str = "",
        wants_torch: bool = False,
        admitted: bool = False,
        peer: str = "",
    ) -> Result:
        """Runs a job, preferably on a worker that lately ran one of the same `affinity`, since it caches its work.

        An `admitted` job belongs to a request that has already been through the queue, and is never refused.
        The jobs of different `peer`s take turns, so one that fills the queue holds another up by a job or two.
        """
        await self._take_slot(admitted, peer)
        started = time.monotonic()
        try:
            # Every idle worker may have died, or gone stale, which is no fault of this job.
            for _ in range(self._size + 1):
                worker = self._take_worker(affinity, wants_torch)
                with suppress(NeverStarted):
                    if not (outcome := await self._run_on(worker, job, on_event)).declined:
                        return outcome.unwrap()
            raise StatusError(StatusCode.INTERNAL, "no worker could be started; the server's log says why")
        finally:
            self._slots.release()
            self._typical_seconds += (time.monotonic() - started - self._typical_seconds) / 8

    async def _take_slot(self, admitted: bool, peer: str) -> None:
        is_newcomer = peer and not self._slots.has_waiter(peer)
        most_waiting = self._settings.max_queue * (2 if is_newcomer else 1)
        if self._slots.locked() and self._waiting >= most_waiting and not admitted:
            raise exhausted(
                f"the server is busy: its {self._name} queue is full (max_queue is {self._settings.max_queue})",
                retry_seconds=min(max(self._typical_seconds * (1 + self._waiting / 4) / self._size, 0.2), 10),
            )
        queued = time.monotonic()
        self._waiting += 1
        try:
            await self._slots.acquire(peer)
        finally:
            self._waiting -= 1
        metrics.QUEUE_SECONDS.labels(self._name).observe(time.monotonic() - queued)

    def _take_worker(self, affinity: str, wants_torch: bool) -> WorkerHandle:
        if self.idle:
            worker = max(reversed(self.idle), key=lambda w: (w.has_torch == wants_torch, affinity in w.recent))
            self.idle.remove(worker)
        else:
            worker = self._start_worker(warm=False)
        worker.recent.append(affinity)
        self.busy.add(worker)
        self._memory.watch()
        return worker

    async def _run_on(
        self, worker: WorkerHandle, job: Job[Result], on_event: Callable[[Any], None]
    ) -> JobOutcome[Result]:
        try:
            outcome = await worker.run(job, on_event)
        except BaseException as error:
            self._discard(worker, error.reason if isinstance(error, WorkerLost) else "cancelled")
            raise
        worker.has_torch = outcome.has_torch
        if worker.stopped_by:  # Its outcome was already on the way.
            self._discard(worker, worker.stopped_by.reason)
        elif outcome.stale:
            self._discard(worker, "stale")
        elif worker.memory_bytes() > min(_RECYCLE_BYTES, self._settings.max_worker_memory_bytes * 3 // 4):
            self._discard(worker, "grown")
        else:
            self.busy.remove(worker)
            self.idle.append(worker)
        return outcome

    def _start_worker(self, *, warm: bool) -> WorkerHandle:
        return WorkerHandle(WorkerSetup(self._settings, self._may_import, warm), on_exit=self._notice_exit)

    def _notice_exit(self, worker: WorkerHandle) -> None:
        if worker in self.idle and not self._closed:
            self.idle.remove(worker)
            metrics.WORKER_RESTARTS.labels(self._name, "crash").inc()
            log.warning("an idle worker died", extra={"pool": self._name, "output": worker.output_tail})
            # The pause keeps a worker that cannot start from being started again in a tight loop.
            asyncio.get_running_loop().call_later(1, self.keep_one_ready)

    def _discard(self, worker: WorkerHandle, reason: str) -> None:
        worker.kill()
        self.busy.remove(worker)
        metrics.WORKER_RESTARTS.labels(self._name, reason).inc()
        self.keep_one_ready()

    def keep_one_ready(self) -> None:
        if self._settings.prewarm and not (self.idle or self.busy or self._closed):
            self.idle.append(self._start_worker(warm=True))
