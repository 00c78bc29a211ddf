"""Conditions as constraints: those that the solver can hold are added to it, and the rest are met by a search.

The search is depth-first. It takes a solution of the constraints, finds a condition that this breaks, and tries each
way to mend that: a side of an `or` or of a `!=`, or, where floats are compared, a value for one symbol.
"""

from __future__ import annotations

import operator
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice, pairwise
from typing import Protocol, Self

from modelkiln_service.shapes import conditions
from modelkiln_service.shapes.conditions import Operation, Operator, Tree, as_size, holds, parts_of, symbols_of
from modelkiln_service.shapes.domains import Domain
from modelkiln_service.shapes.sizes import Size, symbol

_MOST_CASES = 300
_SCANNED = 256
_VALUES_PER_SYMBOL = 6
# `left OP right` holds where `sign * (left - right)` is at least the bound.
_BOUNDS: Mapping[Operator, tuple[int, int]] = {
    operator.lt: (-1, 1),
    operator.le: (-1, 0),
    operator.gt: (1, 1),
    operator.ge: (1, 0),
}


class Solver(Protocol):
    """What is needed of `Constraints`, which imports this module."""

    domains: dict[str, Domain]
    optional: frozenset[str]

    def declare(self, name: str) -> Size: ...
    def equal(self, left: Size, right: Size) -> bool: ...
    def at_least(self, size: Size, floor: Size) -> bool: ...
    def divisible(self, size: Size, divisor: Size) -> bool: ...
    def always_at_least(self, size: Size, floor: Size) -> bool: ...
    def solution(self, near: Mapping[str, int]) -> dict[str, int]: ...
    def copy(self) -> Self: ...


def impose(solver: Solver, condition: Tree) -> bool | None:
    """Adds a comparison, and says whether it can hold. None means that the solver has no way to hold it."""
    if not isinstance(condition, Operation):
        return bool(condition)
    if (gap := _gap(condition)) is None or not all(_is_safe(solver, part) for part in conditions.walk(condition)):
        return None
    if condition.operator is operator.ne:
        signs = (sign for sign in (1, -1) if solver.always_at_least(gap * sign, 0))
        return next((solver.at_least(gap * sign, 1) for sign in signs), None)
    if condition.operator is not operator.eq:
        sign, bound = _BOUNDS[condition.operator]
        return solver.at_least(gap * sign, bound)
    match condition.operands:
        case Operation(operator.mod, (whole, part)), 0:
            size, divisor = as_size(whole), as_size(part)
            assert size is not None and divisor is not None
            return solver.divisible(size, divisor)
    return solver.equal(gap, 0)


def search(solver: Solver, wanted: Sequence[Tree], near: Mapping[str, int]) -> dict[str, int] | None:
    """Values that meet the constraints and the conditions: if possible no smaller than `near`, or else than 2."""
    names = symbols_of(*wanted)
    for floors in ({name: near.get(name, 2) for name in names}, dict.fromkeys(names, 2), {}):
        part = solver.copy()
        for name, floor in floors.items():
            part.at_least(symbol(name), floor)
        if found := _search(part, wanted, near if floors else {}):
            return found
    return None


def can_hold(solver: Solver, *wanted: Tree) -> bool:
    """Whether `search` finds values, with less work."""
    return _search(solver, wanted, {}) is not None


def where_passed(condition: Tree, solver: Solver) -> Tree:
    """A size of an optional input that is not passed counts as 0. What cannot hold then is not asked then."""
    for name in filter(solver.optional.__contains__, symbols_of(condition)):
        bare, general = conditions.given(condition, {name: 0}), type(solver)()
        for other in symbols_of(bare):
            general.declare(other)
        if bare is False or (isinstance(bare, Operation) and not can_hold(general, bare)):
            condition = conditions.build(operator.or_, Operation(operator.eq, (name, 0)), condition)
    return condition


def _search(solver: Solver, wanted: Sequence[Tree], near: Mapping[str, int]) -> dict[str, int] | None:
    wanted = [part for each in wanted for part in parts_of(each, operator.and_)]
    levels: list[Iterator[tuple[Solver, Sequence[Tree]]]] = [iter([(solver, wanted)])]
    for _ in range(_MOST_CASES):
        while levels and (case := next(levels[-1], None)) is None:
            levels.pop()
        if not levels or case is None:
            break
        with suppress(ValueError):
            values = case[0].solution(near)
            if (broken := next((each for each in case[1] if not holds(each, values)), None)) is None:
                return values
            levels.append(_cases(*case, broken, values))
    return None


def _cases(
    solver: Solver, wanted: Sequence[Tree], broken: Tree, values: Mapping[str, int]
) -> Iterator[tuple[Solver, Sequence[Tree]]]:
    """Each way to mend a condition: narrower constraints, and the conditions that they must meet."""
    assert isinstance(broken, Operation)
    for way in _ways(solver, broken, values):
        part, added = solver.copy(), [each for each in parts_of(way, operator.and_) if each not in wanted]
        if added and not any(impose(part, each) is False for each in added):
            yield part, [*added, *wanted]


def _ways(solver: Solver, broken: Operation, values: Mapping[str, int]) -> Iterator[Tree]:
    if broken.operator is operator.or_:
        yield from broken.operands
        return
    if broken.operator is operator.ne and _gap(broken) is not None:
        yield from (Operation(side, broken.operands) for side in (operator.gt, operator.lt))
    for name in symbols_of(broken):
        tried = _trials(broken, name, solver.domains[name], values)
        fitting = (value for value in tried if holds(broken, {**values, name: value}))
        yield from (Operation(operator.eq, (name, value)) for value in islice(fitting, _VALUES_PER_SYMBOL))


def _trials(comparison: Operation, name: str, domain: Domain, values: Mapping[str, int]) -> Iterator[int]:
    """The next values of a symbol, its least, and those just past where the comparison's sides cross."""

    def is_below(value: int) -> bool:
        return holds(Operation(operator.lt, comparison.operands), {**values, name: value})

    starts = chain([values[name], domain.low], _crossings(is_below, domain))
    return (value for start in starts for value in islice(domain.upward_from(start), _SCANNED))


def _crossings(test: Callable[[int], bool], domain: Domain) -> Iterator[int]:
    ends = [domain.low, *(2**power for power in range(62) if domain.low < 2**power < domain.high), domain.high]
    for low, high in pairwise(ends):
        if (before := test(low)) != test(high):
            yield low + bisect_left(range(low, high), True, key=lambda value: test(value) != before)


def _gap(comparison: Operation) -> Size | None:
    """The left side less the right, if both are integers."""
    return None if comparison.operator in conditions.LOGIC else as_size(Operation(operator.sub, comparison.operands))


def _is_safe(solver: Solver, tree: Tree) -> bool:
    """The solver takes a divisor to be positive."""
    if not isinstance(tree, Operation) or tree.operator not in (operator.floordiv, operator.mod):
        return True
    return (divisor := as_size(tree.operands[1])) is not None and solver.always_at_least(divisor, 1)
