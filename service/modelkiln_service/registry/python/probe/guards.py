"""Guard testing: which of the guards in a trace are real constraints on a module's input sizes.

Most guards only choose between kernels. So the module is run again at sizes that violate each one. If it still runs,
the guard is dropped. Of the rest, the fewest that rule out every failure are kept.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial

from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.registry.python.probe import sympy_sizes
from modelkiln_service.registry.python.probe.outputs import OutputInfo
from modelkiln_service.registry.python.probe.real_runs import FIX_SIZES
from modelkiln_service.registry.python.probe.runner import FakeTrace, ProbedModule, Sample, Values
from modelkiln_service.registry.python.probe_result import SizeConstraint
from modelkiln_service.shapes import symbol

_COMMON_SIZES = (*range(1, 33), *(1 << power for power in range(6, 21)))
_LARGEST_SIZE = 1 << 24


class GuardTester:
    def __init__(self, module: ProbedModule, trace: FakeTrace) -> None:
        self._module = module
        self._trace = trace
        self._structure = trace.result.structure
        self._values = trace.values
        self._outcomes: dict[tuple[int, ...], tuple[Values, OutputInfo | None]] = {}

    def run(self) -> tuple[list[Sample], list[SizeConstraint]]:
        """The successful runs that meet the constraints, and the constraints."""
        # Tracing takes every symbol to be 2 or more.
        ones = [{**self._values, name: 1} for name in self._values]
        # A multiple of the traced sizes is still divisible by whatever they were.
        multiples = [{name: size * times for name, size in self._values.items()} for times in (2, 3) if self._values]
        for point in [*ones, *multiples, *(point for guard in self._trace.guards for point in self._violations(guard))]:
            self._works_at(point)
        constraints = self._pruned(self._candidates())
        runs = [Sample(point, result) for point, result in self._outcomes.values() if result]
        return [run for run in runs if _meets(constraints, run.values)], constraints

    def _violations(self, guard: object) -> list[Values]:
        """Sizes that violate a guard narrowly and widely: `x[:, :64]` guards at 64, but differs from `x` from 65."""
        violates = partial(sympy_sizes.is_false, guard, self._trace.symbols)
        if (near := self._nearest(violates)) is None:
            return []
        further = {
            name: 2 * size + 1 if size > self._values[name] else (size + 1) // 2
            for name, size in near.items()
            if size != self._values[name]
        }
        return [point for point in (near, {**near, **further}) if violates(point)]

    def _candidates(self) -> list[SizeConstraint]:
        guards, symbols, values = self._trace.guards, self._trace.symbols, self._values
        known = [each for guard in guards for each in sympy_sizes.to_constraints(guard, symbols, values)]
        known += [SizeConstraint(">=", symbol(name), 2) for name in values]
        successes = [point for point, result in self._outcomes.values() if result]
        candidates = []
        for point in self._failures():
            if not (broken := [each for each in known if not each.holds_at(point)]):
                works, fails = map(self._module.describe_inputs, (values, point))
                message = f"does not run alike on {works} and on {fails}, and no constraint says why"
                raise Problem(Code.PLUGIN_FAILED, message, FIX_SIZES)
            candidates += [each for each in broken if all(map(each.holds_at, successes))] or broken
        return list(dict.fromkeys(candidates))

    def _pruned(self, constraints: list[SizeConstraint]) -> list[SizeConstraint]:
        """Drops the constraints that the others imply or that the module does not need, trying the longest first."""
        for constraint in sorted(constraints, key=lambda constraint: -len(str(constraint))):
            others = [other for other in constraints if other != constraint]
            if not any(_meets(others, point) for point in self._failures()):
                point = self._nearest(partial(_breaks_only, constraint, others))
                if point is None or self._works_at(point):
                    constraints = others
        return constraints

    def _failures(self) -> list[Values]:
        return [point for point, result in self._outcomes.values() if result is None]

    def _works_at(self, point: Values) -> bool:
        key = tuple(point.values())
        if key not in self._outcomes:
            try:
                result: OutputInfo | None = self._module.trace(point, symbolic=False).result
            except (Exception, SystemExit):
                result = None
            self._outcomes[key] = point, result if result and result.structure == self._structure else None
        return self._outcomes[key][1] is not None

    def _nearest(self, is_wanted: Callable[[Values], bool]) -> Values | None:
        """Sizes that differ from the traced ones in one symbol, and by as little as can be found."""
        values = self._values
        centres = {*_COMMON_SIZES, *values.values(), *sympy_sizes.constants(self._trace.guards)}
        guesses = {size + step for size in centres for step in (-1, 0, 1) if 1 <= size + step <= _LARGEST_SIZE}
        changes = sorted((abs(math.log(guess / values[name])), name, guess) for name in values for guess in guesses)
        return next(filter(is_wanted, ({**values, name: guess} for _, name, guess in changes)), None)


def _meets(constraints: Iterable[SizeConstraint], point: Values) -> bool:
    return all(constraint.holds_at(point) for constraint in constraints)


def _breaks_only(constraint: SizeConstraint, others: list[SizeConstraint], point: Values) -> bool:
    return not constraint.holds_at(point) and _meets(others, point)
