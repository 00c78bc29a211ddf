"""The dtype and device of the tensors that `forward` creates, which follow the module when it is cast or moved.

A formula that cannot read them from its own tensors leaves holes (placeholders). A block fills those from one of its
weights. A block without weights takes them as arguments, and the model itself then falls back on its inputs.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from modelkiln_service import code
from modelkiln_service.backends.source.names import Namer, member
from modelkiln_service.code import Expr
from modelkiln_service.formulas.terms import DEVICE, MODEL_DTYPE
from modelkiln_service.plan.model import Expression, Graph, Layer, Step, join
from modelkiln_service.shapes import DType

_ATTRIBUTES = {MODEL_DTYPE: "dtype", DEVICE: "device"}


def holes_passed_to(graph: Graph) -> list[str]:
    """The holes that a block's caller fills, in the order of the arguments after its inputs."""
    return [] if next(_weights(graph.steps), None) else _holes_in(graph.steps)


def fill_holes(forward: ast.FunctionDef, graph: Graph, dtype: DType, namer: Namer) -> None:
    if not (holes := _holes_in(graph.steps)):
        return
    values = {MODEL_DTYPE: code.literal(dtype), DEVICE: code.literal(None)}
    if weight := min(_weights(graph.steps), key=lambda weight: weight[0], default=None):
        values = {hole: code.attribute(member(weight[1]), _ATTRIBUTES[hole]) for hole in holes}
    elif graph.is_root:
        for argument, tensor in reversed(list(zip(forward.args.args[1:], graph.inputs.values(), strict=True))):
            for hole in () if tensor.optional else _ATTRIBUTES if tensor.follows(dtype) else [DEVICE]:
                values[hole] = code.attribute(code.name(argument.arg), _ATTRIBUTES[hole])
    else:
        for hole in holes:
            name = namer.new(_ATTRIBUTES[hole])
            annotation: Expr = code.expr("torch.dtype" if hole == MODEL_DTYPE else "torch.device | None")
            forward.args.args.append(ast.arg(name, annotation))
            forward.args.defaults.append(values[hole])
            values[hole] = code.name(name)
    forward.body = code.fill(forward.body, values)


def _holes_in(steps: Sequence[Step]) -> list[str]:
    found: set[str] = set()
    for operation, step in {step.operation: step for step in steps}.items():
        if isinstance(operation, Expression):
            found |= operation.formula.holes
        elif step.contents:
            found.update(holes_passed_to(operation) if isinstance(operation, Graph) else _holes_in(step.contents))
    return [hole for hole in _ATTRIBUTES if hole in found]


def _weights(steps: Sequence[Step], key: str = "") -> Iterator[tuple[tuple[bool, int], str]]:
    """The keys of weights in the model's dtype, each after its rank: our own layers first, and then the nearest."""
    for step in steps:
        if not step.operation or not step.operation.totals.weight_bytes:
            continue
        inner = join(key, step.attribute)
        if isinstance(step.operation, Layer):
            for weight in step.operation.weights:
                if weight.dtype is None:
                    yield (bool(step.operation.component.plugin()), inner.count(".")), join(inner, weight.name)
        elif first := next(_weights(step.contents, inner), None):
            yield first
