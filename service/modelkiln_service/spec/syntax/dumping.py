"""YAML and JSON serialisation, with short lists and mappings on one line."""

import json
from collections.abc import Iterator
from typing import Any

import yaml

from modelkiln_service.spec.respelling import respelled
from modelkiln_service.spec.yaml_scalars import resolve

_LINE_WIDTH = 130
_encode = json.JSONEncoder(ensure_ascii=False).encode
_YAML_1_1 = yaml.resolver.Resolver()


def dump_json(data: Any) -> str:
    return _json(data, "") + "\n"


def dump_yaml(data: Any) -> str:
    events = [yaml.StreamStartEvent(), yaml.DocumentStartEvent(), *_events(data)]
    events += [yaml.DocumentEndEvent(), yaml.StreamEndEvent()]
    text: str = yaml.emit(events, Dumper=yaml.CSafeDumper, allow_unicode=True, width=2**30)
    return text


def _one_line(value: Any) -> str | None:
    """A list or mapping as JSON, if that is short."""
    if len(value) > _LINE_WIDTH // 3 or (isinstance(value, dict) and "nodes" in value):
        return None
    line = _encode(value)
    return line if len(line) <= _LINE_WIDTH and '"nodes": [' not in line else None


def _json(value: Any, indent: str) -> str:
    if not isinstance(value, dict | list):
        return _encode(value)
    if line := _one_line(value):
        return line
    inner = indent + "  "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + _json(item, inner) for item in value) + f"\n{indent}]"
    entries = (f"{inner}{_json(key, inner)}: {_json(item, inner)}" for key, item in value.items())
    return "{\n" + ",\n".join(entries) + f"\n{indent}}}"


def _events(value: Any) -> Iterator[yaml.Event]:
    if isinstance(value, dict):
        yield yaml.MappingStartEvent(None, None, True, flow_style=_one_line(value) is not None)
        for key, item in value.items():
            yield _scalar(key)
            yield from _events(item)
        yield yaml.MappingEndEvent()
    elif isinstance(value, list):
        yield yaml.SequenceStartEvent(None, None, True, flow_style=not any(isinstance(item, dict) for item in value))
        for item in value:
            yield from _events(item)
        yield yaml.SequenceEndEvent()
    else:
        yield _scalar(value)


def _scalar(value: Any) -> yaml.ScalarEvent:
    """Written so that YAML 1.1 readers, which most tools still are, get the same value."""
    if not isinstance(value, str):
        text = json.dumps(value).replace("Infinity", ".inf").replace("NaN", ".nan")
        if isinstance(value, float) and "." not in text:
            text = text.replace("e", ".0e")
        return yaml.ScalarEvent(None, None, (True, False), text)
    is_text = _YAML_1_1.resolve(yaml.ScalarNode, value, (True, False)) == _YAML_1_1.DEFAULT_SCALAR_TAG
    is_text = is_text and resolve(value) is value and not respelled(value) and "\xa0" not in value
    can_be_plain = is_text and value.count("(") <= value.count(")")
    # Only double quotes can escape what ends a line in YAML 1.1, and not in 1.2.
    style = None if set(value).isdisjoint("\x85\u2028\u2029") else '"'
    return yaml.ScalarEvent(None, None, (can_be_plain, True), value, style=style)
