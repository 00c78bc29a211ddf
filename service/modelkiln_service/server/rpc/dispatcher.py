"""The dispatcher: runs each query in the cheapest process that can, and caches the replies.

A small spec is analysed on a thread of the front process, since the trip to a worker would cost as much as the work.
A large or costly one goes to an analysis worker, which has no torch and never waits for a build. Only a query that
must probe a plugin goes to a build worker.
"""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import Sized
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from cachetools import TTLCache

from modelkiln_service.server.config.settings import Settings
from modelkiln_service.server.jobs.context import JobContext
from modelkiln_service.server.jobs.placement import Query, RunIn, attempt
from modelkiln_service.server.workers.handle import PluginCrashed
from modelkiln_service.server.workers.pool import WorkerPool
from modelkiln_service.server.workers.protocol import Job, RetriedJob
from modelkiln_service.store.single_flight import Flight, SingleFlight

Result = TypeVar("Result")
Reply = TypeVar("Reply", bound=Sized)

_SMALL_REQUEST_BYTES = 96 << 10
_SMALL_STEPS = 1500
_MOST_CRASHES = 3
_CACHE_BYTES = 64 << 20
_CACHE_ENTRIES = 4096
_CACHE_SECONDS = 60
"""A reply can depend on what no registry watches, such as the newest revision of a model on a hub."""


class ResponseCache(TTLCache[str, Any]):
    """An LRU cache of replies, bounded in bytes, entries and age."""

    def __init__(self) -> None:
        super().__init__(
            _CACHE_BYTES, _CACHE_SECONDS, getsizeof=lambda reply: max(len(reply), _CACHE_BYTES // _CACHE_ENTRIES)
        )

    def put(self, key: str, reply: Sized | RunIn) -> None:
        if not isinstance(reply, RunIn) and len(reply) <= _CACHE_BYTES:
            self[key] = reply


class Dispatcher:
    def __init__(self, settings: Settings, analysis_pool: WorkerPool, build_pool: WorkerPool) -> None:
        self._analysis_pool = analysis_pool
        self._build_pool = build_pool
        self._flights: SingleFlight[Flight[Any]] = SingleFlight()
        # Only this thread touches the context and the cache, so neither needs a lock.
        self._thread = ThreadPoolExecutor(1, "dispatcher")
        self._context = JobContext(settings, max_steps=_SMALL_STEPS)
        self._cache = ResponseCache()

    async def run(self, query: Query[Reply], request: bytes) -> Reply:
        key, reply = await self.run_in_front(partial(self._cached_or_attempted, query, request))
        if reply is RunIn.ANALYSIS_WORKER:
            job = partial(attempt, query, request)
            with self._flights.join(key, lambda: Flight(lambda _: self._run_in_analysis_worker(job, key))) as flight:
                reply = await flight.result()
        if isinstance(reply, RunIn):
            # Not cached: the registry keeps what the probe found, and a plugin's failure may pass.
            return await self._run_in_build_worker(partial(query, request))
        return reply

    async def run_in_front(self, job: Job[Result]) -> Result:
        """Runs a job that is always cheap on the dispatcher's thread."""

        def run() -> Result:
            self._context.registry.refresh()
            return job(self._context)

        return await asyncio.get_running_loop().run_in_executor(self._thread, run)

    def _cached_or_attempted(
        self, query: Query[Reply], request: bytes, context: JobContext
    ) -> tuple[str, Reply | RunIn]:
        key = f"{context.registry.generation} {query.__name__} {hashlib.sha256(request).hexdigest()}"
        if (reply := self._cache.get(key)) is None:
            is_small = len(request) <= _SMALL_REQUEST_BYTES
            self._cache.put(key, reply := attempt(query, request, context) if is_small else RunIn.ANALYSIS_WORKER)
        if reply is RunIn.ANALYSIS_WORKER:
            # The worker's reply will be cached here, so this registry must notice when a library changes.
            context.registry.is_indexed()
        return key, reply

    async def _run_in_analysis_worker(self, job: Job[Reply | RunIn], key: str) -> Reply | RunIn:
        reply = await self._analysis_pool.run(job)
        self._thread.submit(self._cache.put, key, reply)
        return reply

    async def _run_in_build_worker(self, job: Job[Reply]) -> Reply:
        """After a plugin's crash the job runs again, to report it at its node along with every other mistake."""
        crashed: dict[str, str] = {}
        while True:
            try:
                return await self._build_pool.run(RetriedJob(job, crashed), wants_torch=True, admitted=bool(crashed))
            except PluginCrashed as crash:
                if len(crashed) == _MOST_CRASHES:
                    raise
                crashed[crash.call.key] = crash.cause
