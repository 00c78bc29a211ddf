"""The dispatcher: runs each query in the cheapest process that can, and caches the replies.

A small spec is analysed on a thread of the front process, since the trip to a worker would cost as much as the work.
A large or costly one goes to an analysis worker, which has no torch and never waits for a build. Only a query that
must probe a plugin, or run the model, goes to a build worker.
"""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import Callable, Sized
from functools import partial
from typing import Any, TypeVar

from cachetools import TTLCache

from modelkiln_service.server.config.settings import Settings
from modelkiln_service.server.jobs.context import JobContext
from modelkiln_service.server.jobs.placement import Query, RunIn, attempt
from modelkiln_service.server.rpc.analysis_thread import AnalysisThread
from modelkiln_service.server.workers.handle import PluginCrashed
from modelkiln_service.server.workers.pool import WorkerPool
from modelkiln_service.server.workers.protocol import Job, RetriedJob
from modelkiln_service.store.single_flight import SharedCalls

Result = TypeVar("Result")
Reply = TypeVar("Reply", bound=Sized)

_SMALL_REQUEST_BYTES = 96 << 10
_SMALL_STEPS = 1500
_INLINE_HASH_BYTES = 1 << 20
_MOST_CRASHES = 3
_CACHE_BYTES = 64 << 20
_CACHE_ENTRIES = 4096
_CACHE_SECONDS = 60
"""A reply can depend on what no registry watches, such as the newest revision of a model on a hub."""


class ResponseCache(TTLCache[str, Any]):
    """An LRU cache of replies, bounded in bytes, entries and age.

    Until a costly query has its reply, the entry says that it needs a worker, so a retry is not attempted again.
    """

    def __init__(self) -> None:
        super().__init__(_CACHE_BYTES, _CACHE_SECONDS, getsizeof=_cached_bytes)

    def put(self, key: str, reply: Sized | RunIn) -> None:
        if reply is RunIn.BUILD_WORKER:
            # Once the probe is cached, the front process may be able to answer.
            self.pop(key, None)
        elif _cached_bytes(reply) <= _CACHE_BYTES:
            self[key] = reply


def _cached_bytes(reply: Sized | RunIn) -> int:
    return max(0 if isinstance(reply, RunIn) else len(reply), _CACHE_BYTES // _CACHE_ENTRIES)


class Dispatcher:
    def __init__(self, settings: Settings, analysis_pool: WorkerPool, build_pool: WorkerPool) -> None:
        self._analysis_pool = analysis_pool
        self._build_pool = build_pool
        self._thread = AnalysisThread(JobContext(settings, max_steps=_SMALL_STEPS))
        # These belong to the event loop, so a hit never waits for the thread.
        self._flights: SharedCalls[Any] = SharedCalls()
        self._cache = ResponseCache()

    async def run(
        self,
        query: Query[Reply],
        request: bytes,
        peer: str = "",
        *,
        if_costly: RunIn = RunIn.ANALYSIS_WORKER,
        is_lasting: Callable[[Reply], bool] | None = None,
    ) -> Reply:
        """`peer` names the caller: the analysis thread and workers are shared fairly among peers.

        A query that is too costly for the front process goes to the worker that `if_costly` names.
        A build worker's reply is cached only if it `is_lasting`: the registry keeps what a probe found, and a plugin's
        failure may pass.
        """
        digest = _digest(request) if len(request) <= _INLINE_HASH_BYTES else await asyncio.to_thread(_digest, request)
        if self._key(query, digest) in self._cache:
            await self._thread.refresh()
        key = self._key(query, digest)
        reply: Reply | RunIn | None = self._cache.get(key)
        if reply is None or isinstance(reply, RunIn):
            reply = await self._flights.run(key, partial(self._analyse, query, request, key, peer, if_costly))
        if isinstance(reply, RunIn):
            in_worker = partial(self._run_in_build_worker, partial(query, request), peer)
            reply = await self._flights.run(f"worker {key}", in_worker) if is_lasting else await in_worker()
            if is_lasting and is_lasting(reply):
                self._cache.put(key, reply)
        assert reply is not None
        return reply

    async def run_in_front(self, job: Job[Result]) -> Result:
        """Runs a job that is always cheap on the analysis thread."""
        return await self._thread.run(job)

    def _key(self, query: Query[Reply], digest: str) -> str:
        return f"{self._thread.generation} {query.__name__} {digest}"

    async def _analyse(
        self, query: Query[Reply], request: bytes, key: str, peer: str, if_costly: RunIn
    ) -> Reply | RunIn:
        job = partial(attempt, query, request)
        reply: Reply | RunIn = RunIn.ANALYSIS_WORKER
        if len(request) <= _SMALL_REQUEST_BYTES and key not in self._cache:
            reply = await self._thread.attempt(job, peer)
        self._cache.put(key, reply)
        if reply is RunIn.ANALYSIS_WORKER:
            # The worker's reply will be cached here, so this registry must notice when a library changes.
            await self._thread.run(lambda context: context.registry.is_indexed())
            reply = await self._analysis_pool.run(job, peer=peer) if if_costly is RunIn.ANALYSIS_WORKER else if_costly
            self._cache.put(key, reply)
        return reply

    async def _run_in_build_worker(self, job: Job[Reply], peer: str) -> Reply:
        """After a plugin's crash the job runs again, to report it at its node along with every other mistake."""
        crashed: dict[str, str] = {}
        while True:
            try:
                retried = RetriedJob(job, crashed)
                return await self._build_pool.run(retried, wants_torch=True, admitted=bool(crashed), peer=peer)
            except PluginCrashed as crash:
                if len(crashed) == _MOST_CRASHES:
                    raise
                crashed[crash.call.key] = crash.cause


def _digest(request: bytes) -> str:
    return hashlib.sha256(request).hexdigest()
