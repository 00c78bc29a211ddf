"""Reads MLnode files: graphs become blocks, and edges become each node's inputs.

The JSON layers and referenced blocks that a model uses are copied into it, from its own file or from a library, so the
spec stands alone. A graph keeps its Block nodes, unless one of them has a meaning only once it is inlined.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import PureWindowsPath
from typing import Any

from modelkiln_service.diagnostics import Code, Origin, closest, suggest
from modelkiln_service.spec.fields import Fields, Mapping, describe
from modelkiln_service.spec.literals import escape, unique_name
from modelkiln_service.spec.mlnode.flattening import flatten, in_written_order, warn_of_reordering
from modelkiln_service.spec.mlnode.formulas import join_formulas
from modelkiln_service.spec.mlnode.graph import PLACEHOLDER, RawGraph, Vertex, read_graph, warn_of_typos
from modelkiln_service.spec.mlnode.inputs import read_inputs
from modelkiln_service.spec.mlnode.nodes import NodeReader, is_hugging_face
from modelkiln_service.spec.mlnode.vocabulary import BUILDABLE, EXTENSION_KEY, PORTS, TYPES, VERSION_KEY, VERSIONS
from modelkiln_service.spec.model import Block, Input, ModelSpec, Output, Param
from modelkiln_service.spec.native import param_type

Written = tuple[Mapping, Origin]

_MODEL_KEYS = frozenset({VERSION_KEY, "input_shape", "output_node", "nodes", "edges", "metadata", "custom_layers"})


def is_mlnode(data: Mapping) -> bool:
    return not data.keys().isdisjoint({VERSION_KEY, "edges", "custom_layers"})


def is_mlnode_model(data: Mapping) -> bool:
    """As opposed to a bare block, or a library of layers."""
    return VERSION_KEY in data or "input_shape" in data or ("edges" in data and "input_node" not in data)


def is_mlnode_library(data: Mapping) -> bool:
    return "modelkiln" not in data and ("custom_layers" in data or "input_node" in data or _is_bare_layer(data))


def _is_bare_layer(data: Mapping) -> bool:
    """One layer's definition, as mlnode's `register_from_file` takes it."""
    return "edges" in data and data.keys().isdisjoint({VERSION_KEY, "input_shape", "input_node", "custom_layers"})


class MlnodeReader:
    def __init__(self, files: Iterable[Written], native_libraries: Sequence[Block], fields: Fields) -> None:
        """Names are looked up in `files`, first match first, and then in the libraries in our own notation."""
        self._fields = fields
        self._written_layers: dict[str, Written] = {}
        self._written_blocks: dict[str, Written] = {}
        for data, origin in files:
            for name, layer, place in fields.entries(data, "custom_layers", origin):
                self._written_layers.setdefault(name, (fields.as_mapping(layer, place), place))
            if "input_node" in data:
                self._written_blocks.setdefault(_file_stem(origin), (data, origin))
            elif _is_bare_layer(data):
                self._written_layers.setdefault(_file_stem(origin), (data, origin))
        self._native = {block.name: block for library in reversed(native_libraries) for block in library.blocks}
        self._taken = {*BUILDABLE, "NnModule", "hf_model", "hf_config", *self._native}
        self._names: dict[RawGraph, str] = {}
        self._bodies: dict[str, RawGraph | None] = {}
        self._unreadable_layers: set[str] = set()
        self._blocks: dict[RawGraph | str, Block] = {}
        """What has been converted: the bodies of Block nodes, and layers by name."""
        self._node_count = 0
        self._open: list[object] = []
        """The definitions that are being read, outermost first."""

    def read_model(self, data: Mapping, origin: Origin) -> ModelSpec:
        fields = self._fields
        version = data.get(VERSION_KEY)
        if version is not None and not (isinstance(version, str | float) and str(version) in VERSIONS):
            message = f"the file is in version {describe(version)} of MLnode, and this server reads 1.0 and 1.1"
            raise fields.fatal(origin.at(VERSION_KEY), Code.UNKNOWN_VERSION, message)
        warn_of_typos(data, origin, fields, _MODEL_KEYS)
        fields.require(data, origin, "the model", VERSION_KEY, "input_shape")
        graph = self._runnable(self._graph(data, origin, "the model"), in_layer=False)
        extension = fields.mapping(data, EXTENSION_KEY, origin)
        body = self._convert(graph, "", False, fields.name(extension, "output", origin.at(EXTENSION_KEY)) or "output")
        blocks = {block.name: block for block in self._blocks.values()}
        metadata, place = fields.values(data, "metadata", origin), origin.at("metadata")
        return ModelSpec(
            name=fields.text(metadata, "name", place),
            doc=fields.text(metadata, "description", place),
            metadata={key: item for key, item in metadata.items() if key not in ("name", "description") and item},
            inputs=read_inputs(data, origin, fields, _input_vertices(graph), body, {**self._native, **blocks}),
            nodes=body.nodes,
            outputs=body.outputs,
            blocks=tuple(blocks.values()),
            origin=origin,
        )

    def read_library(self, data: Mapping, origin: Origin) -> Block:
        """Everything that one of the files defines, for use by a spec in our own notation."""
        for name, _, place in self._fields.entries(data, "custom_layers", origin):
            self._read_layer(name, place)
        if _is_bare_layer(data):
            self._read_layer(_file_stem(origin), origin)
        if "input_node" in data and (body := self._referenced_body(_file_stem(origin), origin)):
            self._block(body)
        return Block(blocks=tuple(self._blocks.values()), origin=origin)

    def _graph(self, data: Mapping, origin: Origin, what: str, *, is_block: bool = False) -> RawGraph:
        """The graph, with all that its nodes refer to read."""
        graph = read_graph(data, origin, self._fields, what, is_block=is_block)
        for vertex in [vertex for vertex in graph.vertices.values() if vertex.type in ("Block", "custom")]:
            blocking = self._fields.blocking
            is_found = self._find_block(vertex, graph) if vertex.type == "Block" else self._find_layer(vertex)
            if self._fields.recover(blocking) or not is_found:
                graph.vertices[vertex.id] = vertex.placeholder()
                graph.blocks.pop(vertex.id, None)
        return graph

    def _find_block(self, vertex: Vertex, graph: RawGraph) -> bool:
        body = None
        if vertex.data.get("block") is not None:
            place = vertex.origin.at("block")
            name = "".join(word[:1].upper() + word[1:] for word in re.split(r"[\W_]+", vertex.id))
            body = self._body(self._fields.as_mapping(vertex.data["block"], place), place, f"{name}Block")
        elif reference := self._fields.name(vertex.data, "block_ref", vertex.origin):
            if reference in self._native and reference not in self._written_blocks:
                return True
            body = self._referenced_body(reference, vertex.origin.at("block_ref"))
        else:
            message = f"node {vertex.id} (Block) has neither a block nor a block_ref"
            self._fields.add(vertex.origin, Code.MISSING_KEY, message, node=vertex.id)
        if body is not None:
            graph.blocks[vertex.id] = body
        return body is not None

    def _find_layer(self, vertex: Vertex) -> bool:
        name = None if is_hugging_face(vertex) else self._fields.name(vertex.data, "layer", vertex.origin)
        if name is None:
            return True
        if vertex.data.get("path") is not None:
            message = f"node {vertex.id} (custom) has both a layer and a path"
            self._fields.add(vertex.origin, Code.INVALID_VALUE, message, node=vertex.id)
        if name in self._written_layers:
            self._read_layer(name, vertex.origin.at("layer"))
        elif name not in self._native:
            hint = suggest(name, [*self._written_layers, *self._native]) or "pass its file with --library"
            message = f"the layer {name} is not in custom_layers or in a library"
            self._fields.add(vertex.origin.at("layer"), Code.UNKNOWN_TYPE, message, node=vertex.id, hint=hint)
        return name not in self._unreadable_layers

    def _body(self, data: Mapping, origin: Origin, name: str) -> RawGraph | None:
        blocking = self._fields.blocking
        self._enter(id(data), origin, f"block {name}")
        body = self._graph(data, origin, "the block", is_block=True)
        self._open.pop()
        if self._fields.blocking > blocking or body.input is None:
            return None
        if (entry := body.vertices[body.input]).type not in ("Input", PLACEHOLDER):
            message = f"node {entry.id} ({entry.type}) is the block's input_node, so it is never run, as in mlnode"
            self._fields.add(entry.origin, Code.IGNORED_KEY, message, hint="put an Input node before it")
            body.blocks.pop(body.input, None)
        if body.input == body.output:
            self._fields.add(origin.at("output_node"), Code.INVALID_VALUE, "the block's output is its own input")
            return None
        body.edges = [edge for edge in body.edges if edge.target != body.input]
        self._names[body] = name
        return body

    def _referenced_body(self, name: str, origin: Origin) -> RawGraph | None:
        if name in self._written_blocks:
            if name not in self._bodies:
                self._bodies[name] = self._body(*self._written_blocks[name], name)
        else:
            hint = f"pass {name}.json with --library"
            if known := [*self._written_blocks, *self._native]:
                hint += f"; blocks are named after their files, and there are {', '.join(known[:16])}"
            self._fields.add(origin, Code.UNKNOWN_TYPE, f"the block {name} is in no library", hint=hint)
        return self._bodies.get(name)

    def _enter(self, definition: object, origin: Origin, what: str) -> None:
        if definition in self._open:
            raise self._fields.fatal(origin, Code.CYCLE, f"{what} contains itself")
        if len(self._open) >= self._fields.limits.max_nesting:
            raise self._fields.too_deep(origin, "blocks")
        self._open.append(definition)

    def _runnable(self, graph: RawGraph, in_layer: bool) -> RawGraph:
        """The graph of a model or a layer, flattened if a block in it adds an input or shares across the layer."""
        flat = flatten(graph, self._fields)
        self._node_count += len(flat.vertices)
        self._fields.check_node_count(self._node_count, graph.origin.at("nodes"))
        kinds = {vertex.type for vertex in flat.vertices.values()}
        misspelt = _misspelt_inputs(flat, kinds - TYPES)
        for vertex in misspelt:
            message, hint = f"node {vertex.id} has the unknown type {vertex.type}", "did you mean Input?"
            self._fields.add(vertex.origin.at("type"), Code.UNKNOWN_TYPE, message, node=vertex.id, hint=hint)
        if not misspelt and "Input" not in kinds and kinds - {PLACEHOLDER}:
            hint = 'add {"id": "x", "type": "Input"}, and an edge from it'
            self._fields.add(graph.origin.at("nodes"), Code.MISSING_KEY, "no node has the type Input", hint=hint)
        if not graph.blocks:
            return graph
        warn_of_reordering(flat, self._fields, self._has_ports)
        shares = in_layer and any(vertex.data.get("shared_id") for vertex in flat.vertices.values())
        return in_written_order(flat) if shares or len(_input_vertices(flat)) > len(_input_vertices(graph)) else graph

    def _has_ports(self, vertex: Vertex) -> bool:
        definition = self._definition(vertex)
        return len(definition.inputs) > 1 if definition else vertex.type in PORTS

    def _definition(self, vertex: Vertex) -> Block | None:
        if vertex.type == "Block":
            return self._native.get(str(vertex.data.get("block_ref")))
        if vertex.type != "custom" or is_hugging_face(vertex) or vertex.data.get("layer") is None:
            return None
        name = str(vertex.data["layer"])
        return self._blocks.get(name) or self._native.get(name)

    def _read_layer(self, name: str, used_at: Origin) -> None:
        if name in self._blocks:
            return
        blocking, (data, origin) = self._fields.blocking, self._written_layers[name]
        self._enter(name, used_at, f"layer {name}")
        graph = self._runnable(self._graph(data, origin, f"layer {name}"), in_layer=True)
        params = tuple(self._param(*entry) for entry in self._fields.entries(data, "params", origin))
        block = self._convert(graph, self._claim(name), in_layer=True)
        doc = self._fields.text(data, "description", origin)
        self._blocks[name] = block.model_copy(update={"params": params, "doc": doc})
        self._open.pop()
        if self._fields.blocking > blocking:
            self._unreadable_layers.add(name)

    def _param(self, name: str, value: Any, origin: Origin) -> Param:
        fields = self._fields
        data = fields.as_mapping(value, origin, 'write {"type": "int", "default": 1}')
        return Param(
            name=name,
            type=param_type(fields.name(data, "type", origin) or "any", origin, fields),
            default=escape(fields.value(data.get("default"), origin.at("default"))),
            optional="default" in data,
            doc=fields.text(data, "description", origin),
            origin=origin,
        )

    def _block(self, body: RawGraph) -> Block:
        if body not in self._blocks:
            self._enter(body, body.origin, f"block {self._names[body]}")
            self._blocks[body] = self._convert(body, self._claim(self._names[body]), in_layer=False)
            self._open.pop()
        return self._blocks[body]

    def _claim(self, wanted: str) -> str:
        """A block's name, which must not hide a layer or another block, or be read as a slot, role or version."""
        name = re.sub(r"[$/@]", "_", wanted)
        name = unique_name(f"{name}_{len(self._blocks) + 1}", self._taken) if name in self._taken else name
        self._taken.add(name)
        return name

    def _convert(self, graph: RawGraph, name: str, in_layer: bool, output_name: str = "output") -> Block:
        if not _blocks_stand_alone(graph):
            graph = in_written_order(flatten(graph, self._fields))
        reader = NodeReader(graph, self._fields, in_layer)
        for vertex, edges in zip(graph.vertices.values(), graph.incoming().values(), strict=True):
            if vertex.id in graph.blocks:
                reader.read_block(vertex, edges[0], self._block(graph.blocks[vertex.id]))
            elif vertex.type != "Input" and vertex.id != graph.input:
                reader.read(vertex, edges, None if vertex.type in BUILDABLE else self._definition(vertex))
        nodes = reader.nodes
        if reader.marks:
            nodes = join_formulas(nodes, reader.marks, graph.output, self._fields.limits.max_formula_depth)
        return Block(
            name=name,
            inputs=tuple(Input(name=vertex.id, origin=vertex.origin) for vertex in _input_vertices(graph)),
            nodes=tuple(nodes),
            outputs=(Output(name=output_name, value=graph.output, origin=graph.origin.at("output_node")),),
            origin=graph.origin,
        )


def _file_stem(file: Origin) -> str:
    return PureWindowsPath(file.source.name).name.partition(".")[0]


def _misspelt_inputs(graph: RawGraph, unknown_types: set[str]) -> list[Vertex]:
    """Nodes with no edge into them, whose type is a typo of Input."""
    if not (typos := {kind for kind in unknown_types if closest(kind, ["Input"])}):
        return []
    fed = {graph.input, *(edge.target for edge in graph.edges)}
    return [vertex for vertex in graph.vertices.values() if vertex.type in typos and vertex.id not in fed]


def _input_vertices(graph: RawGraph) -> list[Vertex]:
    inputs = [vertex for vertex in graph.vertices.values() if vertex.type == "Input" and vertex.id != graph.input]
    return [graph.vertices[graph.input], *inputs] if graph.input else inputs


def _blocks_stand_alone(graph: RawGraph) -> bool:
    """Whether each Block node takes one tensor and gives one."""
    if not graph.blocks:
        return True
    edges_in = Counter(edge.target for edge in graph.edges)
    has_ports = any(edge.source_port is not None and edge.source in graph.blocks for edge in graph.edges)
    return not has_ports and all(edges_in[name] == 1 for name in graph.blocks)
