"""Writes a flat spec as an MLnode file that mlnode 1.1 builds, or says which nodes MLnode cannot hold."""

from collections.abc import Iterator
from itertools import islice

from modelkiln_service.diagnostics import Code, Diagnostic, DiagnosticError
from modelkiln_service.spec.fields import Mapping
from modelkiln_service.spec.findings import MAX_ERRORS
from modelkiln_service.spec.literals import unescape
from modelkiln_service.spec.mlnode.formulas import PART, WHOLE, NoSuchNode, split_formula
from modelkiln_service.spec.mlnode.inputs import common_shape
from modelkiln_service.spec.mlnode.param_workarounds import work_around
from modelkiln_service.spec.mlnode.regrouping import regroup_into_layers
from modelkiln_service.spec.mlnode.validator import rejections
from modelkiln_service.spec.mlnode.vocabulary import (
    ANY_SIZE,
    BUILDABLE,
    BY_PATH,
    EXTENSION_KEY,
    JOINS,
    OPS,
    PORTS,
    UNUSABLE_IDS,
    VERSION_KEY,
)
from modelkiln_service.spec.model import Input, ModelSpec, Node

_HUGGING_FACE = ("hf_model", "hf_config")


def write_mlnode_model(spec: ModelSpec, regroup: bool) -> Mapping:
    writer = _MlnodeWriter(spec)
    writer.refuse(writer.faults())
    graph = writer.graph()
    input_shape = writer.passing_input_shape(graph)
    graph, layers = regroup_into_layers(graph) if regroup else (graph, {})
    metadata = {"name": spec.name, "description": spec.doc, "author": spec.metadata.get("author")}
    return {
        VERSION_KEY: "1.1" if layers else "1.0",
        "metadata": {key: value for key, value in metadata.items() if value and isinstance(value, str)},
        "input_shape": input_shape,
        "output_node": graph["output_node"],
        EXTENSION_KEY: {"output": spec.outputs[0].name},
        **({"custom_layers": layers} if layers else {}),
        "nodes": graph["nodes"],
        "edges": graph["edges"],
    }


class _MlnodeWriter:
    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._shapes = {str(node.id): node.expect.shape if node.expect else None for node in spec.nodes}
        self._shapes |= {item.name: item.shape for item in spec.inputs}
        self._nodes: dict[str, Node] = {}
        """With each formula as the nodes that compute it, if there are such."""
        self._marks: dict[str, str] = {}
        self._inexpressible: dict[str, str] = {}
        for node in spec.nodes:
            for part in [node] if node.expr is None else self._parts_of(node):
                self._nodes[str(part.id)] = part
        self._pieces_read: dict[str, int] = {}
        for wire in (wire for node in spec.nodes for wire in node.inputs or ()):
            source, port = self._split(wire.ref)
            if port and port.isdecimal():
                self._pieces_read[source] = max(self._pieces_read.get(source, 0), int(port) + 1)

    def _parts_of(self, formula: Node) -> list[Node]:
        try:
            nodes = split_formula(formula, self._shapes)
        except NoSuchNode as error:
            self._inexpressible[str(formula.id)] = str(error)
            return [formula]
        self._marks |= {str(node.id): WHOLE if node.id == formula.id else PART for node in nodes}
        self._shapes |= {str(node.id): None for node in nodes}
        return nodes

    def graph(self) -> Mapping:
        spec = self._spec
        nodes = [{"id": item.name, "type": "Input", EXTENSION_KEY: _input_contract(item)} for item in spec.inputs]
        edges = []
        for name, node in self._nodes.items():
            nodes.append(self._write_node(name, node))
            for wire in node.inputs or ():
                source, piece = self._split(wire.ref)
                ports = {"source_port": piece and f"part{int(piece) + 1}", "target_port": wire.port}
                edges.append({"source": source, "target": name, **{key: at for key, at in ports.items() if at}})
        return {"nodes": nodes, "edges": edges, "output_node": spec.outputs[0].value}

    def passing_input_shape(self, graph: Mapping) -> list[int | str]:
        """mlnode calls a size that it has lost track of `*`, which is equal to no symbol but `*`."""
        named = common_shape(self._spec.inputs)
        unnamed = [size if isinstance(size, int) else ANY_SIZE for size in named]
        if not (found := dict(rejections(graph, tuple(named)))):
            return named
        self.refuse((name, found.get(name, reason)) for name, reason in rejections(graph, tuple(unnamed)))
        return unnamed

    def refuse(self, faults: Iterator[tuple[str | None, str]]) -> None:
        """Raises the faults, if there are any: once for each written node, however often its block is used."""
        refusals: dict[object, Diagnostic] = {}
        for name, reason in faults:
            if name is None:
                refusals[reason] = Diagnostic(Code.FORMAT_UNSUPPORTED, f"MLnode cannot hold this model: {reason}")
            elif (node := self._nodes[name]).origin not in refusals:
                message = f"MLnode cannot hold node {name} ({node.type or 'formula'}): {reason}"
                refusals[node.origin] = Diagnostic.at(node.origin, Code.FORMAT_UNSUPPORTED, message, node=name)
        if refusals:
            first = islice(refusals.values(), MAX_ERRORS)
            raise DiagnosticError(*sorted(first, key=lambda each: (each.file, each.line)))

    def faults(self) -> Iterator[tuple[str | None, str]]:
        yield from ((None, reason) for reason in self._model_faults())
        for name, node in self._nodes.items():
            yield from ((name, reason) for reason in islice(self._node_faults(name, node), 1))

    def _model_faults(self) -> Iterator[str]:
        first, *others = self._spec.inputs
        if len(self._spec.outputs) > 1:
            yield f"the format has one output, and here are {', '.join(output.name for output in self._spec.outputs)}"
        elif self._split(self._spec.outputs[0].value)[1]:
            yield f"the output must be a whole node, and here it is {self._spec.outputs[0].value}"
        for condition in self._spec.require:
            yield f"the format has no conditions on sizes, and the model requires {condition}"
        for item in self._spec.inputs:
            if item.optional:
                yield f"the format has no optional inputs, and {item.name} is one"
        for item in others:
            if len(item.shape or ()) != len(first.shape or ()):
                yield f"the format gives all inputs one shape, and {first.name} and {item.name} differ in rank"

    def _node_faults(self, name: str, node: Node) -> Iterator[str]:
        kind, wires = node.type or "", node.inputs or ()
        if name in self._inexpressible:
            yield f"no type of node computes `{self._inexpressible[name]}`"
        if kind == "NnModule" and node.params.get("args"):
            yield "the format passes arguments by name only"
        if kind in _HUGGING_FACE:
            yield "the format cannot read a tensor out of a Hugging Face model's result"
        if kind not in BUILDABLE and kind not in BY_PATH and kind != "NnModule":
            yield "mlnode does not build this type"
        if node.tie or node.init:
            yield f"the format has no {'tie' if node.tie else 'init'}"
        if node.attribute:
            yield f"the format cannot give a layer the attribute {node.attribute}"
        if node.trainable is not None:
            yield "the format cannot freeze parameters"
        if name in UNUSABLE_IDS and kind not in OPS:
            yield "mlnode keeps its layers in a ModuleDict, which has a method of this name"
        ports = PORTS.get(kind, ())
        if kind not in JOINS and (len(wires) > max(len(ports), 1) or any(w.port not in (None, *ports) for w in wires)):
            yield "the format passes no masks, states or other optional inputs"
        for source, port in (self._split(wire.ref) for wire in wires):
            if port and self._nodes[source].type != "Split":
                yield f"the format gives only a layer's first result, and this reads {source}.{port}"
        if kind == "Squeeze" and isinstance(axes := node.params.get("dim"), list) and len(axes) != 1:
            yield f"mlnode validates a Squeeze of one axis, and this drops {len(axes)}"
        for param in node.params:
            if param.endswith("is_causal") or param in ("return_indices", "average_attn_weights"):
                yield f"the format has no {param}"

    def _write_node(self, name: str, node: Node) -> Mapping:
        kind = str(node.type)
        shape = self._shapes.get(node.inputs[0].ref) if node.inputs else None
        params, note = work_around(kind, unescape(node.params), shape if isinstance(shape, tuple) else None)
        written: Mapping = {"id": name, "type": kind, "params": params}
        if kind == "NnModule":
            path = params["factory"].replace(":", ".")
            written |= {"type": "custom", "path": path, "params": params.get("kwargs", {})}
        elif kind in BY_PATH:
            written |= {"type": "custom", "path": f"torch.nn.{kind}"}
        elif kind == "Split":
            written["outputs"] = [f"part{index + 1}" for index in range(self._pieces_read.get(name, 0))]
        if name in self._marks:
            note = {**note, "formula": self._marks[name]}
        more = {"shared_id": node.share, EXTENSION_KEY: note}
        return written | {key: value for key, value in more.items() if value}

    def _split(self, ref: str) -> tuple[str, str | None]:
        if ref in self._shapes:
            return ref, None
        name, _, port = ref.rpartition(".")
        return name, port


def _input_contract(item: Input) -> Mapping:
    return {"shape": list(item.shape or ()), **({"dtype": item.dtype} if item.dtype else {})}
