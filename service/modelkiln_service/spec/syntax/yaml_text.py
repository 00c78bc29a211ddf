"""YAML, built from libyaml's events.

PyYAML's own composer recurses in C, which deep nesting turns into a segfault, and it keeps no lines. An alias here
is the anchored object itself, and is charged the size that it would have if written out.
"""

import re
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import yaml
from yaml import AliasEvent, MappingEndEvent, MappingStartEvent, ScalarEvent, SequenceEndEvent, SequenceStartEvent

from modelkiln_service.diagnostics import Code, DiagnosticError, FieldPath, Origin, Source
from modelkiln_service.spec.findings import Findings
from modelkiln_service.spec.respelling import as_substitution
from modelkiln_service.spec.syntax.encoding import check_is_text
from modelkiln_service.spec.syntax.layout import LEADING_SPACE, repaired, repaired_outside
from modelkiln_service.spec.syntax.places import at_line, at_offset
from modelkiln_service.spec.syntax.scalars import Scalar, resolve

Lines: TypeAlias = dict[str | int, tuple[int, "Lines"]]
"""For each member of a container: its line, and the same for its own members."""

_NO_MEMBERS: Lines = {}
_TAG_PREFIX = "tag:yaml.org,2002:"
_CONTAINER_TAGS = {None, "!", *(_TAG_PREFIX + tag for tag in ("map", "seq", "python/tuple"))}
_SCALAR_TAGS = {
    _TAG_PREFIX + tag: kind for tag, kind in {"int": int, "float": float, "bool": bool, "null": type(None)}.items()
}
_QUOTED: Lines = {}
"""The members of a scalar that is marked as text."""
_STRAY_SPACE = re.compile(r"(?:^|[-: \t])\xa0|[\x85\u2028\u2029]")
"""In a plain scalar, white space that was meant to indent, to separate or to end a line."""
_BREAKS_IN_1_1, _MASKS = "\x85\u2028\u2029", "\ufdd0\ufdd1\ufdd2"
"""libyaml would end a line at these, even within quotes, so noncharacters stand in for them while it reads."""
_MASK, _UNMASK = str.maketrans(_BREAKS_IN_1_1, _MASKS), str.maketrans(_MASKS, _BREAKS_IN_1_1)
_TEMPLATE = re.compile(r"((?<!expr)[:,\[] ?(?=\$\{[^{}]{1,80}\} ?[,\]}]))?(\$\{[^{}]{1,80}\})")
"""`${w}`, after the mark that it follows if it is a whole value."""
_TEMPLATE_HINT = "in an expr, write the name alone; elsewhere put the whole value in '$(...)', with bare names"
_FORMULA = re.compile(r"\$\(|\bexpr:|\[:\]")
_QUOTE_HINT = "inside {...} and [...], a formula or ref that has commas, colons or brackets needs quotes"
_OPEN_TUPLE = re.compile(r"\(\s*[-+$.\w]+")
_TUPLE_HINT = "YAML has no tuples: write a list, with [ and ] in place of ( and )"


def parse_yaml(text: str, name: str, findings: Findings) -> tuple[Any, Origin]:
    data, lines, found = _build(text, name, findings)
    for line, key, first_line in found:
        hint = f"it is first given on line {first_line}"
        findings.add(at_line(name, line), Code.DUPLICATE_KEY, f"the key {key} is given twice", hint=hint)
    return data, Origin(Source(name, partial(_line_of, lines), partial(_is_quoted, lines)))


def _line_of(lines: Lines, path: FieldPath) -> int:
    line, members = lines.get(0, (0, _NO_MEMBERS))
    for part in path:
        if part not in members:
            break
        line, members = members[part]
    return line


def _is_quoted(lines: Lines, path: FieldPath) -> bool:
    for part in (0, *path):
        lines = lines.get(part, (0, _NO_MEMBERS))[1]
    return lines is _QUOTED


Built: TypeAlias = tuple[Any, Lines, list[tuple[int, str, int]]]
"""The data, its lines, and each repeated key with its two lines."""


def _build(text: str, name: str, findings: Findings) -> Built:
    """As it is written, if that is good YAML; otherwise with its white space repaired."""
    if any(each in text for each in ("\xa0", *_BREAKS_IN_1_1)):
        with suppress(yaml.YAMLError, DiagnosticError):
            builder = _Builder(text, name, findings)
            built = builder.build()
            if built[0] is not None and not any(map(_STRAY_SPACE.search, builder.plain)):
                return built
        text = re.sub(f"[{_BREAKS_IN_1_1}]", "\n", text)
    try:
        return _build_repaired(text, 0, name, findings)
    except yaml.YAMLError as error:
        check_is_text(text, name, findings)
        return _build_without_tabs(text, name, findings, error)


def _build_repaired(text: str, tab_width: int, name: str, findings: Findings) -> Built:
    spaced = repaired(text, tab_width) if tab_width or "\xa0" in text else text
    builder = _Builder(spaced, name, findings)
    built = builder.build()
    if spaced != text and (kept := repaired_outside(builder.quoted, text, tab_width)) != spaced:
        return _Builder(kept, name, findings).build()
    return built


def _build_without_tabs(text: str, name: str, findings: Findings, error: yaml.YAMLError) -> Built:
    """YAML forbids tabs in indentation. They are read all the same, if every tab width that parses means the same."""
    tab = next((found for found in LEADING_SPACE.finditer(text) if "\t" in found[0]), None)
    if tab is None:
        raise _syntax_error(error, text, name, findings)
    readings, errors = [], []
    for width in (2, 4, 8):
        try:
            readings.append(_build_repaired(text, width, name, findings))
        except yaml.YAMLError as another:
            errors.append(another)
    if not readings:
        furthest = max(errors, key=_line_of_error)
        # An indentation that is too deep is noticed only on the line after it.
        if "\n " in text and _line_of_error(furthest) - (place := at_offset(name, text, tab.start())).line in (0, 1):
            message = "this line is indented with a tab, and others with spaces"
            raise findings.fatal(place, Code.SYNTAX, message, hint="indent with spaces")
        raise _syntax_error(furthest, text, name, findings)
    try:
        if all(reading[1] == readings[0][1] for reading in readings):
            return readings[0]
    except RecursionError:
        raise findings.too_deep(Origin(Source(name)), "aliases") from None
    message = "tabs and spaces are mixed so that the meaning depends on the width of a tab"
    raise findings.fatal(at_offset(name, text, tab.start()), Code.SYNTAX, message, hint="indent with spaces")


def _line_of_error(error: yaml.YAMLError) -> int:
    return error.problem_mark.line + 1 if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark else 0


def _syntax_error(error: yaml.YAMLError, text: str, name: str, findings: Findings) -> DiagnosticError:
    if not isinstance(error, yaml.MarkedYAMLError):
        position = getattr(error, "position", 0)
        place = at_line(name, text.encode().count(b"\n", 0, position) + 1)
        return findings.fatal(place, Code.ENCODING, "the file has a character that YAML does not allow")
    if "nesting depth" in str(error.problem):  # Newer releases of libyaml look ahead, and stop before we do.
        return findings.too_deep(at_line(name, _line_of_error(error)), "lists and mappings")
    written = text.rstrip().split("\n")
    line = min(_line_of_error(error), len(written))
    context = error.context or ""
    if context and error.context_mark and error.context_mark.line + 1 < line:
        opening_line = error.context_mark.line + 1
        if "block" in context:
            context += f" that starts on line {opening_line}"
        else:  # What was left open is the mistake, rather than whatever came after it.
            context, line = f"{context}; it is still open on line {line}", opening_line
    hint = ""
    if "flow" in context and (template := _TEMPLATE.search(written[line - 1])):
        hint = f"write '{as_substitution(template[2])}' in place of {template[2]}" if template[1] else _TEMPLATE_HINT
    elif ("flow" in context or "plain" in context) and _FORMULA.search(written[line - 1]):
        hint = _QUOTE_HINT
    elif "flow" not in context and "quoted" not in context:
        hint = "check the indentation, and quote text that has ': ' in it or starts with @, * or %"
    message = f"the YAML is malformed: {error.problem} {context}".rstrip()
    return findings.fatal(at_line(name, line), Code.SYNTAX, message, hint=hint)


class _Builder:
    def __init__(self, text: str, name: str, findings: Findings) -> None:
        self._next_event = yaml.CSafeLoader(text).get_event
        if any(each in text for each in _BREAKS_IN_1_1):
            self._next_event = partial(_unmasked, yaml.CSafeLoader(text.translate(_MASK)))
        self.quoted: list[ScalarEvent] = []
        """The quoted and block scalars so far."""
        self._plain_keys: set[str] = set()
        self._name = name
        self._findings = findings
        self._anchors: dict[str, tuple[Any, Lines, int]] = {}
        self._size = len(text)
        """Of the text with the aliases so far written out."""
        self._resolved: dict[str, Scalar] = {}
        self._duplicates: list[tuple[int, str, int]] = []
        # Readers hold blocks and values to max_nesting. A level of blocks takes up to three levels here.
        self._max_depth = 4 * findings.limits.max_nesting + 8

    @property
    def plain(self) -> set[str]:
        """The plain scalars so far."""
        return {*self._resolved, *self._plain_keys}

    def build(self) -> Built:
        data: Any = None
        lines: Lines = {}
        while (event := self._next_event()) is not None:
            if isinstance(event, yaml.NodeEvent):
                value, members = self._value(event, 0, False)
                if value is None:
                    continue
                if data is not None:
                    raise self._error(event, "a second YAML document starts here", "keep one model in each file")
                data, lines = value, {0: (_line(event), members)}
        return data, lines, self._duplicates

    def _value(self, event: Any, depth: int, in_flow: bool) -> tuple[Any, Lines]:
        kind = type(event)
        if kind is AliasEvent:
            return self._alias(event)
        size_before = self._size
        if kind is ScalarEvent:
            value, last = self._scalar(event, in_flow), event
            members = _QUOTED if event.style or event.tag else _NO_MEMBERS
        elif depth > self._max_depth:
            raise self._findings.too_deep(at_line(self._name, _line(event)), "lists and mappings")
        elif event.tag not in _CONTAINER_TAGS:
            raise self._unknown_tag(event)
        elif kind is MappingStartEvent:
            value, members, last = self._mapping(event, depth + 1)
        else:
            value, members, last = self._sequence(event, depth + 1)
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
            hint = _TUPLE_HINT if _OPEN_TUPLE.fullmatch(text) else _QUOTE_HINT
            raise self._error(event, f"the value {text[:80]} is cut short at a comma or a bracket", hint)
        if text not in self._resolved:
            self._resolved[text] = resolve(text)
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

    def _sequence(self, start: SequenceStartEvent, depth: int) -> tuple[list[Any], Lines, Any]:
        items: list[Any] = []
        lines: Lines = {}
        while type(event := self._next_event()) is not SequenceEndEvent:
            item, members = self._value(event, depth, bool(start.flow_style))
            lines[len(items)] = _line(event), members
            items.append(item)
        return items, lines, event

    def _mapping(self, start: MappingStartEvent, depth: int) -> tuple[dict[str, Any], Lines, Any]:
        entries: dict[str, Any] = {}
        lines: Lines = {}
        merged: set[str] = set()
        while type(event := self._next_event()) is not MappingEndEvent:
            key = self._key(event, depth)
            value, members = self._value(self._next_event(), depth, bool(start.flow_style))
            if key == "<<" and type(event) is ScalarEvent and not event.style:
                merged |= self._merge(event, value, members, entries, lines)
                continue
            if value is None and start.flow_style and ":" in key and not getattr(event, "style", True):
                raise self._error(event, f"{key[:80]} is read as one word", "put a space after the colon")
            if value is None and start.flow_style and type(event) is ScalarEvent and not event.style:
                self._warn_of_split_number(event)
            if key in merged:
                merged.remove(key)
            elif key in entries:
                self._duplicates.append((_line(event), key, lines[key][0]))
            entries[key] = value
            lines[key] = _line(event), members
        return entries, lines, event

    def _key(self, event: Any, depth: int) -> str:
        """Keys are always text: `0` and `null` name things."""
        if type(event) is ScalarEvent and event.anchor is None:
            if event.style:
                self.quoted.append(event)
            else:
                self._plain_keys.add(event.value)
            return str(event.value)
        key, _ = self._value(event, depth, False)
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
    line: int = event.start_mark.line
    return line + 1


def _short_tag(event: Any) -> str:
    return str(event.tag).replace(_TAG_PREFIX, "!!")
