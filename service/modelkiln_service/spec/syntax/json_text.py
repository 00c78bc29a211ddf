"""JSON parsing, with pydantic's native parser. That keeps no positions, so lines are looked up on demand."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from pydantic_core import from_json, to_json

from modelkiln_service.diagnostics import Code, DiagnosticError, FieldPath, Origin, Source
from modelkiln_service.spec.findings import Findings, at_line, at_offset
from modelkiln_service.spec.syntax.encoding import check_is_text

# An unclosed string or comment runs to the end, so that no pattern is tried twice over the same text.
_STRING = r'"(?:[^"\\]|\\.)*+"?'
_REMARK = r"//[^\n]*|/\*.*?(?:\*/|\Z)"
_COMMENT = re.compile(rf"{_STRING}|({_REMARK})", re.DOTALL)
_NO_BREAK_SPACE = re.compile(rf"{_STRING}|{_REMARK}|(\xa0)", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"{_STRING}|(,)(?=\s*[\]}}])", re.DOTALL)
_TOKEN = re.compile(rf"({_STRING})(\s*:)?|[{{}}]", re.DOTALL)
_SEPARATORS = re.compile(r"[\s,:]*")
_ESCAPE = re.compile(r"\\(?:u[dD][89abAB]..\\u[dD][c-fC-F]..|(u[dD][89a-fA-F]..)|.)")
_LONG_NUMBER = re.compile(r"(?<!\d)\d{400}")

_HINTS = {
    "True": "JSON spells it true",
    "False": "JSON spells it false",
    "None": "JSON spells it null",
    "(": "JSON has no tuples: write a list, in square brackets",
    "'": "JSON needs double quotes",
    "\u201c": "this is a typographic quote: use a plain double quote",
    "\u201d": "this is a typographic quote: use a plain double quote",
}


def parse_json(text: str, name: str, findings: Findings) -> tuple[Any, Origin]:
    try:
        data = from_json(text)
    except ValueError:
        check_is_text(text, name, findings)
        text = _NO_BREAK_SPACE.sub(lambda found: " " if found[1] else found[0], text)
        text = _blank_out(_COMMENT, "comments", text, name, findings)
        text = _blank_out(_TRAILING_COMMA, "trailing commas", text, name, findings)
        try:
            data = from_json(text)
        except ValueError:
            raise _explain_failure(text, name, findings) from None
    lines = _Lines(text)
    # A repeated key drops an entry, and its colon with it. Only an escaped colon could make up for that.
    if to_json(data).count(b":") != text.count(":") or "\\u003" in text:
        for key, first, second in _duplicate_keys(text):
            findings.duplicate_key(at_line(name, lines.line_at(second)), key, lines.line_at(first))
    return data, Origin(Source(name, lines))


def _explain_failure(text: str, name: str, findings: Findings) -> DiagnosticError:
    """The standard parser gives a position to work from. What it lets pass has one of three other faults."""
    try:
        json.loads(text, parse_int=str)
    except json.JSONDecodeError as error:
        end = len(text.rstrip())
        if error.pos >= end:
            problem, hint = "it ends before every bracket is closed", "was the file cut short?"
        else:
            problem = f"{error.msg[0].lower()}{error.msg[1:].removesuffix(' at')} at column {error.colno}"
            hint = next((hint for start, hint in _HINTS.items() if text.startswith(start, error.pos)), "")
        place = at_offset(name, text, min(error.pos, end))
        return findings.fatal(place, Code.SYNTAX, f"the JSON is malformed: {problem}", hint=hint)
    except RecursionError:
        pass
    if lone := next((found for found in _ESCAPE.finditer(text) if found[1]), None):
        message = f"the escape {lone[0]} is half of a character"
        return findings.fatal(at_offset(name, text, lone.start()), Code.ENCODING, message)
    if number := _LONG_NUMBER.search(text):
        message = "an integer does not fit in 64 bits"
        return findings.fatal(at_offset(name, text, number.start()), Code.INVALID_VALUE, message)
    return findings.too_deep(Origin(Source(name)), "lists and mappings")


def _blank_out(pattern: re.Pattern[str], what: str, text: str, name: str, findings: Findings) -> str:
    """Turns something that editors allow and JSON does not into spaces, which keeps every position."""
    first = next((found for found in pattern.finditer(text) if found[1]), None)
    if first is None:
        return text
    findings.add(at_offset(name, text, first.start()), Code.GUESSED_SYNTAX, f"JSON has no {what}; they were skipped")
    return pattern.sub(lambda found: re.sub(r"[^\n]", " ", found[0]) if found[1] else found[0], text)


def _duplicate_keys(text: str) -> Iterator[tuple[str, int, int]]:
    open_objects: list[dict[str, int]] = []
    for token in _TOKEN.finditer(text):
        if token[0] == "{":
            open_objects.append({})
        elif token[0] == "}":
            open_objects.pop()
        elif token[2]:
            key = json.loads(token[1])
            if (first := open_objects[-1].setdefault(key, token.start())) != token.start():
                yield key, first, token.start()


class _Lines:
    """Finds a path's line in well-formed JSON. Each container on the way is indexed once."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._members: dict[int, dict[str | int, tuple[int, int]]] = {}

    def __call__(self, path: FieldPath) -> int:
        start = value = self._skip(0)
        for part in path:
            if value not in self._members:
                self._members[value] = dict(self._index(value))
            if part not in self._members[value]:
                break
            start, value = self._members[value][part]
        return self.line_at(start)

    def line_at(self, offset: int) -> int:
        return bisect_left(self._line_ends, offset) + 1

    @cached_property
    def _line_ends(self) -> list[int]:
        return [found.start() for found in re.finditer("\n", self._text)]

    def _index(self, container: int) -> Iterator[tuple[str | int, tuple[int, int]]]:
        """Each member's key or index, with the offsets of the member and of its value."""
        text, read = self._text, json.JSONDecoder().raw_decode
        if text[container] not in "[{":
            return
        start, count = self._skip(container + 1), 0
        while text[start] not in "]}":
            key, value = count, start
            if text[container] == "{":
                key, end = read(text, start)
                value = self._skip(end)
            yield key, (start, value)
            start, count = self._skip(read(text, value)[1]), count + 1

    def _skip(self, offset: int) -> int:
        found = _SEPARATORS.match(self._text, offset)
        return found.end() if found else offset
