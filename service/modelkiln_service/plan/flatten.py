"""Flattens a Plan into one graph of layers and formulas, with no blocks, params or repeats."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from modelkiln_service.diagnostics import Origin
from modelkiln_service.plan.attribute_names import renamed_attributes
from modelkiln_service.plan.dataflow import propagate
from modelkiln_service.plan.model import (
    Copies,
    Expression,
    Layer,
    Operands,
    Placed,
    Plan,
    Ref,
    join,
    prefixes,
)
from modelkiln_service.plan.tensor_parallel import Split
from modelkiln_service.shapes import TensorType
from modelkiln_service.spec.literals import escape
from modelkiln_service.spec.model import Contract, Input, ModelSpec, Node, Output, Value, Wire

_PLACEHOLDER = re.compile(r"\b_(\d+)\b(\[-?\d+\])?")


def flatten(plan: Plan, *, with_shapes: bool = False, splits: Mapping[str, Split] | None = None) -> ModelSpec:
    """A spec with no blocks, params or repeats, which has the same state dict and the same `plan_digest`.

    `with_shapes` gives each layer an `expect` with the shape of its first output. `splits`, by key, become the
    model's `tensor_parallel` if they are all of layers: a block that is split as one does not outlast flattening.
    """
    nodes, results = flat_graph(plan, with_shapes=with_shapes)
    return ModelSpec(
        name=plan.name,
        weights_only=plan.weights_only,
        inputs=tuple(
            Input(
                name=name,
                shape=_dims(tensor),
                dtype=None if _follows_the_model(plan, name) else tensor.dtype.value,
                optional=tensor.optional,
            )
            for name, tensor in plan.root.inputs.items()
        ),
        require=tuple(map(str, plan.requirements)),
        nodes=tuple(_with_attributes(nodes)),
        outputs=tuple(Output(name=name, value=ref) for name, ref in results.items()),
        tensor_parallel=_entries(plan, nodes, splits) if splits else None,
        key_rules=tuple(rule._replace(data=escape(rule.data)) for rule in plan.written_rules),
    )


class FlatNode(NamedTuple):
    """A node of the flat graph, with the refs that it reads and gives, by port."""

    node: Node
    key: str
    operation: Layer | Expression
    inputs: Mapping[str, str]
    results: Mapping[str, str]


def flat_graph(plan: Plan, *, with_shapes: bool = False) -> tuple[list[FlatNode], dict[str, str]]:
    """The nodes in running order, and the ref of each of the model's outputs."""
    flattener = _Flattener(plan, with_shapes)
    return flattener.nodes, propagate(plan.root, {name: name for name in plan.root.inputs}, flattener.add)


def _entries(plan: Plan, nodes: Sequence[FlatNode], splits: Mapping[str, Split]) -> dict[str, Value] | None:
    owners = {str(each.node.id): plan.owner_of(each.key) for each in nodes if isinstance(each.operation, Layer)}
    entries = {name: splits[key].written() for name, key in owners.items() if key in splits}
    return entries if splits.keys() <= set(owners.values()) else None


def _with_attributes(nodes: Sequence[FlatNode]) -> Iterator[Node]:
    """A layer gets an `attribute` where its id would give it another key."""
    renamed = renamed_attributes([str(each.node.id) for each in nodes])
    for node, key, operation, _, _ in nodes:
        is_moved = isinstance(operation, Layer) and renamed.get(str(node.id), node.id) != key
        yield node._replace(attribute=key.replace(".", "/")) if is_moved else node


def _follows_the_model(plan: Plan, name: str) -> bool:
    """Whether an input has whatever dtype the model is compiled in. One declared as float32 stays so in bfloat16."""
    contract = plan.root.contracts.get(name)
    return plan.root.inputs[name].dtype is plan.dtype and (contract is None or contract.dtype in (None, "floating"))


def _dims(tensor: TensorType) -> tuple[int | str, ...]:
    return tuple(s if isinstance(s, int) else str(s) if str(s).isidentifier() else f"$({s})" for s in tensor.shape)


class _Flattener:
    def __init__(self, plan: Plan, with_shapes: bool) -> None:
        self.plan, self.with_shapes = plan, with_shapes
        self.nodes: list[FlatNode] = []
        self.taken = set(plan.root.inputs)
        self.params: dict[Layer, dict[str, Value]] = {}
        self.owners = set(plan.shared.values())

    def add(self, placed: Placed, refs: Mapping[Ref, str]) -> dict[str, str]:
        _, key, operation, step = placed
        name = key.replace(".", "/")
        while name in self.taken:
            name += "_"
        if isinstance(operation, Expression):
            text, sources = _formula_text(operation, step.inputs, refs)
            inputs = {port: ref for ref, port in sources.items()}
            wires = tuple(Wire(ref, port) for port, ref in inputs.items())
            node = Node(id=name, expr=text, inputs=wires, origin=step.node.origin)
            has_default_output = not operation.has_pieces
        else:
            inputs = {port: refs[ref] for port, ref in step.inputs.items() if isinstance(ref, Ref)}
            node = self._node(operation, name, key, inputs, step.node.origin)
            if placed.path in self.plan.later_calls:
                node = node._replace(share=None, tie=None, init=None, trainable=None)
            has_default_output = operation.component.has_default_output
        results = {port: f"{name}.{port}" for port in operation.outputs}
        if has_default_output and results:
            results[next(iter(results))] = name
        self.taken.update([name, *results.values()])
        self.nodes.append(FlatNode(node, key, operation, inputs, results))
        return results

    def _node(self, layer: Layer, name: str, key: str, inputs: Mapping[str, str], origin: Origin) -> Node:
        if layer not in self.params:
            self.params[layer] = escape(layer.component.params())
        ports = layer.component.ports()
        in_order = not ports or ports[0].variadic or list(inputs) == [port.name for port in ports[: len(inputs)]]
        share = self._share(key) if layer.weights or layer.component.plugin() else None
        ties = {w.name: self.plan.aliases.get(join(key, w.name)) for w in layer.weights if share in (None, key)}
        trainable = {own: flag for own, flag in layer.trainable.items() if join(key, own) not in self.plan.aliases}
        schemes = {own: scheme for own, scheme in layer.schemes.items() if join(key, own) not in self.plan.aliases}
        return Node(
            id=name,
            type=layer.component.type_name(),
            params=self.params[layer],
            inputs=tuple(Wire(ref, None if in_order else port) for port, ref in inputs.items()),
            expect=Contract(shape=_dims(next(iter(layer.outputs.values())))) if self.with_shapes else None,
            origin=origin,
            share=share,
            tie={weight or "weight": target for weight, target in ties.items() if target} or None,
            init={weight: scheme.written() for weight, scheme in schemes.items()} or None,
            trainable=trainable.get("", trainable or None),
        )

    def _share(self, key: str) -> str | None:
        """The key of the module that the layer at this key is, if it is shared."""
        if not self.owners:
            return None
        owner = self.plan.owner_of(key)
        return owner if any(prefix in self.owners for prefix in prefixes(owner)) else None


def _formula_text(expression: Expression, inputs: Operands, refs: Mapping[Ref, str]) -> tuple[str, dict[str, str]]:
    """The formula over tensors alone, and its names for them by ref."""
    names: dict[str, str] = {}

    def named(ref: Ref) -> str:
        return names.setdefault(refs[ref], f"x{len(names)}")

    def spelled(match: re.Match[str]) -> str:
        operand = inputs[str(expression.formula.operands[int(match[1])])]
        index = match[2] or ""
        if isinstance(operand, Copies):
            return named(operand.refs[int(index[1:-1])]) if index else f"[{', '.join(map(named, operand.refs))}]"
        return named(operand) + index if isinstance(operand, Ref) else f"size({named(operand.ref)}, {operand.axis})"

    return _PLACEHOLDER.sub(spelled, expression.formula.text), names
