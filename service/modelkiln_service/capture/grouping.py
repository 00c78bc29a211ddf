"""Sorts graphs into groups that differ only in their settings, and folds lists of like nodes into repeats."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import pairwise

from modelkiln_service.capture.graph import Graph, GraphNode, Ref
from modelkiln_service.capture.program import ancestors


@dataclass(eq=False, slots=True)
class Group:
    """The graphs that one block serves."""

    graphs: list[Graph] = field(default_factory=list)
    carried: dict[int, int] | None = None
    """If it is repeated in a chain: the input that each of its later outputs feeds in the next copy."""


class Groups:
    def __init__(self) -> None:
        self.of: dict[Graph, Group] = {}
        self._by_structure: dict[Hashable, Group] = {}

    def all(self) -> list[Group]:
        """Every group, after those that it uses."""
        return list(self._by_structure.values())

    def add(self, graph: Graph) -> Group:
        for node in graph.nodes:
            if isinstance(node.operation, Graph):
                self.add(node.operation)
        self._fold(graph)
        places = {
            copy: (index, number if copy is not node.copies[-1] else -1) if node.copies else (index, None)
            for index, node in enumerate(graph.nodes)
            for number, copy in enumerate(node.copies or [node])
        }

        def wire(ref: Ref) -> Hashable:
            return ref.node and places[ref.node], ref.port

        nodes = tuple(
            (
                self._kind(node),
                node.has_tensors and node.name,
                bool(node.copies),
                node.is_chained,
                *node.tie.items(),
                *map(wire, node.inputs),
            )
            for node in graph.nodes
        )
        structure = (
            graph.kind,
            len(graph.inputs),
            graph.optional,
            tuple(graph.symbols.items()),
            nodes,
            tuple(wire(ref) for _, ref in graph.outputs),
        )
        group = self.of[graph] = self._by_structure.setdefault(structure, Group())
        group.graphs.append(graph)
        return group

    def identity(self, node: GraphNode) -> Hashable:
        """Equal for two nodes that may be calls of one module."""
        inner = node.operation.nodes if isinstance(node.operation, Graph) else []
        operation = self.of[node.operation] if isinstance(node.operation, Graph) else self._kind(node)[0]
        return (
            operation,
            repr(node.settings),
            tuple(self.identity(copy) for each in inner for copy in each.copies or [each]),
        )

    def _kind(self, node: GraphNode) -> tuple[Hashable, ...]:
        operation = node.operation
        kind = (
            self.of[operation]
            if isinstance(operation, Graph)
            else operation
            if isinstance(operation, str)
            else ast.unparse(operation)
        )
        return kind, node.input_ports, node.output_ports, tuple(node.settings)

    def _fold(self, graph: Graph) -> None:
        members: defaultdict[str, list[GraphNode]] = defaultdict(list)
        for node in graph.nodes:
            for path in ancestors(node.name) if node.has_tensors else ():
                members[path].append(node)
        folded: set[GraphNode] = set()
        for path, copies in members.items():
            is_a_list = (
                path and len(copies) > 1 and all(node.name == f"{path}.{index}" for index, node in enumerate(copies))
            )
            if is_a_list and self._can_repeat(copies):
                copies[0].name, copies[0].copies = path, copies
                folded.update(copies[1:])
        graph.nodes = [node for node in graph.nodes if node not in folded]

    def _can_repeat(self, copies: list[GraphNode]) -> bool:
        """Whether they are wired as `repeat` wires its copies. It notes how."""
        first = copies[0]
        if first.is_tensor or any(node.tie or self._kind(node) != self._kind(first) for node in copies):
            return False
        fed = {ref.port: index for index, ref in enumerate(copies[1].inputs) if ref.node is first}
        for before, node in pairwise(copies):
            expected = dict(enumerate(first.inputs)) | {index: Ref(before, port) for port, index in fed.items()}
            if node.inputs != list(expected.values()):
                return False
        if not fed:
            first.is_chained = False
            return True
        if fed.pop(0, None) != 0 or 0 in fed.values():
            return False
        if not isinstance(first.operation, Graph):
            return not fed
        group = self.of[first.operation]
        group.carried = fed if group.carried is None else group.carried
        return group.carried == fed
