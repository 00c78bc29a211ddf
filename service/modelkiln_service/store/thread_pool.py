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

Result = TypeVar("Result")


class ThreadPool:
    def __init__(self, size: int, name: str) -> None:
        self._executor = ThreadPoolExecutor(size, name)
        self._places = asyncio.Semaphore(size + 1)

    async def run(self, job: Callable[[], Result]) -> Result:
        async with self._places:
            return await asyncio.get_running_loop().run_in_executor(self._executor, job)
