"""Optional inputs for which an empty tensor means None, as a key/value cache does before the first step.

An exported file has one signature, and cannot be given None. So it takes the empty tensor, and is verified on it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import sympy
from torch import nn

from modelkiln_service.backends.export.assumptions import Assumption, axis_sizes, size_caveat
from modelkiln_service.backends.export.axes import Axis, dynamic_axes
from modelkiln_service.backends.export.conditions import holds
from modelkiln_service.backends.export.verifier import tolerance
from modelkiln_service.backends.job import optional_input_warnings
from modelkiln_service.backends.verification.comparison import references
from modelkiln_service.backends.verification.samples import varied_sample
from modelkiln_service.backends.verification.sizes import Sizes, least_sizes, typical_sizes
from modelkiln_service.diagnostics import Diagnostic
from modelkiln_service.plan.model import Plan


class EmptyInput(NamedTuple):
    axes: Sequence[Axis]
    """Those of one size, which may be 0."""
    sizes: Sequence[Sizes]
    """The typical and the least sizes, with that one at 0."""

    @property
    def assumption(self) -> Assumption:
        """The assumption that the input is not empty. A file that is right without it does not check it."""
        return Assumption(sympy.Ge(self.axes[0].symbol, 1), self.sizes, is_branch=False, is_testable=True)


def find_empty_inputs(plan: Plan, model: nn.Module) -> list[EmptyInput]:
    by_symbol: dict[str, list[Axis]] = {}
    for axis in dynamic_axes(plan):
        if str(axis.size) in plan.constraints.optional:
            by_symbol.setdefault(str(axis.size), []).append(axis)
    return [found for axes in by_symbol.values() for found in _if_empty_is_none(axes, plan, model)]


def _if_empty_is_none(axes: Sequence[Axis], plan: Plan, model: nn.Module) -> Iterator[EmptyInput]:
    sizes = [{**each, str(axes[0].size): 0} for each in (typical_sizes(plan), least_sizes(plan.constraints))]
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
            yield EmptyInput(axes, sizes)


def input_caveats(
    inputs: Sequence[EmptyInput], guarded: Sequence[Assumption], plan: Plan, file_name: str
) -> list[Diagnostic]:
    """The warnings for a file with these guards: of the sizes that it refuses, and of optional inputs that it needs."""
    axes, not_empty = axis_sizes(plan), [each.assumption for each in inputs]
    taken = (each for each in inputs if all(holds(guard.condition, axes, each.sizes[0]) for guard in guarded))
    return [
        *size_caveat([guard for guard in guarded if guard not in not_empty], file_name),
        *optional_input_warnings(plan, file_name, {axis.input for each in taken for axis in each.axes}),
    ]
