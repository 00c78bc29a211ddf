"""The memory budget of messages that are on their way to clients.

A message that gRPC has taken cannot be taken back: it stays until its peer reads it or leaves. So streams never wait
for this budget, which stalled peers could hold for good. The less of it is left, and the more streams their connection
has, the smaller their messages are. The smallest cost nothing of it: max_concurrent_streams bounds those. A second part
is kept for streams whose peers have shown that they read.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from modelkiln_service.store.blobs import PIECE_BYTES

SMALLEST_PIECE_BYTES = 64 << 10
_COPIES = 3
"""A stream holds its message, gRPC's copy of that, and the next one."""
_NEW_STREAM_BYTES, _PROVEN_STREAMS = 64 << 20, 12
_PROOF_BYTES = 8 << 20
"""More than the flow-control window of a peer that never reads."""
_PIECES_LEFT = 32
"""A new stream's messages are at most this part of what is left."""
_REPLY_MEBIBYTES = 64


class SendBudget:
    def __init__(self) -> None:
        self.free_bytes = _NEW_STREAM_BYTES
        self.proven_places = _PROVEN_STREAMS
        self.streams_by_peer: Counter[str] = Counter()
        self._reply_mebibytes = asyncio.Semaphore(_REPLY_MEBIBYTES)
        self._reply_turn = asyncio.Lock()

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


class StreamShare:
    """One stream's part of the budget, until it is closed."""

    def __init__(self, budget: SendBudget, peer: str) -> None:
        affordable = min(budget.free_bytes // _PIECES_LEFT, PIECE_BYTES >> budget.streams_by_peer[peer] // 2)
        self.piece_bytes: int = 1 << max(affordable, SMALLEST_PIECE_BYTES).bit_length() - 1
        """How much goes in one message: a power of two, as the size of checksummed chunks is."""
        self._budget, self._peer = budget, peer
        self._taken_bytes = _COPIES * self.piece_bytes if self.piece_bytes > SMALLEST_PIECE_BYTES else 0
        self._sent_bytes = 0
        self._is_proven = False
        budget.free_bytes -= self._taken_bytes
        budget.streams_by_peer[peer] += 1

    def note_sent(self, size_bytes: int) -> None:
        self._sent_bytes += size_bytes
        if self.piece_bytes < PIECE_BYTES and self._sent_bytes > _PROOF_BYTES and self._budget.proven_places:
            self._budget.proven_places -= 1
            self.piece_bytes, self._is_proven = PIECE_BYTES, True

    def close(self) -> None:
        self._budget.proven_places += self._is_proven
        self._budget.free_bytes += self._taken_bytes
        self._budget.streams_by_peer[self._peer] -= 1
        if not self._budget.streams_by_peer[self._peer]:
            del self._budget.streams_by_peer[self._peer]
