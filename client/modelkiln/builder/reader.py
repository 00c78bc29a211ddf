"""`open_model`: a file or a preset as an editable Model.

The server reads the spec, in any notation, and sends it back as JSON with its default ids, inputs and outputs resolved.
"""

from __future__ import annotations

import json
from collections.abc import Container, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Unpack

from modelkiln.builder.blocks import SPEC_VERSION, Block, Model, Param, write_param, write_settings
from modelkiln.builder.graph import Graph, Node, Ref
from modelkiln.builder.layers import Layer, formula, write_trainable
from modelkiln.builder.spec_json import Data, input_names, listed, output_refs, read_wires
from modelkiln.builder.wiring_probe import check_same_graph, probe_wiring
from modelkiln.errors import InvalidRequestError
from modelkiln.requests import Document, SourceOptions, Spec, model_source
from modelkiln.v1 import compiler_pb2, spec_pb2
from modelkiln.values import write_contract, write_value, write_values

if TYPE_CHECKING:
    from modelkiln.client import Client


def open_model(client: Client, spec: Spec, **options: Unpack[SourceOptions]) -> Model:
    """The same model, with the same cache key, whose nodes can be selected and edited."""
    request = compiler_pb2.ConvertRequest(source=model_source(spec, **options), notation="json", include_wiring=True)
    reply = client._convert(request, None)
    data = json.loads(reply.document.content)
    if data.get("weights_only"):
        raise InvalidRequestError(
            "a model of weights only has no graph to edit\n  hint: use overrides, or edit its YAML"
        )
    if reply.wiring:
        return read_model(data, reply.wiring)
    validate = partial(client.validate, nodes=True)
    original = validate(Document(reply.document.content))
    model = read_model(data, probe_wiring(validate, data, original))
    check_same_graph(original, validate(model))
    return model


def read_model(data: Data, wirings: Iterable[compiler_pb2.BlockWiring]) -> Model:
    wiring = {each.block: each for each in wirings}
    written = {name: each for name, each in data.get("blocks", {}).items() if name in wiring}
    unwired = {name: each for name, each in data.get("blocks", {}).items() if name not in wiring}
    blocks: dict[str, Block] = {}

    def read_block(name: str) -> Block:
        return Block._of(*_read_graph(name, written[name], wiring[name], blocks))

    # A block is read after those that it uses. A recursive one is only referred to by name, so `select` skips it.
    while ready := [name for name in written if name not in blocks and _is_ready(written[name], written, blocks)]:
        blocks |= {name: read_block(name) for name in ready}
    recursive = [read_block(name) for name in written if name not in blocks]
    model = Model._of(*_read_graph(data.get("name", ""), {**data, "blocks": unwired}, wiring[""], blocks))
    model._named_blocks = (*blocks.values(), *recursive)
    model._request = spec_pb2.ModelSpec(
        version=SPEC_VERSION,
        libraries=[_read_verbatim(each.get("name", ""), each) for each in data.get("libraries", ())],
        overrides=[each for group in listed(data.get("overrides", [])) for each in write_values(group)],
        key_rules=[write_value(rule, "key_rules") for rule in data.get("key_rules", ())],
    )
    return model


def _is_ready(block: Data, written: Container[str], read: Container[str]) -> bool:
    types = {node.get("type") for node in block.get("nodes", ())} - block.get("blocks", {}).keys()
    return all(name in read or name not in written for name in types)


def _read_graph(
    name: str, data: Data, wiring: compiler_pb2.BlockWiring, blocks: Mapping[str, Block]
) -> tuple[spec_pb2.Block, Graph]:
    """A header and a graph with every id, wire and output explicit, so that an edit cannot change a default."""
    header = _read_header(name, data)
    in_reach = {name: block for name, block in blocks.items() if name not in data.get("blocks", {})}
    nodes = tuple(
        Node(wired.id, _read_layer(written, in_reach), tuple(map(_wire, wired.inputs)))
        for written, wired in zip(data.get("nodes", ()), wiring.nodes, strict=True)
    )
    if not header.outputs:
        header.outputs.add(name=wiring.outputs[0].port)
    return header, Graph(input_names(data), nodes, dict(map(_wire, wiring.outputs)))


def _wire(link: compiler_pb2.Link) -> tuple[str, Ref]:
    return link.port, Ref(link.source, link.selector)


def _read_verbatim(name: str, data: Data) -> spec_pb2.Block:
    """A block that `select` does not reach, as it was written."""
    message = _read_header(name, data)
    for written in data.get("nodes", ()):
        message.nodes.append(_read_layer(written, {})._node)
        node, wires = message.nodes[-1], read_wires(written.get("inputs", []))
        node.inputs.extend(spec_pb2.Wire(port=port, ref=ref) for port, ref in wires)
        node.unwired = "inputs" in written and not wires
    return message


def _read_header(name: str, data: Data) -> spec_pb2.Block:
    header = spec_pb2.Block(
        name=name,
        role=data.get("role", ""),
        doc=data.get("doc", ""),
        **write_settings(data.get("init"), data.get("trainable"), data.get("tensor_parallel")),
        require=data.get("require"),
        metadata=write_values(data.get("metadata", {})),
        blocks=[_read_verbatim(*each) for each in data.get("blocks", {}).items()],
    )
    for key, each in data.get("params", {}).items():
        header.params.append(write_param(key, Param(**each) if isinstance(each, dict) else each))
    for key, each in data.get("inputs", {}).items():
        header.inputs.add(name=key, contract=_contract(each), optional=each.get("optional"))
    for key, ref in output_refs(data).items():
        output = data["outputs"][key]
        header.outputs.add(name=key, value=ref, contract=_contract(output if isinstance(output, dict) else {}))
    return header


def _read_layer(data: Data, blocks: Mapping[str, Block]) -> Layer:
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
        attribute=data.get("attribute", ""),
        ties=[spec_pb2.Tie(parameter=own, target=target) for own, target in data.get("tie", {}).items()],
        init=write_values(init if isinstance(init, dict) and "name" not in init else {"": init}),
        trainable=write_trainable(data.get("trainable")),
        doc=data.get("doc", ""),
    )
    return layer._with(settings)


def _contract(data: Data) -> spec_pb2.Contract:
    return write_contract(data.get("shape"), data.get("dtype"))
