"""The analysis thread's multilevel feedback queue: which attempt runs next, and for how long.

A spec's cost is known only by trying it. So the waiting attempts share one short round, in which the cheap ones end
however many costly ones came first. One that was cut short by a crowd starts again later, with a longer time slice.
"""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import dataclass
from typing import Generic, TypeVar

SMALL_SECONDS = 0.05
"""An attempt that needs no more CPU time than this is never sent to a worker, where it could wait for costly ones."""

_ALONE_SECONDS = 0.4
_ROUND_SECONDS = 0.2
_SHORTEST_SLICES = (0.002, SMALL_SECONDS / 4, SMALL_SECONDS)
"""In seconds, by the number of retries."""

_RETRY_EVERY_SECONDS = 0.5


@dataclass(eq=False, kw_only=True)
class Queued:
    peer: str = ""
    retries: int = 0


Item = TypeVar("Item", bound=Queued)


class AttemptQueue(Generic[Item]):
    def __init__(self) -> None:
        self._levels = [_FairQueue[Item](seconds) for seconds in _SHORTEST_SLICES]
        self._counts: Counter[str] = Counter()
        self._retry_due = 0.0

    def __bool__(self) -> bool:
        return bool(self._counts)

    def add(self, item: Item) -> None:
        if not self:
            self._retry_due = time.monotonic() + _RETRY_EVERY_SECONDS
        self._level_of(item).items[item] = None
        self._counts[item.peer] += 1

    def discard(self, item: Item) -> None:
        if item in (items := self._level_of(item).items):
            del items[item]
            self._counts[item.peer] -= 1
            if not self._counts[item.peer]:
                del self._counts[item.peer]

    def pop(self) -> Item:
        """The next attempt. Fewer retries go first, but an endless stream of new attempts starves none."""
        queue, *later = (level for level in self._levels if level.items)
        if later and time.monotonic() >= self._retry_due:
            queue, self._retry_due = later[-1], time.monotonic() + _RETRY_EVERY_SECONDS
        self.discard(item := queue.choose(self._counts))
        return item

    def allowed_seconds(self, running: Item) -> float:
        """Its time slice, given who waits now: the round is split among the peers, then among each one's attempts."""
        if not self:
            return _ALONE_SECONDS
        peers = len(self._counts) + (running.peer not in self._counts)
        share = _ROUND_SECONDS / peers / (self._counts[running.peer] + 1)
        return max(share, self._level_of(running).shortest_seconds)

    def _level_of(self, item: Item) -> _FairQueue[Item]:
        return self._levels[min(item.retries, len(self._levels) - 1)]


class _FairQueue(Generic[Item]):
    def __init__(self, shortest_seconds: float) -> None:
        self.shortest_seconds = shortest_seconds
        self.items: dict[Item, None] = {}
        self._is_turn_of_oldest = False

    def choose(self, counts: Counter[str]) -> Item:
        """Alternates the oldest item, so that none starves, with the newest of the peers with the fewest waiting."""
        self._is_turn_of_oldest = not self._is_turn_of_oldest
        if self._is_turn_of_oldest:
            return next(iter(self.items))
        return min(reversed(self.items), key=lambda item: counts[item.peer])
