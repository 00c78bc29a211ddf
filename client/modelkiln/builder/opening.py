"""A file or a preset as a Model, to be edited.

The server reads the spec, in whatever notation, and writes it as JSON in one spelling. Only that spelling is read here.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Unpack

from modelkiln.builder.blocks import SPEC_VERSION, Block, Model, Param, write_param
from modelkiln.builder.graph import Graph, Node, Ref, default_id_stem, is_stored
from modelkiln.builder.layers import ALL_COPIES, Layer, formula
from modelkiln.builder.values import write_contract, write_value, write_values
from modelkiln.v1 import spec_pb2

if TYPE_CHECKING:
    from modelkiln.client import Client
    from modelkiln.requests import SourceOptions, Spec

Data = Mapping[str, Any]


def open_model(client: Client, spec: Spec, **options: Unpack[SourceOptions]) -> Model:
    """The same model, with the same cache key, whose nodes can be selected and edited."""
    return read_model(json.loads(client.convert(spec, "json", **options).text))


def read_model(data: Data) -> Model:
    written: Mapping[str, Data] = data.get("blocks", {})
    blocks: dict[str, Block] = {}
    # A block is opened after those that it uses. One that contains itself stays closed, and is known by its name.
    while ready := [name for name, each in written.items() if name not in blocks and not _waits(each, written, blocks)]:
        blocks |= {name: Block._of(*_opened(name, written[name], blocks)) for name in ready}
    closed = {name: Block._of(*_opened(name, each, blocks)) for name, each in written.items() if name not in blocks}
    model = Model._of(*_opened(data.get("name", ""), {**data, "blocks": {}}, blocks))
    model._named_blocks = (*blocks.values(), *closed.values())
    overrides = data.get("overrides", [])
    model._request = spec_pb2.ModelSpec(
        version=SPEC_VERSION,
        libraries=[_message(each.get("name", ""), each) for each in data.get("libraries", ())],
        overrides=[each for group in _listed(overrides) for each in write_values(group)],
    )
    return model


def _waits(block: Data, written: Container[str], opened: Container[str]) -> bool:
    types = {node.get("type") for node in block.get("nodes", ())} - block.get("blocks", {}).keys()
    return any(name in written and name not in opened for name in types)


def _opened(name: str, data: Data, blocks: Mapping[str, Block]) -> tuple[spec_pb2.Block, Graph]:
    """With every id, wire and output written out, so that an edit cannot change what a default means."""
    header, inputs = _header(name, data), tuple(data.get("inputs") or ["x"])
    in_reach = {name: block for name, block in blocks.items() if name not in data.get("blocks", {})}
    layers = [_layer(node, in_reach) for node in data.get("nodes", ())]
    ids = list(_ids(layers, inputs))
    names, previous, nodes = {*inputs, *ids}, inputs[0], []
    for id, layer, written in zip(ids, layers, data.get("nodes", ()), strict=True):
        default = [] if layer._node.expr or is_stored(layer) else [previous]
        wires = _wires(written.get("inputs", default))
        nodes.append(Node(id, layer, tuple((port, _ref(ref, names)) for port, ref in wires)))
        previous = previous if is_stored(layer) else id
    if not header.outputs:
        header.outputs.add(name="output", value=(*inputs[:1], *ids)[-1])
    return header, Graph(inputs, tuple(nodes), {each.name: _ref(each.value, names) for each in header.outputs})


def _ids(layers: list[Layer], inputs: tuple[str, ...]) -> Iterator[str]:
    """As the server gives them, since they seed the weights."""
    taken = {*inputs, *(layer._node.id for layer in layers)}
    counts: Counter[str] = Counter()
    for layer in layers:
        name = layer._node.id or f"{default_id_stem(layer)}_{counts[layer._node.component.type]}"
        while not layer._node.id and name in taken:
            name += "_"
        counts[layer._node.component.type] += 1
        taken.add(name)
        yield name


def _ref(text: str, names: Container[str]) -> Ref:
    cuts = (text, text.rpartition(ALL_COPIES)[0], text.rsplit(".", 1)[0], text.rsplit(".", 2)[0])
    name = next((cut for cut in cuts if cut in names), text)
    return Ref(name, text.removeprefix(name))


def _message(name: str, data: Data) -> spec_pb2.Block:
    """A block that is not edited."""
    message = _header(name, data)
    for written in data.get("nodes", ()):
        message.nodes.append(_layer(written, {})._node)
        message.nodes[-1].inputs.extend(spec_pb2.Wire(port=p, ref=ref) for p, ref in _wires(written.get("inputs", [])))
    return message


def _header(name: str, data: Data) -> spec_pb2.Block:
    header = spec_pb2.Block(
        name=name,
        role=data.get("role", ""),
        doc=data.get("doc", ""),
        init=write_values(data.get("init", {})),
        metadata=write_values(data.get("metadata", {})),
        blocks=[_message(*each) for each in data.get("blocks", {}).items()],
    )
    for key, each in data.get("params", {}).items():
        header.params.append(write_param(key, Param(**each) if isinstance(each, dict) else each))
    for key, each in data.get("inputs", {}).items():
        header.inputs.add(name=key, contract=_contract(each), optional=each.get("optional"))
    for key, each in data.get("outputs", {}).items():
        output = each if isinstance(each, dict) else {"value": each}
        header.outputs.add(name=key, value=output["value"], contract=_contract(output))
    return header


def _layer(data: Data, blocks: Mapping[str, Block]) -> Layer:
    if "expr" in data:
        layer = formula(data["expr"], data.get("id"))
    else:
        layer = Layer(blocks.get(data["type"], data["type"]), data.get("id"), **data.get("params", {}))
    init = data.get("init", {})
    settings = spec_pb2.Node(
        outputs=data.get("outputs"),
        repeat=write_value(data["repeat"], "repeat") if "repeat" in data else None,
        chain=data.get("chain"),
        when=write_value(data["when"], "when") if "when" in data else None,
        expect=_contract(data["expect"]) if "expect" in data else None,
        share=data.get("share", ""),
        ties=[spec_pb2.Tie(parameter=own, target=target) for own, target in data.get("tie", {}).items()],
        init=write_values(init if isinstance(init, dict) and "name" not in init else {"": init}),
        doc=data.get("doc", ""),
    )
    return layer._with(settings)


def _contract(data: Data) -> spec_pb2.Contract:
    return write_contract(data.get("shape"), data.get("dtype"))


def _wires(written: Any) -> list[tuple[str, str]]:
    return [wire for each in _listed(written) for wire in (each.items() if isinstance(each, dict) else [("", each)])]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
