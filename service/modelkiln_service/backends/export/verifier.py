"""Verification of a pt2 or ONNX file against the eager model: on several kinds of data, and at boundary sizes.

A file that gives other results is refused, unless an assumption about sizes explains it: the file must then guard
that assumption. Two runtimes may round, break ties and spread NaNs each in its own way, so results that the model's
own rounding would change get only a warning.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from modelkiln_service.backends.export.assumptions import Assumption, axis_sizes, least_meeting
from modelkiln_service.backends.export.conditions import holds
from modelkiln_service.backends.failures import root_cause
from modelkiln_service.backends.job import Unsupported
from modelkiln_service.backends.verification.comparison import Reference, references
from modelkiln_service.backends.verification.samples import (
    Forward,
    Sample,
    extreme_samples,
    ordinary_sample,
    varied_sample,
)
from modelkiln_service.backends.verification.sizes import Sizes, largest_tensor, least_sizes, spelled, typical_sizes
from modelkiln_service.diagnostics import Code, Diagnostic
from modelkiln_service.plan.model import Plan

_OUTPUTS_SHOWN = 3
_PERTURBATION_ULPS = 16
_MOST_ELEMENTS = 2**24
_LONGEST_AXIS = 2**13
"""A sample may always be this large, and otherwise only a few times as large as the one that was exported."""
_TIMES_THE_EXAMPLE = 8


class _Fault(NamedTuple):
    text: str
    """Continues "a graph that ..."."""
    is_of_values: bool = False


@dataclass
class ExportVerifier:
    file: Forward
    model: nn.Module
    plan: Plan
    file_name: str
    is_lenient: bool
    """Whether the file sorts or draws random numbers, which can explain any difference."""
    runtime: str = "torch"
    describe: Callable[[Exception], str] = root_cause
    """The runtime's error, in a line."""
    warnings: list[Diagnostic] = field(default_factory=list)
    _excused: frozenset[int] = field(default=frozenset(), init=False)
    """The outputs whose values are no longer compared."""

    def verify(self, assumptions: Sequence[Assumption]) -> list[Assumption]:
        """Returns the assumptions to guard: those without which the file is wrong, or is not known to be right."""
        self._verify_data()
        plan, axes, typical = self.plan, axis_sizes(self.plan), typical_sizes(self.plan)
        needed = [each for each in assumptions if not each.is_testable]
        cleared: list[Assumption] = []

        def broken_at(sizes: Sizes) -> list[Assumption]:
            return [each for each in assumptions if not holds(each.condition, axes, sizes)]

        def verify_at(sizes: Sizes) -> None:
            broken = broken_at(sizes)
            if any(each in needed for each in broken):
                return
            suspects = [each for each in broken if each not in cleared or sizes in each.counterexamples]
            if not _is_affordable(plan, sizes, typical):
                needed.extend(each for each in suspects if sizes in each.counterexamples and each not in cleared)
            elif fault := self._fault(varied_sample(plan, sizes), *(ordinary_sample(plan, sizes, n) for n in (0, 1))):
                needed.extend(suspects)
                if not suspects:
                    self._refuse(fault, sizes)
            elif (branches := [each for each in broken if each.is_branch]) and self._misses_extremes(sizes):
                needed.extend(branches)
            else:
                cleared.extend(broken)

        candidates = [sizes for each in assumptions if each.is_testable for sizes in each.counterexamples]
        larger = plan.constraints.example({name: size + 1 for name, size in typical.items()})
        candidates += [least_sizes(plan.constraints), larger]
        distinct = {tuple(sizes.items()): sizes for sizes in candidates if sizes != typical}
        # The fewer assumptions that a sample breaks, the better it tells which is to blame.
        for sizes in sorted(distinct.values(), key=lambda sizes: len(broken_at(sizes))):
            verify_at(sizes)
        # A fault with another cause is still there at the least sizes that are left.
        blamed = 0
        while blamed < len(needed):
            blamed = len(needed)
            verify_at(least_meeting(needed, plan))
        return needed

    def _verify_data(self) -> None:
        plan, typical = self.plan, typical_sizes(self.plan)
        for sample in ordinary_sample(plan, typical, integer=1), varied_sample(plan, typical):
            if fault := self._fault(sample):
                self._refuse(fault, typical)
        missed = {name: self._missed(sample) for name, sample in extreme_samples(plan, typical).items()}
        if outputs := [name for at, name in enumerate(plan.outputs) if any(at in each for each in missed.values())]:
            magnitudes = " and ".join(name for name in missed if missed[name])
            self._warn(f"gave other results for {', '.join(outputs[:_OUTPUTS_SHOWN])} on {magnitudes} inputs")

    def _misses_extremes(self, sizes: Sizes) -> bool:
        return any(map(self._missed, extreme_samples(self.plan, sizes).values()))

    def _fault(self, *samples: Sample) -> _Fault | None:
        """What is wrong with the file on the first of these samples that the model takes."""
        if not (reference := next(references(samples, self.model, tolerance), None)):
            return None
        found = reference.compare(self.file)
        if found.error is not None:
            return _Fault(f"fails in {self.runtime}: {self.describe(found.error)}")
        if not found.has_right_types:
            return _Fault(f"gives other shapes or dtypes in {self.runtime}")
        if found.differing - self._excused:
            self._excused |= found.differing & reference.compare(self.model, seed=1).differing
        if differing := found.differing - self._excused:
            if differing & found.differing_where_finite - _ill_conditioned(reference):
                return _Fault(f"gives other results in {self.runtime}", is_of_values=True)
            self._excuse(differing, reference.sample.sizes)
        return None

    def _missed(self, sample: Sample) -> frozenset[int]:
        """The outputs in which the file misses results of the model that are finite and well conditioned."""
        if not (reference := next(references([sample], self.model, tolerance), None)):
            return frozenset()
        found = reference.compare(self.file)
        if found.error is not None:
            return frozenset(range(len(self.plan.outputs)))
        differing = found.differing_where_finite - self._excused
        return differing and differing - _ill_conditioned(reference)

    def _refuse(self, fault: _Fault, sizes: Sizes) -> None:
        if not (self.is_lenient and fault.is_of_values):
            raise Unsupported(f"was exported as a graph that {fault.text}{_at(sizes)}")
        self._excuse(range(len(self.plan.outputs)), sizes)

    def _excuse(self, outputs: Iterable[int], sizes: Sizes) -> None:
        self._excused = self._excused.union(outputs)
        self._warn(f"gave other results{_at(sizes)}, which rounding, ties or NaNs may explain")

    def _warn(self, finding: str) -> None:
        message = f"in {self.runtime}, {self.file_name} {finding}"
        hint = "compare it with the python format before relying on it"
        self.warnings.append(Diagnostic(Code.FORMAT_CAVEAT, message, hint=hint))


def tolerance(dtype: torch.dtype, largest: float) -> float:
    """Wide enough for another runtime's rounding, and too narrow for another computation."""
    return (1e-2 if dtype.itemsize == 2 else 1e-3) * largest + 1e-5


def _ill_conditioned(reference: Reference) -> frozenset[int]:
    """The outputs that change when the inputs and weights move by a few roundings, or the seed changes."""
    generator = torch.Generator().manual_seed(0)

    def perturbed(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        noise = torch.randn(tensor.shape, generator=generator, dtype=tensor.dtype)
        return tensor * (1 + _PERTURBATION_ULPS * torch.finfo(tensor.dtype).eps * noise)

    def forward(*inputs: Tensor) -> Any:
        weights = {name: perturbed(weight) for name, weight in reference.model.named_parameters()}
        return torch.func.functional_call(reference.model, weights, tuple(map(perturbed, inputs)))

    # It names none if the run fails, as it does where a probability has passed 1.
    return reference.compare(forward, seed=1).differing


def _at(sizes: Sizes) -> str:
    return f" at {spelled(sizes)}" if sizes else ""


def _is_affordable(plan: Plan, sizes: Sizes, typical: Sizes) -> bool:
    """A plugin's inner tensors are not known, and may grow with the square of an axis."""
    most, usual = largest_tensor(plan, sizes), largest_tensor(plan, typical)
    are_short = all(size <= max(_LONGEST_AXIS, _TIMES_THE_EXAMPLE * typical[name]) for name, size in sizes.items())
    return are_short and most <= max(_MOST_ELEMENTS, _TIMES_THE_EXAMPLE * usual)
