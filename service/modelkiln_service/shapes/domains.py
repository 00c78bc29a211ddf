"""The domain of one symbol, as an interval with a congruence, and how a constraint on that symbol narrows it.

Convolution, pooling and reshaping give sizes that are linear apart from floor divisions. Such a size grows by the same
step in every period, so looking at one period decides a constraint: `2 * (H // 2) == H` becomes `H % 2 == 0`.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

from modelkiln_service.shapes.sizes import Atom, Size, Symbolic, evaluate, from_terms, linear_factor

LARGEST = 2**62
"""Stands for "no upper bound": no axis of a real tensor is this long."""

MAX_PERIOD = 4096


@dataclass(frozen=True, slots=True)
class Domain:
    """The integers from `low` to `high` whose remainder by `modulus` is one of `residues`. Both ends are members."""

    low: int = 1
    high: int = LARGEST
    modulus: int = 1
    residues: frozenset[int] = frozenset([0])

    @property
    def is_empty(self) -> bool:
        return self.low > self.high

    def __contains__(self, value: int) -> bool:
        return self.low <= value <= self.high and value % self.modulus in self.residues

    def upward_from(self, start: int) -> Iterator[int]:
        start = max(start, self.low)
        offsets = sorted((residue - start) % self.modulus for residue in self.residues)
        periods = range(start, self.high + 1, self.modulus)
        return (first + offset for first in periods for offset in offsets if first + offset <= self.high)

    def conditions(self, size: Size) -> Iterator[tuple[Size, bool]]:
        """What it takes for `size` to be a member: sizes that must be zero (True) or at least zero (False)."""
        yield size - self.low, False
        if self.high <= LARGEST - self.modulus:
            yield self.high - size, False
        residues = sorted(self.residues)
        following = [*residues[1:], residues[0] + self.modulus]
        gaps = (((one + 1) % self.modulus, other - one - 1) for one, other in zip(residues, following, strict=True))
        for first, gap in sorted(gaps):
            if gap:
                yield (size - first) % self.modulus - gap, False

    def describe(self, name: str) -> Iterator[str]:
        """Python expressions that together say the same."""
        if self.low == self.high:
            yield f"{name} == {self.low}"
            return
        if self.low > min(residue or self.modulus for residue in self.residues):
            yield f"{name} >= {self.low}"
        if self.high <= LARGEST - self.modulus:
            yield f"{name} <= {self.high}"
        if self.modulus > 1:
            first, *others = residues = sorted(self.residues)
            if not others:
                yield f"{name} % {self.modulus} == {first}"
            elif residues[-1] == len(residues) - 1:
                yield f"{name} % {self.modulus} < {len(residues)}"
            else:
                yield f"{name} % {self.modulus} in {tuple(residues)}"


EMPTY = Domain(1, 0)


@lru_cache(maxsize=4096)
def narrow(domain: Domain, size: Symbolic, *, exactly: bool) -> Domain | None:
    """The part of `domain` where a size in one symbol is zero (or, if not `exactly`, at least zero).

    None means that no Domain says it exactly.
    """
    (name,) = size.symbols
    if grows(size):
        values = range(domain.low, domain.high + 1)
        start = _first_reaching(size, 0, values)
        stop = _first_reaching(size, 1, values) if exactly else len(values)
        return _normalised(domain.low + start, domain.low + stop - 1, domain.modulus, domain.residues)
    pattern = period_and_slope(size)
    if pattern is None or (period := math.lcm(pattern[0], domain.modulus)) > MAX_PERIOD:
        return None
    step = int(pattern[1] * period)
    spans: list[tuple[int, int]] = []
    root, stride = _only_roots(size) if exactly and step == 0 else (0, 1)
    for first in range(domain.low + (root - domain.low) % stride, domain.low + period, stride):
        if first in domain:
            periods = _periods_meeting(evaluate(size, {name: first}), step, (domain.high - first) // period, exactly)
            if periods:
                spans.append((first + periods[0] * period, first + periods[-1] * period))
    if not spans:
        return EMPTY
    low, high = min(span[0] for span in spans), max(span[1] for span in spans)
    if any(first - period >= low or last + period <= high for first, last in spans):
        return None
    return _normalised(low, high, period, frozenset(first % period for first, _ in spans))


def next_multiples(size: Symbolic, name: str, domains: Mapping[str, Domain]) -> Iterator[int]:
    """Values of a symbol at which a division within the size may next come out even, the other symbols being least.

    Counting upward would not reach the T for which `T % 16000 == 0`.
    """
    least = {other: domains[other].low for other in size.symbols}
    values = range(domains[name].low, domains[name].high + 1)
    for atom in (atom for monomial in size.terms for atom in monomial):
        match atom:
            case Atom(kind="floor", operands=(Symbolic() as numerator, int(divisor))) if name in numerator.symbols:
                factors = (from_terms({(factor,): 1}) for monomial in numerator.terms for factor in monomial)
                for part in (numerator, *factors):
                    with suppress(ZeroDivisionError):
                        goal = (evaluate(part, least) // divisor + 1) * divisor
                        index = bisect_left(values, goal, key=lambda value: evaluate(part, least | {name: value}))
                        yield from values[index : index + 1]


def _first_reaching(size: Symbolic, goal: int, values: range) -> int:
    """The index of the first value at which a growing size in one symbol is at least `goal`."""
    (name,) = size.symbols
    if factor := linear_factor(size):
        least = -((size.terms.get((), 0) - goal) // factor)
        return min(max(least - values.start, 0), len(values))
    return bisect_left(values, goal, key=lambda value: evaluate(size, {name: value}))


def _only_roots(size: Symbolic) -> tuple[int, int]:
    """A residue and a modulus that every zero of a periodic size has, so that `T % 4000` is not tried 4000 times."""
    match [(monomial[0], c) for monomial, c in size.terms.items() if monomial and monomial[0].operands]:
        case [(Atom(operands=(Symbolic() as numerator, int(divisor))), scale)]:
            if (factor := linear_factor(numerator)) and math.gcd(factor, divisor) == 1:
                # At a zero, `factor * symbol` and `goal` differ by the divisor times the quotient.
                goal = divisor * size.terms.get((), 0) // scale
                return goal * pow(factor, -1, divisor), divisor
    return 0, 1


def _periods_meeting(start: int, step: int, most: int, exactly: bool) -> range:
    """The k from 0 to `most` for which `start + step * k` is zero (or, if not `exactly`, at least zero)."""
    if step == 0:
        return range(most + 1 if start == 0 or (start > 0 and not exactly) else 0)
    if exactly:
        first = last = -start // step
        if start % step:
            return range(0)
    else:
        first, last = (-(start // step), most) if step > 0 else (0, start // -step)
    return range(max(first, 0), min(last, most) + 1)


def _normalised(low: int, high: int, modulus: int, residues: frozenset[int]) -> Domain:
    """The same set, with its ends on members and its smallest modulus."""
    low += min((residue - low) % modulus for residue in residues)
    high -= min((high - residue) % modulus for residue in residues)
    if low > high:
        return EMPTY
    if len(residues) == 1 and low < high:
        return Domain(low, high, modulus, residues)
    sample = {value: value % modulus in residues for value in range(low, min(high, low + modulus - 1) + 1)}
    for divisor in range(1, modulus):
        if modulus % divisor == 0:
            reduced = frozenset(value % divisor for value, member in sample.items() if member)
            if all((value % divisor in reduced) == member for value, member in sample.items()):
                return _normalised(low, LARGEST if high > LARGEST - modulus else high, divisor, reduced)
    return Domain(low, high, modulus, residues)


def grows(size: Size) -> bool:
    """Whether the size plainly never falls as a symbol rises."""
    if isinstance(size, int):
        return True
    return all(
        coefficient > 0 and all(atom.kind == "symbol" or _is_growing_floor(atom) for atom in monomial)
        for monomial, coefficient in size.terms.items()
        if monomial
    )


def _is_growing_floor(atom: Atom) -> bool:
    return atom.kind == "floor" and isinstance(atom.operands[1], int) and grows(atom.operands[0])


def slope(size: Size) -> Fraction | None:
    """How fast a size in one symbol grows in the long run, if it grows steadily."""
    pattern = period_and_slope(size)
    return pattern[1] if pattern and pattern[1] > 0 else None


def period_and_slope(size: Size) -> tuple[int, Fraction] | None:
    """A period after which the size repeats its pattern, and its mean slope."""
    period, slope = 1, Fraction(0)
    for monomial, coefficient in () if isinstance(size, int) else size.terms.items():
        match monomial:
            case ():
                pass
            case (Atom(kind="symbol"),):
                slope += coefficient
            case (Atom(kind="floor", operands=(numerator, int(denominator))),) if inner := period_and_slope(numerator):
                period = math.lcm(period, inner[0] * (inner[0] * inner[1] / denominator).denominator)
                slope += coefficient * inner[1] / denominator
            case _:
                return None
    return period, slope


def bounds(size: Size, domains: Mapping[str, Domain]) -> tuple[int, int]:
    """A range that holds every value of the size, and perhaps more."""
    if isinstance(size, int):
        return size, size
    low = high = 0
    for monomial, coefficient in size.terms.items():
        term = (coefficient, coefficient)
        for atom in monomial:
            corners = [end * other for end in _atom_bounds(atom, domains) for other in term]
            term = (min(corners), max(corners))
        low, high = low + term[0], high + term[1]
    return low, high


def _atom_bounds(atom: Atom, domains: Mapping[str, Domain]) -> tuple[int, int]:
    if atom.kind == "symbol":
        return domains[atom.text].low, domains[atom.text].high
    left, right = (bounds(operand, domains) for operand in atom.operands)
    if atom.kind != "floor":
        pick = min if atom.kind == "min" else max
        return pick(left[0], right[0]), pick(left[1], right[1])
    if right[0] < 1:
        largest = max(map(abs, left))
        return -largest, largest
    corners = [numerator // denominator for numerator in left for denominator in right]
    return min(corners), max(corners)
