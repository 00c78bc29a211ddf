"""An undo log for dicts, so that trying a constraint costs what it changes and not a copy of all the others."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")

_ABSENT = object()


@dataclass(slots=True)
class Attempt:
    start: int
    is_kept: bool = False


class Trail:
    """Writes to dicts, and records the old values while an attempt is open. A dict's order is not restored."""

    def __init__(self) -> None:
        self._log: list[tuple[dict[Any, Any], Any, Any]] = []
        self._depth = 0

    @contextmanager
    def attempt(self) -> Iterator[Attempt]:
        """Undoes the writes within it, unless `is_kept` is set. Attempts nest."""
        attempt = Attempt(len(self._log))
        self._depth += 1
        try:
            yield attempt
        finally:
            self._depth -= 1
            while not attempt.is_kept and len(self._log) > attempt.start:
                table, key, old = self._log.pop()
                if old is _ABSENT:
                    table.pop(key, None)
                else:
                    table[key] = old
            if not self._depth:
                self._log.clear()

    def put(self, table: dict[K, V], key: K, value: V) -> None:
        if self._depth:
            self._log.append((table, key, table.get(key, _ABSENT)))
        table[key] = value

    def remove(self, table: dict[K, V], key: K) -> None:
        """Does nothing if the key is absent."""
        if (old := table.pop(key, _ABSENT)) is not _ABSENT and self._depth:
            self._log.append((table, key, old))

    def add_member(self, groups: dict[K, dict[V, None]], key: K, member: V) -> None:
        if key not in groups:
            self.put(groups, key, {})
        self.put(groups[key], member, None)

    def remove_member(self, groups: dict[K, dict[V, None]], key: K, member: V) -> None:
        """A group goes with its last member."""
        self.remove(groups[key], member)
        if not groups[key]:
            self.remove(groups, key)

    def written(self, table: dict[K, V], attempt: Attempt) -> dict[K, None]:
        """The keys that the attempt has put or removed."""
        return {key: None for each, key, _ in self._log[attempt.start :] if each is table}
