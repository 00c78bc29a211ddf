"""Graph edits: replace, change, remove and insert. Each takes the selected ids, and returns a new graph."""

import copy
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from modelkiln.builder.graph import Graph, Node, Ref, default_id_stem, free_name
from modelkiln.builder.layers import Layer
from modelkiln.syntax import ALL_COPIES
from modelkiln.v1 import spec_pb2

_INHERITED = ("repeat", "chain", "when", "expect", "outputs")
_OF_WEIGHTS = {"attribute": "attribute", "share": "share", "ties": "tie", "init": "init", "trainable": "trainable"}


def change_layers(graph: Graph, ids: Collection[str], change: Callable[[Layer], Layer]) -> Graph:
    """Nodes that shared a layer, and therefore its weights, share the changed one."""
    changed = {layer: change(layer) for layer in dict.fromkeys(node.layer for node in graph.nodes if node.id in ids)}
    nodes = (node._replace(layer=changed[node.layer]) if node.id in ids else node for node in graph.nodes)
    return replace(graph, nodes=tuple(nodes))


def replace_layers(graph: Graph, ids: Collection[str], layer: Layer, inherit: bool) -> Graph:
    names = graph.names()

    def rewire(node: Node) -> Node:
        """A formula's names for its tensors are not ports."""
        was_formula = node.id in ids and bool(node.layer._node.expr) and not layer._node.expr
        return node._replace(wires=tuple(("", ref) for ref in node.reads(names))) if was_formula else node

    def successor(old: Layer) -> Layer:
        own = settings_of(layer)
        # `chain` belongs to the old repeat, so a new repeat does not inherit it.
        kept = [name for name in _INHERITED if name not in own and not (name == "chain" and "repeat" in own)]
        inherited = {name: value for name, value in settings_of(old).items() if inherit and name in kept}
        return layer._with(spec_pb2.Node(**inherited))

    return change_layers(replace(graph, nodes=tuple(map(rewire, graph.nodes))), ids, successor)


def settings_of(layer: Layer) -> dict[str, Any]:
    return {field.name: value for field, value in layer._node.ListFields()}


def lost_settings(old: Layer, new: Layer) -> list[str]:
    """Which of `attribute`, `share`, `tie`, `init` and `trainable` the old layer sets and the new one does not."""
    return [key for name, key in _OF_WEIGHTS.items() if name in settings_of(old) and name not in settings_of(new)]


def remove(graph: Graph, ids: Collection[str]) -> Graph:
    if lost := next((ref for ref in graph.refs() if ref.node in ids and ref.selector), None):
        raise ValueError(f"{lost.node} cannot be removed while {lost} is read")
    names, sources = graph.names(), {node.id for node in graph.nodes if node.is_source}
    moves: dict[Ref, Ref] = {}
    for node in graph.nodes:
        if node.id in ids:
            reads = sorted(node.reads(names), key=lambda ref: _is_side_input(node, ref, sources))
            if not reads:
                raise ValueError(f"{node.id} cannot be removed, since it has no input to hand on")
            moves[Ref(node.id)] = reads[0]
    for ref in moves:
        passed = {ref}
        while moves[ref] in moves and moves[ref] not in passed:
            passed.add(moves[ref])
            moves[ref] = moves[moves[ref]]
    return graph.rewired((node for node in graph.nodes if node.id not in ids), moves)


def _is_side_input(node: Node, ref: Ref, sources: Collection[str]) -> bool:
    """A Parameter, or a list that a formula names, does not count as the node's first input."""
    return ref.node in sources or (bool(node.layer._node.expr) and ref.selector.startswith(ALL_COPIES))


def insert_after(graph: Graph, ids: Collection[str], layer: Layer) -> Graph:
    refs = graph.refs()
    plain = {ref.node for ref in refs if not ref.selector}
    # Only the server knows which port is a node's first, so a ref to a port cannot be moved.
    if missed := next((ref for ref in refs if ref.node in ids and ref.node not in plain), None):
        raise ValueError(f"nothing would read a layer after {missed.node}, which is read only as {missed}")
    # An id would shadow a param of the same name from the formulas that use it.
    taken = graph.names() | {ref.node for node in graph.nodes for ref in node.formula_refs()}
    nodes, moves = [], {}
    for node in graph.nodes:
        nodes.append(node)
        if node.id in ids:
            # Named after the node that it follows, so that its weights do not depend on what else is selected.
            name = layer._node.id or default_id_stem(layer)
            name = name if layer._node.id and len(ids) == 1 else f"{node.id}_{name}"
            name = free_name(name, taken, 2) if name in taken else name
            taken.add(name)
            nodes.append(Node(name, copy.copy(layer), (("", Ref(node.id)),)))
            moves[Ref(node.id)] = Ref(name)
    return graph.rewired(nodes, moves, exempt={ref.node for ref in moves.values()})
