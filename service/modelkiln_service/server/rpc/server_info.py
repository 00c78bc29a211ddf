"""The GetServerInfo RPC. Only a build worker can tell which formats torch can make, so that is cached on disk."""

from __future__ import annotations

import logging
import os
from functools import partial

from modelkiln.v1 import compiler_pb2 as pb
from modelkiln_service.backends import FORMATS, versions
from modelkiln_service.registry.installed import environment
from modelkiln_service.registry.probe_cache import ProbeCache, digest
from modelkiln_service.server.config.settings import Settings
from modelkiln_service.server.jobs.context import JobContext
from modelkiln_service.server.workers.pool import WorkerPool
from modelkiln_service.shapes import WEIGHT_DTYPES
from modelkiln_service.store.single_flight import SharedCalls

log = logging.getLogger(__name__)


class ServerInfoHandler:
    def __init__(self, settings: Settings, build_pool: WorkerPool, limits: dict[str, int]) -> None:
        self._cache = ProbeCache(settings.cache_dir)
        self._build_pool = build_pool
        self._limits = limits
        self._flights: SharedCalls[dict[str, str]] = SharedCalls()
        self._logged: dict[str, str] = {}

    async def describe(self) -> bytes:
        unavailable = await self.unavailable_formats()
        formats = [name for name in FORMATS if name not in unavailable]
        return pb.GetServerInfoResponse(
            versions=versions(formats),
            formats=formats,
            unavailable_formats=unavailable,
            dtypes=[dtype.value for dtype in WEIGHT_DTYPES],
            limits=self._limits,
        ).SerializeToString()

    async def unavailable_formats(self) -> dict[str, str]:
        """The reasons, by format. Each is logged when it is first seen."""
        key = ["unavailable formats", versions(FORMATS), environment(), os.environ.get("PYTORCH_JIT")]
        reasons: dict[str, str] | None = self._cache.get(key)
        if reasons is None:
            find = partial(self._build_pool.run, _find_reasons, wants_torch=True, admitted=True)
            self._cache.put(key, reasons := await self._flights.run(digest(key), find))
        for name, reason in sorted(reasons.items() - self._logged.items()):
            log.warning("a format is unavailable", extra={"format": name, "reason": reason})
        self._logged = reasons
        return reasons


def _find_reasons(context: JobContext) -> dict[str, str]:
    found = {name: each.unavailability() for name, each in FORMATS.items()}
    return {name: f"{reason.message}; {reason.hint}" for name, reason in found.items() if reason}
