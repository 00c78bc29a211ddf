"""Writes modelkiln's own notation as plain data, in the shortest spelling that reads back the same."""

from typing import Any

from modelkiln_service.spec.fields import Mapping
from modelkiln_service.spec.model import SPEC_VERSION, Block, Contract, ModelSpec, Node, Param, Wire
from modelkiln_service.spec.native import is_initialiser


def write_native_model(spec: ModelSpec) -> Mapping:
    overrides: Any = {override.key: override.value for override in spec.overrides}
    if len(overrides) < len(spec.overrides):
        overrides = [{override.key: override.value} for override in spec.overrides]
    libraries = [_without_empty(name=library.name, **write_block(library)) for library in spec.libraries]
    return _without_empty(
        modelkiln=SPEC_VERSION,
        name=spec.name,
        weights_only=spec.weights_only,
        **write_block(spec),
        libraries=libraries,
        overrides=overrides,
        key_rules=[rule.data for rule in spec.key_rules],
        huggingface_config=spec.huggingface_config,
    )


def _without_empty(**entries: Any) -> Mapping:
    return {key: value for key, value in entries.items() if value}


def write_block(block: Block) -> Mapping:
    return _without_empty(
        doc=block.doc,
        metadata=block.metadata,
        role=block.role,
        params={param.name: _param(param) for param in block.params},
        inputs={item.name: {**_contract(item), **_without_empty(optional=item.optional)} for item in block.inputs},
        require=list(block.require),
        blocks={inner.name: write_block(inner) for inner in block.blocks},
        nodes=[_node(node) for node in block.nodes],
        outputs={
            item.name: {"value": item.value, **contract} if (contract := _contract(item)) else item.value
            for item in block.outputs
        },
        init=block.init,
        tensor_parallel=block.tensor_parallel,
    ) | _trainable(block)


def _trainable(owner: Block | Node) -> Mapping:
    return {} if owner.trainable is None else {"trainable": owner.trainable}


def _param(param: Param) -> Any:
    details = _without_empty(type=param.type, role=param.role, doc=param.doc)
    if not details and param.optional == (param.default is None) and not isinstance(param.default, dict):
        return param.default
    default = {} if param.default is None else {"default": param.default}
    return {**details, **default, **_without_empty(optional=param.optional)}


def _contract(contract: Contract) -> Mapping:
    shape = list(contract.shape) if isinstance(contract.shape, tuple) else contract.shape
    return {key: value for key, value in (("shape", shape), ("dtype", contract.dtype)) if value is not None}


def _node(node: Node) -> Mapping:
    written = _without_empty(id=node.id, attribute=node.attribute, type=node.type, expr=node.expr)
    if node.inputs is not None:
        written["inputs"] = _wires(node.inputs)
    if node.repeat is not None:
        written["repeat"] = node.repeat
    if not node.chain:
        written["chain"] = False
    if node.when is not True:
        written["when"] = node.when
    written |= _trainable(node)
    init = node.init or {}
    return written | _without_empty(
        params=node.params,
        outputs=list(node.outputs),
        expect=node.expect and _contract(node.expect),
        share=node.share,
        tie=node.tie,
        init=init[""] if init.keys() == {""} and is_initialiser(init[""]) else init,
        doc=node.doc,
    )


def _wires(wires: tuple[Wire, ...]) -> Any:
    by_port = {wire.port: wire.ref for wire in wires if wire.port}
    if wires and len(by_port) == len(wires):
        return by_port
    listed = [{wire.port: wire.ref} if wire.port else wire.ref for wire in wires]
    return listed[0] if len(listed) == 1 else listed
