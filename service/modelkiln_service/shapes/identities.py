"""What the normal form of sizes does not show: that a size is a product, or that its floor divisions are related.

`H // 2 + (H + 1) // 2` is `H`, and so is `2 * (H // 2)` where H is even. A size in one symbol is decided from one
period, but a product such as a flattened image is multiplied out, and its period is that of all its symbols together.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import pairwise, takewhile

from modelkiln_service.shapes.domains import MAX_PERIOD, Domain, period_and_slope, slope
from modelkiln_service.shapes.sizes import (
    Atom,
    Monomial,
    Size,
    Symbolic,
    divide_exactly,
    evaluate,
    from_terms,
    product,
    symbol,
    symbols_in,
    terms_of,
)

_MOST_ATOMS = 12
_MOST_DEGREE = 8


def paired_by_symbol(left: Iterable[Size], right: Iterable[Size]) -> list[tuple[Size, Size]]:
    """For each symbol, its factor on either side, scaled to grow alike. Empty unless the products then agree."""
    ours, theirs = _factors_of_product(left), _factors_of_product(right)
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


def _factors_of_product(factors: Iterable[Size]) -> dict[str, Size] | None:
    """The constant is under the empty name. None if a factor cannot be parted into its symbols."""
    found: dict[str, Size] = {"": 1}
    for factor in factors:
        if (parts := factors_by_symbol(factor)) is None:
            return None
        for name, part in parts.items():
            found[name] = found.get(name, 1) * part
    return found


def factors_by_symbol(size: Size) -> dict[str, Size] | None:
    """Factors in one symbol each, and a constant under the empty name. None if the size is no such product."""
    factors: dict[str, Size] = {}
    rest: Size | None = size
    for name in sorted(symbols_in([size])):
        # The terms that are alike in the other symbols are a multiple of this symbol's factor.
        groups: defaultdict[Monomial, dict[Monomial, int]] = defaultdict(dict)
        for monomial, coefficient in terms_of(rest or 0).items():
            own = tuple(atom for atom in monomial if _size_of(atom).symbols == {name})
            groups[tuple(atom for atom in monomial if atom not in own)][own] = coefficient
        first = next(iter(groups.values()))
        scale = math.gcd(*first.values())
        factor = from_terms({monomial: coefficient // scale for monomial, coefficient in first.items()})
        factors[name] = factor if slope(factor) or (not slope(-factor) and next(iter(first.values())) > 0) else -factor
        rest = divide_exactly(rest or 0, factors[name])
        if rest is None or name in symbols_in([rest]):
            return None
    return {"": rest or 0, **factors}


@lru_cache(maxsize=1024)
def as_one_floor(size: Size) -> Size:
    """A size that rises once in each period, in its plainest form: `H + H % 2` is `2 * ((H + 1) // 2)`."""
    if isinstance(size, int) or len(size.symbols) > 1 or sum(map(bool, size.terms)) < 2:
        return size
    (name,), (period, _) = size.symbols, period_and_slope(size) or (0, 0)
    values = [evaluate(size, {name: point}) for point in range(period + 1)] if period <= MAX_PERIOD else []
    match [(point, after - before) for point, (before, after) in enumerate(pairwise(values), 1) if after != before]:
        case [(point, step)]:
            return step * ((symbol(name) + period - point) // period) + values[0]
    return size


def over_one_basis(sizes: Sequence[Size], domains: Mapping[str, Domain]) -> list[Size]:
    """The sizes times one positive number, without the atoms that are linear in other atoms of the same symbol."""
    by_symbol: defaultdict[str, list[Atom]] = defaultdict(list)
    monomials = [monomial for size in sizes for monomial in terms_of(size)]
    for atom in dict.fromkeys(atom for monomial in monomials for atom in monomial):
        if len(names := _size_of(atom).symbols) == 1 and period_and_slope(_size_of(atom)):
            by_symbol[min(names)].append(atom)
    values: dict[Atom, tuple[Size, int]] = {}
    for name, atoms in by_symbol.items():
        if 1 < len(atoms) <= _MOST_ATOMS:
            values |= _dependent(name, tuple(atoms), domains[name])
    if not values or max(map(len, monomials)) > _MOST_DEGREE:
        return list(sizes)

    def replaced(monomial: Monomial) -> tuple[Size, int]:
        parts = [values.get(atom) or (_size_of(atom), 1) for atom in monomial]
        return product(numerator for numerator, _ in parts), math.prod(denominator for _, denominator in parts)

    fractions = {monomial: replaced(monomial) for monomial in monomials}
    scale = math.lcm(*(denominator for _, denominator in fractions.values()))
    return [sum(c * (scale // fractions[m][1]) * fractions[m][0] for m, c in terms_of(size).items()) for size in sizes]


@lru_cache(maxsize=1024)
def _dependent(name: str, atoms: tuple[Atom, ...], domain: Domain) -> Mapping[Atom, tuple[Size, int]]:
    """Each as a numerator and a denominator, by Gaussian elimination on their values over one period.

    The slowest to grow are kept, since the others are usually whole multiples of them.
    """
    patterns = {atom: period_and_slope(_size_of(atom)) or (1, Fraction(0)) for atom in atoms}
    if (period := math.lcm(domain.modulus, *(each[0] for each in patterns.values()))) > MAX_PERIOD:
        return {}
    points = list(takewhile(lambda value: value <= domain.low + period, domain.upward_from(domain.low)))
    basis: list[tuple[int, list[int], Size]] = [(0, [1] * len(points), 1)]
    found = {}
    for atom in sorted(atoms, key=lambda atom: (patterns[atom][1], atom.text)):
        combination: Size = _size_of(atom)
        row = [evaluate(combination, {name: point}) for point in points]
        for pivot, other_row, other in basis:
            if theirs := row[pivot]:
                ours = other_row[pivot]
                row = [ours * value - theirs * other_value for value, other_value in zip(row, other_row, strict=True)]
                combination = ours * combination - theirs * other
        if any(row):
            basis.append((next(index for index, value in enumerate(row) if value), row, combination))
        else:
            terms = terms_of(combination)
            common = math.gcd(*terms.values()) * (1 if terms[(atom,)] > 0 else -1)
            numerator = from_terms({monomial: -c // common for monomial, c in terms.items() if monomial != (atom,)})
            found[atom] = numerator, terms[(atom,)] // common
    return found


def _size_of(atom: Atom) -> Symbolic:
    return Symbolic({(atom,): 1})
