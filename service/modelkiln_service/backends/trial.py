"""Runs an exported file beside the model before it is delivered: on several kinds of data, and at boundary sizes.

A file that gives other results is refused, unless an assumption about sizes explains it: the file must then check
that assumption. Two runtimes may round, break ties and spread NaNs each in its own way, so results that the model's
own rounding would change get only a warning.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from modelkiln_service.backends.assumptions import Assumption, axis_sizes, least_meeting
from modelkiln_service.backends.conditions import Sizes, holds
from modelkiln_service.backends.examples import (
    Results,
    example_inputs,
    extreme_inputs,
    largest_tensor,
    least_sizes,
    mismatches,
    results_of,
    spelled,
    typical_sizes,
    varied_inputs,
)
from modelkiln_service.backends.job import Unsupported
from modelkiln_service.diagnostics import Code, Diagnostic
from modelkiln_service.plan.model import Plan

_OUTPUTS_SHOWN = 3
_ROUNDINGS = 16
"""How far a model is nudged to see whether it is settled, in units of the last place."""
_MOST_ELEMENTS = 2**24
_LONGEST_AXIS = 2**13
"""A trial may always be this large, and otherwise only a few times as large as the example."""
_TIMES_THE_EXAMPLE = 8


class _Fault(NamedTuple):
    text: str
    """Continues "a graph that ..."."""
    is_of_values: bool = False


@dataclass
class Trial:
    run: Callable[..., Results]
    model: nn.Module
    plan: Plan
    file_name: str
    runtime: str
    describe: Callable[[Exception], str]
    """The runtime's error, in a line."""
    is_lenient: bool = False
    """Whether the file sorts or draws random numbers, which can explain any difference."""
    warnings: list[Diagnostic] = field(default_factory=list, init=False)
    _excused: set[int] = field(default_factory=set, init=False)
    """The outputs whose values are no longer compared."""

    def try_data(self) -> None:
        typical = typical_sizes(self.plan)
        for inputs in example_inputs(self.plan, typical, integer=1), varied_inputs(self.plan, typical):
            if fault := self._fault(inputs, typical):
                self._refuse(fault, typical)
        missed = {kind: self._missed(inputs) for kind, inputs in extreme_inputs(self.plan, typical).items()}
        if outputs := [
            name for at, name in enumerate(self.plan.outputs) if any(at in each for each in missed.values())
        ]:
            kinds = " and ".join(kind for kind in missed if missed[kind])
            self._warn(f"gave other results for {', '.join(outputs[:_OUTPUTS_SHOWN])} on {kinds} inputs")

    def needed(self, assumptions: Sequence[Assumption]) -> list[Assumption]:
        """The assumptions without which the file is wrong, or is not known to be right."""
        plan, axes, typical = self.plan, axis_sizes(self.plan), typical_sizes(self.plan)
        needed = [each for each in assumptions if not each.is_testable]
        cleared: list[Assumption] = []

        def broken_at(sizes: Sizes) -> list[Assumption]:
            return [each for each in assumptions if not holds(each.condition, axes, sizes)]

        def try_at(sizes: Sizes) -> None:
            broken = broken_at(sizes)
            if any(each in needed for each in broken):
                return
            suspects = [each for each in broken if each not in cleared or sizes in each.counterexamples]
            if not _is_affordable(plan, sizes, typical):
                needed.extend(each for each in suspects if sizes in each.counterexamples and each not in cleared)
            elif fault := self._fault(varied_inputs(plan, sizes), sizes, example_inputs(plan, sizes)):
                needed.extend(suspects)
                if not suspects:
                    self._refuse(fault, sizes)
            elif (branches := [each for each in broken if each.is_branch]) and self._misses_extremes(sizes):
                needed.extend(branches)
            else:
                cleared.extend(broken)

        candidates = [sizes for each in assumptions if each.is_testable for sizes in each.counterexamples]
        candidates += [least_sizes(plan), plan.constraints.example({name: n + 1 for name, n in typical.items()})]
        distinct = {tuple(sizes.items()): sizes for sizes in candidates if sizes != typical}
        # The fewer that a trial breaks, the better it tells which is to blame.
        for sizes in sorted(distinct.values(), key=lambda sizes: len(broken_at(sizes))):
            try_at(sizes)
        # A fault with another cause is still there at the least sizes that are left.
        blamed = 0
        while blamed < len(needed):
            blamed = len(needed)
            try_at(least_meeting(needed, plan))
        return needed

    def _misses_extremes(self, sizes: Sizes) -> bool:
        return any(map(self._missed, extreme_inputs(self.plan, sizes).values()))

    def _fault(
        self, inputs: tuple[torch.Tensor, ...], sizes: Sizes, *others: tuple[torch.Tensor, ...]
    ) -> _Fault | None:
        """What is wrong with the file on the first of these inputs that the model takes, or nothing."""
        try:
            expected = results_of(self.model, self.model, inputs)
        except Exception:  # As batch norm does, with a batch of one while training.
            return self._fault(others[0], sizes, *others[1:]) if others else None
        try:
            actual = results_of(self.run, self.model, inputs)
        except Exception as error:
            return _Fault(f"fails in {self.runtime}: {self.describe(error)}")
        if [(each.shape, each.dtype) for each in actual] != [(each.shape, each.dtype) for each in expected]:
            return _Fault(f"gives other shapes or dtypes in {self.runtime}")
        if differing := _differing(actual, expected) - self._excused:
            self._excused |= differing & _differing(results_of(self.model, self.model, inputs, seed=1), expected)
        if not (differing := differing - self._excused):
            return None
        if differing & _differing(actual, expected, finite_only=True) - self._unsettled(inputs, expected):
            return _Fault(f"gives other results in {self.runtime}", is_of_values=True)
        self._excuse(differing, sizes)
        return None

    def _missed(self, inputs: tuple[torch.Tensor, ...]) -> set[int]:
        """The outputs in which the file misses results of the model that are finite and settled."""
        try:
            expected = results_of(self.model, self.model, inputs)
        except Exception:
            return set()
        try:
            differing = _differing(results_of(self.run, self.model, inputs), expected, finite_only=True) - self._excused
        except Exception:
            return set(range(len(expected)))
        return differing and differing - self._unsettled(inputs, expected)

    def _unsettled(self, inputs: tuple[torch.Tensor, ...], expected: Sequence[torch.Tensor]) -> set[int]:
        """The outputs that change when the inputs and weights move by a few roundings, or the seed changes."""
        generator = torch.Generator().manual_seed(0)

        def nudged(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_floating_point():
                return tensor
            noise = torch.randn(tensor.shape, generator=generator, dtype=tensor.dtype)
            return tensor * (1 + _ROUNDINGS * torch.finfo(tensor.dtype).eps * noise)

        def run_nudged(*inputs: torch.Tensor) -> Any:
            weights = {name: nudged(weight) for name, weight in self.model.named_parameters()}
            return torch.func.functional_call(self.model, weights, tuple(map(nudged, inputs)))

        try:
            return _differing(results_of(run_nudged, self.model, inputs, seed=1), expected)
        except Exception:  # A probability may have passed 1.
            return set()

    def _refuse(self, fault: _Fault, sizes: Sizes) -> None:
        if not (self.is_lenient and fault.is_of_values):
            raise Unsupported(f"was exported as a graph that {fault.text}{_at(sizes)}")
        self._excuse(set(range(len(self.plan.outputs))), sizes)

    def _excuse(self, outputs: set[int], sizes: Sizes) -> None:
        self._excused |= outputs
        self._warn(f"gave other results{_at(sizes)}, which rounding, ties or NaNs may explain")

    def _warn(self, finding: str) -> None:
        message = f"in {self.runtime}, {self.file_name} {finding}"
        hint = "compare it with the python format before relying on it"
        self.warnings.append(Diagnostic(Code.FORMAT_CAVEAT, message, hint=hint))


def _differing(
    actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], *, finite_only: bool = False
) -> set[int]:
    pairs = enumerate(zip(actual, expected, strict=True))
    return {
        at for at, (got, wanted) in pairs if (mismatches(got, wanted) & (wanted.isfinite() | (not finite_only))).any()
    }


def _at(sizes: Sizes) -> str:
    return f" at {spelled(sizes)}" if sizes else ""


def _is_affordable(plan: Plan, sizes: Sizes, typical: Sizes) -> bool:
    """A plugin's inner tensors are not known, and may grow with the square of an axis."""
    most, usual = largest_tensor(plan, sizes), largest_tensor(plan, typical)
    are_short = all(size <= max(_LONGEST_AXIS, _TIMES_THE_EXAMPLE * typical[name]) for name, size in sizes.items())
    return are_short and most <= max(_MOST_ELEMENTS, _TIMES_THE_EXAMPLE * usual)
