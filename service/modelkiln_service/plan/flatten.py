"""The Plan as one flat graph, with nothing left to work out; and from that, a name for what the model computes."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from modelkiln_service.diagnostics import Origin
from modelkiln_service.plan.effects import may_draw, updated_weights
from modelkiln_service.plan.model import Copies, Expression, Graph, Layer, Operand, Plan, Ref, Repeat, Step, join
from modelkiln_service.shapes import TensorType
from modelkiln_service.spec.model import Contract, Input, ModelSpec, Node, Output, Value, Wire

_PLACEHOLDER = re.compile(r"\b_(\d+)\b(\[-?\d+\])?")
_SQUEEZE = re.compile(r"\bsqueeze\(")


def flatten(plan: Plan, *, with_shapes: bool = False) -> ModelSpec:
    """A spec with no blocks, params or repeats, which has the same state dict and the same `plan_digest`.

    `with_shapes` gives each layer an `expect` with the shape of its first output.
    """
    flattener = _Flattener(plan, with_shapes)
    results = flattener.graph(plan.root, "", {name: name for name in plan.root.inputs})
    return ModelSpec(
        name=plan.name,
        inputs=tuple(
            Input(
                name=name,
                shape=_dims(tensor),
                dtype=None if _follows_the_model(plan, name) else tensor.dtype.value,
                optional=tensor.optional,
            )
            for name, tensor in plan.root.inputs.items()
        ),
        nodes=tuple(use.node for use in flattener.uses),
        outputs=tuple(Output(name=name, value=ref) for name, ref in results.items()),
    )


@lru_cache(maxsize=2)
def plan_digest(plan: Plan) -> str:
    """Equal for specs that differ only in notation, grouping, or the names of blocks and of nodes without weights.

    It covers the tensors, and all that the outputs are computed from, with the order of the effects among that. Nodes
    that no output reads count only by their tensors, since whether they run depends on the grouping.
    """
    flattener = _Flattener(plan)
    results = flattener.graph(plan.root, "", {name: name for name in plan.root.inputs})
    uses = _read_by(set(results.values()), flattener.uses)
    digests = {name: _digest(name) for name in plan.root.inputs}
    for use, turn in zip(uses, _turns(uses, plan), strict=True):
        sources = {port: digests[ref] for port, ref in use.inputs.items()}
        if isinstance(use.operation, Expression):
            terms: list[object] = [use.node.expr, list(sources.values()), *_squeezed(use.operation, plan)]
        else:
            terms = [use.node.type, use.node.params, sources, use.key if use.operation.weights else None]
        digest = _digest(terms if turn is None else [*terms, turn])
        is_whole = isinstance(use.operation, Expression) and not use.operation.has_pieces
        digests |= {ref: digest if is_whole else f"{digest}.{port}" for port, ref in use.results.items()}
    return _digest(
        [
            plan.dtype,
            [(name, str(tensor)) for name, tensor in plan.root.inputs.items()],
            [(name, digests[ref]) for name, ref in results.items()],
            [(t.name, t.dtype, t.aliases, repr(t.weight)) for t in plan.tensors],
            plan.plugins,
            *_shared_plugins(uses),
        ]
    )


class _Use(NamedTuple):
    """A node of the flat graph, with the refs that it reads and gives, by port."""

    node: Node
    key: str
    operation: Layer | Expression
    inputs: Mapping[str, str]
    results: Mapping[str, str]


def _read_by(refs: set[str], uses: Sequence[_Use]) -> list[_Use]:
    live = []
    for use in reversed(uses):
        if not refs.isdisjoint(use.results.values()):
            live.append(use)
            refs.update(use.inputs.values())
    return live[::-1]


def _turns(uses: Sequence[_Use], plan: Plan) -> list[int | None]:
    """For a node with an effect, its place among those. It is None where the wiring already says what that is."""
    turns: list[int | None] = []
    count, effects_before = 0, dict.fromkeys(plan.root.inputs, 0)
    for use, has_effect in zip(uses, _effects(uses, plan), strict=True):
        before = max((effects_before[ref] for ref in use.inputs.values()), default=0)
        turns.append(count if has_effect and before < count else None)
        count += has_effect
        effects_before |= dict.fromkeys(use.results.values(), count if has_effect else before)
    return turns


def _effects(uses: Sequence[_Use], plan: Plan) -> list[bool]:
    """Whether each node draws random numbers, or holds a shared tensor that a call changes."""
    draws = cache(may_draw)
    layers = [(use.key, use.operation) for use in uses if isinstance(use.operation, Layer)] if plan.aliases else []

    def stored(key: str, name: str) -> str:
        return plan.aliases.get(join(key, name), join(key, name))

    updated = {stored(key, name) for key, layer in layers for name in updated_weights(layer)}
    contested = updated.intersection(plan.aliases.values())
    holders = {key: layer for key, layer in layers if any(stored(key, w.name) in contested for w in layer.weights)}
    # A Parameter node hands on the tensor itself, so any later node may see it change.
    is_exposed = any(not layer.inputs for layer in holders.values())
    return [is_exposed or use.key in holders or draws(use.operation) for use in uses]


def _squeezed(expression: Expression, plan: Plan) -> list[list[str]]:
    """Which axes `squeeze` drops is not in the text, and depends on the sizes that any node, read or not, has fixed."""
    if not (plan.constraints.definitions and _SQUEEZE.search(expression.formula.text)):
        return []
    return [[str(plan.constraints.simplify(size)) for size in each.shape] for each in expression.outputs.values()]


def _shared_plugins(uses: Sequence[_Use]) -> list[list[int]]:
    """The uses of each plugin that is one module, whose state need not be in any tensor."""
    plugins = [use.node for use in uses if isinstance(use.operation, Layer) and use.operation.component.plugin()]
    groups: dict[str, list[int]] = {}
    for index, node in enumerate(plugins):
        if node.share:
            groups.setdefault(node.share, []).append(index)
    return [group for group in groups.values() if len(group) > 1]


def _digest(data: object) -> str:
    return "sha256:" + hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()


def _follows_the_model(plan: Plan, name: str) -> bool:
    """Whether an input has whatever dtype the model is compiled in. One declared as float32 stays so in bfloat16."""
    contract = plan.root.contracts.get(name)
    return plan.root.inputs[name].dtype is plan.dtype and (contract is None or contract.dtype in (None, "floating"))


def _dims(tensor: TensorType) -> tuple[int | str, ...]:
    return tuple(s if isinstance(s, int) else str(s) if str(s).isidentifier() else f"$({s})" for s in tensor.shape)


def _escaped(value: Value) -> Value:
    if isinstance(value, list | tuple):
        return [_escaped(item) for item in value]
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    return f"${value}" if isinstance(value, str) and value.startswith("$") else value


class _Flattener:
    def __init__(self, plan: Plan, with_shapes: bool = False) -> None:
        self.plan, self.with_shapes = plan, with_shapes
        self.uses: list[_Use] = []
        self.taken = set(plan.root.inputs)
        self.params: dict[Layer, dict[str, Value]] = {}
        self.owners = set(plan.shared.values())

    def graph(self, graph: Graph, key: str, inputs: Mapping[str, str]) -> dict[str, str]:
        refs = {Ref(name): ref for name, ref in inputs.items()}
        for step in graph.steps:
            step_key = join(key, step.attribute)
            if isinstance(step.operation, Repeat):
                for index, copy in enumerate(step.contents):
                    results = self._step(copy, join(step_key, copy.attribute), refs)
                    refs |= {Ref(step.id, port, index): ref for port, ref in results.items()}
            else:
                refs |= {Ref(step.id, port): ref for port, ref in self._step(step, step_key, refs).items()}
        return {name: refs[ref] for name, ref in graph.results.items()}

    def _step(self, step: Step, key: str, refs: Mapping[Ref, str]) -> dict[str, str]:
        operation = step.operation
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
            if isinstance(operation, Graph):
                return self.graph(operation, key, inputs)
            assert isinstance(operation, Layer)
            node = self._node(operation, name, key, inputs, step.node.origin)
            has_default_output = operation.component.has_default_output
        results = {port: f"{name}.{port}" for port in operation.outputs}
        if has_default_output:
            results[next(iter(results))] = name
        self.taken.update([name, *results.values()])
        self.uses.append(_Use(node, key, operation, inputs, results))
        return results

    def _node(self, layer: Layer, name: str, key: str, inputs: Mapping[str, str], origin: Origin) -> Node:
        if layer not in self.params:
            self.params[layer] = _escaped(layer.component.params())
        ports = layer.component.ports()
        in_order = not ports or ports[0].variadic or list(inputs) == [port.name for port in ports[: len(inputs)]]
        share = self._share(key) if layer.weights or layer.component.plugin() else None
        ties = {w.name: self.plan.aliases.get(join(key, w.name)) for w in layer.weights if share in (None, key)}
        return Node(
            id=name,
            type=layer.component.type_name(),
            params=self.params[layer],
            inputs=tuple(Wire(ref, None if in_order else port) for port, ref in inputs.items()),
            expect=Contract(shape=_dims(next(iter(layer.outputs.values())))) if self.with_shapes else None,
            origin=origin,
            share=share,
            tie={weight or "weight": target for weight, target in ties.items() if target} or None,
            init={weight: {"name": s.name, **s.arguments} for weight, s in layer.schemes.items()} or None,
        )

    def _share(self, key: str) -> str | None:
        """The key of the module that the layer at this key is, if it is shared."""
        if not self.owners:
            return None
        parts = key.split(".")
        prefixes = [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
        for prefix in prefixes:
            if prefix in self.plan.shared:
                return self._share(self.plan.shared[prefix] + key[len(prefix) :])
        return None if self.owners.isdisjoint(prefixes) else key


def _formula_text(
    expression: Expression, inputs: Mapping[str, Operand], refs: Mapping[Ref, str]
) -> tuple[str, dict[str, str]]:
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
