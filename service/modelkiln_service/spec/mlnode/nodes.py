"""Conversion of an MLnode node and its incoming edges to spec nodes."""

import re
from dataclasses import dataclass, field
from typing import Any

from modelkiln_service.diagnostics import Code, Severity, suggest
from modelkiln_service.spec.fields import INT64_LIMIT, Fields
from modelkiln_service.spec.literals import escape, map_strings, unique_name
from modelkiln_service.spec.mlnode.graph import PLACEHOLDER, RawEdge, RawGraph, Vertex
from modelkiln_service.spec.mlnode.param_workarounds import restore
from modelkiln_service.spec.mlnode.vocabulary import (
    BUILDABLE,
    EXTENSION_KEY,
    JOINS,
    ONE_INPUT_TYPES,
    OPS,
    PORTS,
    REDUCTIONS,
    TENSOR_OPS,
)
from modelkiln_service.spec.model import Block, Node, Value, Wire

_PLAIN_KEYS = frozenset({"id", "type", "params"})
_TAKE_ONE_INPUT = ONE_INPUT_TYPES | {"NnModule", "hf_model", "hf_config"}
_KNOWN_PARAMS = {**OPS, "Identity": ()}
"""The params of the types for which mlnode ignores unknown ones."""
_PASSED_THROUGH = ONE_INPUT_TYPES - _KNOWN_PARAMS.keys()
_NUMBERS = (int, float)
_SUBSTITUTION = re.compile(r"\$(?:\$.*|\w+|\{(?P<formula>.*)\})", re.DOTALL)


def is_hugging_face(vertex: Vertex) -> bool:
    return vertex.data.get("hf_model") is not None or vertex.data.get("hf_config") is not None


@dataclass(slots=True)
class NodeReader:
    graph: RawGraph
    fields: Fields
    in_layer: bool
    """In a JSON layer, `shared_id` is local, and `$name` is substituted."""
    nodes: list[Node] = field(default_factory=list)
    marks: dict[str | None, object] = field(default_factory=dict)
    """By id, the mark of each node that our writer made from a formula."""

    def read(self, vertex: Vertex, edges: list[RawEdge], definition: Block | None) -> None:
        """Appends the node, after the one for its `reduction` if it needs that."""
        kind, fields, nodes = vertex.type, self.fields, self.nodes
        # The fast path, for most nodes: a torch layer with one edge and numeric params has nothing to convert.
        if len(edges) == 1 and kind in _PASSED_THROUGH and _PLAIN_KEYS.issuperset(vertex.data):
            params, source = vertex.data.get("params", {}), edges[0].source
            has_ports = edges[0].source_port is not None or "outputs" in self.graph.vertices[source].data
            if not has_ports and _is_numeric(params):
                nodes.append(Node(vertex.id, kind, None, params, (Wire(source),), origin=vertex.origin))
                return
        if kind == PLACEHOLDER:
            nodes.append(Node(id=vertex.id, inputs=(), origin=vertex.origin))
            return
        blocking, count, params = fields.blocking, len(nodes), self._params(vertex)
        is_plain = kind != "custom" and _PLAIN_KEYS.issuperset(vertex.data)
        if definition is not None:
            kind = definition.name
        elif kind in _KNOWN_PARAMS and params and not is_hugging_face(vertex):
            params = self._op_params(vertex, params)
        elif ("device" in params or "dtype" in params) and kind in BUILDABLE:
            params = self._without_placement(vertex, params)
        if not is_plain and definition is None:
            kind, params = self._component(vertex, params)
            if isinstance(note := vertex.data.get(EXTENSION_KEY), dict):
                params = restore(params, note)
                if "formula" in note:
                    self.marks[vertex.id] = note["formula"]
        node = Node(vertex.id, kind, None, params, self._wires(vertex, kind, edges, definition), origin=vertex.origin)
        if not is_plain:
            node = node._replace(outputs=self._port_names(vertex), share=self._share(vertex))
        if fields.blocking > blocking:
            del nodes[count:]
            node = fields.or_placeholder(node, blocking)
        nodes.append(node)

    def read_block(self, vertex: Vertex, edge: RawEdge, body: Block) -> None:
        blocking = self.fields.blocking
        node = Node(id=vertex.id, type=body.name, params={}, inputs=(Wire(self._ref(edge)),), origin=vertex.origin)
        self.nodes.append(self.fields.or_placeholder(node, blocking))

    def _port_names(self, vertex: Vertex) -> tuple[str, ...]:
        """A ref is split at its last dot, so a port has none."""
        return tuple(name.replace(".", "_") for name in self.fields.names(vertex.data, "outputs", vertex.origin))

    def _params(self, vertex: Vertex) -> dict[str, Value]:
        params = self.fields.values(vertex.data, "params", vertex.origin)
        # Substitution does not reach into a block, even one that has been written out in a layer.
        substitutes = self.in_layer and vertex.origin.path[:-2] == self.graph.origin.path
        converted: dict[str, Value] = map_strings(_substitution, params) if substitutes else escape(params)
        return converted

    def _op_params(self, vertex: Vertex, params: dict[str, Value]) -> dict[str, Value]:
        known = _KNOWN_PARAMS[vertex.type]
        for name in params:
            if name not in known:
                message = f"has no param {name}, so it is ignored, as in mlnode"
                self._report(vertex, Code.IGNORED_KEY, message, "params", name, hint=suggest(name, known))
        return {name: value for name, value in params.items() if name in known}

    def _without_placement(self, vertex: Vertex, params: dict[str, Value]) -> dict[str, Value]:
        """torch's layers take a device and a dtype, and JSON can spell no dtype but null."""
        if params.get("device") is not None:
            hint = "choose the device when you load the model"
            self._report(vertex, Code.IGNORED_KEY, "has a device, which is ignored", "params", "device", hint=hint)
        return {name: value for name, value in params.items() if name != "device" and (name, value) != ("dtype", None)}

    def _component(self, vertex: Vertex, params: dict[str, Value]) -> tuple[str, dict[str, Value]]:
        for key, param in (("hf_model", "model"), ("hf_config", "config")):
            if (name := self.fields.name(vertex.data, key, vertex.origin)) is not None:
                if params:
                    self._report(vertex, Code.IGNORED_KEY, "has params, which are ignored, as in mlnode", "params")
                return key, {param: escape(name)}
        if vertex.type != "custom":
            return vertex.type, params
        path = self.fields.name(vertex.data, "path", vertex.origin)
        if path is None:
            self._report(vertex, Code.MISSING_KEY, "has neither a layer nor a path")
        return "NnModule", {"factory": escape(":".join((path or "").rsplit(".", 1))), "kwargs": params}

    def _share(self, vertex: Vertex) -> str | None:
        name = self.fields.name(vertex.data, "shared_id", vertex.origin)
        if name is None or vertex.type in OPS:
            return None
        if self.in_layer:
            return f"./{name}"
        return f"_{name}" if name.startswith("./") else name

    def _wires(self, vertex: Vertex, kind: str, edges: list[RawEdge], definition: Block | None) -> tuple[Wire, ...]:
        reduction = vertex.data.get("reduction")
        takes_one = len(definition.inputs) <= 1 if definition else kind in _TAKE_ONE_INPUT
        if takes_one and len(edges) == 1 and reduction is None:
            return (Wire(self._ref(edges[0]), edges[0].target_port if definition else None),)
        if not edges and (definition or kind in BUILDABLE):
            self._report(vertex, Code.WRONG_INPUTS, "has no edge into it", hint="add one, or remove the node")
        operands = tuple([Wire(self._ref(edge)) for edge in edges])
        if kind in JOINS:
            if reduction is not None:
                message = "joins its inputs itself, so it takes no reduction"
                self._report(vertex, Code.INVALID_VALUE, message, "reduction")
            return operands
        if reduction is not None and kind not in PORTS and (takes_one or definition is None):
            return self._reduce(vertex, operands)
        labelled = sum(edge.target_port is not None for edge in edges)
        if takes_one and len(edges) > 1 and labelled < len(edges):
            hint = 'add "reduction": "add", "concat" or "stack", or put an Add or a Concat before it'
            self._report(vertex, Code.WRONG_INPUTS, f"takes one input, and has {len(edges)} edges", hint=hint)
        elif 0 < labelled < len(edges):
            hint = "give every edge into it a target_port, or none"
            self._report(vertex, Code.WRONG_INPUTS, "has edges with a target_port, and edges without", hint=hint)
        return tuple(Wire(wire.ref, edge.target_port) for wire, edge in zip(operands, edges, strict=True))

    def _reduce(self, vertex: Vertex, operands: tuple[Wire, ...]) -> tuple[Wire, ...]:
        reduction, origin = vertex.data["reduction"], vertex.origin.at("reduction")
        if not isinstance(reduction, str) or reduction not in REDUCTIONS:
            self.fields.wrong(reduction, origin, "add, concat or stack")
            return operands
        if len(operands) < 2:
            return operands
        if vertex.type in TENSOR_OPS:
            message = "has a reduction, which is applied here; mlnode skips it, and reads only the first edge"
            self._report(vertex, Code.IGNORED_KEY, message, "reduction")
        dim = self.fields.value(vertex.data.get("reduction_dim"), vertex.origin.at("reduction_dim"))
        params = {} if reduction == "add" else {"dim": -1 if dim is None else escape(dim)}
        name = unique_name(f"{vertex.id}_{reduction}", self.graph.vertices)
        self.nodes.append(Node(id=name, type=REDUCTIONS[reduction], params=params, inputs=operands, origin=origin))
        return (Wire(name),)

    def _ref(self, edge: RawEdge) -> str:
        source = self.graph.vertices[edge.source]
        if (edge.source_port is None and "outputs" not in source.data) or source.type == PLACEHOLDER:
            return edge.source
        ports = () if source.type == "Block" else self._port_names(source)
        port = edge.source_port and edge.source_port.replace(".", "_")
        if port in ports or (port is None and len(ports) < 2):
            return f"{source.id}.{port}" if port and (len(ports) > 1 or source.type == "Split") else source.id
        if port is None:
            message = f"node {source.id} has several outputs, and the edge to {edge.target} names none"
        else:
            message = f"node {source.id} has no output {edge.source_port}"
        hint = suggest(port or "", ports) if ports else "name its results in its outputs list"
        self.fields.add(edge.origin.at("source_port"), Code.UNKNOWN_PORT, message, node=edge.target, hint=hint)
        return edge.source

    def _report(self, vertex: Vertex, code: Code, message: str, *path: str, hint: str = "") -> None:
        origin = vertex.origin.at(*path)
        if code.severity is Severity.ERROR or self.fields.is_first(message, origin):
            self.fields.add(origin, code, f"node {vertex.id} ({vertex.type}) {message}", node=vertex.id, hint=hint)


def _is_numeric(params: Any) -> bool:
    """Whether the params are all flags and numbers that protobuf can carry, and none is a device or a dtype."""
    if type(params) is not dict:
        return False
    for value in params.values():
        if not isinstance(value, _NUMBERS) or abs(value) >= INT64_LIMIT:
            return False
    return "device" not in params and "dtype" not in params


def _substitution(text: str) -> Any:
    """MLnode's `${...}` is our `$(...)`. `$name` and `$$` are the same in both."""
    if not (found := _SUBSTITUTION.fullmatch(text)):
        return escape(text)
    return text if found["formula"] is None else f"$({found['formula'].strip()})"
