"""The memory budget of messages that are on their way to clients.

A message that gRPC has taken cannot be taken back: it stays until its peer reads it or leaves. So streams never wait
for this budget, which stalled peers could hold for good. The less of it is left, the smaller their messages are.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from modelkiln_service.store.blobs import PIECE_BYTES

SMALLEST_PIECE_BYTES = 64 << 10
_COPIES = 3
"""A stream holds its message, gRPC's copy of that, and the next one."""
_STREAM_BYTES = 96 << 20
_PIECES_LEFT = 32
"""A new stream's messages are at most this part of what is left."""
_REPLY_MEBIBYTES = 64


class SendBudget:
    def __init__(self) -> None:
        self._free_bytes = _STREAM_BYTES
        self._reply_mebibytes = asyncio.Semaphore(_REPLY_MEBIBYTES)
        self._reply_turn = asyncio.Lock()

    @contextmanager
    def stream(self) -> Iterator[int]:
        """The size of this stream's messages: a power of two, as that of checksummed chunks is."""
        affordable = min(max(self._free_bytes // _PIECES_LEFT, SMALLEST_PIECE_BYTES), PIECE_BYTES)
        piece_bytes = 1 << affordable.bit_length() - 1
        self._free_bytes -= _COPIES * piece_bytes
        try:
            yield piece_bytes
        finally:
            self._free_bytes += _COPIES * piece_bytes

    @asynccontextmanager
    async def reply(self, size_bytes: int) -> AsyncIterator[None]:
        """Waits for room for a message that cannot be cut up, such as a large manifest."""
        taken = 0
        try:
            if wanted := min(size_bytes >> 20, _REPLY_MEBIBYTES):
                async with self._reply_turn:
                    while taken < wanted:
                        await self._reply_mebibytes.acquire()
                        taken += 1
            yield
        finally:
            for _ in range(taken):
                self._reply_mebibytes.release()
