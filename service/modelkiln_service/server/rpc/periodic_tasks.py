"""A public server's periodic tasks: eviction, indexing of libraries, and checks of the formats and the object store."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable

from modelkiln_service.server.jobs.context import JobContext
from modelkiln_service.server.rpc.dispatcher import Dispatcher
from modelkiln_service.server.rpc.service import Service
from modelkiln_service.server.telemetry import metrics
from modelkiln_service.store.object_store import RETRY_SECONDS

log = logging.getLogger(__name__)

_REGISTRY_SECONDS = 15
_DISK_SECONDS = 60


def start_periodic_tasks(service: Service, *, prewarm: bool) -> list[asyncio.Task[None]]:
    tasks: list[tuple[float, Callable[[], Awaitable[object]]]] = [
        (_REGISTRY_SECONDS, lambda: _index_libraries(service.dispatcher)),
        # Eviction spares blobs that are being read, and so can leave the cache over its size until they are closed.
        (_DISK_SECONDS, service.store.make_room),
    ]
    if prewarm:
        # So that the log says at once what cannot be built, and GetServerInfo need not wait behind a build.
        tasks.append((_REGISTRY_SECONDS, service.server_info.unavailable_formats))
    if service.store.remote:
        tasks.append((RETRY_SECONDS, service.store.remote.probe))
    return [asyncio.create_task(_repeat(seconds, task)) for seconds, task in tasks]


async def _repeat(seconds: float, task: Callable[[], Awaitable[object]]) -> None:
    while True:
        try:
            await task()
        except Exception:
            log.exception("upkeep failed")
        await asyncio.sleep(seconds)


async def _index_libraries(dispatcher: Dispatcher) -> None:
    if not await dispatcher.run_in_front(_count_components):
        await asyncio.to_thread(await dispatcher.run_in_front(lambda context: context.registry.index))
        await dispatcher.run_in_front(_count_components)


def _count_components(context: JobContext) -> bool:
    """Updates the registry's gauges, unless a library has yet to be indexed. Returns whether it did."""
    if not context.registry.is_indexed():
        return False
    failed = [bool(library.error) for library in context.registry.libraries()]
    metrics.LIBRARIES.labels("ok").set(failed.count(False))
    metrics.LIBRARIES.labels("failed").set(failed.count(True))
    metrics.COMPONENTS.set(len(context.registry.records()))
    return True
