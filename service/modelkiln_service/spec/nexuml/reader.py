"""Reads a NexuML pipeline: layers that run in order over one dictionary of tensors.

A key may be written many times, so each read is wired to the latest write before it. The file declares no outputs.
Ours are the keys that no later layer of the network reads, and those that a loss or a score reads.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from modelkiln_service.diagnostics import Code, Origin, suggest
from modelkiln_service.spec.fields import Fields, Mapping
from modelkiln_service.spec.literals import escape
from modelkiln_service.spec.model import Block, Input, ModelSpec, Node, Output, Wire
from modelkiln_service.spec.nexuml import components

_TRAINING_SECTIONS = ("training", "evaluation", "logging", "callbacks", "tuning", "checkpoint", "exports", "execution")
_TOP_KEYS = ("name", "pipeline", "data", *_TRAINING_SECTIONS)
_ROUTING_KEYS = ("keys_in", "keys_out", "meta_in", "meta_out", "label_key", "label_in_x")
_LAYER_KEYS = ("component", *_ROUTING_KEYS, "delay_epochs", "update_every_n_epochs")
_COMPONENT_KEYS = ("type", "version", "params")
_PARAMS_HINT = "a component's own settings go under params"
_DEFAULT_SHAPE = [128]
_DEFAULT_CLASSES = 10
_MAX_STAGE_NAME = 200
"""It is repeated in every id."""


class _StageLayer(NamedTuple):
    id: str
    type: str
    data: Mapping
    origin: Origin


def read_nexuml_model(data: Mapping, origin: Origin, fields: Fields) -> ModelSpec:
    data = fields.known_keys(data, origin, "a NexuML configuration", _TOP_KEYS)
    section, place = fields.mapping(data, "data", origin), origin.at("data")
    layers = list(_layers(data, origin, fields, fields.names(section, "skip_pipeline_stages", place)))
    inputs = _inputs(section, place, fields)
    pipeline = _Pipeline(inputs, section.get("num_classes") or _DEFAULT_CLASSES, fields)
    for layer in layers:
        pipeline.add(layer)
    if not pipeline.nodes and not fields.errors:
        fields.add(origin.at("pipeline"), Code.NOT_A_SPEC, "the pipeline has no layer that belongs to a network")
    if sections := [name for name in _TRAINING_SECTIONS if data.get(name)]:
        message = f"only the pipeline and its input shapes are read, and not {', '.join(sections)}"
        fields.add(origin.at(sections[0]), Code.LEFT_OUT, message)
    used = {wire.ref for node in pipeline.nodes for wire in node.inputs or ()}
    return ModelSpec(
        name=fields.text(data, "name", origin),
        inputs=tuple(item for item in inputs if item.name in used or fields.errors),
        blocks=tuple(pipeline.blocks),
        nodes=tuple(pipeline.nodes),
        outputs=pipeline.outputs(),
        origin=origin,
    )


def _layers(data: Mapping, root: Origin, fields: Fields, skipped: tuple[str, ...]) -> Iterator[_StageLayer]:
    section = fields.known_keys(fields.mapping(data, "pipeline", root), root.at("pipeline"), "a pipeline", ["stages"])
    stages = fields.mapping(section, "stages", root.at("pipeline"), "name each stage, and list its layers under it")
    origin, count = root.at("pipeline", "stages"), 0
    for stage in stages:
        if len(stage) > _MAX_STAGE_NAME:
            fields.wrong(stage, origin, f"named in at most {_MAX_STAGE_NAME} characters")
            continue
        if stage in skipped:
            fields.add(origin.at(stage), Code.LEFT_OUT, f"the stage {stage} is in skip_pipeline_stages")
            continue
        layers = fields.sequence(stages, stage, origin)
        fields.check_node_count(count := count + len(layers), origin)
        for index, value in enumerate(layers):
            place = origin.at(stage, index)
            layer = fields.as_mapping(value, place)
            if "type_key" in layer:
                message = "the file is in NexuML's 0.1 layout, with type_key, and only the 0.2 layout is read"
                hint = "resolve the scenario again with NexuML 0.2"
                raise fields.fatal(place.at("type_key"), Code.UNKNOWN_VERSION, message, hint=hint)
            layer = fields.known_keys(layer, place, "a layer", _LAYER_KEYS)
            component, inner = fields.mapping(layer, "component", place), place.at("component")
            component = fields.known_keys(component, inner, "a component", _COMPONENT_KEYS, _PARAMS_HINT)
            if fields.require(layer, place, "a layer", "component", "keys_in", "keys_out"):
                fields.require(component, inner, "a component", "type")
            if kind := fields.name(component, "type", inner):
                yield _StageLayer(f"stages/{stage}/{index:02}_{kind}", kind, {**layer, "component": component}, place)


def _inputs(section: Mapping, origin: Origin, fields: Fields) -> list[Input]:
    shapes = list(fields.entries(section, "input_shapes", origin))
    if not shapes:
        shapes = [(fields.name(section, "feature_key", origin) or "features", *_feature_shape(section, origin, fields))]
    inputs = []
    for name, shape, place in shapes:
        if not isinstance(shape, list):
            fields.wrong(shape, place, "a list of sizes")
            shape = []
        sizes = (fields.size(size, place.at(axis)) for axis, size in enumerate(shape))
        inputs.append(Input(name=name, shape=("B", *sizes), origin=place))
    return inputs


def _feature_shape(section: Mapping, origin: Origin, fields: Fields) -> tuple[Any, Origin]:
    holders = [(section, origin)]
    for dataset in fields.sequence(section, "datasets", origin)[:1]:
        holders.append((fields.as_mapping(dataset, origin.at("datasets", 0)), origin.at("datasets", 0)))
    for holder, place in holders:
        params = fields.mapping(fields.mapping(holder, "source", place), "params", place.at("source"))
        if params.get("feature_shape") is not None:
            return params["feature_shape"], place.at("source", "params", "feature_shape")
    message = f"the file gives no input shape, so it is {_DEFAULT_SHAPE}, as in NexuML"
    fields.add(origin, Code.SUSPICIOUS_PARAM, message, hint="set data.input_shapes")
    return _DEFAULT_SHAPE, origin


class _Pipeline:
    def __init__(self, inputs: list[Input], classes: Any, fields: Fields) -> None:
        self.nodes: list[Node] = []
        self.blocks: list[Block] = []
        self._fields = fields
        self._classes = classes
        self._stacked = 0
        self._refs: dict[str, str | None] = {item.name: item.name for item in inputs}
        """The latest value of each key, or None where the layer that wrote it is left out."""
        self._written: dict[str, Output] = {}
        self._consumed: set[str] = set()
        self._scored: set[str] = set()
        self._feature_maps: dict[str, str] = {}
        """By the name under which an encoder offers its decoder_shape."""

    def outputs(self) -> tuple[Output, ...]:
        inner = self._consumed - self._scored
        return tuple(output for output in self._written.values() if output.value not in inner)

    def add(self, layer: _StageLayer) -> None:
        keys_in, keys_out = self._keys_in(layer), self._fields.names(layer.data, "keys_out", layer.origin)
        component, origin = layer.data["component"], layer.origin.at("component")
        refs = [ref for key in keys_in if (ref := self._refs.get(key))]
        results: list[str] = []
        blocking, node_count, block_count = self._fields.blocking, len(self.nodes), len(self.blocks)
        if layer.type in components.FOR_TRAINING:
            self._scored.update(refs)
            self._report(layer, Code.LEFT_OUT, "is left out, since it is for training", "component")
        elif components.is_supported(layer.type, component.get("version"), origin, self._fields):
            if unknown := [key for key in keys_in if key not in self._refs]:
                message = f"reads the key {unknown[0]}, which is no input, and which no earlier layer writes"
                self._report(layer, Code.UNKNOWN_REF, message, "keys_in", suggest(unknown[0], self._refs))
            elif len(refs) < len(keys_in):
                self._report(layer, Code.LEFT_OUT, "is left out, since it reads from a layer that is", "component")
            else:
                results = self._add_nodes(layer, keys_in, keys_out)
        if failed := self._fields.recover(blocking):
            self.nodes[node_count:] = [Node(id=layer.id, inputs=(), origin=layer.origin)]
            del self.blocks[block_count:]
            results = [layer.id] * len(keys_out)
        may_be_encoder = failed or layer.type == "ConvolutionalEncoder"
        if results and may_be_encoder and (shared := self._shared_name(layer, "meta_out")):
            self._feature_maps[shared] = f"{layer.id}.feature_map"
        for position, key in enumerate(keys_out):
            self._refs[key] = ref = results[position] if position < len(results) else None
            self._written.pop(key, None)
            if ref:
                self._written[key] = Output(name=key, value=ref, origin=layer.origin.at("keys_out", position))

    def _add_nodes(self, layer: _StageLayer, keys_in: tuple[str, ...], keys_out: tuple[str, ...]) -> list[str]:
        """The refs of the layer's results."""
        first, wanted = self._node(layer), len(keys_out)
        if layer.data.get("delay_epochs"):
            message = "always runs, since delay_epochs is a matter of training"
            self._report(layer, Code.LEFT_OUT, message, "delay_epochs")
        ports = components.OUTPUT_PORTS.get(layer.type)
        groups: list[tuple[str, ...]] = [(key,) for key in keys_in[:wanted]]
        if layer.type in components.KEYS_READ_TOGETHER:
            groups = [keys_in[: components.KEYS_READ_TOGETHER[layer.type]]]
        self._fields.check_node_count(len(self.nodes) + len(groups), layer.origin)
        results: list[str] = []
        just_written: dict[str, str] = {}  # Each key's result is stored before the next key is read.
        for position, group in enumerate(groups):
            name = f"{first.id}_{position + 1}" if position else str(first.id)
            refs = [just_written.get(key) or str(self._refs[key]) for key in group]
            (self._scored if layer.type == "AnomalyScore" else self._consumed).update(refs)
            just_written |= dict.fromkeys(keys_out[position : position + 1], name)
            wires = (*map(Wire, refs), *self._feature_map(layer))
            share = f"./{first.id}" if len(groups) > 1 else None
            self.nodes.append(first._replace(id=name, inputs=wires, share=share))
            results += [f"{name}.{port}" for port in ports] if ports else [name]
        if wanted > len(results):
            message = f"has {wanted} keys_out, and gives {len(results)}"
            self._report(layer, Code.WRONG_INPUTS, message, "keys_out")
        return results

    def _node(self, layer: _StageLayer) -> Node:
        origin = layer.origin.at("component")
        written = self._fields.values(layer.data["component"], "params", origin)
        params = {name: value for name, value in written.items() if value is not None}
        if layer.type == "LatentClassificationHead":
            params["num_outputs"] = self._classes
        if layer.type in components.WRITTEN_AS_BLOCKS:
            name = f"{components.NAMESPACE}{layer.type}_{len(self.blocks) + 1}"
            self.blocks.append(components.write_block(layer.type, name, params, origin, self._fields))
            self._stacked += len(self.blocks[-1].nodes)
            self._fields.check_node_count(self._stacked, origin)
            return Node(id=layer.id, type=name, origin=origin)
        kind, params = components.translate(layer.type, escape(params), origin, self._fields)
        name = f"{layer.id}/module" if kind == "NnModule" else layer.id
        return Node(id=name, type=kind, params=params, origin=origin)

    def _feature_map(self, layer: _StageLayer) -> list[Wire]:
        """NexuML hands a decoder the encoder's shape. Here it reads the tensor that has that shape."""
        if layer.type != "ConvolutionalDecoder":
            return []
        if ref := self._feature_maps.get(self._shared_name(layer, "meta_in") or ""):
            return [Wire(ref)]
        hint = "name it in an earlier ConvolutionalEncoder's meta_out, and in this layer's meta_in"
        self._report(layer, Code.MISSING_PARAM, "needs a decoder_shape", "meta_in", hint)
        return []

    def _shared_name(self, layer: _StageLayer, key: str) -> str | None:
        names = self._fields.mapping(layer.data, key, layer.origin)
        return self._fields.name(names, "decoder_shape", layer.origin.at(key))

    def _keys_in(self, layer: _StageLayer) -> tuple[str, ...]:
        if not isinstance(layer.data.get("keys_in"), dict):
            return self._fields.names(layer.data, "keys_in", layer.origin)
        named = self._fields.entries(layer.data, "keys_in", layer.origin)
        return tuple(self._fields.as_name(key, place) for _, key, place in named)

    def _report(self, layer: _StageLayer, code: Code, message: str, key: str, hint: str = "") -> None:
        self._fields.add(layer.origin.at(key), code, f"layer {layer.id} {message}", node=layer.id, hint=hint)
