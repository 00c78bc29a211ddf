"""Reads a trace with no forward as a model of weights only, with exactly the module's keys, ties and frozen tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

from modelkiln_service.analysis.checks.weights_only import check_sizes_given
from modelkiln_service.capture.blocks import write_blocks
from modelkiln_service.capture.graph import Graph, GraphNode, Setting
from modelkiln_service.capture.grouping import Groups
from modelkiln_service.capture.held_tensors import HeldTensors
from modelkiln_service.capture.init_patterns import FirstValues
from modelkiln_service.capture.program import Call, ancestors, relative
from modelkiln_service.capture.state import State
from modelkiln_service.capture.trace import ModuleRecord, TensorRecord, Trace
from modelkiln_service.catalog import LAYERS
from modelkiln_service.catalog.component import Component
from modelkiln_service.catalog.initialisers import Weight
from modelkiln_service.diagnostics import Code, Origin, Problem
from modelkiln_service.shapes import DType
from modelkiln_service.spec.fields import Fields
from modelkiln_service.spec.model import Block, ModelSpec, Value

_UNKNOWN_MODULE = ModuleRecord(paths=[""], kind="Module")


def weights_spec(trace: Trace, origin: Origin, fields: Fields) -> ModelSpec:
    trace = trace.model_copy(update={"tensors": list(map(_as_a_spec_holds_it, trace.tensors))})
    held = HeldTensors(trace, DType(trace.dtype))
    # fill gives a module's other tensors their values too, if they are known.
    records = {key: each for each in trace.tensors for key in each.keys if each.persistent or _has_values(each)}
    children = _children(records)
    modules = defaultdict(lambda: _UNKNOWN_MODULE, {path: each for each in trace.modules for path in each.paths})
    layers = _catalog_layers(children, records, modules, held, DType(trace.dtype))
    within_layers = {path for path in children if not layers.keys().isdisjoint(ancestors(path))}
    paths = dict.fromkeys(path for path in children if path not in within_layers and not _is_list(path, children))
    first_values = FirstValues(trace, held, origin, fields)
    patterns, init_of = first_values.hoisted({path: component for path, (component, _) in layers.items()})
    calls = [Call(modules[path], path, None, 0, origin) for path in paths]
    state = State(calls, held, {path for each in trace.modules for path in each.paths}, init_of)

    def nodes_in(path: str, block: str) -> list[GraphNode]:
        return [
            node
            for child in children[path]
            for node in ([node_of(child, block)] if child in records or child in paths else nodes_in(child, block))
        ]

    def node_of(path: str, block: str) -> GraphNode:
        name = relative(path, block)
        if path in records:
            node = state.tensor_node(records[path], path, name)
        elif path in layers:
            node = GraphNode(type(layers[path][0]).type_name(), name)
            node.settings = {Setting("params", param): value for param, value in layers[path][1].items()}
            state.add_tensors(node, {own: (f"{path}.{own}", each) for own, each in held.under(path).items()})
        else:
            node = GraphNode(graph_of(path), name)
        node.has_tensors, node.origin = True, origin
        return node

    def graph_of(path: str) -> Graph:
        graph = Graph(modules[path].kind, modules[path].attributes, nodes=nodes_in(path, path), origin=origin)
        state.add_ties(graph, path)
        return graph

    groups = Groups()
    groups.add(root := graph_of(""))
    model = _without_chains(write_blocks(root, groups))
    return ModelSpec(**{**dict(model), "weights_only": True, "init": patterns or None})


def _has_values(record: TensorRecord) -> bool:
    return record.init is not None and 0 not in record.shape


def _as_a_spec_holds_it(record: TensorRecord) -> TensorRecord:
    """Only a Parameter may be empty, and only a Buffer may hold integers or stay out of the state dict."""
    is_parameter = record.persistent and (0 in record.shape or (record.kind == "parameter" and "float" in record.dtype))
    kind = "parameter" if is_parameter else "buffer" if record.kind == "parameter" else record.kind
    return record.model_copy(update={"kind": kind})


def _children(records: Mapping[str, TensorRecord]) -> dict[str, dict[str, None]]:
    """By the path of each module that has tensors, the paths and keys that are directly within it."""
    children: dict[str, dict[str, None]] = {}
    for key in records:
        for inner, outer in zip([key, *ancestors(key)], ancestors(key), strict=False):
            children.setdefault(outer, {})[inner] = None
    if not children:
        raise Problem(Code.NOT_CAPTURABLE, "has no inputs, and its module has no tensors")
    return children


def _is_list(path: str, children: Mapping[str, Mapping[str, None]]) -> bool:
    """Its items are nodes of the block around it, unless it is an item itself."""
    numbered = [each.rpartition(".")[2].isdecimal() for each in (path, *children[path])]
    return bool(path) and not numbered[0] and all(numbered[1:])


def _without_chains(block: Block) -> Block:
    """Copies with no wires are not said to be unchained."""
    nodes = tuple(node._replace(chain=True) for node in block.nodes)
    return block.model_copy(update={"nodes": nodes, "blocks": tuple(map(_without_chains, block.blocks))})


def _catalog_layers(
    children: Mapping[str, object],
    records: Mapping[str, TensorRecord],
    modules: Mapping[str, ModuleRecord],
    held: HeldTensors,
    dtype: DType,
) -> dict[str, tuple[Component, dict[str, Value]]]:
    """By path, the outermost modules that have exactly the tensors of a layer, each with that layer and its params."""
    has_others = {path for key, each in records.items() if not each.persistent for path in ancestors(key)}
    layers: dict[str, tuple[Component, dict[str, Value]]] = {}
    known: dict[str, dict[str, Value] | None] = {}
    for path in sorted(filter(None, children), key=len):
        module, own = modules[path], held.under(path)
        kind, has_ties = LAYERS.get(module.layer or ""), len(set(map(id, own.values()))) < len(own)
        if kind and not has_ties and path not in has_others and layers.keys().isdisjoint(ancestors(path)):
            found = {name: (tuple(each.shape), each.dtype, each.kind == "parameter") for name, each in own.items()}
            if (described := repr((module.layer, module.attributes, found))) not in known:
                known[described] = _fewest_params(kind, module.attributes, found, dtype)
            if (params := known[described]) is not None:
                layers[path] = kind.configure(params), params
    return layers


def _weights(kind: type[Component], params: Mapping[str, Value]) -> Sequence[Weight]:
    with suppress(Problem):
        check_sizes_given(component := kind.configure(params))
        return tuple(component.weights())
    return ()


def _fewest_params(
    kind: type[Component], attributes: Mapping[str, Value], found: Mapping[str, object], dtype: DType
) -> dict[str, Value] | None:
    """Those of a layer's attributes that decide its weights."""
    given = {**attributes, "bias": any("bias" in name for name in found)}
    params = {name: given[name] for name in kind.model_fields if name in given and given[name] is not None}
    if not all(type(value) is not int or value <= len(found) for name, value in params.items() if "layers" in name):
        return None
    weights = _weights(kind, params)
    if (
        not all(w.persistent for w in weights)
        or {w.name: (w.shape, w.dtype or dtype, w.trainable) for w in weights} != found
    ):
        return None
    for name in list(params):
        if _weights(kind, fewer := {key: value for key, value in params.items() if key != name}) == weights:
            params = fewer
    return params
