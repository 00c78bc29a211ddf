"""Answers every question about a spec, in the cheapest place that is safe.

A question that was asked lately is answered from memory. A small spec is analysed on a thread of the front process,
since the trip to a worker would cost as much as the work. A large one, or a small one that turns out to be costly,
goes to a worker without torch, so it never waits for a build. Only probing a plugin needs a build worker.
"""

from __future__ import annotations

import asyncio
import hashlib
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

from modelkiln_service.analysis import TooCostly
from modelkiln_service.catalog.component import NeedsTorch
from modelkiln_service.server.config.settings import Settings
from modelkiln_service.server.jobs.context import JobContext
from modelkiln_service.server.workers.handle import PluginCrashed
from modelkiln_service.server.workers.pool import Pool
from modelkiln_service.server.workers.protocol import Job, Retried
from modelkiln_service.store.flights import Flight, Flights

Result = TypeVar("Result")
Answer = TypeVar("Answer", bound=Sized)

_SMALL_REQUEST_BYTES = 96 << 10
_SMALL_STEPS = 1500
_MOST_CRASHES = 3
_MEMORY_BYTES = 64 << 20
_MEMORY_ENTRIES = 4096
_MEMORY_SECONDS = 60
"""An answer can rest on what no registry watches, such as the newest revision of a model on a hub."""


class _Remembered(NamedTuple):
    answer: Sized
    expires: float


class ResponseCache:
    """The answers that were last used, within a bound on their number and their total `len`."""

    def __init__(self) -> None:
        self._answers: OrderedDict[Hashable, _Remembered] = OrderedDict()
        self._size_bytes = 0

    def get(self, key: Hashable) -> Any:
        if (found := self._answers.get(key)) is None or found.expires < time.monotonic():
            return None
        self._answers.move_to_end(key)
        return found.answer

    def put(self, key: Hashable, answer: Sized) -> None:
        if earlier := self._answers.pop(key, None):
            self._size_bytes -= len(earlier.answer)
        self._answers[key] = _Remembered(answer, time.monotonic() + _MEMORY_SECONDS)
        self._size_bytes += len(answer)
        while self._size_bytes > _MEMORY_BYTES or len(self._answers) > _MEMORY_ENTRIES:
            self._size_bytes -= len(self._answers.popitem(last=False)[1].answer)


class Dispatcher:
    def __init__(self, settings: Settings, analysis_pool: Pool, build_pool: Pool) -> None:
        self._analysis_pool = analysis_pool
        self._build_pool = build_pool
        self._flights: Flights[Flight[Any]] = Flights()
        # Only this thread touches the workshop and the memory, so neither needs a lock.
        self._thread = ThreadPoolExecutor(1, "analyst")
        self._context = JobContext(settings, max_steps=_SMALL_STEPS)
        self._memory = ResponseCache()

    async def run_here(self, job: Job[Result]) -> Result:
        """For what is always cheap, such as a look at the registry."""

        def run() -> Result:
            self._context.registry.refresh()
            return job(self._context)

        return await asyncio.get_running_loop().run_in_executor(self._thread, run)

    async def ask(self, question: Callable[[bytes, JobContext], Answer], request: bytes) -> Answer:
        job = partial(question, request)
        try:
            key, answer = await self.run_here(partial(self._recall_or_answer, question, request))
            if answer is not None:
                return answer
            with self._flights.join(key, lambda: Flight(lambda _: self._ask_a_worker(job, key))) as flight:
                return cast(Answer, await flight.result())
        except NeedsTorch:
            # Not remembered: the registry keeps what the probe found, and a plugin's failure may pass.
            return await self._ask_a_builder(job)

    async def _ask_a_builder(self, job: Job[Answer]) -> Answer:
        """After a plugin's crash the job runs again, to report it at its node along with every other mistake."""
        crashed: dict[str, str] = {}
        while True:
            try:
                return await self._build_pool.run(Retried(job, crashed), wants_torch=True, admitted=bool(crashed))
            except PluginCrashed as crash:
                if len(crashed) == _MOST_CRASHES:
                    raise
                crashed[crash.suspect.key] = crash.cause

    def _recall_or_answer(
        self, question: Callable[[bytes, JobContext], Answer], request: bytes, context: JobContext
    ) -> tuple[str, Answer | None]:
        key = f"{context.registry.generation} {question.__name__} {hashlib.sha256(request).hexdigest()}"
        answer: Answer | None = self._memory.get(key)
        if answer is None and len(request) <= _SMALL_REQUEST_BYTES:
            with suppress(TooCostly):
                self._memory.put(key, answer := question(request, context))
        if answer is None:
            with suppress(NeedsTorch):
                context.registry.libraries()  # The registry watches only what it has been asked about.
        return key, answer

    async def _ask_a_worker(self, job: Job[Answer], key: str) -> Answer:
        answer = await self._analysis_pool.run(job)
        self._thread.submit(self._memory.put, key, answer)
        return answer
