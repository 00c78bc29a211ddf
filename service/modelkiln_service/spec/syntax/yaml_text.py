"""YAML parsing. A file that fails as written is retried with its tabs and no-break spaces repaired."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from yaml import ScalarEvent

from modelkiln_service.diagnostics import Code, DiagnosticError, Origin, Source
from modelkiln_service.spec.findings import Findings, at_line, at_offset
from modelkiln_service.spec.syntax.encoding import check_is_text
from modelkiln_service.spec.syntax.yaml_builder import BREAKS_IN_1_1, Built, YamlBuilder, is_quoted, line_of
from modelkiln_service.spec.syntax.yaml_errors import MalformedYaml

_LEADING_SPACE = re.compile(r"^[ \t\xa0-]+", re.MULTILINE)
_SEPARATING_SPACE = re.compile(r"(?:^|[:,\[{-])[ \t\xa0]+", re.MULTILINE)
_STRAY_SPACE = re.compile(r"(?:^|[-: \t])\xa0|[\x85\u2028\u2029]")
"""In a plain scalar, white space that was meant to indent, to separate or to end a line."""


def parse_yaml(text: str, name: str, findings: Findings) -> tuple[Any, Origin]:
    data, lines, found = _build(text, name, findings)
    for line, key, first_line in found:
        findings.duplicate_key(at_line(name, line), key, first_line)
    return data, Origin(Source(name, partial(line_of, lines), partial(is_quoted, lines)))


def _build(text: str, name: str, findings: Findings) -> Built:
    """As it is written, if that is good YAML; otherwise with its white space repaired."""
    if any(each in text for each in ("\xa0", *BREAKS_IN_1_1)):
        with suppress(MalformedYaml, DiagnosticError):
            builder = YamlBuilder(text, name, findings)
            built = builder.build()
            if built[0] is not None and not any(map(_STRAY_SPACE.search, builder.plain)):
                return built
        text = re.sub(f"[{BREAKS_IN_1_1}]", "\n", text)
    try:
        return _build_repaired(text, 0, name, findings)
    except MalformedYaml as error:
        check_is_text(text, name, findings)
        return _build_without_tabs(text, name, findings, error)


def _build_repaired(text: str, tab_width: int, name: str, findings: Findings) -> Built:
    spaced = _repaired(text, tab_width) if tab_width or "\xa0" in text else text
    builder = YamlBuilder(spaced, name, findings)
    built = builder.build()
    if spaced != text and (kept := _repaired_outside(builder.quoted, text, tab_width)) != spaced:
        return YamlBuilder(kept, name, findings).build()
    return built


def _build_without_tabs(text: str, name: str, findings: Findings, error: MalformedYaml) -> Built:
    """YAML forbids tabs in indentation. They are read all the same, if every tab width that parses means the same."""
    tab = next((found for found in _LEADING_SPACE.finditer(text) if "\t" in found[0]), None)
    if tab is None:
        raise error.explain(text, name, findings)
    readings, errors = [], []
    for width in (2, 4, 8):
        try:
            readings.append(_build_repaired(text, width, name, findings))
        except MalformedYaml as another:
            errors.append(another)
    if not readings:
        furthest = max(errors, key=lambda each: each.line)
        # An indentation that is too deep is noticed only on the line after it.
        if "\n " in text and furthest.line - (place := at_offset(name, text, tab.start())).line in (0, 1):
            message = "this line is indented with a tab, and others with spaces"
            raise findings.fatal(place, Code.SYNTAX, message, hint="indent with spaces")
        raise furthest.explain(text, name, findings)
    try:
        if all(reading[1] == readings[0][1] for reading in readings):
            return readings[0]
    except RecursionError:
        raise findings.too_deep(Origin(Source(name)), "aliases") from None
    message = "tabs and spaces are mixed so that the meaning depends on the width of a tab"
    raise findings.fatal(at_offset(name, text, tab.start()), Code.SYNTAX, message, hint="indent with spaces")


def _repaired(text: str, tab_width: int) -> str:
    """With spaces for no-break spaces, which lay out text on web pages, and for tabs unless their width is 0."""
    text = _SEPARATING_SPACE.sub(lambda found: found[0].replace("\xa0", " "), text)
    return _LEADING_SPACE.sub(lambda found: found[0].expandtabs(tab_width), text) if tab_width else text


def _repaired_outside(scalars: Iterable[ScalarEvent], text: str, tab_width: int) -> str:
    """Repaired, except within `scalars`: the quoted and block scalars of `_repaired(text, tab_width)`."""
    written, spaced = text.split("\n"), _repaired(text, tab_width).split("\n")
    # Only its start makes a line longer, so a place in one is counted from its end.
    kept: dict[int, list[tuple[int, int]]] = {}
    for scalar in scalars:
        start, end = scalar.start_mark, scalar.end_mark
        assert start and end
        inner = range(start.line + 1, end.line + bool(end.column))
        if scalar.style in ("|", ">"):
            indents = (len(line) - len(line.lstrip(" ")) for line in (spaced[n] for n in inner) if line.strip(" "))
            indent = min(indents, default=0)
            starts = {n: _offset_of_column(written[n], indent, tab_width) for n in inner}
        else:
            starts = {start.line: start.column + len(written[start.line]) - len(spaced[start.line])}
            starts |= {n: _indentation(written[n]) for n in inner}
        for n, offset in starts.items():
            kept.setdefault(n, []).append((offset, len(spaced[n]) - end.column if n == end.line else 0))
    for n, spans in kept.items():
        line, first = written[n], spans[0][0]
        rest = list(spaced[n][len(spaced[n]) - len(line) + first :])
        for offset, from_end in spans:
            rest[offset - first : len(rest) - from_end] = line[offset : len(line) - from_end]
        spaced[n] = _repaired(line[:first], tab_width) + "".join(rest)
    return "\n".join(spaced)


def _indentation(line: str) -> int:
    return len(line) - len(line.lstrip(" \t\xa0"))


def _offset_of_column(line: str, column: int, tab_width: int) -> int:
    reached = 0
    for offset, character in enumerate(line):
        if reached >= column:
            return offset
        reached += tab_width - reached % tab_width if character == "\t" and tab_width else 1
    return len(line)
