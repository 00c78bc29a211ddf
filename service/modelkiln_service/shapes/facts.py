"""Read-only queries on symbolic sizes: bounds, comparison and simplification under the constraints so far."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from modelkiln_service.shapes import sizes
from modelkiln_service.shapes.conditions import Tree
from modelkiln_service.shapes.definitions import Definitions
from modelkiln_service.shapes.domains import Domain, bounds, narrow
from modelkiln_service.shapes.identities import factors_by_symbol
from modelkiln_service.shapes.relations import Relation, Relations
from modelkiln_service.shapes.sizes import Atom, Size, Symbolic, from_terms, substitute, symbol
from modelkiln_service.shapes.trail import Trail

_CASES_DEEP = 3
"""How many `min` and `max` of one size are taken case by case: each doubles the work."""


class SizeFacts:
    """What is known of a model's symbols. Only its subclasses, `Propagator` and `Constraints`, add to that."""

    def __init__(self) -> None:
        self.domains: dict[str, Domain] = {}
        """Every symbol, in the order declared."""
        self._trail = Trail()
        self._definitions = Definitions(self._trail)
        self.definitions: Mapping[str, Size] = self._definitions.values
        """Symbols whose value follows from the others. Use `resolve` to read one that is not an integer."""
        self.optional: frozenset[str] = frozenset()
        """Symbols that only optional inputs have. Where such an input is not passed, they count as 0."""
        self._relations = Relations(self._trail)
        self.conditions: tuple[Tree, ...] = ()
        """What else must hold, in forms that the solver cannot reason with. Only examples and `fix` heed them."""

    def always_at_least(self, size: Size, floor: Size) -> bool:
        """Whether it is known to hold already."""
        gap = self.resolve(size - floor)
        return self._is_never_negative(gap) and not self._rests_on_optional(gap)

    def may_be_empty(self, size: Size) -> bool:
        """Whether an axis of this size is seen to be empty for some sizes, as after `x[:, 1:]`.

        Bounds on a size of several symbols are loose, so such a size is tried with each symbol least, or large.
        """
        size = self.resolve(size)
        if isinstance(size, int) or len(size.symbols) == 1:
            return not self.always_at_least(size, 1)
        least = {name: self.domains[name].low for name in size.symbols}
        trials = [least, *(least | {name: self.domains[name].high} for name in least)]
        with suppress(ZeroDivisionError):
            return any(sizes.evaluate(size, values) < 1 for values in trials)
        return True

    def vanishes(self, size: Size) -> bool:
        """Whether it is 0 where no optional input is passed."""
        with suppress(ZeroDivisionError):
            return substitute(self.resolve(size), dict.fromkeys(self.optional, 0)) == 0
        return False

    def _rests_on_optional(self, gap: Size) -> bool:
        """`P + T >= 2` holds where both are sizes, but not where P counts as 0 because its input is not passed."""
        if not self.optional or isinstance(gap, int) or self.optional.isdisjoint(gap.symbols):
            return False
        try:
            bare = substitute(gap, dict.fromkeys(self.optional, 0))
        except ZeroDivisionError:
            return False
        # What cannot hold without the input is asked only where the input is known to be there.
        can_hold = isinstance(bare, Symbolic) and bounds(bare, self.domains)[1] >= 0
        return can_hold and not self._is_never_negative(bare)

    def _is_never_negative(self, gap: Size, depth: int = _CASES_DEEP) -> bool:
        if isinstance(gap, int):
            return gap >= 0
        if bounds(gap, self.domains)[0] >= 0 or Relation(gap, exactly=False) in self._relations:
            return True
        if depth and (extrema := list(extrema_of(gap))):
            # Where every case must hold goes first, as each may then choose its own case of the others.
            atom, coefficient = max(extrema, key=lambda term: (term[0].kind == "min") == (term[1] > 0))
            rest = gap - from_terms({(atom,): coefficient})
            cases = (self._is_never_negative(rest + coefficient * operand, depth - 1) for operand in atom.operands)
            return all(cases) if (atom.kind == "min") == (coefficient > 0) else any(cases)
        if len(gap.symbols) > 1:
            return any(self._factors_reach(gap + least, least) for least in (0, 1))
        domain = self.domains[min(gap.symbols)]
        return narrow(domain, gap, exactly=False) == domain

    def _factors_reach(self, size: Size, least: int) -> bool:
        """Whether it is a product of sizes in one symbol each, none of them below `least`."""
        factors = factors_by_symbol(size)
        return factors is not None and all(self._is_never_negative(factor - least) for factor in factors.values())

    def minimum(self, left: Size, right: Size) -> Size:
        if self.always_at_least(right, left):
            return left
        return right if self.always_at_least(left, right) else sizes.minimum(left, right)

    def maximum(self, left: Size, right: Size) -> Size:
        if self.always_at_least(left, right):
            return left
        return right if self.always_at_least(right, left) else sizes.maximum(left, right)

    def bounds(self, size: Size) -> tuple[int, int]:
        return (size, size) if isinstance(size, int) else bounds(self.resolve(size), self.domains)

    def resolve(self, size: Size) -> Size:
        """The size without the symbols that have definitions."""
        return self._definitions.resolve(size) if self.definitions else size

    def simplify(self, size: Size) -> Size:
        """The plainest equal size: where `H % 16 == 0`, `16 * (H // 16)` is `H`."""
        size = self.resolve(size)
        if isinstance(size, int) or all(atom.kind == "symbol" for monomial in size.terms for atom in monomial):
            return size
        total: Size = 0
        for monomial, coefficient in size.terms.items():
            factors: list[Size] = []
            for atom in monomial:
                factor, divisor = self._simplify_atom(atom)
                common = math.gcd(coefficient, divisor)
                coefficient //= common
                factors.append(factor // (divisor // common))
            total = total + coefficient * sizes.product(factors)
        return total

    def _simplify_atom(self, atom: Atom) -> tuple[Size, int]:
        """The atom as a numerator, and a divisor that goes into it evenly."""
        whole = from_terms({(atom,): 1})
        if atom.kind == "symbol":
            return whole, 1
        left, right = atom.operands
        if atom.kind != "floor":
            return (self.minimum if atom.kind == "min" else self.maximum)(left, right), 1
        assert isinstance(whole, Symbolic)
        low, high = bounds(whole, self.domains)
        if low == high:
            return low, 1
        if isinstance(left, Symbolic) and isinstance(right, int):
            domains = {name: self.domains[name] for name in left.symbols}
            known = all(d.modulus % right == 0 and len(d.residues) == 1 for d in domains.values())
            if known and all(a.kind == "symbol" for monomial in left.terms for a in monomial):
                return left - sizes.evaluate(left, {name: d.low for name, d in domains.items()}) % right, right
        return whole, 1

    def describe(self) -> list[str]:
        """Python expressions, all of which must hold."""
        return [*self.describe_solved(), *map(str, self.conditions)]

    def describe_on(self, names: Iterable[str]) -> list[str]:
        """Describes the constraints that mention one of these symbols."""
        wanted = set(names)
        return [line for line in self.describe() if not wanted.isdisjoint(re.findall(r"\w+", line))]

    def describe_solved(self) -> list[str]:
        """Without the `conditions`."""
        lines: list[str] = []
        for name, domain in self.domains.items():
            lines += [f"{name} == {self.resolve(symbol(name))}"] if name in self.definitions else domain.describe(name)
        return lines + [str(relation) for relation in self._relations]


def extrema_of(size: Symbolic) -> Iterator[tuple[Atom, int]]:
    """The terms that are a multiple of one `min` or `max`."""
    return ((m[0], c) for m, c in size.terms.items() if len(m) == 1 and m[0].kind in ("min", "max"))
