"""The front process's analysis thread, and the watchdog that stops an attempt which is too costly or no longer wanted.

Only the thread touches the job context, and only the event loop touches the queue, so neither needs a lock.
"""

from __future__ import annotations

import asyncio
import gc
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from modelkiln_service.server.jobs.context import JobContext
from modelkiln_service.server.jobs.placement import RunIn
from modelkiln_service.server.rpc.attempt_queue import SMALL_SECONDS, AttemptQueue, Queued
from modelkiln_service.server.rpc.interruption import Interrupted, interrupt
from modelkiln_service.server.rpc.usage import Usage
from modelkiln_service.server.workers.protocol import Job

Result = TypeVar("Result")

_LONGEST_TICK_SECONDS = 0.01
_SHORTEST_TICK_SECONDS = 0.001
_COLLECT_EVERY_SECONDS = 0.05


@dataclass(eq=False)
class _Work(Queued):
    job: Job[Any]
    result: asyncio.Future[Any]
    usage: Usage | None = None
    """None until the job has started."""
    is_interrupted: bool = False


class AnalysisThread:
    def __init__(self, context: JobContext) -> None:
        self._context = context
        self._executor = ThreadPoolExecutor(1, "analysis")
        self._thread_id = self._executor.submit(threading.get_ident).result()
        self._cheap: deque[_Work] = deque()
        self._attempts = AttemptQueue[_Work]()
        self._running: _Work | None = None
        self._watchdog: asyncio.TimerHandle | None = None
        self._poll: asyncio.Future[None] | None = None
        self._collected_at = 0.0

    @property
    def generation(self) -> int:
        return self._context.registry.generation

    async def refresh(self) -> None:
        """Polls the registry for changes. It never waits for a job: a busy thread polls before each one anyway."""
        if not self._running and (not self._poll or self._poll.done()):
            self._poll = asyncio.get_running_loop().run_in_executor(self._executor, self._context.registry.refresh)
        if self._poll and not self._poll.done():
            await asyncio.shield(self._poll)

    async def run(self, job: Job[Result]) -> Result:
        """Runs a job that is always cheap, before any attempt and to its end."""
        result: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._cheap.append(_Work(job, result))
        self._start_next()
        return await result

    async def attempt(self, job: Job[Result], peer: str) -> Result | RunIn:
        """Runs a job until it has used its share of time or memory, or until this call is cancelled."""
        result: asyncio.Future[Result | RunIn] = asyncio.get_running_loop().create_future()
        self._attempts.add(work := _Work(job, result, peer=peer))
        self._start_next()
        try:
            return await result
        finally:
            self._attempts.discard(work)

    def _start_next(self) -> None:
        if self._running or not (self._cheap or self._attempts):
            return
        loop = asyncio.get_running_loop()
        if self._cheap:
            work = self._cheap.popleft()
        else:
            work = self._attempts.pop()
            work.usage, work.is_interrupted = None, False
            self._watch_later(work, self._attempts.allowed_seconds(work))
        self._running = work
        loop.run_in_executor(self._executor, self._execute, work).add_done_callback(self._finish)

    def _execute(self, work: _Work) -> Any:
        self._context.registry.refresh()
        work.usage = Usage(self._thread_id)
        try:
            return None if work.result.cancelled() else work.job(self._context)
        except Interrupted:
            return None
        finally:
            self._collect_garbage()

    def _collect_garbage(self) -> None:
        """The collector counts objects and not bytes, so it would let cycles that hold a few vast lists pile up."""
        if time.thread_time() - self._collected_at > _COLLECT_EVERY_SECONDS:
            gc.collect(1)
            self._collected_at = time.thread_time()

    def _watch_later(self, work: _Work, seconds_left: float) -> None:
        delay = min(max(seconds_left, _SHORTEST_TICK_SECONDS), _LONGEST_TICK_SECONDS)
        self._watchdog = asyncio.get_running_loop().call_later(delay, self._watch, work)

    def _watch(self, work: _Work) -> None:
        seconds_left = self._attempts.allowed_seconds(work)
        if usage := work.usage:
            usage.sample()
            seconds_left -= usage.seconds
            if seconds_left <= 0 or usage.is_too_large or work.result.cancelled():
                # This goes on until the job ends: it may be at no safe point, or a finaliser may swallow the exception.
                work.is_interrupted |= interrupt(self._thread_id)
                seconds_left = 0
        self._watch_later(work, seconds_left)

    def _finish(self, outcome: asyncio.Future[Any]) -> None:
        work, self._running, error = self._running, None, outcome.exception()
        assert work
        if self._watchdog:
            self._watchdog.cancel()
        if not work.result.cancelled():
            # Whatever an interrupted job gives is dropped: a library may have turned the exception into something else.
            if work.is_interrupted:
                self._retry_or_give_up(work)
            elif error:
                work.result.set_exception(error)
            else:
                work.result.set_result(outcome.result())
        self._start_next()

    def _retry_or_give_up(self, work: _Work) -> None:
        assert work.usage
        if work.usage.seconds >= SMALL_SECONDS or work.usage.is_too_large:
            work.result.set_result(RunIn.ANALYSIS_WORKER)
        else:
            work.retries += 1
            self._attempts.add(work)
