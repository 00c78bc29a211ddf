"""A file or a preset as a Model, to be edited.

The server reads the spec, in whatever notation, and sends it as JSON in one spelling, with its wiring worked out.
"""

from __future__ import annotations

import json
from collections.abc import Container, Mapping
from typing import TYPE_CHECKING, Any, Unpack

from modelkiln.builder.blocks import SPEC_VERSION, Block, Model, Param, write_param
from modelkiln.builder.default_wiring import default_wiring
from modelkiln.builder.graph import Graph, Node, Ref
from modelkiln.builder.layers import Layer, formula
from modelkiln.builder.values import listed, read_wires, write_contract, write_value, write_values
from modelkiln.requests import model_source
from modelkiln.v1 import compiler_pb2, spec_pb2

if TYPE_CHECKING:
    from modelkiln.client import Client
    from modelkiln.requests import SourceOptions, Spec

Data = Mapping[str, Any]


def open_model(client: Client, spec: Spec, **options: Unpack[SourceOptions]) -> Model:
    """The same model, with the same cache key, whose nodes can be selected and edited."""
    request = compiler_pb2.ConvertRequest(source=model_source(spec, **options), notation="json", include_wiring=True)
    return read_model(client._convert(request, None))


def read_model(reply: compiler_pb2.ConvertResponse) -> Model:
    data = json.loads(reply.document.content)
    wiring = {each.block: each for each in reply.wiring or default_wiring(data)}
    written = {name: each for name, each in data.get("blocks", {}).items() if name in wiring}
    unwired = {name: each for name, each in data.get("blocks", {}).items() if name not in wiring}
    blocks: dict[str, Block] = {}

    def opened(name: str) -> Block:
        return Block._of(*_opened(name, written[name], wiring[name], blocks))

    # A block is opened after those that it uses. One that contains itself stays closed, and is known by its name.
    while ready := [name for name, each in written.items() if name not in blocks and not _waits(each, written, blocks)]:
        blocks |= {name: opened(name) for name in ready}
    closed = [opened(name) for name in written if name not in blocks]
    model = Model._of(*_opened(data.get("name", ""), {**data, "blocks": unwired}, wiring[""], blocks))
    model._named_blocks = (*blocks.values(), *closed)
    overrides = data.get("overrides", [])
    model._request = spec_pb2.ModelSpec(
        version=SPEC_VERSION,
        libraries=[_message(each.get("name", ""), each) for each in data.get("libraries", ())],
        overrides=[each for group in listed(overrides) for each in write_values(group)],
    )
    return model


def _waits(block: Data, written: Container[str], opened: Container[str]) -> bool:
    types = {node.get("type") for node in block.get("nodes", ())} - block.get("blocks", {}).keys()
    return any(name in written and name not in opened for name in types)


def _opened(
    name: str, data: Data, wiring: compiler_pb2.BlockWiring, blocks: Mapping[str, Block]
) -> tuple[spec_pb2.Block, Graph]:
    """With every id, wire and output written out, so that an edit cannot change what a default means."""
    header = _header(name, data)
    in_reach = {name: block for name, block in blocks.items() if name not in data.get("blocks", {})}
    nodes = tuple(
        Node(wired.id, _layer(written, in_reach), tuple(map(_wire, wired.inputs)))
        for written, wired in zip(data.get("nodes", ()), wiring.nodes, strict=True)
    )
    if not header.outputs:
        header.outputs.add(name=wiring.outputs[0].port)
    return header, Graph(tuple(data.get("inputs") or ["x"]), nodes, dict(map(_wire, wiring.outputs)))


def _wire(link: compiler_pb2.Link) -> tuple[str, Ref]:
    return link.port, Ref(link.source, link.selector)


def _message(name: str, data: Data) -> spec_pb2.Block:
    """A block that is not edited."""
    message = _header(name, data)
    for written in data.get("nodes", ()):
        message.nodes.append(_layer(written, {})._node)
        node, wires = message.nodes[-1], read_wires(written.get("inputs", []))
        node.inputs.extend(spec_pb2.Wire(port=port, ref=ref) for port, ref in wires)
        node.unwired = "inputs" in written and not wires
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
