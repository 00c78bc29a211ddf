"""Relations: the constraints that are neither a domain nor a definition, kept in order and indexed by symbol."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, KeysView, Mapping
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import TypeAlias

from modelkiln_service.shapes.domains import grows
from modelkiln_service.shapes.sizes import Symbolic, evaluate, from_terms
from modelkiln_service.shapes.trail import Attempt, Trail

Place: TypeAlias = tuple[int, ...]
"""A sort key. There is always room for another straight after it."""


@dataclass(frozen=True, slots=True)
class Relation:
    size: Symbolic
    exactly: bool
    """Whether the size is zero, rather than at least zero."""
    text: str = field(default="", compare=False)

    def holds_at(self, values: Mapping[str, int]) -> bool:
        """False if a symbol has no value."""
        if not values.keys() >= self.size.symbols:
            return False
        try:
            value = evaluate(self.size, values)
        except ZeroDivisionError:
            return False
        return value == 0 if self.exactly else value >= 0

    def __str__(self) -> str:
        left = from_terms({monomial: c for monomial, c in self.size.terms.items() if c > 0})
        if isinstance(left, int):
            return self.text or f"{left - self.size} {'==' if self.exactly else '<='} {left}"
        return self.text or f"{left} {'==' if self.exactly else '>='} {left - self.size}"


class Relations:
    """An ordered set. A *family* is one equation, or the inequalities that differ only in their constant."""

    def __init__(self, trail: Trail) -> None:
        self._trail = trail
        self._places: dict[Relation, Place] = {}
        self._by_place: dict[Place, Relation] = {}
        self._families: dict[Hashable, dict[Relation, None]] = {}
        self._strongest: dict[Hashable, Relation] = {}
        """Of each family. Once that is removed, the next is found when it is asked for."""
        self._by_symbol: dict[str, dict[Hashable, None]] = {}
        """The families on each symbol."""
        self._rising: dict[str, None] = {}
        """Symbols for which `let_rise` is known to be true."""
        self._stale: dict[str, None] = {}
        """Symbols of which more is known than when their relations were last rewritten."""
        self._queue: list[Place] = []
        """A heap of the relations that wait to be rewritten."""
        self._cursor: Place | None = None
        """During a rewrite, where the next relation goes."""
        self._clock = 0

    def __iter__(self) -> Iterator[Relation]:
        return map(self._by_place.__getitem__, sorted(self._by_place))

    def __contains__(self, relation: Relation) -> bool:
        """A rewrite sees only the relations before it."""
        place = self._places.get(relation)
        return place is not None and (self._cursor is None or place < self._cursor)

    @property
    def symbols(self) -> KeysView[str]:
        return self._by_symbol.keys()

    def add(self, relation: Relation) -> None:
        if relation in self:
            return
        if relation in self._places:
            self._remove(relation)
        self._clock += 1
        place = self._cursor or (self._clock,)
        self._cursor = self._cursor and (*place, -self._clock)
        trail, family = self._trail, _family(relation)
        trail.put(self._places, relation, place)
        trail.put(self._by_place, place, relation)
        if family not in self._families:
            trail.put(self._strongest, family, relation)
            for name in relation.size.symbols:
                trail.add_member(self._by_symbol, name, family)
                if name in self._rising and not _lets_rise(relation):
                    trail.remove(self._rising, name)
        elif _constant(relation) < _constant(self._strongest.get(family, relation)):
            trail.put(self._strongest, family, relation)
        trail.add_member(self._families, family, relation)

    def extend(self, relations: Iterable[Relation]) -> None:
        """Adds relations as they are. The next rewrite takes them all."""
        for relation in relations:
            self.add(relation)
        for name in self._by_symbol:
            self.mark_stale(name)

    def mark_stale(self, name: str) -> None:
        if name in self._by_symbol and name not in self._stale:
            self._trail.put(self._stale, name, None)
            if self._cursor:
                self._enqueue(name, self._cursor)

    def rewrite(self, require: Callable[[Relation], bool]) -> bool:
        """Takes out each relation on a stale symbol, in order. What `require` then adds takes its place.

        It stops at the first that is refused. A rewrite within another covers the relations before that one.
        """
        end, queue = self._cursor, self._queue
        for name in list(self._stale):
            self._trail.remove(self._stale, name)
            self._enqueue(name, ())
        try:
            while queue and (end is None or queue[0] < end):
                place = heappop(queue)
                is_repeated = queue and queue[0] == place
                if not is_repeated and (relation := self._by_place.get(place)):
                    self._remove(relation)
                    self._cursor = place
                    if not require(relation):
                        return False
            return True
        finally:
            self._cursor = end
            if end is None:
                queue.clear()

    def changed_in(self, attempt: Attempt) -> dict[Relation, None]:
        """The relations that an attempt added or removed."""
        return self._trail.written(self._places, attempt)

    def strongest_on(self, names: Iterable[str]) -> dict[Relation, None]:
        """The relations on these symbols, but for those that another of their family implies."""
        found: dict[Relation, None] = {}
        for name in sorted(names):
            strongest = map(self._strongest_of, self._by_symbol.get(name, ()))
            found.update(dict.fromkeys(sorted(strongest, key=self._places.__getitem__)))
        return found

    def connected(self, names: Iterable[str]) -> set[str]:
        """These symbols, and those that a chain of relations joins them to."""
        found, latest = set(names), set(names)
        while latest:
            latest = {name for relation in self.strongest_on(latest) for name in relation.size.symbols} - found
            found |= latest
        return found

    def let_rise(self, name: str) -> bool:
        """Whether a solution plainly stays one when this symbol is made larger."""
        if name not in self._rising and all(map(_lets_rise, self.strongest_on([name]))):
            self._trail.put(self._rising, name, None)
        return name in self._rising

    def _strongest_of(self, family: Hashable) -> Relation:
        if family not in self._strongest:
            self._trail.put(self._strongest, family, min(self._families[family], key=_constant))
        return self._strongest[family]

    def _enqueue(self, name: str, start: Place) -> None:
        for family in self._by_symbol.get(name, ()):
            for relation in self._families[family]:
                if (place := self._places[relation]) >= start:
                    heappush(self._queue, place)

    def _remove(self, relation: Relation) -> None:
        trail, family = self._trail, _family(relation)
        trail.remove(self._by_place, self._places[relation])
        trail.remove(self._places, relation)
        trail.remove_member(self._families, family, relation)
        if self._strongest.get(family) == relation:
            trail.remove(self._strongest, family)
        if family not in self._families:
            for name in relation.size.symbols:
                trail.remove_member(self._by_symbol, name, family)


def _lets_rise(relation: Relation) -> bool:
    return not relation.exactly and grows(relation.size)


def _family(relation: Relation) -> Hashable:
    size = relation.size
    return size if relation.exactly else frozenset(term for term in size.terms.items() if term[0])


def _constant(relation: Relation) -> int:
    return relation.size.terms.get((), 0)
