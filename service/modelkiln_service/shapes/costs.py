"""Counts of multiply-accumulates, which are exact however long their formulas get.

A size has a limit on its length, since it is kept multiplied out. A cost is only reported, so past that limit it is
kept as a sum of products instead, and never makes a model invalid.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias, cast

from modelkiln_service.diagnostics import Problem
from modelkiln_service.shapes import sizes
from modelkiln_service.shapes.constraints import Constraints
from modelkiln_service.shapes.sizes import Size, from_terms, grouped, terms_of


@dataclass(frozen=True, slots=True, eq=False)
class Factored:
    """A sum of products that is too long to multiply out. Its text is a Python expression, as a size's is."""

    terms: Mapping[tuple[Size | Maximum, ...], int]

    def __str__(self) -> str:
        products = (factors if count == 1 else (count, *factors) for factors, count in self.terms.items())
        return " + ".join(" * ".join(map(_as_factor, factors)) for factors in products)


@dataclass(frozen=True, slots=True, eq=False)
class Maximum:
    left: Cost
    right: Cost


Cost: TypeAlias = Size | Factored


def product(factors: Iterable[Size]) -> Cost:
    factors = tuple(factors)
    try:
        return sizes.product(factors)
    except Problem:
        return Factored({factors: 1})


def add_up(counts: Mapping[Cost, int]) -> Cost:
    """The sum of costs, each taken so many times."""
    if Factored not in map(type, counts):
        with suppress(Problem):
            return sizes.add_up(cast("Mapping[Size, int]", counts))
    terms: Counter[tuple[Size | Maximum, ...]] = Counter()
    for cost, count in counts.items():
        for factors, coefficient in cost.terms.items() if isinstance(cost, Factored) else [((cost,), 1)]:
            terms[factors] += coefficient * count
    del terms[(0,)]
    return Factored(terms)


def add(left: Cost, right: Cost) -> Cost:
    return right if left == 0 else add_up(Counter([left, right]))


def maximum(left: Cost, right: Cost, constraints: Constraints) -> Cost:
    if not isinstance(left, Factored) and not isinstance(right, Factored):
        with suppress(Problem):
            return constraints.maximum(left, right)
    return Factored({(Maximum(left, right),): 1})


def rewrite(cost: Cost, change: Callable[[Size], Size], constraints: Constraints) -> Cost:
    """The cost with a substitution or simplification applied to its sizes."""
    if not isinstance(cost, Factored):
        try:
            return change(cost)
        except Problem:
            cost = Factored({tuple(from_terms({(atom,): 1}) for atom in m): c for m, c in terms_of(cost).items()})
    counts: Counter[Cost] = Counter()
    for factors, count in cost.terms.items():
        match factors:
            case (Maximum(left, right),):
                changed = maximum(rewrite(left, change, constraints), rewrite(right, change, constraints), constraints)
            case (int() | sizes.Symbolic() as size,) if len(terms_of(size)) > 1:
                changed = rewrite(size, change, constraints)
            case _:
                changed = product(change(size) for size in factors if not isinstance(size, Maximum))
        counts[changed] += count
    return add_up(counts)


def _as_factor(factor: Size | Maximum) -> str:
    return f"max({factor.left}, {factor.right})" if isinstance(factor, Maximum) else grouped(factor)
