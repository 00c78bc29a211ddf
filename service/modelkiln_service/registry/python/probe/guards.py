"""Tells what a module really needs of its inputs' sizes from what torch happened to assume while tracing it.

Most guards only chose between kernels. So the module is run again just past each one: where it still runs, the guard
was no demand, and where it fails, the fewest guards that rule out every failure are kept.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial

from modelkiln_service.registry.python.probe import sympy_sizes
from modelkiln_service.registry.python.probe.outputs import Result
from modelkiln_service.registry.python.probe.runner import ProbedModule, Run, Trace, Values
from modelkiln_service.registry.python.probe_result import SizeConstraint
from modelkiln_service.shapes import symbol

_LANDMARKS = (*range(1, 33), *(1 << power for power in range(6, 21)))
_FURTHEST = 1 << 24


class Unexplained(Exception):
    """The module fails at these sizes, and no guard says why."""

    def __init__(self, values: Values) -> None:
        self.values = values


class Experiments:
    def __init__(self, subject: ProbedModule, trace: Trace, values: Values) -> None:
        self._subject = subject
        self._trace = trace
        self._values = values
        self._outcomes: dict[tuple[int, ...], tuple[Values, Result | None]] = {}

    def conclude(self, also_at: Iterable[Values]) -> tuple[list[Run], list[SizeConstraint]]:
        """The demands, and the runs that met them."""
        # Tracing takes every symbol to be 2 or more.
        ones = [{**self._values, name: 1} for name in self._values]
        for point in [*ones, *also_at, *(point for guard in self._trace.guards for point in self._past(guard))]:
            self._works_at(point)
        demands = self._pruned(self._suspects())
        runs = [Run(point, result) for point, result in self._outcomes.values() if result and _meets(demands, point)]
        return runs, demands

    def _past(self, guard: object) -> list[Values]:
        """Just past a guard, and well past it: `x[:, :64]` and `x` differ from 65 on, and the guard is at 64."""
        is_past = partial(sympy_sizes.is_false, guard, self._trace.names)
        if (near := self._nearest(is_past)) is None:
            return []
        further = {
            name: 2 * size + 1 if size > self._values[name] else (size + 1) // 2
            for name, size in near.items()
            if size != self._values[name]
        }
        return [point for point in (near, {**near, **further}) if is_past(point)]

    def _suspects(self) -> list[SizeConstraint]:
        guards, names, values = self._trace.guards, self._trace.names, self._values
        known = [demand for guard in guards for demand in sympy_sizes.to_demands(guard, names, values)]
        known += [SizeConstraint(">=", symbol(name), 2) for name in values]
        successes = [point for point, result in self._outcomes.values() if result]
        suspects = []
        for point in self._failures():
            if not (broken := [demand for demand in known if not demand.holds_at(point)]):
                raise Unexplained(point)
            suspects += [demand for demand in broken if all(map(demand.holds_at, successes))] or broken
        return list(dict.fromkeys(suspects))

    def _pruned(self, demands: list[SizeConstraint]) -> list[SizeConstraint]:
        """Without those that the others imply, or that the module turns out not to need. Plain ones go last."""
        for demand in sorted(demands, key=lambda demand: -len(str(demand))):
            others = [other for other in demands if other != demand]
            if not any(_meets(others, point) for point in self._failures()):
                point = self._nearest(partial(_breaks_only, demand, others))
                if point is None or self._works_at(point):
                    demands = others
        return demands

    def _failures(self) -> list[Values]:
        return [point for point, result in self._outcomes.values() if result is None]

    def _works_at(self, point: Values) -> bool:
        key = tuple(point.values())
        if key not in self._outcomes:
            try:
                result: Result | None = self._subject.trace(point, symbolic=False).result
            except (Exception, SystemExit):
                result = None
            self._outcomes[key] = point, result if result and result.form == self._trace.result.form else None
        return self._outcomes[key][1] is not None

    def _nearest(self, is_wanted: Callable[[Values], bool]) -> Values | None:
        """Sizes that differ from the traced ones in one symbol, and by as little as can be found."""
        values = self._values
        landmarks = {*_LANDMARKS, *values.values(), *sympy_sizes.constants(self._trace.guards)}
        guesses = {size + step for size in landmarks for step in (-1, 0, 1) if 1 <= size + step <= _FURTHEST}
        changes = sorted((abs(math.log(guess / values[name])), name, guess) for name in values for guess in guesses)
        return next(filter(is_wanted, ({**values, name: guess} for _, name, guess in changes)), None)


def _meets(demands: Iterable[SizeConstraint], point: Values) -> bool:
    return all(demand.holds_at(point) for demand in demands)


def _breaks_only(demand: SizeConstraint, others: list[SizeConstraint], point: Values) -> bool:
    return not demand.holds_at(point) and _meets(others, point)
