"""The prober, which finds a module's output shapes and its constraints on input sizes by running it.

The module is traced once with symbolic sizes. That gives formulas, which must then agree with runs at other sizes. A
module that reads its data cannot be traced, and is sampled instead: it is run for real at several sizes, and each
output size must fit a simple rule, or the shape that its author declared.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import combinations
from typing import Any

from pydantic import ValidationError
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from modelkiln.torch_compat import DataDependentOutputException
from modelkiln_service.catalog.component import param_problems
from modelkiln_service.diagnostics import Code, Problem, Problems
from modelkiln_service.registry.error_summary import summary
from modelkiln_service.registry.python.probe import real_runs, sympy_sizes
from modelkiln_service.registry.python.probe.guards import GuardTester
from modelkiln_service.registry.python.probe.outputs import OutputInfo
from modelkiln_service.registry.python.probe.precision import largest_keepable
from modelkiln_service.registry.python.probe.real_runs import FIX_SIZES
from modelkiln_service.registry.python.probe.runner import FakeTrace, ProbedModule, Sample, Values, quietly, seeded
from modelkiln_service.registry.python.probe_result import ProbeResult, SizeConstraint, Types, with_sizes
from modelkiln_service.shapes import Constraints, Shape, Size, TensorType, evaluate, format_shape, minimum, symbol

# A module's constraints are not known yet, so round, large, small and usual sizes are tried in turn. The first symbol,
# which is usually the batch, is kept small.
_TRACING_SIZES = ((4, 16, 24, 40, 56), (6, 96, 192, 288, 480), (2, 3, 4, 5, 6), (2, 224, 224, 224, 224))
# For a module that shrinks its input a great deal, as a network on raw audio does.
_LONG_SIZES = (2, 6720)
_SAMPLING_SIZES = ((3, 13, 11, 17, 19), (4, 16, 24, 20, 28), (7, 31, 29, 23, 37))
_SMALL_SIZES = range(1, 17)
_MAX_REAL_WEIGHT_BYTES = 512 << 20


class Prober:
    def __init__(
        self, module: ProbedModule, sizes: Mapping[str, Size], known: Constraints, declare: Callable[[], Shape | None]
    ) -> None:
        """`sizes` says what the module's symbols stand for in the model, whose `known` constraints they must meet."""
        self._module = module
        self._sizes = sizes
        self._constraints = known
        self._declare = declare

    def probe(self, trace: bool, library_uncast_tensors: Callable[[], Sequence[str] | None]) -> ProbeResult:
        """`library_uncast_tensors` names the tensors not to cast, or gives None if they must be found by trial."""
        with quietly(), seeded(0):
            with self._constructing():
                kept = library_uncast_tensors()
            return self._probe_and_choose_casts(trace) if kept is None else self._probe(kept, trace)[0]

    def _probe_and_choose_casts(self, trace: bool) -> ProbeResult:
        """A tensor is left uncast if the outputs then have the same dtypes, or if the module cannot run otherwise."""
        with self._constructing():
            exceptions = self._module.cast_exceptions()
        try:
            probe, values = self._probe(exceptions.complex, trace)
        except Problem as problem:
            if exceptions.deliberate:
                with suppress(Problem):
                    return self._probe(exceptions.complex + exceptions.deliberate, trace)[0]
            raise problem from None

        def structures(kept: list[str]) -> list[object]:
            return real_runs.structures(replace(self._module, kept=exceptions.complex + kept), values)

        when_cast = structures([]) if exceptions.rounded else []
        kept = largest_keepable(exceptions.rounded, lambda names: structures(names) == when_cast) if when_cast else []
        self._module = replace(self._module, kept=exceptions.complex + kept)
        rounded = tuple(name for name in exceptions.rounded if name in exceptions.deliberate and name not in kept)
        weights = self._module.weights if kept else probe.weights
        return probe._replace(weights=weights, kept=self._module.kept, rounded=rounded)

    def _probe(self, kept: Sequence[str], trace: bool) -> tuple[ProbeResult, Values]:
        """The result, and sizes at which the module runs."""
        self._module = replace(self._module, kept=kept)
        with self._constructing():
            weights, declared = self._module.weights, self._declare()
        traced = self._trace() if trace else None
        runs, constraints = self._test_guards(traced) if traced else (self._sample(declared), [])
        values, first = runs[0]
        outputs = {
            port: TensorType(self._shape(port, runs, traced, None if index else declared), dtype)
            for index, (port, dtype) in enumerate(first.dtypes.items())
        }
        backward_failure = ""
        if self._module.can_run_for_real(values):
            recipe = next(real_runs.runs(self._module, values))[0]
            real_runs.check_consistency(self._module, runs[0], recipe)
            backward_failure = real_runs.backward_failure(self._module, values, recipe)
            if trace and not traced:
                real_runs.check_other_data(self._module, runs[0], list(outputs)[declared is not None :])
                constraints = list(self._least_sizes(outputs))
        probe = ProbeResult(
            outputs,
            first.layout,
            first.access,
            weights,
            constraints,
            macs=_macs(traced, runs) if traced else 0,
            attends=self._module.attends(),
            kept=kept,
            rounded=(),
            backward_failure=backward_failure,
        )
        return probe, values

    @contextmanager
    def _constructing(self) -> Iterator[None]:
        try:
            yield
        except Problem:
            raise
        except (Exception, SystemExit) as error:
            raise _construction_problem(error, summary(error, self._module.packages)) from None

    def _least_sizes(self, outputs: Types) -> Iterator[SizeConstraint]:
        """A module that cannot be traced leaves no guards, so each symbol's minimum is searched for from 1 up."""
        usual = [_SAMPLING_SIZES[0][min(index, len(_SAMPLING_SIZES[0]) - 1)] for index in range(len(self._sizes))]
        for index, name in enumerate(self._sizes):
            has_failed = False
            for size in _SMALL_SIZES:
                values = self._example([*usual[:index], size, *usual[index + 1 :]])
                with suppress(Problem):
                    shapes = {port: tensor.shape for port, tensor in with_sizes(outputs, values).items()}
                    if next(real_runs.runs(self._module, values))[1].shapes == shapes:
                        yield from [SizeConstraint(">=", symbol(name), values[name])] if has_failed else []
                        break
                has_failed = True

    def _trace(self) -> FakeTrace | None:
        """None if the module cannot be traced. If it is simply wrong for its inputs, sampling will say so."""
        points = [self._example(floors) for floors in _TRACING_SIZES]
        # A symbol may also have to equal another, or the width that the first weight takes.
        widths = [weight.shape[1] for weight in self._module.weights if len(weight.shape) > 1][:1]
        points += [dict.fromkeys(self._sizes, 32), *({**points[0], name: w} for w in widths for name in self._sizes)]
        for values in {tuple(each.items()): each for each in [*points, self._example(_LONG_SIZES)]}.values():
            try:
                return self._module.trace(values, symbolic=True)
            except Problem:
                raise
            except (GuardOnDataDependentSymNode, DataDependentOutputException):
                break
            except (Exception, SystemExit):
                continue
        return None

    def _test_guards(self, trace: FakeTrace) -> tuple[list[Sample], list[SizeConstraint]]:
        first = Sample(trace.values, self._checked_for_real(trace.values) or _concrete_result(trace))
        runs, constraints = GuardTester(self._module, trace).run()
        return [first, *runs], constraints

    def _sample(self, declared: Shape | None) -> list[Sample]:
        # Without symbols, this is one size three times: new data then shows a shape that depends on the data.
        runs = []
        for values in map(self._example, _SAMPLING_SIZES):
            if result := self._checked_for_real(values):
                runs.append(Sample(values, result))
            elif declared is None:
                runs.append(Sample(values, self._run_large(values)))
            else:
                shape = tuple(evaluate(size, values) for size in declared)
                port = next(iter(self._module.output_names), "output")
                runs.append(Sample(values, OutputInfo(port, "position", {port: shape}, {port: self._module.dtype})))
            if runs[-1].result.structure != runs[0].result.structure:
                these, first = map(self._module.describe_inputs, (values, runs[0].values))
                message = f"gives results of another kind on {these} than on {first}"
                raise Problem(Code.PLUGIN_FAILED, message, FIX_SIZES)
        return runs

    def _checked_for_real(self, values: Values) -> OutputInfo | None:
        """Fake tensors let some mistakes through, such as an integer input to a Linear."""
        return next(real_runs.runs(self._module, values))[1] if self._module.can_run_for_real(values) else None

    def _run_large(self, values: Values) -> OutputInfo:
        """Runs on fake tensors. If that fails, perhaps for lack of data, runs for real under a higher memory limit."""
        try:
            return self._module.trace(values, symbolic=False).result
        except Problem:
            raise
        except (Exception, SystemExit) as error:
            cause = error
        self._module = replace(self._module, real_weight_bytes=_MAX_REAL_WEIGHT_BYTES)
        if result := self._checked_for_real(values):
            return result
        raise real_runs.failure(self._module, values, cause) from cause

    def _shape(self, port: str, runs: list[Sample], traced: FakeTrace | None, declared: Shape | None) -> Shape:
        if declared is not None:
            for values, result in runs:
                if (expected := tuple(evaluate(size, values) for size in declared)) != result.shapes[port]:
                    message = f"gives {format_shape(result.shapes[port])} on {self._module.describe_inputs(values)}"
                    raise Problem(Code.PLUGIN_FAILED, f"{message}, and declares {format_shape(expected)}")
            return declared
        return tuple(self._size(port, axis, runs, traced) for axis in range(len(runs[0].result.shapes[port])))

    def _size(self, port: str, axis: int, runs: list[Sample], traced: FakeTrace | None) -> Size:
        def fits(rule: Size) -> bool:
            return all(evaluate(rule, values) == result.shapes[port][axis] for values, result in runs)

        if traced:
            with suppress(sympy_sizes.Inexpressible):
                if fits(rule := sympy_sizes.to_size(traced.result.shapes[port][axis], traced.symbols)):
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
        """Sizes that the model's constraints allow, and that are at least `floors` where possible."""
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


def _concrete_result(trace: FakeTrace) -> OutputInfo:
    """The result at the sizes that were traced. A size that the data decides stays an expression."""

    def size_at(size: Any) -> Any:
        size = sympy_sizes.substituted(size, trace.symbols, trace.values)
        return int(size) if size.is_Integer else size

    shapes = {port: tuple(map(size_at, shape)) for port, shape in trace.result.shapes.items()}
    return trace.result._replace(shapes=shapes, macs=None)


def _macs(trace: FakeTrace, runs: list[Sample]) -> Size:
    """Zero unless a formula is right at every size that was traced. A Python loop over an axis leaves none."""
    if trace.result.macs is None:
        return 0
    counted = [(values, result.macs) for values, result in runs if result.macs is not None]
    with suppress(sympy_sizes.Inexpressible):
        rule = sympy_sizes.to_size(trace.result.macs, trace.symbols)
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
