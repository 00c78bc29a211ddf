"""The workers' memory limits: one for each worker, and one for those of all pools together."""

from __future__ import annotations

import asyncio
from collections.abc import Collection
from contextvars import Context
from typing import Protocol

from grpc import StatusCode

from modelkiln_service.server.config.settings import Settings
from modelkiln_service.server.workers.handle import WorkerHandle, WorkerLost

_SAMPLE_SECONDS = 0.05
_RETRY_SECONDS = 5


class WatchedPool(Protocol):
    @property
    def idle(self) -> Collection[WorkerHandle]: ...
    @property
    def busy(self) -> Collection[WorkerHandle]: ...
    def release(self, worker: WorkerHandle) -> None: ...
    def keep_one_ready(self) -> None: ...


class MemoryMonitor:
    def __init__(self, settings: Settings) -> None:
        self.pools: list[WatchedPool] = []
        self._worker_bytes = settings.max_worker_memory_bytes
        self._total_bytes = settings.max_total_worker_memory_bytes
        self._next_sample: asyncio.TimerHandle | None = None
        self._released_from: set[WatchedPool] = set()

    def watch(self) -> None:
        """Samples from now until no worker is busy."""
        if self._next_sample is None:
            self._next_sample = asyncio.get_running_loop().call_later(_SAMPLE_SECONDS, self._sample, context=Context())

    def _sample(self) -> None:
        self._next_sample = None
        if any(pool.busy for pool in self.pools):
            self.watch()
            self.enforce()
        else:
            # Not sooner, or a warm worker would take back the memory that its predecessor was released for.
            while self._released_from:
                self._released_from.pop().keep_one_ready()

    def enforce(self) -> None:
        """Releases idle workers if that is enough, and otherwise stops the largest jobs."""
        idle = [(worker.memory_bytes(), worker, pool) for pool in self.pools for worker in pool.idle]
        busy = {worker: worker.memory_bytes() for pool in self.pools for worker in pool.busy if not worker.stopped_by}
        for worker in sorted(busy, key=busy.__getitem__, reverse=True):
            if busy[worker] > self._worker_bytes or sum(busy.values()) > self._total_bytes:
                worker.stop(self._error(busy.pop(worker)))
        held_bytes = sum(busy.values()) + sum(size_bytes for size_bytes, _, _ in idle)
        for size_bytes, worker, pool in sorted(idle, key=lambda each: each[0], reverse=True):
            if held_bytes > self._total_bytes:
                held_bytes -= size_bytes
                pool.release(worker)
                self._released_from.add(pool)

    def _error(self, size_bytes: int) -> WorkerLost:
        total = f"{self._total_bytes >> 20} MiB, which is max_total_worker_memory_bytes"
        retry_seconds = None
        if size_bytes > self._worker_bytes:
            reason = f"for holding over {self._worker_bytes >> 20} MiB, which is max_worker_memory_bytes"
        elif size_bytes > self._total_bytes:
            reason = f"for holding over {total}"
        else:
            reason, retry_seconds = f"as the largest of several that together held over {total}", _RETRY_SECONDS
        return WorkerLost("memory", StatusCode.RESOURCE_EXHAUSTED, f"the job was stopped {reason}", retry_seconds)
