"""A thread pool with backpressure from the event loop.

An executor works through its queue however far the loop has fallen behind. With a thousand streams, their results
would then fill every turn of the loop, and a health check would wait a second. Here a job keeps its place until the
loop has taken its result.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from modelkiln_service.store.fair_semaphore import FairSemaphore

Result = TypeVar("Result")

_YIELDED_BYTES_PER_SECOND, _LONGEST_YIELD_SECONDS = 20e6, 10.0


class ThreadPool:
    def __init__(self, size: int, name: str) -> None:
        self._executor = ThreadPoolExecutor(size, name)
        self._places = FairSemaphore(size + 1)

    async def run(self, job: Callable[[], Result], peer: str = "", transfer_bytes: int = 0) -> Result:
        """The jobs of small transfers go first."""
        await self._places.acquire(peer, min(transfer_bytes / _YIELDED_BYTES_PER_SECOND, _LONGEST_YIELD_SECONDS))
        try:
            return await asyncio.get_running_loop().run_in_executor(self._executor, job)
        finally:
            self._places.release()
