"""Optional inputs for which an empty tensor means None, as a key/value cache does before the first step.

An exported file has one signature, and cannot be given None. So it takes the empty tensor, and is verified on it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import sympy
from torch import nn

from modelkiln_service.backends.export.assumptions import Assumption, axis_sizes
from modelkiln_service.backends.export.axes import Axis, dynamic_axes
from modelkiln_service.backends.export.conditions import holds
from modelkiln_service.backends.export.verifier import tolerance
from modelkiln_service.backends.verification.comparison import references
from modelkiln_service.backends.verification.samples import varied_sample
from modelkiln_service.backends.verification.sizes import Sizes, least_sizes, typical_sizes
from modelkiln_service.plan.model import Plan


class EmptyInput(NamedTuple):
    axis: Axis
    """The axis that may have a length of 0."""
    sizes: Sequence[Sizes]
    """The typical and the least sizes, with that length at 0."""

    @property
    def assumption(self) -> Assumption:
        """That it is not empty. A file that is right without this does not check it."""
        return Assumption(sympy.Ge(self.axis.symbol, 1), self.sizes, is_branch=False, is_testable=True)


def find_empty_inputs(plan: Plan, model: nn.Module) -> list[EmptyInput]:
    candidates = [axis for axis in dynamic_axes(plan) if str(axis.size) in plan.constraints.optional]
    return [found for axis in candidates for found in _if_empty_is_none(axis, plan, model)]


def _if_empty_is_none(axis: Axis, plan: Plan, model: nn.Module) -> Iterator[EmptyInput]:
    sizes = [{**each, str(axis.size): 0} for each in (typical_sizes(plan), least_sizes(plan.constraints))]
    try:
        empty = varied_sample(plan, sizes[0])
    except (ArithmeticError, RuntimeError):  # Another input's size, such as `P - 1`, has no meaning there.
        return
    pairs = zip(empty.inputs, plan.inputs.values(), strict=True)
    absent = [
        None if declared.optional and tensor is not None and not tensor.numel() else tensor
        for tensor, declared in pairs
    ]
    for reference in references([empty._replace(inputs=absent)], model, tolerance):
        if reference._replace(sample=empty).compare(model).is_right:
            yield EmptyInput(axis, sizes)


def taken_empty(inputs: Sequence[EmptyInput], guarded: Sequence[Assumption], plan: Plan) -> set[str]:
    """The names of the inputs that a file with these guards takes empty."""
    axes = axis_sizes(plan)
    return {each.axis.input for each in inputs if all(holds(guard.condition, axes, each.sizes[0]) for guard in guarded)}
