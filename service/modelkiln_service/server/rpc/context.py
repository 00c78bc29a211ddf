"""`RpcContext`, a handler's end of one call: reads and writes with a progress timeout, and heartbeats."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, closing
from functools import cached_property
from typing import TypeAlias

import grpc

from modelkiln_service.server.rpc.admission import Slot
from modelkiln_service.server.rpc.send_budget import SendBudget, StreamShare
from modelkiln_service.store.blobs import PIECE_BYTES
from modelkiln_service.store.single_flight import discard

GrpcContext: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"

_HEARTBEAT_SECONDS = 2.0
_NEVER_BLOCKS_BYTES = 16 << 10
"""Within the first flow-control window of any peer."""


class RpcContext:
    def __init__(self, call: GrpcContext, slot: Slot, budget: SendBudget, held: ExitStack) -> None:
        """`held` is closed once gRPC has let go of the last message, which can be long after the call was ended."""
        self.slot = slot
        self._call = call
        self._budget = budget
        self._held = held
        self._has_headers = False
        self._silent_since: float | None = time.monotonic()
        self._heartbeat: asyncio.Task[None] | None = None

    @cached_property
    def peer(self) -> str:
        """The address of the connection's other end."""
        return self._call.peer()

    @cached_property
    def share(self) -> StreamShare:
        """Taken when the call first sends bytes of a file or of tensors."""
        return self._held.enter_context(closing(StreamShare(self._budget, self.peer)))

    async def read(self, messages: AsyncIterator[bytes]) -> bytes | None:
        async with self.slot.waiting_for_peer(PIECE_BYTES):
            return await anext(messages, None)

    async def write(self, message: bytes) -> None:
        self._silent_since = None
        async with self.slot.waiting_for_peer(len(message)):
            if self._heartbeat:
                await self._heartbeat
            # gRPC would send them again with the status, if the write that held them timed out.
            if not self._has_headers and len(message) > _NEVER_BLOCKS_BYTES:
                await self._call.send_initial_metadata(())
            self._has_headers = True
            await self._call.write(message)
        self._silent_since = time.monotonic()

    async def write_whole(self, size_bytes: int, make: Callable[[], bytes]) -> None:
        """Writes a message that grows with the model, once there is memory for it."""
        if size_bytes > PIECE_BYTES:
            self.slot.count_as_stream()
        async with self._budget.reply(size_bytes):
            await self.write(make())

    @asynccontextmanager
    async def heartbeats(self, message: Callable[[], bytes | None]) -> AsyncIterator[None]:
        """Breaks long silences, which a proxy takes for a dead server. It does not count HTTP/2 pings."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def beat() -> None:
            nonlocal timer
            timer = loop.call_later(_HEARTBEAT_SECONDS, beat)
            is_silent = self._silent_since and time.monotonic() - self._silent_since > _HEARTBEAT_SECONDS / 2
            if is_silent and (not self._heartbeat or self._heartbeat.done()) and (data := message()):
                if self._heartbeat:
                    discard(self._heartbeat)
                self._has_headers, self._heartbeat = True, asyncio.create_task(self._call.write(data))

        timer = loop.call_later(_HEARTBEAT_SECONDS, beat)
        try:
            yield
        except Exception:
            timer.cancel()
            if self._heartbeat:  # It may hold the headers, which must go before the status.
                await asyncio.wait([self._heartbeat], timeout=_HEARTBEAT_SECONDS)
            raise
        finally:
            timer.cancel()
            if self._heartbeat:
                discard(self._heartbeat)
