"""The builder's immutable graph of nodes and refs: traced from layer calls, and written as protobuf."""

from __future__ import annotations

import copy
import re
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from modelkiln.builder.formula_refs import find_refs, rename_refs
from modelkiln.builder.layers import Input, Layer, LayerCall, Tensor
from modelkiln.syntax import DEFAULT_INPUT
from modelkiln.v1 import spec_pb2


class Ref(NamedTuple):
    node: str
    selector: str = ""
    """Empty, `.port` or `[:]`."""

    def __str__(self) -> str:
        return self.node + self.selector


class Node(NamedTuple):
    id: str
    layer: Layer
    wires: tuple[tuple[str, Ref], ...]

    @property
    def local_names(self) -> set[str]:
        """In a formula, the names of its wires, which shadow those of the graph."""
        return {port or DEFAULT_INPUT for port, _ in self.wires}

    @property
    def is_source(self) -> bool:
        """Whether it is a layer that reads nothing, as a Parameter is."""
        return not self.wires and not self.layer._node.expr

    def formula_refs(self) -> list[Ref]:
        return [Ref(*found) for found in find_refs(self.layer._node.expr, self.local_names)]

    def reads(self, names: Container[str]) -> list[Ref]:
        """Its wires, and then whichever of these names its formula has."""
        named = dict.fromkeys(ref for ref in self.formula_refs() if ref.node in names)
        return [*(ref for _, ref in self.wires), *named]

    def rewired(self, moves: Mapping[Ref, Ref]) -> Node:
        def moved(name: str) -> str:
            if name in self.local_names or Ref(name) not in moves:
                return name
            ref = moves[Ref(name)]
            if not ref.node.isidentifier() or ref.node in self.local_names:
                raise ValueError(f"the formula of {self.id} reads {name}, and cannot name {ref} in its place")
            return str(ref)

        text = rename_refs(self.layer._node.expr, moved)
        layer = self.layer if text == self.layer._node.expr else self.layer._with(spec_pb2.Node(expr=text))
        return Node(self.id, layer, tuple((port, moves.get(ref, ref)) for port, ref in self.wires))


@dataclass(frozen=True)
class Graph:
    inputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    results: Mapping[str, Ref]

    def names(self) -> set[str]:
        return {*self.inputs, *(node.id for node in self.nodes)}

    def rewired(self, nodes: Iterable[Node], moves: Mapping[Ref, Ref], exempt: Container[str] = ()) -> Graph:
        """With these nodes, and with each reader of a ref in `moves` reading the other ref instead."""
        results = {name: moves.get(ref, ref) for name, ref in self.results.items()}
        return Graph(self.inputs, tuple(node if node.id in exempt else node.rewired(moves) for node in nodes), results)

    def refs(self) -> list[Ref]:
        names = self.names()
        return [*(ref for node in self.nodes for ref in node.reads(names)), *self.results.values()]


def trace(inputs: Sequence[Input], results: Mapping[str, Tensor]) -> Graph:
    calls = _reachable_calls(results.values(), inputs)
    input_names: dict[Tensor, str] = {item: item.name for item in inputs}
    ids = _assign_ids(calls, [item.name for item in inputs])

    def ref(tensor: Tensor) -> Ref:
        return Ref(ids[tensor._call], tensor._selector) if tensor._call else Ref(input_names[tensor])

    nodes = (Node(ids[call], call.layer, tuple((port, ref(item)) for port, item in call.wires)) for call in calls)
    return Graph(tuple(input_names.values()), tuple(nodes), {name: ref(tensor) for name, tensor in results.items()})


def default_id_stem(layer: Layer) -> str:
    """The builder names its own nodes and sends every id, so this need not agree with any server."""
    return re.sub(r"\W+", "_", layer._node.component.type or "expr").strip("_")


def free_name(stem: str, taken: Container[str], start: int) -> str:
    while f"{stem}_{start}" in taken:
        start += 1
    return f"{stem}_{start}"


def write_nodes(graph: Graph, types: Mapping[Layer, str]) -> list[spec_pb2.Node]:
    """`types` gives the final name of each layer's block."""
    uses = Counter(node.layer for node in graph.nodes)
    owners = {node.layer: node.id for node in reversed(graph.nodes)}
    messages = []
    for node in graph.nodes:
        message = copy.deepcopy(node.layer._node)
        message.id = node.id
        message.inputs.extend(spec_pb2.Wire(port=port, ref=str(ref)) for port, ref in node.wires)
        message.unwired = node.is_source
        if node.layer in types:
            message.component.type = types[node.layer]
        if uses[node.layer] > 1 and not (message.share or message.attribute or message.expr):
            # With one name, the copies of a repeat would share with each other too. So each copy adds one more "./".
            owner = owners[node.layer]
            message.share = f"$('./' * (index + 1) + {owner!r})" if message.HasField("repeat") else f"./{owner}"
        messages.append(message)
    return messages


def _reachable_calls(results: Iterable[Tensor], inputs: Sequence[Input]) -> list[LayerCall]:
    calls: set[LayerCall] = set()
    pending = list(results)
    while pending:
        tensor = pending.pop()
        if not isinstance(tensor, Tensor):
            raise TypeError(f"an output is what a layer gives when it is called, and this is {tensor!r}")
        if tensor._call is None:
            if tensor not in inputs:
                raise ValueError(f"the outputs depend on {tensor!r}, which is not among the inputs")
        elif tensor._call not in calls:
            calls.add(tensor._call)
            pending += [source for _, source in tensor._call.wires]
    return sorted(calls, key=lambda call: call.number)


def _assign_ids(calls: list[LayerCall], input_names: list[str]) -> dict[LayerCall, str]:
    layers = dict.fromkeys(call.layer for call in calls)
    given = Counter([*input_names, *(layer._node.id for layer in layers if layer._node.id)])
    if repeated := [name for name, count in given.items() if count > 1]:
        raise ValueError(f"two layers or inputs are named {repeated[0]!r}")
    taken = set(given)
    ids: dict[LayerCall, str] = {}
    counts: Counter[str] = Counter()
    for call in calls:
        stem, own = default_id_stem(call.layer), call.layer._node.id
        if not own:
            ids[call] = free_name(stem, taken, counts[stem])
        else:
            ids[call] = own if call.layer in layers else free_name(own, taken, 2)
        layers.pop(call.layer, None)
        counts[stem] += 1
        taken.add(ids[call])
    return ids
