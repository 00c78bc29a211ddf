"""Repairs to the white space that lays out a YAML file. They leave quoted and block scalars as they are written."""

import re
from collections.abc import Iterable

from yaml import ScalarEvent

LEADING_SPACE = re.compile(r"^[ \t\xa0-]+", re.MULTILINE)
_SEPARATING_SPACE = re.compile(r"(?:^|[:,\[{-])[ \t\xa0]+", re.MULTILINE)


def repaired(text: str, tab_width: int) -> str:
    """With spaces for no-break spaces, which lay out text on web pages, and for tabs unless their width is 0."""
    text = _SEPARATING_SPACE.sub(lambda found: found[0].replace("\xa0", " "), text)
    return LEADING_SPACE.sub(lambda found: found[0].expandtabs(tab_width), text) if tab_width else text


def repaired_outside(scalars: Iterable[ScalarEvent], text: str, tab_width: int) -> str:
    """`scalars` are the quoted and block scalars of `repaired(text, tab_width)`."""
    written, spaced = text.split("\n"), repaired(text, tab_width).split("\n")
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
        spaced[n] = repaired(line[:first], tab_width) + "".join(rest)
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
