"""The raw MLnode graph: nodes and edges as they are written, checked only for structure.

A node with an error stays in the graph as a placeholder. What reads it gets no further errors, and the rest is still
analysed.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from modelkiln_service.diagnostics import Code, Origin, closest, suggest
from modelkiln_service.spec.fields import UNREADABLE_NAME, Fields, Mapping
from modelkiln_service.spec.mlnode.vocabulary import EXTENSION_KEY, TYPES
from modelkiln_service.spelling import typos

NODE_KEYS = frozenset(
    {"id", "type", "params", "outputs", "shared_id", "reduction", "reduction_dim", EXTENSION_KEY}
    | {"hf_model", "hf_config", "path", "layer", "block", "block_ref"}
)
_PORT_KEYS = ("source_port", "target_port")
EDGE_KEYS = frozenset({"source", "target", *_PORT_KEYS})
PLACEHOLDER = ""
"""The type of a vertex whose error has been reported."""

_MOST_IDS_TO_COMPARE = 1000
_NO_ENDS = dict.fromkeys(("source", "target"))
_NO_PORTS = dict.fromkeys(EDGE_KEYS)
_BY_FOLDED_CASE = {name.casefold(): name for name in TYPES}


@dataclass(slots=True)
class Vertex:
    id: str
    type: str
    data: Mapping
    origin: Origin

    def placeholder(self) -> Vertex:
        return Vertex(self.id, PLACEHOLDER, {}, self.origin)


@dataclass(slots=True)
class RawEdge:
    source: str
    target: str
    source_port: str | None
    target_port: str | None
    rank: tuple[int, ...]
    """Sorts the edges into one node in the order that they were written, wherever flattening has moved them."""
    graph_origin: Origin

    @property
    def origin(self) -> Origin:
        return self.graph_origin.at("edges", self.rank[0])

    def between(self, source: str, target: str) -> RawEdge:
        return RawEdge(source, target, self.source_port, self.target_port, self.rank, self.graph_origin)


@dataclass(slots=True, eq=False)
class RawGraph:
    vertices: dict[str, Vertex]
    edges: list[RawEdge]
    output: str
    origin: Origin
    input: str | None = None
    """Of a block: the node that stands for whatever feeds it."""
    blocks: dict[str, RawGraph] = field(default_factory=dict)
    """The body of each Block node, by the node's id."""

    def incoming(self) -> dict[str, list[RawEdge]]:
        edges: dict[str, list[RawEdge]] = {name: [] for name in self.vertices}
        for edge in self.edges:
            edges[edge.target].append(edge)
        return edges


def read_graph(data: Mapping, origin: Origin, fields: Fields, what: str, *, is_block: bool = False) -> RawGraph:
    fields.require(data, origin, what, "nodes", "edges", "output_node", *(["input_node"] if is_block else []))
    nodes = fields.sequence(data, "nodes", origin)
    if data.get("nodes") == []:
        fields.add(origin.at("nodes"), Code.MISSING_KEY, f"{what} has no nodes")
    fields.check_node_count(len(nodes), origin.at("nodes"))
    reader = _GraphReader(origin, fields)
    reader.read_nodes(nodes)
    edges = reader.read_edges(fields.sequence(data, "edges", origin))
    if not isinstance(data.get("edges"), list):
        reader.give_up_on_targets([UNREADABLE_NAME], edges)
    entry = reader.node_named(data, "input_node", origin) if is_block else None
    blocking = fields.blocking
    output = reader.node_named(data, "output_node", origin)
    fields.recover(blocking)
    return RawGraph(reader.vertices | reader.placeholders, edges, output or UNREADABLE_NAME, origin, entry)


def warn_of_typos(data: Mapping, origin: Origin, fields: Fields, known: frozenset[str]) -> None:
    """mlnode skips unknown keys, and tools keep their own there. Only one that is nearly a known key is suspect."""
    for key in data:
        if key in known or not fields.is_first("unknown key", key, at_most=100):
            continue
        if meant := typos(key[:40], sorted(known)):
            fields.add(origin.at(key), Code.IGNORED_KEY, f"the key {key} is ignored", hint=f"did you mean {meant[0]}?")


class _GraphReader:
    def __init__(self, origin: Origin, fields: Fields) -> None:
        self.vertices: dict[str, Vertex] = {}
        self.placeholders: dict[str, Vertex] = {}
        """For unknown ids, and for the nodes that may have lost an edge."""
        self._origin = origin
        self._fields = fields
        self._knows_all_ids = True

    def read_nodes(self, nodes: list[Any]) -> None:
        vertices, (source, path) = self.vertices, self._origin.at("nodes")
        self._knows_all_ids = bool(nodes)
        for index, node in enumerate(nodes):
            origin = Origin(source, (*path, index))
            if type(node) is dict and NODE_KEYS.issuperset(node):
                name, kind = node.get("id"), node.get("type")
                if type(name) is str and type(kind) is str and kind in TYPES and name.strip() and name not in vertices:
                    vertices[name] = Vertex(name, kind, node, origin)
                    continue
            blocking = self._fields.blocking
            vertex = self._vertex(node, origin)
            if self._fields.recover(blocking):
                vertex = vertex.placeholder()
            if vertex.id == UNREADABLE_NAME and vertex.type == PLACEHOLDER:
                self._knows_all_ids = False
            elif vertex.id in vertices:
                self._report_duplicate_id(vertices[vertex.id], vertex)
            else:
                vertices[vertex.id] = vertex

    def _vertex(self, node: Any, origin: Origin) -> Vertex:
        fields = self._fields
        if not isinstance(node, dict):
            fields.wrong(node, origin, "a mapping")
            return Vertex(UNREADABLE_NAME, PLACEHOLDER, {}, origin)
        warn_of_typos(node, origin, fields, NODE_KEYS)
        name, kind = fields.name(node, "id", origin), fields.name(node, "type", origin) or PLACEHOLDER
        fields.require(node, origin, f"node {name}" if name else "a node", "id", "type")
        if kind not in TYPES and (meant := _BY_FOLDED_CASE.get(kind.strip().casefold())):
            message = f"node {name} has the type {kind}, read as {meant}"
            fields.add(origin.at("type"), Code.TYPE_CASE, message, node=name or "")
            kind = meant
        return Vertex(name or UNREADABLE_NAME, kind.strip(), node, origin)

    def _report_duplicate_id(self, first: Vertex, second: Vertex) -> None:
        """An edge that names the id may mean either node, so neither is analysed, unless both are inputs."""
        blocking = self._fields.blocking
        message = f"two nodes have the id {first.id}"
        hint = f"the first is {first.origin.field_path}, on line {first.origin.line}"
        self._fields.add(second.origin.at("id"), Code.DUPLICATE_ID, message, node=first.id, hint=hint)
        if (first.type == "Input") != (second.type == "Input"):  # Not even the model's inputs are known.
            self.vertices[first.id] = first if first.type == "Input" else second
            return
        self._fields.recover(blocking)
        if first.type != "Input":
            self.vertices[first.id] = first.placeholder()

    def read_edges(self, items: list[Any]) -> list[RawEdge]:
        vertices, origin = self.vertices, self._origin
        edges: list[RawEdge] = []
        doubtful: list[str] = []
        for index, item in enumerate(items):
            if type(item) is dict and (len(item) == 2 or {**item, **_NO_ENDS} == _NO_PORTS):
                # Most edges are two known ids and no ports. Checking them in full would take a third of the reading.
                source, target = item.get("source"), item.get("target")
                if type(source) is str and type(target) is str and source in vertices and target in vertices:
                    edges.append(RawEdge(source, target, None, None, (index,), origin))
                    continue
            blocking = self._fields.blocking
            edge = self._edge(item, index)
            if self._fields.recover(blocking) or edge.target not in vertices:
                doubtful.append(edge.target)
            else:
                edges.append(edge)
        if doubtful:
            self.give_up_on_targets(doubtful, edges)
        return edges

    def _edge(self, item: Any, index: int) -> RawEdge:
        fields, place = self._fields, self._origin.at("edges", index)
        if isinstance(item, dict):
            warn_of_typos(item, place, fields, EDGE_KEYS)
            fields.require(item, place, "an edge", "source", "target")
        else:
            fields.wrong(item, place, "a mapping", 'write {"source": "a", "target": "b"}')
            item = {}
        source, target = self.node_named(item, "source", place), self.node_named(item, "target", place)
        out, into = (None if item.get(key) == "" else fields.name(item, key, place) for key in _PORT_KEYS)
        return RawEdge(source or UNREADABLE_NAME, target or UNREADABLE_NAME, out, into, (index,), self._origin)

    def give_up_on_targets(self, targets: list[str], edges: list[RawEdge]) -> None:
        """An edge whose target is unknown was meant for the node of the nearest id, or for one that nothing feeds."""
        suspects = {name for name in targets if name in self.vertices}
        if lost := set(targets) - suspects:
            suspects |= self.vertices.keys() - {edge.target for edge in edges}
            if len(self.vertices) <= _MOST_IDS_TO_COMPARE and self._knows_all_ids:
                suspects.update(filter(None, (closest(name, self.vertices) for name in lost)))
        for name in suspects:
            if self.vertices[name].type != "Input":
                self.placeholders[name] = self.vertices[name].placeholder()

    def node_named(self, data: Mapping, key: str, origin: Origin) -> str | None:
        name = self._fields.name(data, key, origin)
        if name is not None and name not in self.vertices:
            self.placeholders[name] = Vertex(name, PLACEHOLDER, {}, origin.at(key))
            if self._knows_all_ids and name == str(data[key]):  # Otherwise the cause has been reported.
                hint = suggest(name, self.vertices) if len(self.vertices) <= _MOST_IDS_TO_COMPARE else ""
                message = f"{key} is {name}, and no node has that id"
                self._fields.add(origin.at(key), Code.UNKNOWN_REF, message, hint=hint)
        return name
