"""Single-flight: equal requests share one task, which is cancelled when the last of them stops waiting."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")
AnyFlight = TypeVar("AnyFlight", bound="Flight[Any]")


def discard(future: asyncio.Future[Any]) -> None:
    """Cancels a future that nobody will await, and keeps asyncio from logging its exception as never retrieved."""
    if not future.cancel() and not future.cancelled():
        future.exception()


class Flight(Generic[Result]):
    """One shared task. What `work` puts on the stack stays open until the work has ended and every waiter has left."""

    def __init__(self, work: Callable[[ExitStack], Coroutine[Any, Any, Result]]) -> None:
        self.waiters = 0
        self._held = ExitStack()
        self.task = asyncio.create_task(work(self._held))

    async def result(self) -> Result:
        return await asyncio.shield(self.task)

    def abandon(self) -> None:
        if self.task.cancel():
            self.task.add_done_callback(lambda _: self._release())
        else:
            self._release()

    def _release(self) -> None:
        self._held.close()
        discard(self.task)


class SingleFlight(Generic[AnyFlight]):
    def __init__(self) -> None:
        self._by_key: dict[Hashable, AnyFlight] = {}

    @contextmanager
    def join(self, key: Hashable, start: Callable[[], AnyFlight]) -> Iterator[AnyFlight]:
        flight = self._by_key.get(key)
        if flight is None or flight.task.done():
            flight = self._by_key[key] = start()
        flight.waiters += 1
        try:
            yield flight
        finally:
            flight.waiters -= 1
            if not flight.waiters:
                flight.abandon()
                if self._by_key.get(key) is flight:
                    del self._by_key[key]


class SharedCalls(Generic[Result]):
    """Single-flight for work that holds nothing open."""

    def __init__(self) -> None:
        self._flights: SingleFlight[Flight[Result]] = SingleFlight()

    async def run(self, key: Hashable, call: Callable[[], Awaitable[Result]]) -> Result:
        async def work(_: ExitStack) -> Result:
            return await call()

        with self._flights.join(key, lambda: Flight(work)) as flight:
            return await flight.result()
