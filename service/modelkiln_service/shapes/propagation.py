"""Constraint propagation, and the backtracking search that is built on it.

A constraint is stored in the first form that fits: a narrower domain for one symbol, a definition of one symbol by the
others (`Seq_2 == Seq`), or a relation that is only checked for being satisfiable.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from itertools import islice
from operator import and_

from modelkiln_service.shapes import sizes
from modelkiln_service.shapes.budget import SearchBudget
from modelkiln_service.shapes.domains import bounds, narrow, next_multiples
from modelkiln_service.shapes.facts import SizeFacts, extrema_of
from modelkiln_service.shapes.identities import over_one_basis
from modelkiln_service.shapes.relations import Relation
from modelkiln_service.shapes.sizes import Atom, Size, Symbolic, from_terms, symbol

_GUESSES_PER_SYMBOL = 40


class Propagator(SizeFacts):
    """A method that gives False has found a contradiction, and leaves its changes for the caller to undo."""

    def __init__(self) -> None:
        super().__init__()
        self.budget = SearchBudget()
        self._ranks: dict[str, int] = {}
        """Each symbol's place in `domains`."""
        self._kept: frozenset[str] = frozenset()
        """The symbols that an equation defines last."""

    def _require(self, size: Size, *, exactly: bool, text: str = "") -> bool:
        try:
            resolved = self.resolve(size)
        except ZeroDivisionError:
            return False
        text = text if resolved == size else ""
        size = self._without_common_factors(resolved) if exactly else resolved
        low, high = bounds(size, self.domains)
        if high < 0 or (exactly and low > 0):
            return False
        if isinstance(size, int) or (low >= 0 and not exactly and not self._rests_on_optional(size)):
            return True
        if exactly and any(extrema_of(size)) and all(self._is_never_negative(s) for s in (size, -size)):
            return True
        if exactly and (winner := self._winner(size)):
            return self._require(winner[0], exactly=True) and self._require(winner[1], exactly=False)
        if len(size.symbols) == 1:
            (name,) = size.symbols
            if (domain := narrow(self.domains[name], size, exactly=exactly)) is not None:
                if domain != self.domains[name]:
                    self._trail.put(self.domains, name, domain)
                    self._relations.mark_stale(name)
                return self._define(name, domain.low) if domain.low == domain.high else not domain.is_empty
        elif exactly:
            if over_one_basis([size], self.domains) == [0]:
                return True
            if size.terms.get((), 0) % math.gcd(*(c for monomial, c in size.terms.items() if monomial)):
                return False
            for name in sorted(size.symbols, key=lambda name: (name in self._kept, -self._ranks[name])):
                if (sign := size.terms.get((Atom(name),))) in (1, -1):
                    value = symbol(name) - size * sign
                    if isinstance(value, int) or name not in value.symbols:
                        return self._define(name, value)
        if not exactly and (only := self._only_case(size)) is not None:
            return self._require(only, exactly=False)
        self._relations.add(Relation(size, exactly, text))
        return True

    def _winner(self, difference: Symbolic) -> tuple[Size, Size] | None:
        """If only one operand of a `min` or `max` need be tried: what must then be zero, and what at least zero.

        `T - min(T, 128)` is zero just where `128 - T` is at least zero.
        """
        for atom, coefficient in extrema_of(difference):
            if abs(coefficient) == 1:
                value = from_terms({(atom,): 1}) - difference * coefficient
                for winner, loser in (atom.operands, atom.operands[::-1]):
                    margin = loser - value if atom.kind == "min" else value - loser
                    if winner == value or bounds(margin, self.domains)[0] > 0:
                        return winner - value, margin
        return None

    def _only_case(self, gap: Symbolic) -> Size | None:
        """`max(T - 2, 0) - 1` is at least zero just where `T - 3` is, since the other operand never does."""
        for atom, coefficient in extrema_of(gap):
            if (atom.kind == "max") == (coefficient > 0):
                rest = gap - from_terms({(atom,): coefficient})
                cases = [rest + coefficient * operand for operand in atom.operands]
                if len(possible := [case for case in cases if bounds(case, self.domains)[1] >= 0]) == 1:
                    return possible[0]
        return None

    def _without_common_factors(self, size: Size) -> Size:
        """`8 * B * T - 64 * B` is zero just where `T - 8` is."""
        if isinstance(size, int):
            return size
        shared = reduce(and_, (Counter(monomial) for monomial in size.terms))
        nonzero = Counter({a: n for a, n in shared.items() if bounds(from_terms({(a,): 1}), self.domains)[0] >= 1})
        scale = math.gcd(*size.terms.values()) * (1 if next(iter(size.terms.values())) > 0 else -1)
        return from_terms({tuple((Counter(m) - nonzero).elements()): c // scale for m, c in size.terms.items()})

    def _define(self, name: str, value: Size) -> bool:
        """Replaces a symbol everywhere, and moves its constraints to its value."""
        domain = self.domains[name]
        if isinstance(value, int) and value not in domain:
            return False
        try:
            self._definitions.add(name, value)
        except ZeroDivisionError:
            return False
        self._relations.mark_stale(name)
        conditions = list(domain.conditions(value)) if isinstance(value, Symbolic) else []
        return self._relations.rewrite(self._require_again) and all(
            self._require(size, exactly=exactly) for size, exactly in conditions
        )

    def _require_again(self, relation: Relation) -> bool:
        self.budget.spend()
        return self._require(relation.size, exactly=relation.exactly, text=relation.text)

    def _search(
        self, names: list[str], floors: Mapping[str, int], guesses_left: Iterator[int], *, distinct: bool = True
    ) -> bool:
        """Backtracking search, which leaves the symbols defined if it succeeds. Each guess narrows the others."""
        name = next((name for name in names if name not in self.definitions), None)
        if name is None:
            return True
        for guess, _ in zip(self._guesses(name, floors.get(name, 2), distinct=distinct), guesses_left, strict=False):
            self.budget.spend()
            with self._trail.attempt() as attempt:
                if self._define(name, guess) and self._search(names, floors, guesses_left, distinct=distinct):
                    attempt.is_kept = True
                    return True
        return False

    def _guesses(self, name: str, floor: int, *, distinct: bool) -> Iterator[int]:
        domain = self.domains[name]
        guesses = list(islice(domain.upward_from(floor), _GUESSES_PER_SYMBOL)) or [domain.high]
        if distinct:
            guesses.sort(key=lambda guess: guess in self.definitions.values())
        yield from guesses
        for relation in self._relations:
            yield from next_multiples(relation.size, name, self.domains)

    def _values_of(self, names: Iterable[str]) -> dict[str, int]:
        return {name: sizes.evaluate(self.definitions[name], {}) for name in names}
