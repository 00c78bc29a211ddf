"""Sizes: integers, or polynomials over symbols and their floor divisions.

Every expression is kept in one normal form, so that `(H // 2) // 2` and `H // 4` are the same value. A size with no
symbol left in it is a plain `int`, and the usual operators work on both, so a shape rule is ordinary arithmetic.
`==` compares forms, and `<` does not exist: to compare or constrain sizes, use `Constraints`.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, reduce
from operator import and_, floordiv
from typing import Literal, NamedTuple, TypeAlias

from modelkiln_service.diagnostics import Code, Problem

MAX_EXPRESSION_CHARS = 4000


class Atom(NamedTuple):
    """A factor that cannot be multiplied out. Its text decides how it sorts."""

    text: str
    kind: Literal["symbol", "floor", "min", "max"] = "symbol"
    operands: tuple[Size, ...] = ()


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = Mapping[Monomial, int]


class Symbolic:
    """A size that depends on symbols. Build one from `symbol` and arithmetic."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash = hash(tuple(terms.items()))

    @cached_property
    def symbols(self) -> frozenset[str]:
        atoms = (atom for monomial in self.terms for atom in monomial)
        return frozenset().union(*(symbols_in(atom.operands) if atom.operands else [atom.text] for atom in atoms))

    def __repr__(self) -> str:
        return _format_terms(self.terms)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbolic) and self.terms == other.terms

    def __add__(self, other: Size) -> Size:
        if other == 0:
            return self
        total = dict(self.terms)
        for monomial, coefficient in terms_of(other).items():
            total[monomial] = total.get(monomial, 0) + coefficient
        return from_terms(total)

    __radd__ = __add__

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int):
            if other in (0, 1):
                return self if other else 0
            return Symbolic({m: c * other for m, c in self.terms.items()})  # Scaling keeps the normal form.
        total: dict[Monomial, int] = {}
        for left, left_coefficient in self.terms.items():
            for right, right_coefficient in other.terms.items():
                monomial = tuple(sorted(left + right))
                total[monomial] = total.get(monomial, 0) + left_coefficient * right_coefficient
        return from_terms(total)

    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self


Size: TypeAlias = int | Symbolic


def symbol(name: str) -> Symbolic:
    return _from_atom(Atom(name))


def product(sizes: Iterable[Size]) -> Size:
    fixed = 1
    varying: Size = 1
    for size in sizes:
        if isinstance(size, int):
            fixed *= size
        else:
            varying = size if isinstance(varying, int) else size * varying
    return varying * fixed


def add_up(counts: Mapping[Size, int]) -> Size:
    """The sum of sizes, each taken so many times. Unlike `sum`, it is normalised once."""
    terms: Counter[Monomial] = Counter()
    for size, count in counts.items():
        for monomial, coefficient in terms_of(size).items():
            terms[monomial] += coefficient * count
    return from_terms(terms)


def is_batch(size: Size) -> bool:
    """Whether it has a name that people give to the batch axis. That is a guess, so it may only lead to a warning."""
    return str(size).casefold() in ("b", "batch", "batch_size", "bs", "bsz")


def symbols_in(sizes: Iterable[Size]) -> frozenset[str]:
    return frozenset().union(*(size.symbols for size in sizes if isinstance(size, Symbolic)))


def minimum(left: Size, right: Size) -> Size:
    """Prefer `Constraints.minimum`, which drops an operand that cannot win."""
    return _extremum("min", left, right)


def maximum(left: Size, right: Size) -> Size:
    return _extremum("max", left, right)


OPERATIONS: Mapping[str, Callable[[Size, Size], Size]] = {
    "floor": lambda numerator, denominator: numerator // denominator,
    "min": minimum,
    "max": maximum,
}
_INTEGER_OPERATIONS: Mapping[str, Callable[[int, int], int]] = {"floor": floordiv, "min": min, "max": max}


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    if isinstance(size, int) or values.keys().isdisjoint(size.symbols):
        return size

    def replace(atom: Atom) -> Size:
        if atom.kind == "symbol":
            return values[atom.text] if atom.text in values else _from_atom(atom)
        left, right = atom.operands
        return OPERATIONS[atom.kind](substitute(left, values), substitute(right, values))

    return sum(coefficient * product(map(replace, monomial)) for monomial, coefficient in size.terms.items())


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    """The size at these values, which must cover its symbols."""
    if isinstance(size, Symbolic) and values.keys() >= size.symbols:
        return _value_at(size, values)
    result = substitute(size, values)
    if not isinstance(result, int):
        raise KeyError(min(result.symbols))
    return result


def _value_at(size: Size, values: Mapping[str, int]) -> int:
    """With integers alone, which is several times faster than `substitute`."""
    total = 0
    for monomial, term in terms_of(size).items():
        for atom in monomial:
            if atom.operands:
                left, right = atom.operands
                term *= _INTEGER_OPERATIONS[atom.kind](_value_at(left, values), _value_at(right, values))
            else:
                term *= values[atom.text]
        total += term
    return total


def linear_factor(size: Symbolic) -> int | None:
    """The 3 of `3 * T + 1`. None for a size that is not linear in one symbol."""
    first, *others = (atom for monomial in size.terms for atom in monomial)
    return None if others or first.operands else size.terms[(first,)]


def terms_of(size: Size) -> Terms:
    return size.terms if isinstance(size, Symbolic) else {(): size}


def from_terms(terms: Terms) -> Size:
    kept = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    return _normalised(kept) if any(kept) else kept.get((), 0)


def _normalised(terms: Terms) -> Symbolic:
    if len(terms) > 1:
        terms = dict(sorted(terms.items(), key=lambda term: (-len(term[0]), term[0])))
    if sum(len(atom.text) + 3 for monomial in terms for atom in monomial) > MAX_EXPRESSION_CHARS:
        message = f"gives a size whose formula is longer than {MAX_EXPRESSION_CHARS} characters"
        raise Problem(Code.LIMIT_EXCEEDED, message, hint="give some of the input's sizes as integers")
    return Symbolic(terms)


def divide_exactly(numerator: Size, denominator: Size) -> Size | None:
    """The polynomial quotient, if there is no remainder."""
    lead, lead_coefficient = next(iter(terms_of(denominator).items()))
    quotient: Size = 0
    while numerator != 0:
        monomial, coefficient = next(iter(terms_of(numerator).items()))
        if coefficient % lead_coefficient or Counter(lead) - Counter(monomial):
            return None
        step = from_terms({tuple((Counter(monomial) - Counter(lead)).elements()): coefficient // lead_coefficient})
        quotient, numerator = quotient + step, numerator - step * denominator
    return quotient


def cancel(numerator: Size, denominator: Size) -> tuple[Size, Size]:
    """The same fraction, without the factors that all of its terms have."""
    terms = [*terms_of(numerator).items(), *terms_of(denominator).items()]
    atoms = reduce(and_, (Counter(monomial) for monomial, _ in terms))
    scale = math.gcd(*(coefficient for _, coefficient in terms))
    numerator, denominator = (
        from_terms({tuple((Counter(m) - atoms).elements()): c // scale for m, c in terms_of(size).items()})
        for size in (numerator, denominator)
    )
    return numerator, denominator


def _floor_divide(numerator: Size, denominator: Size) -> Size:
    if isinstance(denominator, Symbolic):
        if (quotient := divide_exactly(numerator, denominator)) is not None:
            return quotient
        numerator, denominator = cancel(numerator, denominator)
        return _floor_atom(numerator, denominator) if isinstance(denominator, Symbolic) else numerator // denominator
    if denominator == 1:
        return numerator
    if denominator < 0:
        return -numerator // -denominator
    terms = terms_of(numerator)
    if any(parts := [c for monomial, c in terms.items() if monomial and c % denominator]) and max(parts) < 0:
        # So that `-H // 7` is in terms of `(H + 6) // 7`, as other ways to round up are, and not of `(6 * H) // 7`.
        return -((denominator - 1 - numerator) // denominator)
    whole = from_terms({monomial: coefficient // denominator for monomial, coefficient in terms.items()})
    rest = from_terms({monomial: coefficient % denominator for monomial, coefficient in terms.items()})
    if isinstance(rest, int):
        return whole
    common = math.gcd(denominator, *(coefficient for monomial, coefficient in rest.terms.items() if monomial))
    if common > 1:
        return whole + from_terms({m: c // common for m, c in rest.terms.items()}) // (denominator // common)
    for monomial, coefficient in rest.terms.items():
        if inner := _floor_by_integer(monomial, coefficient):
            others = rest - _from_atom(monomial[0])
            return whole + (inner[0] + others * inner[1]) // (inner[1] * denominator)
    return whole + _floor_atom(rest, denominator)


def _floor_by_integer(monomial: Monomial, coefficient: int) -> tuple[Size, int] | None:
    """The operands of a term that is just `numerator // integer`."""
    if coefficient == 1 and len(monomial) == 1 and monomial[0].kind == "floor":
        numerator, denominator = monomial[0].operands
        if isinstance(denominator, int):
            return numerator, denominator
    return None


def _floor_atom(numerator: Size, denominator: Size) -> Symbolic:
    return _from_atom(Atom(f"{grouped(numerator)} // {grouped(denominator)}", "floor", (numerator, denominator)))


def _extremum(kind: Literal["min", "max"], left: Size, right: Size) -> Size:
    gap = left - right
    if isinstance(gap, int):
        return left if (gap < 0) == (kind == "min") else right
    left, right = sorted((left, right), key=lambda size: (isinstance(size, int), str(size)))
    return _from_atom(Atom(f"{kind}({left}, {right})", kind, (left, right)))


def _from_atom(atom: Atom) -> Symbolic:
    return _normalised({(atom,): 1})


def grouped(size: Size) -> str:
    """The size as an operand of `//` or `%`."""
    text = str(size)
    return text if text.isidentifier() or text.isdigit() else f"({text})"


def _format_terms(terms: Terms) -> str:
    constant = terms.get((), 0)
    if len(terms) == 2 and constant < 0 and (floor := _floor_by_integer(*next(iter(terms.items())))):
        # A convolution's size reads better as `(H - 1) // 2` than as `(H + 1) // 2 - 1`.
        return f"{grouped(floor[0] + constant * floor[1])} // {floor[1]}"
    text = ""
    for monomial, coefficient in sorted(terms.items(), key=lambda term: term[1] < 0):
        bare = len(monomial) == 1 and (coefficient == 1 or (coefficient == -1 and bool(text)))
        factors = [atom.text if bare or atom.kind != "floor" else f"({atom.text})" for atom in monomial]
        if abs(coefficient) != 1 or not factors:
            factors.insert(0, str(abs(coefficient)))
        signs = (" + ", " - ") if text else ("", "-")
        text += signs[coefficient < 0] + " * ".join(factors)
    return text
