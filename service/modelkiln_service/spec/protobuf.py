"""Conversion of a request's protobuf to the typed spec. Nothing after this sees protobuf.

A typed spec has no lines, so its origins are paths of protobuf fields.
"""

from collections.abc import Callable, Iterable
from typing import Any

from modelkiln.collector import collector_paused
from modelkiln.v1 import compiler_pb2, spec_pb2
from modelkiln_service.diagnostics import Code, Origin, Source
from modelkiln_service.limits import Limits
from modelkiln_service.spec.document import Document, Reading
from modelkiln_service.spec.fields import UNREADABLE_NAME, Fields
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
    Value,
    Wire,
    WrittenRule,
)
from modelkiln_service.spec.native import check_operation, param_type, read_conditions
from modelkiln_service.spec.reading import OuterReaders, read_document, with_libraries, with_overrides

_REQUEST = Origin(Source())
_VERSIONS_WITH_NEWER_FIELDS = (2, 3)
"""The same language. A server that lacks a field such as `trainable` would skip it, and refuses these versions."""


@collector_paused()
def read_source(
    source: compiler_pb2.ModelSource,
    limits: Limits,
    find_preset: Callable[[str], ModelSpec],
    outer: OuterReaders | None = None,
) -> Reading:
    fields = Fields(limits)
    libraries = [Document(library.name, library.content) for library in source.libraries]
    overrides = [
        _override(override, _REQUEST.at("overrides", index), fields) for index, override in enumerate(source.overrides)
    ]
    match source.WhichOneof("model"):
        case "document":
            document = Document(source.document.name, source.document.content)
            return Reading(read_document(document, libraries, fields, overrides, outer), fields.finish())
        case "spec":
            spec = with_libraries(_model(source.spec, _REQUEST.at("spec"), fields), libraries, fields)
        case "preset":
            spec = with_libraries(find_preset(source.preset), libraries, fields)
        case _:
            raise fields.fatal(_REQUEST, Code.NOT_A_SPEC, "the request has no spec, document or preset")
    return Reading(with_overrides(spec, overrides), fields.finish())


def write_value(value: Value) -> spec_pb2.Value:
    match value:
        case None:
            return spec_pb2.Value()
        case bool():
            return spec_pb2.Value(bool_value=value)
        case int():
            return spec_pb2.Value(int_value=value)
        case float():
            return spec_pb2.Value(float_value=value)
        case str():
            return spec_pb2.Value(string_value=value)
        case dict():
            entries = [spec_pb2.NamedValue(name=name, value=write_value(item)) for name, item in value.items()]
            return spec_pb2.Value(map_value=spec_pb2.ValueMap(entries=entries))
        case _:
            return spec_pb2.Value(list_value=spec_pb2.ValueList(items=map(write_value, value)))


def _override(message: compiler_pb2.Override, origin: Origin, fields: Fields) -> Override:
    if message.WhichOneof("kind") == "text":
        from modelkiln_service.spec.syntax.yaml_text import parse_yaml  # PyYAML is slow to import.

        value, root = parse_yaml(message.text, f"override {message.key}", fields)
        value, depth = fields.value(value, origin), len(origin.path)
        origin = Origin(Source(is_quoted=lambda path: root.source.is_quoted(path[depth:])), origin.path)
    else:
        value = _value(message.value, origin, fields)
    return Override(key=message.key, value=value, origin=origin)


def _model(message: spec_pb2.ModelSpec, origin: Origin, fields: Fields) -> ModelSpec:
    if message.version not in (0, SPEC_VERSION, *_VERSIONS_WITH_NEWER_FIELDS):
        text = f"the spec is in version {message.version} of the spec language, and this server reads {SPEC_VERSION}"
        raise fields.fatal(origin.at("version"), Code.UNKNOWN_VERSION, text)
    fields.check_size(message.ByteSize(), origin, "the spec has {size} bytes, and max_spec_bytes allows {allowed}")
    if not message.model.nodes and not message.model.outputs:
        fields.add(origin.at("model", "nodes"), Code.MISSING_KEY, "the model has no nodes")
    return ModelSpec(
        **_block_fields(message.model, origin.at("model"), fields, 0),
        weights_only=message.weights_only,
        libraries=tuple(
            Block(**_block_fields(library, origin.at("libraries", index), fields, 0))
            for index, library in enumerate(message.libraries)
        ),
        overrides=tuple(
            Override(key=entry.name, value=_value(entry.value, place, fields), origin=place)
            for index, entry in enumerate(message.overrides)
            for place in [origin.at("overrides", index)]
        ),
        key_rules=tuple(
            WrittenRule(_value(rule, place, fields), place)
            for index, rule in enumerate(message.key_rules)
            for place in [origin.at("key_rules", index)]
        ),
    )


def _block_fields(message: spec_pb2.Block, origin: Origin, fields: Fields, depth: int) -> dict[str, Any]:
    if depth > fields.limits.max_nesting:
        raise fields.too_deep(origin, "blocks")
    if depth and not message.nodes and not message.outputs:
        fields.add(origin, Code.MISSING_KEY, f"block {message.name} has no nodes")
    fields.check_node_count(len(message.nodes), origin.at("nodes"))
    return {
        "origin": origin,
        "name": message.name,
        "doc": message.doc,
        "metadata": _values(message.metadata, origin.at("metadata"), fields),
        "role": _name(message, "role", origin, fields),
        "init": _values(message.init, origin.at("init"), fields) or None,
        "trainable": _value(message.trainable, origin.at("trainable"), fields),
        "tensor_parallel": _value(message.tensor_parallel, origin.at("tensor_parallel"), fields),
        "params": tuple(_param(*named, fields) for named in _named(message.params, origin.at("params"), fields)),
        "inputs": tuple(
            Input(name=item.name, optional=item.optional, **_contract_fields(item.contract, place, fields))
            for item, place in _named(message.inputs, origin.at("inputs"), fields)
        ),
        "require": read_conditions({"require": list(message.require)}, origin, fields),
        "blocks": tuple(
            Block(**_block_fields(block, place, fields, depth + 1))
            for block, place in _named(message.blocks, origin.at("blocks"), fields)
        ),
        "nodes": tuple(_node(node, origin.at("nodes", index), fields) for index, node in enumerate(message.nodes)),
        "outputs": tuple(
            Output(
                name=item.name,
                value=fields.as_name(item.value, place.at("value")),
                **_contract_fields(item.contract, place, fields),
            )
            for item, place in _named(message.outputs, origin.at("outputs"), fields)
        ),
    }


def _named(messages: Iterable[Any], origin: Origin, fields: Fields, key: str = "name") -> list[tuple[Any, Origin]]:
    """The members of a list that stands for a mapping, each with its origin."""
    members: dict[str, tuple[Any, Origin]] = {}
    for index, message in enumerate(messages):
        place = origin.at(index)
        name = fields.as_name(getattr(message, key), place.at(key))
        if name in members:
            fields.add(place, Code.DUPLICATE_KEY, f"the name {name} is given twice")
        members[name] = message, place
    return list(members.values())


def _name(message: Any, key: str, origin: Origin, fields: Fields) -> str | None:
    """A name that may be left out, which protobuf spells as the empty string."""
    name = getattr(message, key)
    return fields.name({key: name}, key, origin) if name else None


def _param(message: spec_pb2.Param, origin: Origin, fields: Fields) -> Param:
    default = _value(message.default, origin.at("default"), fields)
    return Param(
        name=message.name,
        type=param_type(message.type or None, origin, fields),
        default=default,
        role=_name(message, "role", origin, fields),
        optional=message.optional or (message.HasField("default") and default is None),
        doc=message.doc,
        origin=origin,
    )


def _contract_fields(message: spec_pb2.Contract, origin: Origin, fields: Fields) -> dict[str, Any]:
    shape: tuple[int | str, ...] | str | None = None
    if message.HasField("shape"):
        sizes = [getattr(dim, kind) if (kind := dim.WhichOneof("kind")) else None for dim in message.shape.dims]
        shape = fields.shape(sizes, origin.at("shape", "dims"))
        if message.shape.formula:
            if sizes or not message.shape.formula.startswith("$"):
                fields.wrong(message.shape.formula, origin.at("shape", "formula"), "a $ value, with no dims beside it")
            shape = message.shape.formula
    return {"shape": shape, "dtype": _name(message, "dtype", origin, fields), "origin": origin}


def _node(message: spec_pb2.Node, origin: Origin, fields: Fields) -> Node:
    blocking = fields.blocking
    given: dict[str, Any] = {}
    for field, value in message.ListFields():
        match field.name:
            case "component":
                given["type"] = value.type.strip() or None
                given["params"] = _values(value.params, origin.at("component", "params"), fields)
            case "expr":
                given["expr"] = value.strip() or None
            case "inputs":
                given["inputs"] = tuple(_wire(wire, origin, index, fields) for index, wire in enumerate(value))
            case "unwired":
                given.setdefault("inputs", ())
            case "outputs":
                given["outputs"] = fields.names({"outputs": list(value)}, "outputs", origin)
            case "id" | "share" | "attribute":
                given[field.name] = _name(message, field.name, origin, fields)
            case "repeat" | "when" | "trainable":
                if value.WhichOneof("kind"):  # Null leaves the default.
                    given[field.name] = _value(value, origin.at(field.name), fields)
            case "expect":
                given["expect"] = Contract(**_contract_fields(value, origin.at("expect"), fields))
            case "ties":
                ties = _named(value, origin.at("ties"), fields, "parameter")
                given["tie"] = {tie.parameter: fields.as_name(tie.target, place.at("target")) for tie, place in ties}
            case "init":
                given["init"] = _values(value, origin.at("init"), fields)
            case name:
                given[name] = value
    node = Node(**given, origin=origin)
    check_operation(node, fields)
    return node if node.id == UNREADABLE_NAME else fields.or_placeholder(node, blocking)


def _wire(message: spec_pb2.Wire, node_origin: Origin, index: int, fields: Fields) -> Wire:
    ref, port = message.ref, message.port
    if ref.strip() and not port.isspace():
        return Wire(ref, port or None)
    origin = node_origin.at("inputs", index)
    return Wire(fields.as_name(ref, origin.at("ref")), _name(message, "port", origin, fields))


def _values(entries: Iterable[spec_pb2.NamedValue], origin: Origin, fields: Fields, depth: int = 0) -> dict[str, Value]:
    values: dict[str, Value] = {}
    for index, entry in enumerate(entries):
        if entry.name in values:
            fields.add(origin.at(index), Code.DUPLICATE_KEY, f"the name {entry.name} is given twice")
        values[entry.name] = _value(entry.value, origin, fields, depth)
    return values


def _value(message: spec_pb2.Value, origin: Origin, fields: Fields, depth: int = 0) -> Value:
    kind = message.WhichOneof("kind")
    if kind not in ("list_value", "map_value"):
        return getattr(message, kind) if kind else None
    if depth >= fields.limits.max_nesting:
        raise fields.too_deep(origin, "lists and mappings")
    if kind == "map_value":
        return _values(message.map_value.entries, origin, fields, depth + 1)
    return [_value(item, origin, fields, depth + 1) for item in message.list_value.items]
