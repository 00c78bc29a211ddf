"""The publisher: copies blobs and entries to the object store in the background, and retries until each is there.

A publication belongs to no call, so it outlives its caller. A marker on disk makes it outlive the server too, and
keeps eviction away for as long as there is anything else to take.
"""

from __future__ import annotations

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable, Iterable
from contextvars import Context

from modelkiln_service.store.blobs import BlobLost
from modelkiln_service.store.disk import DiskCache
from modelkiln_service.store.object_store import Unreachable

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 10.0
_PATIENCE_BYTES_PER_SECOND = 20e6
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 15.0


class Publisher:
    def __init__(self, disk: DiskCache, publish: Callable[[str], Awaitable[None]]) -> None:
        """A name is a blob's digest, or an entry's key."""
        self._disk = disk
        self._publish = publish
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._settled: dict[str, asyncio.Event] = {}
        """Set when callers should wait no longer: at the end, after a failure, or when it is overdue."""

    def __len__(self) -> int:
        return len(self._tasks)

    def __contains__(self, name: str) -> bool:
        return name in self._tasks

    def start(self, name: str) -> None:
        if name not in self._tasks:
            self._disk.layout.mark_unshared(name)
            self._settled[name] = asyncio.Event()
            self._tasks[name] = asyncio.create_task(self._run(name), context=Context())

    async def wait(self, names: Iterable[str]) -> None:
        """Returns when all have been published, or one is late."""
        waiting = {name: self._settled[name] for name in names if name in self}
        while waiting and not any(event.is_set() and name in self for name, event in waiting.items()):
            await waiting[name := next(iter(waiting))].wait()
            if name not in self:
                del waiting[name]

    async def drain(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks.values())

    async def _run(self, name: str) -> None:
        settled, pause_seconds = self._settled[name], _FIRST_PAUSE_SECONDS
        patience_seconds = _PATIENCE_SECONDS + self._disk.size_bytes(name) / _PATIENCE_BYTES_PER_SECOND
        overdue = asyncio.get_running_loop().call_later(patience_seconds, settled.set)
        try:
            while not await self._attempt(name):
                settled.set()
                await asyncio.sleep(pause_seconds * random.uniform(0.5, 1))
                pause_seconds = min(2 * pause_seconds, _LONGEST_PAUSE_SECONDS)
            self._disk.layout.mark_shared(name)
        finally:
            overdue.cancel()
            del self._tasks[name], self._settled[name]
            settled.set()

    async def _attempt(self, name: str) -> bool:
        """Returns whether there is nothing more to try."""
        try:
            await self._publish(name)
        except Unreachable:
            return False
        except BlobLost as lost:
            log.warning("a blob was lost before it was shared", extra={"error": lost})
        except Exception:
            log.exception("publishing failed, and will be tried again")
            return False
        return True
