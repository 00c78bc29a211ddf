"""The dynamic axes of a model's inputs, and their sizes in an exported program."""

from __future__ import annotations

from typing import Any, NamedTuple

import sympy
import torch
from torch.export import ExportedProgram

from modelkiln_service.backends.job import Unsupported
from modelkiln_service.plan.model import Plan
from modelkiln_service.shapes import Symbolic


class Axis(NamedTuple):
    input: str
    argument: int
    position: int
    size: Symbolic

    @property
    def symbol(self) -> sympy.Symbol:
        """What stands for it in a condition. Axes of one size have one symbol."""
        return sympy.Symbol(str(self.size), integer=True, nonnegative=True)

    def frozen(self) -> Unsupported:
        return Unsupported(f"cannot be exported with a dynamic {self.size} (axis {self.position} of {self.input})")


def dynamic_axes(plan: Plan) -> list[Axis]:
    return [
        Axis(name, argument, index, size)
        for argument, (name, tensor) in enumerate(plan.inputs.items())
        for index, size in enumerate(tensor.shape)
        if isinstance(size, Symbolic)
    ]


def is_fixed(size: int | torch.SymInt) -> bool:
    return isinstance(size, int) or bool(size.node.expr.is_number)


def check_not_frozen(program: ExportedProgram, plan: Plan) -> None:
    for axis, size in exported_sizes(program, plan).items():
        if is_fixed(size):
            raise axis.frozen()


def exported_sizes(program: ExportedProgram, plan: Plan) -> dict[Axis, Any]:
    arguments = input_nodes(program)
    return {axis: arguments[axis.argument].meta["val"].shape[axis.position] for axis in dynamic_axes(plan)}


def input_nodes(program: ExportedProgram) -> list[torch.fx.Node]:
    placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    return [placeholders[name] for name in program.graph_signature.user_inputs]
