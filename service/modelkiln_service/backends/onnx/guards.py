"""Run-time guards that make an ONNX graph fail at the sizes for which it would be wrong.

ONNX has no assertion. A Gather out of bounds is an error by its standard, and runtimes report the node's name.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from modelkiln_service.backends.export.assumptions import Assumption
from modelkiln_service.backends.export.axes import Axis
from modelkiln_service.backends.export.conditions import Operator
from modelkiln_service.backends.export.guards import emit_guards
from modelkiln_service.plan.model import Plan

# On doubles, which hold every size exactly.
_OPERATORS: dict[Operator, str | Callable[..., ir.Value]] = {
    operator.add: "Add",
    operator.sub: "Sub",
    operator.mul: "Mul",
    operator.pow: "Pow",
    operator.truediv: "Div",
    operator.floordiv: lambda op, a, b: op("Floor", op("Div", a, b)),
    operator.mod: lambda op, a, b: op("Sub", a, op("Mul", b, op("Floor", op("Div", a, b)))),
    operator.neg: "Neg",
    torch.sym_max: "Max",
    torch.sym_min: "Min",
    torch.sym_float: "Identity",
    math.trunc: lambda op, a: op("Mul", op("Sign", a), op("Floor", op("Abs", a))),
    operator.eq: "Equal",
    operator.ne: lambda op, a, b: op("Not", op("Equal", a, b)),
    operator.lt: "Less",
    operator.le: "LessOrEqual",
    operator.gt: "Greater",
    operator.ge: "GreaterOrEqual",
    operator.and_: "And",
    operator.or_: "Or",
    torch.sym_not: "Not",
}


def insert_guards(graph: ir.Graph, plan: Plan, needed: Sequence[Assumption]) -> None:
    """Adds checks of sizes to the graph. Each output depends on them, so that no optimiser can remove them."""

    def op(op_type: str, *operands: Any, name: str | None = None, **attributes: Any) -> ir.Value:
        inputs = [each if isinstance(each, ir.Value) else constant(np.float64(each)) for each in operands]
        graph.append(node := ir.node(op_type, inputs, attributes, name=name))
        return node.outputs[0]

    def constant(value: Any) -> ir.Value:
        return op("Constant", value=ir.tensor(np.asarray(value)))

    def apply(function: Operator, *operands: Any) -> ir.Value:
        written = _OPERATORS[function]
        return op(written, *operands) if isinstance(written, str) else written(op, *operands)

    def size_of(axis: Axis) -> ir.Value:
        size = op("Shape", graph.inputs[axis.argument], start=axis.position, end=axis.position + 1)
        return op("Cast", size, to=ir.DataType.DOUBLE)

    zero = constant(np.zeros(1, np.int64))
    for holds, message in emit_guards(plan, needed, size_of, apply):
        is_broken = op("Cast", op("Not", holds), to=ir.DataType.INT64)
        zero = op("Gather", zero, is_broken, name=message)
    for position, value in enumerate(graph.outputs):
        checked = op("Reshape", value, op("Add", op("Shape", value), zero), allowzero=1)
        checked.type, checked.shape = value.type, value.shape
        checked.name, value.name = value.name, f"{value.name}:unchecked"
        graph.outputs[position] = checked
