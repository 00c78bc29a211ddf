"""The checks that an exported file makes of its inputs' sizes: the spec's `require`, and what torch.export assumed."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import torch

from modelkiln_service.backends.export.assumptions import Assumption
from modelkiln_service.backends.export.axes import Axis, dynamic_axes
from modelkiln_service.backends.export.conditions import compute, python_text
from modelkiln_service.plan.model import Plan
from modelkiln_service.shapes import conditions
from modelkiln_service.shapes.condition_solver import where_passed
from modelkiln_service.shapes.conditions import Operation, Operator, Tree

_SYMBOLIC: Mapping[Operator, Operator] = {min: torch.sym_min, max: torch.sym_max}


def emit_guards(
    plan: Plan, needed: Sequence[Assumption], size_of: Callable[[Axis], Any], apply: Callable[..., Any]
) -> Iterator[tuple[Any, str]]:
    """Writes each condition into a graph, by `size_of(axis)` and `apply(operator, *operands)`, with its error."""
    axes = dynamic_axes(plan)
    # The file's signature checks a size that the constraints have fixed.
    fixed = {name: size for name, size in plan.constraints.definitions.items() if isinstance(size, int)}
    named = {str(plan.root.inputs[axis.input].shape[axis.position]): axis for axis in reversed(axes)}
    for requirement in plan.requirements:
        if isinstance(condition := conditions.given(where_passed(requirement, plan.constraints), fixed), Operation):
            emitted = conditions.fold(_total(condition), lambda name: size_of(named[name]), partial(_apply, apply))
            yield emitted, f"the model requires {requirement}"
    by_symbol = {axis.symbol: axis for axis in axes}
    for condition, *_ in needed:
        sizes = {each: size_of(by_symbol[each]) for each in sorted(condition.free_symbols, key=str)}
        yield compute(condition, sizes, apply), f"this file was exported for sizes with {python_text(condition)}"


def _apply(apply: Callable[..., Any], function: Operator, *operands: Any) -> Any:
    if function is abs:
        return apply(torch.sym_max, operands[0], apply(operator.neg, operands[0]))
    step = partial(apply, _SYMBOLIC.get(function, function))
    return step(*operands) if len(operands) == 1 else reduce(step, operands)


def _total(tree: Tree) -> Tree:
    """A graph computes both sides of an `or`, so a comparison whose integer divisor is 0 must be false, not fail."""
    if not isinstance(tree, Operation):
        return tree
    if tree.operator in conditions.LOGIC:
        return Operation(tree.operator, tuple(map(_total, tree.operands)))
    nonzero: list[Tree] = []

    def apply(function: Operator, *operands: Tree) -> Tree:
        is_division = function in (operator.truediv, operator.floordiv, operator.mod)
        if is_division and isinstance(divisor := operands[1], Operation | str) and conditions.as_size(divisor):
            nonzero.append(Operation(operator.ne, (divisor, 0)))
            is_zero = Operation(max, (Operation(operator.sub, (1, Operation(abs, (divisor,)))), 0))
            operands = operands[0], Operation(operator.add, (divisor, is_zero))
        return Operation(function, operands)

    return conditions.build(operator.and_, conditions.fold(tree, str, apply), *nonzero)
