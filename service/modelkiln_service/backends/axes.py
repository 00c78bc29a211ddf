"""Whether an exported program takes every size that the spec allows.

While it exports, torch assumes whatever lets it go on, from `T != 1` to `T == 7`, and ONNX keeps no trace of that.
An axis that became a constant is an error. Any other assumption is tried against sizes that the spec allows. Where
one breaks it, the program is run at that size beside the model. Most assumptions are only about memory layout, so the
two agree, and the assumption is dropped. Otherwise it becomes a warning.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import sympy
import torch
from torch import nn
from torch.export import ExportedProgram
from torch.export.exported_program import _convert_guards_to_code

from modelkiln_service.analysis.plan import Plan
from modelkiln_service.backends.examples import agrees, example_inputs, other_sizes, typical_sizes
from modelkiln_service.backends.job import Unsupported
from modelkiln_service.diagnostics import Code, Diagnostic
from modelkiln_service.shapes import Symbolic, evaluate

_CONDITIONS_SHOWN = 3


class Axis(NamedTuple):
    input: str
    argument: int
    position: int
    size: Symbolic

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
    for axis, size in _exported_sizes(program, plan).items():
        if is_fixed(size):
            raise axis.frozen()


def widen(program: ExportedProgram, model: nn.Module, plan: Plan, file_name: str) -> Iterator[Diagnostic]:
    """Takes the needless assumptions out of the program's guards, and warns of those that rule out a size."""
    exported = _exported_sizes(program, plan)
    if not exported:
        return
    environment = next(iter(exported.values())).node.shape_env
    # Torch gave each axis a symbol of its own, and may since have found it equal to an expression in the others.
    names = {axis: sympy.Symbol(str(axis.size), integer=True) for axis in exported}
    spelling = {size.node.expr: names[axis] for axis, size in reversed(exported.items()) if size.node.expr.is_Symbol}
    guards = [environment.replace(guard.expr).xreplace(spelling) for guard in environment.guards]
    equalities = [sympy.Eq(names[axis], size.node.expr.xreplace(spelling)) for axis, size in exported.items()]
    unguarded = cache(lambda: program.module(check_guards=False))
    needless: set[sympy.Basic] = set()
    needed: set[sympy.Basic] = set()
    for sizes in other_sizes(plan, typical_sizes(plan)):
        values = {name: sympy.Integer(evaluate(axis.size, sizes)) for axis, name in names.items()}
        if broken := {condition for condition in (*guards, *equalities) if _is_false(condition, values)}:
            verdict = agrees(unguarded(), model, example_inputs(plan, sizes))
            if verdict is not None:
                (needless if verdict else needed).update(broken)
    if needless := needless - needed:
        environment.guards[:] = [g for g, each in zip(environment.guards, guards, strict=False) if each not in needless]
        program._guards_code = _convert_guards_to_code(program.graph_module)
    if needed:
        conditions = " and ".join(sorted(map(str, needed), key=lambda text: (len(text), text))[:_CONDITIONS_SHOWN])
        message = f"{file_name} does not take every size that the spec allows: torch.export assumed {conditions}"
        yield Diagnostic(Code.FORMAT_CAVEAT, message, hint="torchscript and python take them all")


def _is_false(condition: Any, values: dict[Any, Any]) -> bool:
    try:
        return condition.xreplace(values) is sympy.false
    except ZeroDivisionError:
        return True


def _exported_sizes(program: ExportedProgram, plan: Plan) -> dict[Axis, Any]:
    placeholders = {node.name: node.meta["val"] for node in program.graph.find_nodes(op="placeholder")}
    arguments = [placeholders[name] for name in program.graph_signature.user_inputs]
    return {axis: arguments[axis.argument].shape[axis.position] for axis in dynamic_axes(plan)}
