"""Builds plain data, and the line of each part, from libyaml's events.

PyYAML's own composer recurses in C, which deep nesting turns into a segfault, and it keeps no lines. An alias here
is the anchored object itself, and is charged the size that it would have if written out.
"""

import re
from functools import partial
from typing import Any, TypeAlias

import yaml
from yaml import AliasEvent, MappingEndEvent, MappingStartEvent, ScalarEvent, SequenceEndEvent

from modelkiln_service.diagnostics import Code, DiagnosticError, FieldPath
from modelkiln_service.spec.findings import Findings, at_line
from modelkiln_service.spec.syntax.yaml_errors import QUOTE_HINT, MalformedYaml
from modelkiln_service.spec.yaml_scalars import Scalar, resolve

Lines: TypeAlias = dict[str | int, tuple[int, "Lines"]]
"""For each member of a container: its line, and the same for its own members."""
Built: TypeAlias = tuple[Any, Lines, list[tuple[int, str, int]]]
"""The data, its lines, and each repeated key with its two lines."""

_NO_MEMBERS: Lines = {}
_TAG_PREFIX = "tag:yaml.org,2002:"
_CONTAINER_TAGS = {None, "!", *(_TAG_PREFIX + tag for tag in ("map", "seq", "python/tuple"))}
_SCALAR_TAGS = {
    _TAG_PREFIX + tag: kind for tag, kind in {"int": int, "float": float, "bool": bool, "null": type(None)}.items()
}
_QUOTED: Lines = {}
"""The members of a scalar that is marked as text."""
BREAKS_IN_1_1, _MASKS = "\x85\u2028\u2029", "\ufdd0\ufdd1\ufdd2"
"""libyaml would end a line at these, even within quotes, so noncharacters stand in for them while it reads."""
_MASK, _UNMASK = str.maketrans(BREAKS_IN_1_1, _MASKS), str.maketrans(_MASKS, BREAKS_IN_1_1)
_OPEN_TUPLE = re.compile(r"\(\s*[-+$.\w]+")
_TUPLE_HINT = "YAML has no tuples: write a list, with [ and ] in place of ( and )"


def line_of(lines: Lines, path: FieldPath) -> int:
    line, members = lines.get(0, (0, _NO_MEMBERS))
    for part in path:
        if part not in members:
            break
        line, members = members[part]
    return line


def is_quoted(lines: Lines, path: FieldPath) -> bool:
    for part in (0, *path):
        lines = lines.get(part, (0, _NO_MEMBERS))[1]
    return lines is _QUOTED


class YamlBuilder:
    def __init__(self, text: str, name: str, findings: Findings) -> None:
        self._next_event = yaml.CSafeLoader(text).get_event
        if any(each in text for each in BREAKS_IN_1_1):
            self._next_event = partial(_unmasked, yaml.CSafeLoader(text.translate(_MASK)))
        self.quoted: list[ScalarEvent] = []
        """The quoted and block scalars so far."""
        self.plain: set[str] = set()
        """The plain scalars so far."""
        self._text = text
        self._name = name
        self._is_flow = [False]
        """For the document and each open collection."""
        self._findings = findings
        self._anchors: dict[str, tuple[Any, Lines, int]] = {}
        self._size = len(text)
        """Of the text with the aliases so far written out."""
        self._resolved: dict[str, Scalar] = {}
        self._duplicates: list[tuple[int, str, int]] = []
        # Readers hold blocks and values to max_nesting. A level of blocks takes up to three levels here.
        self._max_depth = 4 * findings.limits.max_nesting + 8

    def build(self) -> Built:
        data: Any = None
        lines: Lines = {}
        try:
            while (event := self._next_event()) is not None:
                value, members = self._value(event) if isinstance(event, yaml.NodeEvent) else (None, _NO_MEMBERS)
                if value is None:
                    continue
                if data is not None:
                    raise self._error(event, "a second YAML document starts here", "keep one model in each file")
                data, lines = value, {0: (_line(event), members)}
        except yaml.YAMLError as error:
            raise MalformedYaml(error, self._text, self._is_flow[-1]) from None
        return data, lines, self._duplicates

    def _value(self, event: Any, is_key: bool = False) -> tuple[Any, Lines]:
        kind = type(event)
        if kind is AliasEvent:
            return self._alias(event)
        size_before = self._size
        if kind is ScalarEvent:
            value, last = self._scalar(event, self._is_flow[-1] and not is_key), event
            members = _QUOTED if event.style or event.tag else _NO_MEMBERS
        elif len(self._is_flow) - 1 > self._max_depth:
            raise self._findings.too_deep(at_line(self._name, _line(event)), "lists and mappings")
        elif event.tag not in _CONTAINER_TAGS:
            raise self._unknown_tag(event)
        else:
            self._is_flow.append(bool(event.flow_style))
            value, members, last = self._mapping() if kind is MappingStartEvent else self._sequence()
            self._is_flow.pop()
        if event.anchor is not None:
            size = last.end_mark.index - event.start_mark.index + self._size - size_before
            self._anchors[event.anchor] = value, members, size
        return value, members

    def _scalar(self, event: Any, in_flow: bool) -> Any:
        text = event.value
        if event.style:
            self.quoted.append(event)
        if event.tag is not None:
            return self._tagged_scalar(event)
        if event.style:
            return text
        if in_flow and "(" in text and text.count("(") > text.count(")"):
            hint = _TUPLE_HINT if _OPEN_TUPLE.fullmatch(text) else QUOTE_HINT
            raise self._error(event, f"the value {text[:80]} is cut short at a comma or a bracket", hint)
        if text not in self._resolved:
            self._resolved[text] = resolve(text)
            self.plain.add(text)
            if in_flow and len(text) == 3:
                self._warn_of_split_number(event)
        return self._resolved[text]

    def _warn_of_split_number(self, event: Any) -> None:
        """`[1,024]` is a list of two."""
        if re.fullmatch("0[0-9][0-9]", event.value):
            message = f"{event.value} is read on its own, since a comma ends the value before it"
            hint = "write a number without commas, and without leading zeros"
            self._findings.add(at_line(self._name, _line(event)), Code.SUSPICIOUS_VALUE, message, hint=hint)

    def _tagged_scalar(self, event: Any) -> Any:
        if event.tag in ("!", _TAG_PREFIX + "str"):
            return event.value
        if event.tag not in _SCALAR_TAGS:
            raise self._unknown_tag(event)
        kind, value = _SCALAR_TAGS[event.tag], resolve(event.value)
        if kind is float and type(value) is int and value.bit_length() < 1000:
            return float(value)
        if type(value) is not kind:
            raise self._error(event, f"{event.value[:80]} does not suit its tag, {_short_tag(event)}")
        return value

    def _sequence(self) -> tuple[list[Any], Lines, Any]:
        items: list[Any] = []
        lines: Lines = {}
        while type(event := self._next_event()) is not SequenceEndEvent:
            item, members = self._value(event)
            lines[len(items)] = _line(event), members
            items.append(item)
        return items, lines, event

    def _mapping(self) -> tuple[dict[str, Any], Lines, Any]:
        entries: dict[str, Any] = {}
        lines: Lines = {}
        merged: set[str] = set()
        while type(event := self._next_event()) is not MappingEndEvent:
            key = self._key(event)
            value, members = self._value(self._next_event())
            if key == "<<" and type(event) is ScalarEvent and not event.style:
                merged |= self._merge(event, value, members, entries, lines)
                continue
            if value is None and self._is_flow[-1] and type(event) is ScalarEvent and not event.style:
                if ":" in key:
                    raise self._error(event, f"{key[:80]} is read as one word", "put a space after the colon")
                self._warn_of_split_number(event)
            if key in merged:
                merged.remove(key)
            elif key in entries:
                self._duplicates.append((_line(event), key, lines[key][0]))
            entries[key] = value
            lines[key] = _line(event), members
        return entries, lines, event

    def _key(self, event: Any) -> str:
        """Keys are always text: `0` and `null` name things."""
        if type(event) is ScalarEvent and event.anchor is None:
            if event.style:
                self.quoted.append(event)
            else:
                self.plain.add(event.value)
            return str(event.value)
        key, _ = self._value(event, is_key=True)
        if isinstance(key, dict | list):
            raise self._error(event, "a key is a list or a mapping", "if this is a template, fill it in first")
        return str(key)

    def _merge(self, event: Any, value: Any, members: Lines, entries: dict[str, Any], lines: Lines) -> set[str]:
        """Applies a `<<`, and returns the keys that it brought."""
        sources = [(value, members)]
        if isinstance(value, list):
            sources = [(item, members[index][1]) for index, item in enumerate(value)]
        brought = set()
        for source, source_lines in sources:
            if not isinstance(source, dict):
                raise self._error(event, "<< merges a mapping or a list of mappings")
            for key in source:
                if key not in entries:
                    entries[key], lines[key] = source[key], source_lines[key]
                    brought.add(key)
        return brought

    def _alias(self, event: Any) -> tuple[Any, Lines]:
        if event.anchor not in self._anchors:
            hint = "an anchor must be complete before it is used; if this is a pattern, quote it"
            raise self._error(event, f"the alias *{event.anchor} has no anchor", hint)
        value, members, size = self._anchors[event.anchor]
        self._size += size
        message = "with its aliases written out, the file is larger than max_spec_bytes allows ({allowed})"
        self._findings.check_size(self._size, at_line(self._name, _line(event)), message)
        return value, members

    def _unknown_tag(self, event: Any) -> DiagnosticError:
        return self._error(event, f"the tag {_short_tag(event)} is not supported", "a spec holds only plain data")

    def _error(self, event: Any, message: str, hint: str = "") -> DiagnosticError:
        return self._findings.fatal(at_line(self._name, _line(event)), Code.SYNTAX, message, hint=hint)


def _unmasked(loader: yaml.CSafeLoader) -> Any:
    event = loader.get_event()
    if type(event) is ScalarEvent:
        event.value = event.value.translate(_UNMASK)
    return event


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _short_tag(event: Any) -> str:
    return str(event.tag).replace(_TAG_PREFIX, "!!")
