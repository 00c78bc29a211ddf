"""AsyncClient: the client for asyncio, for programs such as sweeps that keep many requests in flight.

Each method runs `Client`'s in a thread, which hashing, writing files and constructing modules would need in any
case. Cancelling the task cancels the call, so the server stops a build that nobody wants.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from modelkiln.client import Client
from modelkiln.result import CompileResult
from modelkiln.settings import StrPath
from modelkiln.transport.call_context import CANCELLATION, Cancellation, ProgressCallback

Arguments = ParamSpec("Arguments")
Outcome = TypeVar("Outcome")


def _async_method(
    method: Callable[Concatenate[Client, Arguments], Outcome],
) -> Callable[Concatenate[AsyncClient, Arguments], Coroutine[Any, Any, Outcome]]:
    @functools.wraps(method, assigned=("__name__", "__doc__"))
    async def call(self: AsyncClient, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Outcome:
        return await self._in_thread(lambda: method(self._client, *args, **kwargs))

    return call


class AsyncClient:
    """Takes `Client`'s arguments. At most `concurrency` calls are in flight, and the rest wait their turn."""

    def __init__(self, server: str | None = None, *, concurrency: int = 64, **settings: Any) -> None:
        self._threads = ThreadPoolExecutor(concurrency, thread_name_prefix="modelkiln")
        self._client = Client(server, **settings)

    validate = _async_method(Client.validate)
    estimate = _async_method(Client.estimate)
    compile = _async_method(Client.compile)
    load = _async_method(Client.load)
    fill = _async_method(Client.fill)
    read_tensors = _async_method(Client.read_tensors)
    convert = _async_method(Client.convert)
    list_components = _async_method(Client.list_components)
    get_component = _async_method(Client.get_component)
    server_info = _async_method(Client.server_info)
    close = _async_method(Client.close)

    async def save(
        self,
        result: CompileResult,
        directory: StrPath,
        *,
        timeout: float | None = None,
        progress: ProgressCallback | None = None,
    ) -> list[Path]:
        """`result.save()`, without blocking the event loop."""
        return await self._in_thread(lambda: result.save(directory, timeout=timeout, progress=progress))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _in_thread(self, work: Callable[[], Outcome]) -> Outcome:
        cancellation, context = Cancellation(), contextvars.copy_context()
        context.run(CANCELLATION.set, cancellation)
        job = self._threads.submit(context.run, work)
        try:
            return await asyncio.wrap_future(job)
        except asyncio.CancelledError:
            cancellation.cancel()
            if not job.cancel():
                with suppress(Exception):  # Wait for it to remove its partial files; how it ended no longer matters.
                    await asyncio.wrap_future(job)
            raise
