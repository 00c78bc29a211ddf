"""The assumptions that torch.export made about sizes (its guards), and counterexamples that the spec allows.

While it exports, torch assumes whatever lets it go on, from `T != 1` to `T <= 100`, and ONNX keeps no trace of that.
One that follows from the spec's constraints needs no more thought. Any other has counterexamples, at its boundary.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import sympy
import torch
from torch.export import ExportedProgram

from modelkiln_service.backends.export import conditionals
from modelkiln_service.backends.export.axes import dynamic_axes, exported_sizes
from modelkiln_service.backends.export.conditions import (
    Condition,
    UnknownFunction,
    holds,
    python_text,
    scan,
    where_false,
)
from modelkiln_service.backends.job import Unsupported
from modelkiln_service.backends.verification.sizes import Sizes, least_sizes, typical_sizes
from modelkiln_service.diagnostics import Code, Diagnostic
from modelkiln_service.plan.model import Plan
from modelkiln_service.shapes.sizes import Size, symbols_in

_CONDITIONS_SHOWN = 3
_EXPORTING_CODE = (Path(torch.__file__).parent, Path(__file__).parents[1])
"""Torch and all of `backends`. A guard that arises anywhere else is a branch in the model's own code."""


class Assumption(NamedTuple):
    condition: Condition
    counterexamples: Sequence[Sizes]
    """Empty if none was found, though the constraints do not rule one out."""
    is_branch: bool
    """Whether the model's own code branches on it."""
    is_testable: bool
    """Whether a file that is right at the counterexamples can do without it.

    That is so of torch's own choices, of a layout or a kernel. Of a branch in the model's code it is so only if the
    other side is for one size alone, since two sides may agree at their boundary and part later.
    """


def axis_sizes(plan: Plan) -> dict[sympy.Symbol, Size]:
    return {axis.symbol: axis.size for axis in dynamic_axes(plan)}


def find_assumptions(program: ExportedProgram, plan: Plan) -> list[Assumption]:
    """The assumptions that may be false at a size that the spec allows."""
    axes, typical = axis_sizes(plan), typical_sizes(plan)
    assumptions = []
    for condition, is_branch in _conditions(program, plan).items():
        try:
            holds(condition, axes, typical)
        except UnknownFunction:
            if is_branch:
                raise Unsupported(f"branches on {condition}, which an exported file cannot check") from None
            continue
        parts = where_false(condition, axes, plan.constraints)
        found = [*scan(condition, axes, plan.constraints, typical)] if parts is None else []
        for part in parts or ():
            with suppress(ValueError):
                found.append(part.example(typical))
        names = symbols_in(axes[each] for each in condition.free_symbols)
        is_one_size = bool(parts) and all(
            isinstance(part.definitions.get(name), int) for part in parts or () for name in names
        )
        if found or (is_branch and parts != []):
            is_testable = bool(found) and (is_one_size or not is_branch)
            assumptions.append(Assumption(condition, found, is_branch, is_testable))
    return assumptions


def least_meeting(needed: Sequence[Assumption], plan: Plan) -> Sizes:
    """The least sizes at which these hold, as far as integer arithmetic can tell."""
    axes, constraints = axis_sizes(plan), plan.constraints
    for assumption in needed:
        parts = where_false(sympy.Not(assumption.condition), axes, constraints) or ()
        constraints = next((part for part in parts if part.is_satisfiable()), constraints)
    return least_sizes(constraints)


def _conditions(program: ExportedProgram, plan: Plan) -> dict[Condition, bool]:
    """The conditions that torch recorded, each with whether the model's own code branches on it."""
    exported = exported_sizes(program, plan)
    if not exported:
        return {}
    environment = next(iter(exported.values())).node.shape_env
    # Torch gave each axis a symbol of its own, and may since have found it equal to an expression in the others.
    symbols = {size.node.expr: axis.symbol for axis, size in reversed(exported.items()) if size.node.expr.is_Symbol}
    # It takes no axis to be 1, and keeps no record of where that mattered.
    recorded = [(sympy.Ne(axis.symbol, 1), False) for axis in exported]
    recorded += [(sympy.Eq(axis.symbol, size.node.expr), True) for axis, size in exported.items()]
    recorded += [(environment.replace(guard.expr), _is_branch(guard)) for guard in environment.guards]
    known = axis_sizes(plan).keys()
    conditions: dict[Condition, bool] = {}
    for whole, is_branch in recorded:
        for condition in sympy.And.make_args(whole.xreplace(symbols)):
            if condition.free_symbols and condition.free_symbols <= known:
                conditions[condition] = is_branch or conditions.get(condition, False)
    return conditions


def _is_branch(guard: Any) -> bool:
    file = getattr(guard.sloc.framework_loc, "filename", torch.__file__)
    return file == conditionals.__file__ or not any(map(Path(file).is_relative_to, _EXPORTING_CODE))


def size_caveat(needed: Sequence[Assumption], file_name: str) -> Iterator[Diagnostic]:
    """The warning for a file that guards these assumptions."""
    if texts := sorted({python_text(each.condition) for each in needed}, key=lambda text: (len(text), text)):
        more = ", among others" if len(texts) > _CONDITIONS_SHOWN else ""
        message = (
            f"{file_name} does not take every size that the spec allows, and raises an error at the others: "
            f"torch.export assumed {' and '.join(texts[:_CONDITIONS_SHOWN])}{more}"
        )
        yield Diagnostic(Code.FORMAT_CAVEAT, message, hint="the python format takes them all")
