"""The Plan's outline: a row for each node of the expanded model, with its shapes and costs, for reports."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from modelkiln_service.plan.model import (
    ANCHOR,
    Copies,
    Expression,
    Graph,
    Layer,
    Operands,
    Plan,
    Ref,
    Repeat,
    Step,
    Totals,
    describe_contract,
    join,
)
from modelkiln_service.shapes import TensorType
from modelkiln_service.shapes.costs import Cost, rewrite

_KINDS = {Layer: "layer", Expression: "formula", Graph: "block", Repeat: "repeat", type(None): "unknown"}


class Edge(NamedTuple):
    port: str
    source: str
    source_port: str


@dataclass(frozen=True, slots=True)
class Row:
    """The fields of the protocol's NodeInfo."""

    path: str
    parent: str
    kind: str
    type: str
    params: Mapping[str, Any]
    inputs: list[Edge]
    outputs: Mapping[str, TensorType]
    results: list[Edge]
    parameter_count: int
    weight_bytes: int
    macs: Cost
    contracts: list[str]
    same_as_previous: bool
    line: int
    doc: str


def outline(plan: Plan) -> Iterator[Row]:
    """In running order, each block or repeat before its contents."""
    outliner = _Outliner(plan)
    for step in plan.root.steps:
        yield from outliner.rows(step, "", "", outliner.edges(step.inputs, plan.root, ""))


def model_results(plan: Plan) -> list[Edge]:
    return _Outliner(plan).edges(plan.root.results, plan.root, "")


class _Outliner:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._simplify = simplify = cache(plan.sizes.simplify)
        self._cost = cache(lambda cost: rewrite(cost, simplify, plan.sizes))
        self._ids = cache(lambda graph: frozenset(step.id for step in graph.steps))

    def edges(self, inputs: Operands, graph: Graph, path: str) -> list[Edge]:
        return [
            Edge(port, join(path, ref.node), ref.port) if ref.node in self._ids(graph) else Edge(port, "", ref.node)
            for port, ref in _refs(inputs)
        ]

    def rows(self, step: Step, parent: str, key: str, inputs: list[Edge], previous: Step | None = None) -> list[Row]:
        path, key, operation = join(parent, step.id), join(key, step.attribute), step.operation
        totals = operation.totals if operation else Totals()
        name, params = step.node.type or step.node.expr or "", step.node.params
        contracts = [f"expect: {describe_contract(step.node.expect)}"] if step.node.expect else []
        results: list[Edge] = []
        inner: list[Row] = []
        parameters = weight_bytes = 0
        if isinstance(operation, Layer):
            name, params = operation.component.type_name(), operation.component.params()
            for weight in () if path in self.plan.later_calls else operation.weights:
                if join(key, weight.name) not in self.plan.aliases:
                    parameters += math.prod(weight.shape) * weight.trainable
                    weight_bytes += math.prod(weight.shape) * (weight.dtype or self.plan.dtype).size_bytes
        elif isinstance(operation, Graph):
            name, params = operation.name, dict(operation.params)
            contracts += [f"{port}: {describe_contract(contract)}" for port, contract in operation.contracts.items()]
            results = self.edges(operation.results, operation, path)
            for each in operation.steps:
                inner += self.rows(each, path, key, self.edges(each.inputs, operation, path))
        elif isinstance(operation, Repeat):
            outside = {ref: port for port, ref in _refs(step.inputs)}
            for index, copy in enumerate(operation.copies):
                edges = [
                    Edge(port, f"{path}.{ref.copy}", ref.port)
                    if ref.node == step.id
                    else Edge(port, "", outside.get(ref, port))
                    for port, ref in _refs(copy.inputs)
                ]
                inner += self.rows(copy, path, key, edges, operation.copies[index - 1] if index else None)
            name, params = inner[0].type, {"repeat": len(operation.copies)}
            results = [Edge(port, f"{path}.{len(operation.copies) - 1}", port) for port in operation.outputs]
        children = [row for row in inner if row.parent == path]
        outputs = operation.outputs if operation else {}
        row = Row(
            path=path,
            parent=parent,
            kind=_KINDS[type(operation)],
            type=name,
            params=params,
            inputs=inputs,
            outputs={port: tensor.map_sizes(self._simplify) for port, tensor in outputs.items()},
            results=results,
            parameter_count=parameters + sum(child.parameter_count for child in children),
            weight_bytes=weight_bytes + sum(child.weight_bytes for child in children),
            macs=self._cost(totals.macs),
            contracts=contracts,
            same_as_previous=previous is not None and _are_alike(step, previous),
            line=step.node.origin.line,
            doc=step.node.doc,
        )
        return [row, *inner]


def _are_alike(step: Step, other: Step) -> bool:
    first, second = step.operation, other.operation
    if isinstance(first, Expression) and isinstance(second, Expression):
        return (first.formula.text, first.outputs) == (second.formula.text, second.outputs)
    return first is second


def _refs(inputs: Operands) -> Iterator[tuple[str, Ref]]:
    """The tensors among the operands. Reading a size or a device is no flow of data."""
    for port, operand in inputs.items():
        if isinstance(operand, Copies):
            yield port, operand.refs[-1]
        elif isinstance(operand, Ref) and port != ANCHOR:
            yield port, operand
