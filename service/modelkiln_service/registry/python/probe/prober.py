"""Finds a module's output shapes, and what it needs of its inputs' sizes, by running it.

It is traced once with symbolic sizes, which gives formulas, and they must then agree with runs at other sizes. A module
that cannot be traced, because it reads its data, is run for real at several sizes instead, and each of its output's
sizes must follow a simple rule, or the one that its author declared.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import combinations
from typing import Any

from pydantic import ValidationError

from modelkiln_service.catalog.component import param_problems
from modelkiln_service.diagnostics import Code, Problem, Problems
from modelkiln_service.registry.error_summary import summary
from modelkiln_service.registry.python.probe import sympy_sizes
from modelkiln_service.registry.python.probe.guards import Experiments, Unexplained
from modelkiln_service.registry.python.probe.outputs import Result
from modelkiln_service.registry.python.probe.precision import most_kept
from modelkiln_service.registry.python.probe.real_runs import FIX_SIZES, Trials
from modelkiln_service.registry.python.probe.runner import ProbedModule, Run, Trace, Values, quietly, seeded
from modelkiln_service.registry.python.probe_result import Probe, SizeConstraint, Types, with_sizes
from modelkiln_service.shapes import Constraints, Shape, Size, TensorType, evaluate, format_shape, minimum, symbol

# A module's demands are not known yet, so these offer it round, large, small and usual sizes in turn. The first
# symbol, which is usually the batch, is kept small.
_TRACING_SIZES = ((4, 16, 24, 40, 56), (6, 96, 192, 288, 480), (2, 3, 4, 5, 6), (2, 224, 224, 224, 224))
# For what shrinks its input a great deal, as a network on raw audio does.
_LONG_SIZES = (2, 6720)
_SAMPLING_SIZES = ((3, 13, 11, 17, 19), (4, 16, 24, 20, 28), (7, 31, 29, 23, 37))
_SMALL_SIZES = range(1, 17)
_MOST_REAL_WEIGHT_BYTES = 512 << 20


class Prober:
    def __init__(
        self,
        subject: ProbedModule,
        sizes: Mapping[str, Size],
        constraints: Constraints,
        declare: Callable[[], Shape | None],
        packages: Container[str],
    ) -> None:
        """`sizes` says what the subject's symbols stand for in the model, whose `constraints` they must meet.

        An error is placed at its last line within `packages`.
        """
        self._subject = subject
        self._sizes = sizes
        self._constraints = constraints
        self._declare = declare
        self._packages = packages

    def probe(self, trace: bool, library_keeps: Callable[[], Sequence[str] | None]) -> Probe:
        """`library_keeps` names the tensors that are not to be cast, or gives None if they must be found by trial."""
        with quietly(), seeded(0):
            with self._constructing():
                kept = library_keeps()
            return self._probe_and_choose_casts(trace) if kept is None else self._probe(kept, trace)[0]

    def _probe_and_choose_casts(self, trace: bool) -> Probe:
        """A tensor is spared if the results then have the same dtypes, or if the module runs in no other way."""
        with self._constructing():
            tables = self._subject.tables()
        try:
            probe, values = self._probe(tables.complex, trace)
        except Problem as problem:
            if tables.deliberate:
                with suppress(Problem):
                    return self._probe(tables.complex + tables.deliberate, trace)[0]
            raise problem from None

        def forms(kept: list[str]) -> list[object]:
            return Trials(replace(self._subject, kept=tables.complex + kept), self._packages).forms(values)

        when_cast = forms([]) if tables.rounded else []
        kept = most_kept(tables.rounded, lambda names: forms(names) == when_cast) if when_cast else []
        self._subject = replace(self._subject, kept=tables.complex + kept)
        rounded = tuple(name for name in tables.rounded if name in tables.deliberate and name not in kept)
        weights = self._subject.weights if kept else probe.weights
        return replace(probe, weights=weights, kept=tuple(self._subject.kept), rounded=rounded)

    def _probe(self, kept: Sequence[str], trace: bool) -> tuple[Probe, Values]:
        """With sizes at which the module runs."""
        self._subject = replace(self._subject, kept=kept)
        with self._constructing():
            weights, declared = self._subject.weights, self._declare()
        traced = self._trace() if trace else None
        runs, demands = self._experiment(*traced) if traced else (self._sample(declared), [])
        values, first = runs[0]
        outputs = {
            port: TensorType(self._shape(port, runs, traced, None if index else declared), dtype)
            for index, (port, dtype) in enumerate(first.dtypes.items())
        }
        backward_failure = ""
        if self._subject.can_run_for_real(values):
            recipe = next(self._trials.real_runs(values))[0]
            self._trials.check_conduct(runs[0], recipe)
            backward_failure = self._trials.backward_failure(values, recipe)
            if trace and not traced:
                self._trials.check_other_data(runs[0], list(outputs)[declared is not None :])
                demands = list(self._least_sizes(outputs))
        probe = Probe(
            outputs,
            first.layout,
            first.access,
            weights,
            tuple(demands),
            macs=_macs(traced[0], runs) if traced else 0,
            attends=self._subject.attends(),
            kept=tuple(kept),
            rounded=(),
            backward_failure=backward_failure,
        )
        return probe, values

    @property
    def _trials(self) -> Trials:
        return Trials(self._subject, self._packages)

    @contextmanager
    def _constructing(self) -> Iterator[None]:
        try:
            yield
        except Problem:
            raise
        except (Exception, SystemExit) as error:
            raise _construction_problem(error, summary(error, self._packages)) from None

    def _least_sizes(self, outputs: Types) -> Iterator[SizeConstraint]:
        """A module that cannot be traced leaves no guards, so each symbol is tried from 1 upwards."""
        usual = [_SAMPLING_SIZES[0][min(index, len(_SAMPLING_SIZES[0]) - 1)] for index in range(len(self._sizes))]
        for index, name in enumerate(self._sizes):
            has_failed = False
            for size in _SMALL_SIZES:
                values = self._example([*usual[:index], size, *usual[index + 1 :]])
                with suppress(Problem):
                    shapes = {port: tensor.shape for port, tensor in with_sizes(outputs, values).items()}
                    if next(self._trials.real_runs(values))[1].shapes == shapes:
                        yield from [SizeConstraint(">=", symbol(name), values[name])] if has_failed else []
                        break
                has_failed = True

    def _trace(self) -> tuple[Trace, Values] | None:
        """None if the module cannot be traced. If it is simply wrong for its inputs, sampling will say so."""
        offers = [self._example(floors) for floors in _TRACING_SIZES]
        # A symbol may also have to equal another, or the width that the first weight takes.
        widths = [weight.shape[1] for weight in self._subject.weights if len(weight.shape) > 1][:1]
        offers += [dict.fromkeys(self._sizes, 32), *({**offers[0], name: w} for w in widths for name in self._sizes)]
        for values in _distinct([*offers, self._example(_LONG_SIZES)]):
            try:
                return self._subject.trace(values, symbolic=True), values
            except Problem:
                raise
            except (Exception, SystemExit) as error:
                if "DataDependent" in type(error).__name__ or "tensor subclasses" in str(error):
                    break
        return None

    def _experiment(self, trace: Trace, values: Values) -> tuple[list[Run], list[SizeConstraint]]:
        first = Run(values, self._checked_for_real(values) or _at(trace, values))
        # Multiples keep to whatever the traced sizes were multiples of.
        multiples = [{name: value * times for name, value in values.items()} for times in (2, 3)]
        try:
            runs, demands = Experiments(self._subject, trace, values).conclude(multiples if values else ())
        except Unexplained as failure:
            message = (
                f"does not run alike on {self._trials.inputs(values)} and on {self._trials.inputs(failure.values)}"
            )
            raise Problem(Code.PLUGIN_FAILED, f"{message}, and no constraint says why", FIX_SIZES) from None
        return [first, *runs], demands

    def _sample(self, declared: Shape | None) -> list[Run]:
        # Without symbols, this is one size three times: new data then shows a shape that depends on the data.
        runs = []
        for values in map(self._example, _SAMPLING_SIZES):
            if result := self._checked_for_real(values):
                runs.append(Run(values, result))
            elif declared is None:
                runs.append(Run(values, self._run_large(values)))
            else:
                shape = tuple(evaluate(size, values) for size in declared)
                port = next(iter(self._subject.output_names), "output")
                runs.append(Run(values, Result(port, "position", {port: shape}, {port: self._subject.dtype})))
            if runs[-1].result.form != runs[0].result.form:
                message = f"gives results of another kind on {self._trials.inputs(values)}"
                raise Problem(Code.PLUGIN_FAILED, f"{message} than on {self._trials.inputs(runs[0].values)}", FIX_SIZES)
        return runs

    def _checked_for_real(self, values: Values) -> Result | None:
        """Fake tensors let some mistakes through, such as an integer input to a Linear."""
        return next(self._trials.real_runs(values))[1] if self._subject.can_run_for_real(values) else None

    def _run_large(self, values: Values) -> Result:
        """On fake tensors. If that fails, perhaps for want of data, it is worth more memory to run it for real."""
        try:
            return self._subject.trace(values, symbolic=False).result
        except Problem:
            raise
        except (Exception, SystemExit) as error:
            failure = self._trials.failure(values, error)
        self._subject = replace(self._subject, real_weight_bytes=_MOST_REAL_WEIGHT_BYTES)
        if result := self._checked_for_real(values):
            return result
        raise failure

    def _shape(self, port: str, runs: list[Run], traced: tuple[Trace, Values] | None, declared: Shape | None) -> Shape:
        if declared is not None:
            for values, result in runs:
                if (promised := tuple(evaluate(size, values) for size in declared)) != result.shapes[port]:
                    message = f"gives {format_shape(result.shapes[port])} on {self._trials.inputs(values)}"
                    raise Problem(Code.PLUGIN_FAILED, f"{message}, and declares {format_shape(promised)}")
            return declared
        return tuple(self._size(port, axis, runs, traced) for axis in range(len(runs[0].result.shapes[port])))

    def _size(self, port: str, axis: int, runs: list[Run], traced: tuple[Trace, Values] | None) -> Size:
        def fits(rule: Size) -> bool:
            return all(evaluate(rule, values) == result.shapes[port][axis] for values, result in runs)

        if traced:
            with suppress(sympy_sizes.Inexpressible):
                if fits(rule := sympy_sizes.to_size(traced[0].result.shapes[port][axis], traced[0].names)):
                    return rule
        # Two runs can agree with a wrong rule by chance.
        is_varied = len(runs) > 2 and all(len({run.values[name] for run in runs}) > 2 for name in self._sizes)
        if is_varied and all(isinstance(run.result.shapes[port][axis], int) for run in runs):
            for rule in _simple_rules(runs[0].values, [run.result.shapes[port][axis] for run in runs]):
                if fits(rule):
                    return rule
        cause = "follows no formula of its inputs' sizes that could be found" if self._sizes else "depends on the data"
        hint = f"{FIX_SIZES}, or register it with an output_shape" if self._sizes else ""
        raise Problem(Code.PLUGIN_FAILED, f"gives {port} a size on axis {axis} that {cause}", hint)

    def _example(self, floors: Sequence[int]) -> Values:
        """Sizes that the model allows, as near to these as may be."""
        trial = self._constraints.copy()
        for index, size in enumerate(self._sizes.values()):
            if not trial.at_least(size, floors[min(index, len(floors) - 1)]):
                trial.at_least(size, 2)
        values = trial.example() if self._sizes else {}
        return {name: evaluate(size, values) for name, size in self._sizes.items()}


def _construction_problem(error: BaseException, reason: str) -> Problem:
    if isinstance(error, ValidationError):
        return Problems(param_problems(error, ()))
    if isinstance(error, TypeError | ValueError | AssertionError):
        return Problem(Code.INVALID_PARAM, f"cannot be made with these params: {reason}")
    return Problem(Code.PLUGIN_FAILED, f"could not be made: {reason}")


def _at(trace: Trace, values: Values) -> Result:
    """The traced result at these sizes. A size that the data decides stays an expression."""
    numbers = {variable: values[name] for variable, name in trace.names.items()}

    def size_at(size: Any) -> Any:
        size = size.subs(numbers) if hasattr(size, "subs") else size
        return int(size) if getattr(size, "is_Integer", False) else size

    shapes = {port: tuple(map(size_at, shape)) for port, shape in trace.result.shapes.items()}
    return trace.result._replace(shapes=shapes, macs=None)


def _macs(trace: Trace, runs: list[Run]) -> Size:
    """Zero unless a formula is right at every size that was traced. A Python loop over an axis leaves none."""
    if trace.result.macs is None:
        return 0
    counted = [(values, result.macs) for values, result in runs if result.macs is not None]
    with suppress(sympy_sizes.Inexpressible):
        rule = sympy_sizes.to_size(trace.result.macs, trace.names)
        if all(evaluate(rule, values) == macs for values, macs in counted):
            return rule
    return 0


def _simple_rules(values: Values, sizes: list[int]) -> Iterator[Size]:
    """Rules that may give these sizes, of which the first was seen at these values."""
    yield (size := sizes[0])
    for name, value in values.items():
        yield symbol(name) + (size - value)
        yield symbol(name) * (size // value)
        yield minimum(symbol(name), max(sizes))
    for (left, left_value), (right, right_value) in combinations(values.items(), 2):
        yield symbol(left) * symbol(right) * (size // (left_value * right_value))
        yield symbol(left) + symbol(right)


def _distinct(points: Sequence[Values]) -> list[Values]:
    return list({tuple(point.items()): point for point in points}.values())
