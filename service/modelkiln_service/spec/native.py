"""Reads modelkiln's own notation from plain data, whether that was YAML or JSON."""

from typing import Any, get_args

from modelkiln_service.diagnostics import Code, Origin, suggest
from modelkiln_service.spec.fields import UNREADABLE_NAME, Fields, Mapping, describe
from modelkiln_service.spec.model import (
    SPEC_VERSION,
    Block,
    Contract,
    Input,
    ModelSpec,
    Node,
    Output,
    Override,
    Param,
    ParamType,
    Value,
    Wire,
    WrittenRule,
)
from modelkiln_service.spec.respelling import respelled

BLOCK_KEYS: tuple[str, ...] = (
    "name",
    "doc",
    "metadata",
    "role",
    "params",
    "inputs",
    "require",
    "blocks",
    "nodes",
    "outputs",
    "init",
    "trainable",
    "tensor_parallel",
)
LIBRARY_KEYS = ("modelkiln", *BLOCK_KEYS)
MODEL_KEYS = (*LIBRARY_KEYS, "weights_only", "libraries", "overrides", "key_rules", "huggingface_config")
NODE_KEYS = tuple(key for key in Node._fields if key != "origin")
PARAM_KEYS = ("type", "default", "role", "optional", "doc")
CONTRACT_KEYS = ("shape", "dtype")
PARAM_TYPES = get_args(ParamType)

_COMMON_NODE_KEYS = frozenset({"id", "type", "expr", "params", "inputs"})
_NODE_SYNONYMS = {"name": "id", "layer": "type", "op": "type", "formula": "expr", "kwargs": "params", "from": "inputs"}
_NODE_SYNONYMS |= {"requires_grad": "trainable"}
_PARAMS_HINT = "a layer's own settings go under params"
_PLAN_HINT = "it is a key of the block, which names its nodes: tensor_parallel: {up_proj: columns}"
_CONDITIONS_HINT = 'write require: ["T <= 512"]'


def read_native_model(data: Mapping, origin: Origin, fields: Fields) -> ModelSpec:
    data = _top_level(data, origin, fields, "a model", MODEL_KEYS)
    if not data.get("nodes") and not data.get("outputs"):
        if data.get("blocks") and "inputs" not in data:
            message, hint = "the file is a library of blocks, and has no nodes of its own", "pass it with --library"
            raise fields.fatal(origin, Code.NOT_A_SPEC, message, hint=hint)
        fields.add(origin.at("nodes"), Code.MISSING_KEY, "the model has no nodes")
    libraries = [
        _included_library(library, origin.at("libraries", index), fields)
        for index, library in enumerate(fields.sequence(data, "libraries", origin))
    ]
    overrides = [
        Override(key=key, value=fields.value(value, place), origin=place)
        for key, value, place in _overrides(data, origin, fields)
    ]
    return ModelSpec(
        **_block_fields(data, origin, fields, 0),
        weights_only=fields.flag(data, "weights_only", origin, False),
        libraries=tuple(libraries),
        overrides=tuple(overrides),
        key_rules=read_written_rules(data, origin, fields),
        huggingface_config=fields.mapping(data, "huggingface_config", origin) or None,
    )


def read_written_rules(data: Mapping, origin: Origin, fields: Fields) -> tuple[WrittenRule, ...]:
    return tuple(
        WrittenRule(fields.value(rule, place), place)
        for index, rule in enumerate(fields.sequence(data, "key_rules", origin))
        for place in [origin.at("key_rules", index)]
    )


def read_native_library(data: Mapping, origin: Origin, fields: Fields) -> Block:
    data = _top_level(data, origin, fields, "a library", LIBRARY_KEYS)
    return Block(**_block_fields(data, origin, fields, 0))


def _top_level(data: Mapping, origin: Origin, fields: Fields, what: str, keys: tuple[str, ...]) -> Mapping:
    version = data.get("modelkiln", SPEC_VERSION)
    shown = describe(version)
    if version is None or isinstance(version, dict | list):
        message = f"modelkiln must be the version of the spec language, and is {shown}"
        hint = "write modelkiln: 1, and the other keys beside it"
        raise fields.fatal(origin.at("modelkiln"), Code.UNKNOWN_VERSION, message, hint=hint)
    if isinstance(version, bool) or version not in (SPEC_VERSION, str(SPEC_VERSION), f"{SPEC_VERSION}.0"):
        message = f"the file is in version {shown} of the spec language, and this server reads {SPEC_VERSION}"
        raise fields.fatal(origin.at("modelkiln"), Code.UNKNOWN_VERSION, message)
    data = {key: value for key, value in data.items() if key != "$schema" and not key.startswith("x-")}
    return fields.known_keys(data, origin, what, keys, "a key that only holds YAML anchors must start with x-")


def _included_library(data: Any, origin: Origin, fields: Fields) -> Block:
    mapping = fields.as_mapping(data, origin, "the server opens no files: pass a library file with --library")
    return Block(**_block_fields(fields.known_keys(mapping, origin, "a library", LIBRARY_KEYS), origin, fields, 0))


def _overrides(data: Mapping, origin: Origin, fields: Fields) -> list[tuple[str, Any, Origin]]:
    """A mapping, or a list of mappings where one key must come twice."""
    groups = [(data.get("overrides"), origin.at("overrides"))]
    if isinstance(data.get("overrides"), list):
        groups = [(group, origin.at("overrides", index)) for index, group in enumerate(data["overrides"])]
    return [
        (key, value, place.at(key)) for group, place in groups for key, value in fields.as_mapping(group, place).items()
    ]


def _block(name: str, value: Any, origin: Origin, fields: Fields, depth: int) -> Block:
    if depth > fields.limits.max_nesting:
        raise fields.too_deep(origin, "blocks")
    data = fields.as_mapping(value, origin, "its nodes go under nodes")
    data = fields.known_keys(data, origin, "a block", BLOCK_KEYS)
    if not data.get("nodes") and not data.get("outputs") and isinstance(value, dict | None):
        fields.add(origin, Code.MISSING_KEY, f"block {name} has no nodes")
    return Block(**{**_block_fields(data, origin, fields, depth), "name": name})


def _block_fields(data: Mapping, origin: Origin, fields: Fields, depth: int) -> Mapping:
    nodes = fields.sequence(data, "nodes", origin, "start each node with a dash, and name it with id")
    fields.check_node_count(len(nodes), origin.at("nodes"))
    inputs = fields.entries(data, "inputs", origin, "write inputs: {x: {shape: [B, 8]}}")
    outputs = fields.entries(data, "outputs", origin, "name each output: write outputs: {logits: head}")
    return {
        "origin": origin,
        "name": fields.text(data, "name", origin),
        "doc": fields.text(data, "doc", origin),
        "metadata": fields.values(data, "metadata", origin),
        "role": fields.name(data, "role", origin),
        "init": fields.values(data, "init", origin) or None,
        "trainable": fields.value(data.get("trainable"), origin.at("trainable")),
        "tensor_parallel": fields.value(data.get("tensor_parallel"), origin.at("tensor_parallel")),
        "params": tuple(read_param(*entry, fields) for entry in fields.entries(data, "params", origin)),
        "inputs": tuple(read_input(*entry, fields) for entry in inputs),
        "require": read_conditions(data, origin, fields),
        "blocks": tuple(_block(*entry, fields, depth + 1) for entry in fields.entries(data, "blocks", origin)),
        "nodes": tuple(_node(node, origin.at("nodes", index), fields) for index, node in enumerate(nodes)),
        "outputs": tuple(_output(*entry, fields) for entry in outputs),
    }


def read_conditions(data: Mapping, origin: Origin, fields: Fields) -> tuple[str, ...]:
    conditions = fields.sequence(data, "require", origin, _CONDITIONS_HINT)
    for index, text in enumerate(conditions):
        if not isinstance(text, str) or not text.strip():
            fields.wrong(text, origin.at("require", index), "a condition", _CONDITIONS_HINT)
    return tuple(text.strip() for text in conditions if isinstance(text, str) and text.strip())


def read_param(name: str, value: Any, origin: Origin, fields: Fields) -> Param:
    if not isinstance(value, dict):
        return Param(name=name, default=fields.value(value, origin), optional=value is None, origin=origin)
    data = fields.known_keys(value, origin, "a param", PARAM_KEYS, "a default that is a mapping goes under default")
    return Param(
        name=name,
        type=param_type(fields.name(data, "type", origin), origin, fields),
        default=fields.value(data.get("default"), origin.at("default")),
        role=fields.name(data, "role", origin),
        optional=fields.flag(data, "optional", origin, False) or ("default" in data and data["default"] is None),
        doc=fields.text(data, "doc", origin),
        origin=origin,
    )


def param_type(name: str | None, origin: Origin, fields: Fields) -> Any:
    if name is None or name in PARAM_TYPES:
        return name
    blocking = fields.blocking
    fields.wrong(name, origin.at("type"), "a param type", suggest(name, PARAM_TYPES))
    fields.recover(blocking)
    return None


def _contract_fields(value: Any, origin: Origin, fields: Fields, what: str, *more_keys: str) -> tuple[Mapping, Mapping]:
    """A contract's fields, and the mapping that they came from. A bare shape stands for `{shape: ...}`."""
    if not isinstance(value, dict):
        return {"shape": _shape(value, origin, fields), "origin": origin}, {}
    data = fields.known_keys(value, origin, what, (*CONTRACT_KEYS, *more_keys))
    shape = _shape(data.get("shape"), origin.at("shape"), fields)
    return {"shape": shape, "dtype": fields.name(data, "dtype", origin), "origin": origin}, data


def _shape(value: Any, origin: Origin, fields: Fields) -> tuple[int | str, ...] | str | None:
    if isinstance(value, list):
        return fields.shape(value, origin)
    if value is None or (isinstance(value, str) and value.startswith("$")):
        return value
    fields.wrong(value, origin, "a list of sizes", _shape_hint(value))
    return None


def _shape_hint(value: Any) -> str:
    spelling = respelled(value) if isinstance(value, str) else ""
    return f"write {spelling}" if spelling.startswith("[") else "write it like [B, 3, 224, 224]"


def read_input(name: str, value: Any, origin: Origin, fields: Fields) -> Input:
    contract, data = _contract_fields(value, origin, fields, "an input", "optional")
    return Input(name=name, optional=fields.flag(data, "optional", origin, False), **contract)


def _output(name: str, value: Any, origin: Origin, fields: Fields) -> Output:
    if not isinstance(value, dict):
        return Output(name=name, value=fields.as_name(value, origin), origin=origin)
    contract, data = _contract_fields(value, origin, fields, "an output", "value")
    fields.require(data, origin, f"output {name}", "value")
    return Output(name=name, value=fields.name(data, "value", origin) or UNREADABLE_NAME, **contract)


def _node(data: Any, origin: Origin, fields: Fields) -> Node:
    blocking = fields.blocking
    if not isinstance(data, dict):
        fields.wrong(data, origin, "a mapping", f"write {{type: {data[:60]}}}" if isinstance(data, str) else "")
        return fields.or_placeholder(Node(origin=origin), blocking)
    rare: Mapping = {}
    if not _COMMON_NODE_KEYS.issuperset(data):
        hint = _PLAN_HINT if "tensor_parallel" in data else _PARAMS_HINT
        data = fields.known_keys(data, origin, "a node", NODE_KEYS, hint, _NODE_SYNONYMS)
        rare = _rare_node_fields(data, origin, fields)
    kind = fields.name(data, "type", origin)
    name, expr = fields.name(data, "id", origin), fields.text(data, "expr", origin).strip() or None
    params, wires = fields.values(data, "params", origin), _wires(data.get("inputs"), origin, fields)
    node = Node(name, kind and kind.strip(), expr, params, wires, origin=origin, **rare)
    check_operation(node, fields)
    if node.params and node.expr is not None and node.type is None:
        message, hint = "a formula takes no params", "it reads those of its block by name: declare them there"
        fields.add(origin.at("params"), Code.INVALID_VALUE, message, node=node.id or "", hint=hint)
    return node if node.id == UNREADABLE_NAME else fields.or_placeholder(node, blocking)


def check_operation(node: Node, fields: Fields) -> None:
    if (node.type is None) != (node.expr is None):
        return
    who = f"node {node.id}" if node.id else "a node"
    if node.type is None:
        fields.add(node.origin, Code.MISSING_KEY, f"{who} has neither a type nor an expr", node=node.id or "")
    else:
        message, hint = f"{who} has both a type and an expr", "make them two nodes"
        fields.add(node.origin, Code.INVALID_VALUE, message, node=node.id or "", hint=hint)


def _rare_node_fields(data: Mapping, origin: Origin, fields: Fields) -> Mapping:
    if "when" in data and data["when"] is None:
        message, hint = "when is null, which is read as left out, so the node runs", "write false to skip the node"
        fields.add(origin.at("when"), Code.SUSPICIOUS_VALUE, message, hint=hint)
    expect = None
    if data.get("expect") is not None:
        expect = Contract(**_contract_fields(data["expect"], origin.at("expect"), fields, "a contract")[0])
    tie = {name: fields.as_name(target, place) for name, target, place in fields.entries(data, "tie", origin)}
    return {
        "outputs": fields.names(data, "outputs", origin),
        "repeat": fields.value(data.get("repeat"), origin.at("repeat")),
        "chain": fields.flag(data, "chain", origin, True),
        "when": True if data.get("when") is None else fields.value(data["when"], origin.at("when")),
        "expect": expect,
        "share": _share(data, origin, fields),
        "attribute": fields.name(data, "attribute", origin),
        "tie": tie or None,
        "init": _node_init(data, origin, fields),
        "trainable": fields.value(data.get("trainable"), origin.at("trainable")),
        "doc": fields.text(data, "doc", origin),
    }


def _share(data: Mapping, origin: Origin, fields: Fields) -> str | None:
    if not isinstance(share := data.get("share"), bool):
        return fields.name(data, "share", origin)
    hint = "name what the nodes share" if share else "write null to share nothing, or leave it out"
    fields.wrong(share, origin.at("share"), "a name", hint)
    return None


def is_initialiser(value: Any) -> bool:
    """As opposed to a mapping of them, by parameter."""
    return type(value) in (str, int, float, list) or (isinstance(value, dict) and "name" in value)


def _node_init(data: Mapping, origin: Origin, fields: Fields) -> dict[str, Value] | None:
    init = data.get("init")
    if is_initialiser(init):
        return {"": fields.value(init, origin.at("init"))}
    return fields.values(data, "init", origin) or None


def _wires(value: Any, node_origin: Origin, fields: Fields) -> tuple[Wire, ...] | None:
    if value is None:
        return None
    if type(value) is str and value.strip():
        return (Wire(value),)
    origin = node_origin.at("inputs")
    if not isinstance(value, list):
        return _wires_of(value, origin, fields)
    return tuple(wire for index, item in enumerate(value) for wire in _wires_of(item, origin.at(index), fields))


def _wires_of(value: Any, origin: Origin, fields: Fields) -> tuple[Wire, ...]:
    if not isinstance(value, dict):
        return (Wire(fields.as_name(value, origin)),)
    return tuple(Wire(_ref(ref, origin.at(port), fields), fields.as_key(port, origin)) for port, ref in value.items())


def _ref(value: Any, origin: Origin, fields: Fields) -> str:
    if value is None:  # Not taken to mean unwired, since a mask whose ref was forgotten would be dropped in silence.
        fields.wrong(value, origin, "a name", "name what feeds it, or leave an optional input out")
        return UNREADABLE_NAME
    return fields.as_name(value, origin)
