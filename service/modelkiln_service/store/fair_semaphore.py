"""A semaphore whose waiters take turns by peer, so that one with many does not hold up the others."""

from __future__ import annotations

import asyncio
import heapq
import itertools
import time
from weakref import WeakValueDictionary


class FairSemaphore:
    def __init__(self, size: int) -> None:
        self._free = size
        self._queue: list[tuple[float, int, asyncio.Future[None]]] = []
        self._serials = itertools.count()
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def locked(self) -> bool:
        return not self._free

    def has_waiter(self, peer: str) -> bool:
        return peer in self._turns

    async def acquire(self, peer: str, yield_seconds: float = 0) -> None:
        """It queues as if it had come `yield_seconds` later, which gives others priority and starves nobody."""
        # Only one of a peer's waiters is in the common queue at a time.
        async with self._turns.setdefault(peer, asyncio.Lock()):
            if self._free:
                self._free -= 1
                return
            place = asyncio.get_running_loop().create_future()
            heapq.heappush(self._queue, (time.monotonic() + yield_seconds, next(self._serials), place))
            try:
                await place
            except asyncio.CancelledError:
                if not place.cancelled():
                    self.release()
                raise

    def release(self) -> None:
        while self._queue:
            if not (place := heapq.heappop(self._queue)[-1]).cancelled():
                place.set_result(None)
                return
        self._free += 1
