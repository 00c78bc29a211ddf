"""Warnings where backward would fail, found by tracing the autograd graph from the parameters to the outputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from modelkiln_service.analysis.context import AnalysisContext, TooCostly
from modelkiln_service.diagnostics import Code
from modelkiln_service.formulas.terms import Gap
from modelkiln_service.plan.dataflow import propagate
from modelkiln_service.plan.model import (
    Layer,
    Operand,
    Placed,
    Plan,
    Ref,
    Step,
    join,
    refs_in,
)


@dataclass(eq=False, slots=True)
class _Value:
    """A tensor that requires a gradient."""

    path: str
    step: Step
    parents: list[_Value]
    gaps: list[Gap] = field(default_factory=list)


def warn_of_missing_derivatives(context: AnalysisContext, plan: Plan) -> None:
    if context.max_steps is not None and plan.root.totals.nodes > context.max_steps:
        raise TooCostly
    pending: list[_Value] = list(propagate(plan.root, {}, _Tracer(plan).trace).values())
    reached = dict.fromkeys(pending)
    while pending:
        parents = dict.fromkeys(parent for parent in pending.pop().parents if parent not in reached)
        reached |= parents
        pending += parents
    for value in sorted((each for each in reached if each.gaps), key=lambda each: each.path):
        node = value.step.node
        origin = node.origin if node.expr is None else node.origin.at("expr")
        for gap in value.gaps:
            message = f"cannot be trained through: {gap.reason}"
            context.report_at(origin, value.path, Code.NO_DERIVATIVE, message, gap.hint, node.type or "formula")


class _Tracer:
    def __init__(self, plan: Plan) -> None:
        self.aliases = plan.aliases
        self.frozen = (
            {each.name for each in plan.tensors if each.weight.frozen} if plan.root.totals.has_frozen else set()
        )
        self.saved: defaultdict[str, list[_Value]] = defaultdict(list)
        """By the key of a weight, the results whose backward needs it unchanged."""

    def trace(self, placed: Placed, values: Mapping[Ref, _Value]) -> dict[str, _Value]:
        path, key, operation, step = placed
        read = {port: list(_tracked(operand, values)) for port, operand in step.inputs.items()}
        if isinstance(operation, Layer):
            value = self._layer(operation, _Value(path, step, []), key, read)
            return {port: value for port, tensor in operation.outputs.items() if value and tensor.dtype.is_floating}
        results = {}
        for port, flow in zip(operation.outputs, operation.formula.flows, strict=True):
            live = [(read[str(operand)], gap) for operand, gap in flow if read[str(operand)]]
            if live:
                parents = [parent for found, _ in live for parent in found]
                results[port] = _Value(path, step, parents, sorted({gap for _, gap in live if gap}))
        return results

    def _layer(self, layer: Layer, value: _Value, key: str, read: Mapping[str, list[_Value]]) -> _Value | None:
        constant = {port.name for port in layer.component.ports() if not port.differentiable}
        value.parents = [parent for port, found in read.items() if port not in constant for parent in found]
        keys = (join(key, weight.name) for weight in layer.weights if weight.trainable)
        trained = [owner for each in keys if (owner := self.aliases.get(each, each)) not in self.frozen]
        for owner in trained:
            if layer.component.overwrites_weights:
                for earlier in self.saved.pop(owner, ()):
                    reason = f"backward needs {owner} as it was, and {value.path} then renormalises it in place"
                    earlier.gaps.append(Gap(reason, "leave max_norm out, or do not share that weight"))
            # The gradient of a layer's input is computed from its weights.
            if value.parents:
                self.saved[owner].append(value)
        return value if value.parents or trained else None


def _tracked(operand: Operand, values: Mapping[Ref, _Value]) -> Iterator[_Value]:
    return filter(None, map(values.get, refs_in(operand)))
