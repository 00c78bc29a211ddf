"""The constraint solver for a model's symbolic sizes.

A constraint that always holds is dropped, one that can hold is stored, and one that cannot is refused. It is stored in
the first form that fits: a narrower domain for one symbol, a definition of one symbol by the others (`Seq_2 == Seq`),
or a relation that is only checked for being satisfiable.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from functools import reduce
from itertools import chain, islice
from operator import and_

from modelkiln_service.shapes import sizes
from modelkiln_service.shapes.domains import Domain, bounds, narrow, next_multiples, slope
from modelkiln_service.shapes.facts import Relation, SizeFacts, extrema_of
from modelkiln_service.shapes.sizes import Atom, Size, Symbolic, from_terms, grouped, substitute, symbol, terms_of
from modelkiln_service.shapes.witness import Witness

_GUESSES_PER_SYMBOL = 40
_GUESSES_IN_ALL = 400
_FEW_RELATIONS = 8


class Constraints(SizeFacts):
    """`equal`, `at_least` and the like add a constraint and return True, or change nothing if it cannot hold."""

    def __init__(self) -> None:
        super().__init__()
        self._fresh: dict[object, Symbolic] = {}
        self._witness = Witness()
        self._defining: frozenset[str] = frozenset()
        """Every symbol that a definition mentions, and perhaps more."""

    def declare(self, name: str) -> Symbolic:
        self.domains.setdefault(name, Domain())
        return symbol(name)

    def fresh(self, stem: str, key: object) -> Symbolic:
        """A new symbol for a size that only the data decides. An equal key gives the same symbol again."""
        if key not in self._fresh:
            names = (f"{stem}_{n}" if n > 1 else stem for n in range(1, len(self.domains) + 2))
            self._fresh[key] = self.declare(next(name for name in names if name not in self.domains))
        return self._fresh[key]

    def equal(self, left: Size, right: Size) -> bool:
        if left == right:
            return True
        left, right = self.resolve(left), self.resolve(right)
        trial = self.copy()
        if not trial._require(left - right, exactly=True):
            return False
        # `H == (H + 1) // 2` holds where both sides are 1, which is a forgotten downsampling and not a constraint.
        if isinstance(left, Symbolic) and isinstance(right, Symbolic) and trial.bounds(left)[1] <= 1:
            return self.bounds(left)[1] <= 1 and self.bounds(right)[1] <= 1 and self._adopt(trial)
        return self._adopt(trial)

    def equal_products(self, left: Iterable[Size], right: Iterable[Size]) -> bool:
        """Like `equal`. Where it can, it adds one constraint a symbol, which is decided exactly and reads plainly.

        `H * W == 2 * (H // 2) * 2 * (W // 2)` needs both to be even, as neither factor can make up for the other.
        """
        left, right = list(map(self.resolve, left)), list(map(self.resolve, right))
        whole_left, whole_right = sizes.product(left), sizes.product(right)
        if whole_left == whole_right:
            return True
        pairs = _paired_by_symbol(left, right)
        if len(pairs) > 1 and all(self.always_at_least(one, 1) for one, _ in pairs):
            positive = all(self.always_at_least(other, 0) for _, other in pairs)
            if positive and any(all(self.always_at_least(*pair[::way]) for pair in pairs) for way in (1, -1)):
                trial = self.copy()
                return all(trial.equal(*pair) for pair in pairs) and self._adopt(trial)
        return self.equal(whole_left, whole_right)

    def at_least(self, size: Size, floor: Size) -> bool:
        if isinstance(size, int) and isinstance(floor, int):
            return size >= floor
        if self.always_at_least(size, floor):
            return True
        trial = self.copy()
        return trial._require(size - floor, exactly=False) and self._adopt(trial)

    def not_empty(self, size: Size) -> bool:
        """Like `at_least` with a floor of 1, for the size of an axis. It adds no relation that always holds."""
        return size > 0 if isinstance(size, int) else (not self.may_be_empty(size) or self.at_least(size, 1))

    def divisible(self, size: Size, divisor: Size) -> bool:
        size, divisor = self.resolve(size), self.resolve(divisor)
        if isinstance(divisor, int):
            if divisor == 0:
                return False
            if isinstance(size, int):
                return size % divisor == 0
            common = math.gcd(divisor, *terms_of(size).values())
            size, divisor = size // common, divisor // common
        trial = self.copy()
        text = f"{grouped(size)} % {grouped(divisor)} == 0"
        return trial._require(size % divisor, exactly=True, text=text) and self._adopt(trial)

    def example(self, near: Mapping[str, int] | None = None) -> dict[str, int]:
        """Values that meet every constraint: if possible distinct, and no smaller than `near`, or than 2."""
        # The others come last, or each dead end would be reached again for every guess at them.
        related = sizes.symbols_in(relation.size for relation in self._relations)
        names = sorted(self.domains, key=lambda name: name not in related)
        for floors in (near or {}, {}, dict.fromkeys(self.domains, 1)):
            if solved := self._search(names, floors, iter(range(_GUESSES_IN_ALL))):
                return {name: sizes.evaluate(solved.definitions[name], {}) for name in self.domains}
        # There are too many symbols for one search, though each constraint was solved as it came.
        values = {name: self._witness.values[name] if name in related else d.low for name, d in self.domains.items()}
        try:
            return {name: sizes.evaluate(self.resolve(symbol(name)), values) for name in self.domains}
        except ZeroDivisionError:
            raise ValueError(f"no sizes were found for which {' and '.join(self.describe())}") from None

    def copy(self) -> Constraints:
        twin = Constraints()
        twin.domains, twin.definitions = dict(self.domains), dict(self.definitions)
        twin.optional, twin._relations = self.optional, dict(self._relations)
        twin._witness, twin._defining = self._witness, self._defining
        return twin

    def _adopt(self, trial: Constraints) -> bool:
        if (witness := self._witness_for(trial)) is None:
            return False
        self.domains, self.definitions, self._relations = trial.domains, trial.definitions, trial._relations
        self._witness, self._defining = witness, trial._defining
        return True

    def _witness_for(self, trial: Constraints) -> Witness | None:
        """A solution of a trial that has added to these constraints. It keeps as much of the last one as it can."""
        if not trial._relations:
            return Witness()
        if len(trial.definitions) == len(self.definitions):
            added = list(islice(reversed(trial._relations), len(trial._relations) - len(self._relations)))
            witness = self._witness.with_relations(added)
        else:  # A definition rewrites the relations.
            added = list(trial._relations)
            witness = Witness().with_relations(added)
            witness = witness.with_values({n: v for n, v in self._witness.values.items() if n in witness.by_symbol})
        unmet = [relation for relation in added if not witness.meets(relation)]
        free = {name for relation in unmet for name in relation.size.symbols if name not in witness.values}
        if trial.domains != self.domains:
            known = witness.values
            changed = (name for name in known if trial.domains[name] is not self.domains.get(name))
            free.update(name for name in changed if known[name] not in trial.domains[name])
        if not unmet and not free:
            return witness
        values = next((found for found in trial._repairs(witness, unmet, free) if found is not None), None)
        return None if values is None else witness.with_values(values)

    def _repairs(self, witness: Witness, unmet: list[Relation], free: set[str]) -> Iterator[dict[str, int] | None]:
        """Ever wider searches: for the symbols that have no value, for all that are joined to them, and for all."""
        if all(not free.isdisjoint(relation.size.symbols) for relation in unmet):
            yield self._solve(free, witness.relations_on(free), known=witness.values)
        names = witness.connected(free | sizes.symbols_in(relation.size for relation in unmet))
        relations = witness.relations_on(names)
        if len(relations) > _FEW_RELATIONS and not any(relation.exactly for relation in relations):
            # Doubling leaves room, so that ever higher lower bounds seldom need a search.
            yield self._solve(names, relations, floors={name: 2 * witness.values.get(name, 1) for name in names})
        yield self._solve(names, relations)
        yield self._solve(witness.by_symbol, self._relations)

    def _solve(
        self,
        names: Container[str],
        relations: Mapping[Relation, None],
        *,
        known: Mapping[str, int] = {},
        floors: Mapping[str, int] | None = None,
    ) -> dict[str, int] | None:
        """Values for the named symbols. Any other that the relations mention keeps its known value."""
        part, order = Constraints(), list(filter(names.__contains__, self.domains))
        part.optional, part.domains = self.optional, {name: self.domains[name] for name in order}
        part.definitions = {name: known[name] for r in relations for name in r.size.symbols if name not in names}
        if not part.definitions:
            part._relations = dict(relations)
        elif not all(part._require(relation.size, exactly=relation.exactly) for relation in relations):
            return None
        solved = part._search(order, floors or dict.fromkeys(order, 1), iter(range(_GUESSES_IN_ALL)), distinct=False)
        return None if solved is None else {name: sizes.evaluate(solved.definitions[name], {}) for name in order}

    def _search(
        self, names: list[str], floors: Mapping[str, int], budget: Iterator[int], *, distinct: bool = True
    ) -> Constraints | None:
        """Backtracking search, a symbol at a time. Each guess narrows the others; a relation's last one is solved."""
        name = next((name for name in names if name not in self.definitions), None)
        if name is None:
            return self
        domain = self.domains[name]
        guesses = list(islice(domain.upward_from(floors.get(name, 2)), _GUESSES_PER_SYMBOL)) or [domain.high]
        if distinct:
            guesses.sort(key=lambda guess: guess in self.definitions.values())
        leaps = (leap for relation in self._relations for leap in next_multiples(relation.size, name, self.domains))
        for guess, _ in zip(chain(guesses, leaps), budget, strict=False):
            trial = self.copy()
            if trial._define(name, guess) and (solved := trial._search(names, floors, budget, distinct=distinct)):
                return solved
        return None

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
                self.domains[name] = domain
                return self._define(name, domain.low) if domain.low == domain.high else not domain.is_empty
        elif exactly:
            if size.terms.get((), 0) % math.gcd(*(c for monomial, c in size.terms.items() if monomial)):
                return False
            for name in filter(size.symbols.__contains__, reversed(self.domains)):
                if (sign := size.terms.get((Atom(name),))) in (1, -1):
                    value = symbol(name) - size * sign
                    if isinstance(value, int) or name not in value.symbols:
                        return self._define(name, value)
        if not exactly and (only := self._only_case(size)) is not None:
            return self._require(only, exactly=False)
        self._relations.setdefault(Relation(size, exactly, text))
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
        domain, relations = self.domains[name], self._relations
        if isinstance(value, int) and value not in domain:
            return False
        if name in self._defining:
            try:
                self.definitions = {other: substitute(size, {name: value}) for other, size in self.definitions.items()}
            except ZeroDivisionError:
                return False
        self.definitions[name] = value
        self._relations = {}
        required: list[tuple[Size, bool, str]] = [(r.size, r.exactly, r.text) for r in relations]
        if isinstance(value, Symbolic):
            self._defining |= value.symbols
            required += [(size, exactly, "") for size, exactly in domain.conditions(value)]
        return all(self._require(size, exactly=exactly, text=text) for size, exactly, text in required)


def _paired_by_symbol(left: Iterable[Size], right: Iterable[Size]) -> list[tuple[Size, Size]]:
    """For each symbol, its factor on either side, scaled to grow alike. Empty unless the products then agree."""
    ours, theirs = _factors_by_symbol(left), _factors_by_symbol(right)
    if ours is None or theirs is None or ours.keys() != theirs.keys():
        return []
    scale, other_scale = ours.pop(""), theirs.pop("")
    pairs = []
    for name, one in ours.items():
        rate, other_rate = slope(one), slope(theirs[name])
        if one == theirs[name]:
            pairs.append((one, one))
        elif rate and other_rate:
            ratio = rate / other_rate
            pairs.append((one * ratio.denominator, theirs[name] * ratio.numerator))
            scale, other_scale = scale * ratio.numerator, other_scale * ratio.denominator
        else:
            return []
    return pairs if scale == other_scale != 0 else []


def _factors_by_symbol(factors: Iterable[Size]) -> dict[str, Size] | None:
    """The constant is under the empty name. None if a factor cannot be parted into its symbols."""
    found: dict[str, Size] = {"": 1}
    for factor in factors:
        (monomial, coefficient), *others = terms_of(factor).items()
        for part in [factor] if others else [coefficient, *(from_terms({(atom,): 1}) for atom in monomial)]:
            name, *more = part.symbols if isinstance(part, Symbolic) else [""]
            if more:
                return None
            found[name] = found.get(name, 1) * part
    return found
