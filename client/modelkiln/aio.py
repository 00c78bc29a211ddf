"""The client for asyncio, as in a sweep that keeps many requests in flight.

It has no logic of its own. Each method runs `Client`'s in a thread, where hashing, writing files and making modules
would have to go in any case. Cancelling the task cancels the call, so the server stops a build that nobody wants.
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
from modelkiln.transport.operation import CANCELLATION, Cancellation, ProgressCallback

Arguments = ParamSpec("Arguments")
Outcome = TypeVar("Outcome")


def _twin(
    method: Callable[Concatenate[Client, Arguments], Outcome],
) -> Callable[Concatenate[AsyncClient, Arguments], Coroutine[Any, Any, Outcome]]:
    @functools.wraps(method, assigned=("__name__", "__doc__"))
    async def twin(self: AsyncClient, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Outcome:
        return await self._in_thread(lambda: method(self._client, *args, **kwargs))

    return twin


class AsyncClient:
    """Takes `Client`'s arguments. At most `concurrency` calls are in flight, and the rest wait their turn."""

    def __init__(self, server: str | None = None, *, concurrency: int = 64, **settings: Any) -> None:
        self._threads = ThreadPoolExecutor(concurrency, thread_name_prefix="modelkiln")
        self._client = Client(server, **settings)

    validate = _twin(Client.validate)
    compile = _twin(Client.compile)
    load = _twin(Client.load)
    fill = _twin(Client.fill)
    read_tensors = _twin(Client.read_tensors)
    convert = _twin(Client.convert)
    list_components = _twin(Client.list_components)
    get_component = _twin(Client.get_component)
    server_info = _twin(Client.server_info)
    close = _twin(Client.close)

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
