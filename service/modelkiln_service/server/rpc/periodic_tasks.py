"""What a long-running server does between calls, and the metrics that describe its state rather than its calls."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from modelkiln_service.backends import FORMATS, versions
from modelkiln_service.catalog.component import NeedsTorch
from modelkiln_service.server.jobs.context import JobContext
from modelkiln_service.server.rpc.service import METHODS, Service
from modelkiln_service.server.telemetry.metrics import Metrics
from modelkiln_service.server.workers.pool import RESTART_REASONS
from modelkiln_service.store.remote import REST_SECONDS

log = logging.getLogger(__name__)

_REGISTRY_SECONDS = 15
_DISK_SECONDS = 60


def start_upkeep(service: Service, metrics: Metrics, *, prewarm: bool) -> list[asyncio.Task[None]]:
    _export_state(service, metrics)
    chores: list[tuple[float, Callable[[], Awaitable[object]]]] = [
        (_REGISTRY_SECONDS, lambda: _survey_registry(service, metrics)),
        # Eviction spares blobs that are being read, and so can leave the cache over its size until they are closed.
        (_DISK_SECONDS, service.store.make_room),
    ]
    if prewarm:
        # So that the log says at once what cannot be built, and GetServerInfo need not wait behind a build.
        chores.append((_REGISTRY_SECONDS, service.describer.unavailable_formats))
    if service.store.remote:
        chores.append((REST_SECONDS, service.store.remote.probe))
    return [asyncio.create_task(_repeat(seconds, chore)) for seconds, chore in chores]


async def _repeat(seconds: float, chore: Callable[[], Awaitable[object]]) -> None:
    while True:
        try:
            await chore()
        except Exception:
            log.exception("upkeep failed")
        await asyncio.sleep(seconds)


async def _survey_registry(service: Service, metrics: Metrics) -> None:
    def count(context: JobContext) -> None:
        failed = [bool(library.error) for library in context.registry.libraries()]
        metrics.libraries.values.update({("ok",): failed.count(False), ("failed",): failed.count(True)})
        metrics.components.values[()] = len(context.registry.records())

    try:
        await service.dispatcher.run_here(count)
    except NeedsTorch:
        await asyncio.to_thread(await service.dispatcher.run_here(lambda context: context.registry.index))
        with suppress(NeedsTorch):
            await service.dispatcher.run_here(count)


def _export_state(service: Service, metrics: Metrics) -> None:
    pools, disk, remote = service.pools, service.store.disk, service.store.remote
    metrics.info.add(versions([])["modelkiln"])
    metrics.queue_length.source = lambda: {(name,): pool.waiting for name, pool in pools.items()}
    metrics.workers.source = lambda: {key: n for pool in pools.values() for key, n in pool.count_workers().items()}
    metrics.cache_size.source = lambda: {(): disk.statistics.used_bytes}
    metrics.cache_capacity.source = lambda: {(): disk.capacity_bytes}
    metrics.evictions.source = lambda: {(): disk.statistics.evictions}
    metrics.store_up.source = lambda: {(): remote.statistics.up} if remote else {}
    metrics.store_errors.source = lambda: {(): remote.statistics.errors if remote else 0}
    metrics.damaged.source = lambda: {
        ("disk",): disk.statistics.damaged_blobs,
        ("store",): remote.statistics.damaged_blobs if remote else 0,
    }
    # Prometheus cannot see the rise of a counter that first appears at 1.
    metrics.requests.start_at_zero(METHODS, ("OK", "INTERNAL", "RESOURCE_EXHAUSTED", "DATA_LOSS"))
    metrics.builds.start_at_zero(FORMATS, ("ok", "failed", "error", "cancelled"))
    metrics.worker_restarts.start_at_zero(pools, RESTART_REASONS)
    metrics.cache_hits.start_at_zero(FORMATS)
    metrics.cache_misses.start_at_zero(FORMATS)
    metrics.sent.start_at_zero(("Compile", "ReadArtifact"))
    metrics.received.start_at_zero()
