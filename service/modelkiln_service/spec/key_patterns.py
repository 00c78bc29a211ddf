"""Key patterns: globs over a checkpoint's keys, whose wildcards carry over to another pattern.

A pattern becomes a regular expression in which each wildcard takes as little as it can and never gives it back, as in
`fnmatch`. So a match costs at most the key's length times the pattern's.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

MAX_PATTERN_CHARS = 256
MAX_WILDCARDS = 16

_SPAN = r"\d{1,9}(?:\.\.\d{1,9})?"
_TOKEN = re.compile(
    rf"(?<![^.])\*\*\.|\*+|\?|\[!?(?:\w-\w|\w)++\]|\{{(?:[A-Za-z_]\w*|{_SPAN}(?:,{_SPAN})*)\}}|[^*?\[\]{{}}]+|.",
    re.ASCII,
)
_LAZY = {"*": "(.*?)", "**.": "(.*?)(?<![^.])"}
_NUMBER = "(?<![0-9]){}(?![0-9])"


class Binding(NamedTuple):
    """What a pattern's wildcards and indices stand for in one key."""

    wildcards: tuple[str, ...]
    indices: Mapping[str, str]


class KeyPattern:
    """`*` is any text, `**` any number of whole parts, `?` and `[0-3]` a character, and `{name}` a whole number.

    `{0..3,7}` is one of those numbers, as messages write them. A key is matched with a dot added, so that every part
    ends with one.
    """

    def __init__(self, text: str) -> None:
        if len(text) > MAX_PATTERN_CHARS:
            raise ValueError(f"has {len(text):,} characters, and a pattern may have {MAX_PATTERN_CHARS}")
        if not all(re.sub(r"(?<=\d)\.\.(?=\d+[,}])", "", text).split(".")):
            raise ValueError("has an empty part")
        self.text = text
        self.indices: list[str] = []
        self.wildcards: list[str] = []
        """The kind of each, in order: `**`, `*` or `?`."""
        self._template, self._literal = "", ""
        self._groups: list[int] = []
        stretches = [""]
        for token in _TOKEN.findall(f"{text}."):
            if token in _LAZY:
                stretches.append("")
            stretches[-1] += self._translated(token)
        if len(self.wildcards) + len(self.indices) > MAX_WILDCARDS:
            raise ValueError(f"has more than {MAX_WILDCARDS} wildcards and indices")
        committed = "".join(f"(?>{stretch})" for stretch in stretches[:-1])
        self._match = re.compile(committed + stretches[-1], re.DOTALL).fullmatch

    def __repr__(self) -> str:
        return repr(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, KeyPattern) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def candidates(self, keys: Iterable[str]) -> list[str]:
        """A quick filter: the keys that have the pattern's longest literal text."""
        literal = self._literal
        return [key for key in keys if literal in key]

    def matches(self, key: str) -> bool:
        return self._literal in key and self._match(f"{key}.") is not None

    def bindings(self, keys: Iterable[str]) -> Iterator[tuple[str, Binding]]:
        """The keys that match."""
        for key in keys:
            if self._literal in key and (found := self._match(f"{key}.")):
                yield key, Binding(tuple([found[group] for group in self._groups]), found.groupdict())

    def key(self, wildcards: Sequence[str], indices: Mapping[str, object]) -> str:
        return self._template.format(*wildcards, **{f"_{name}": value for name, value in indices.items()})[:-1]

    def _translated(self, token: str) -> str:
        if token in _LAZY:
            return self._wildcard(token.rstrip("."), _LAZY[token])
        if token[0] == "*":
            raise ValueError("has a ** that is not a whole part")
        if token in "[]{}":
            raise ValueError("has a bracket that is not an index such as {e}, or a range such as {0..12} or [a-c]")
        if token == "?":
            return self._wildcard("?", "([^.])")
        if token[0] == "[":
            if any(first > last for first, last in re.findall(r"(\w)-(\w)", token)):
                raise ValueError(f"has the empty range {token}")
            return self._wildcard("?", rf"(?!\.)({token.replace('!', '^')})")
        if token[0] == "{" and token[1].isdigit():
            choices = (each for span in token[1:-1].split(",") for each in _numbers(span))
            return self._wildcard("?", _NUMBER.format(f"({'|'.join(choices)})"))
        if token[0] == "{":
            if (name := token[1:-1]) in self.indices:
                raise ValueError(f"has the index {token} twice")
            self.indices.append(name)
            self._template += f"{{_{name}}}"
            return _NUMBER.format(f"(?P<{name}>0|[1-9][0-9]{{0,8}})")
        self._template += token
        self._literal = max(self._literal, token.removesuffix("."), key=len)
        return re.escape(token)

    def _wildcard(self, kind: str, expression: str) -> str:
        self.wildcards.append(kind)
        self._groups.append(len(self.wildcards) + len(self.indices))
        self._template += "{}"
        return expression


def _numbers(span: str) -> Iterator[str]:
    """Regular expressions for a span such as `7..120`: at most two for each digit."""
    first, _, last = span.partition("..")
    start, stop = int(first), int(last or first) + 1
    if start >= stop:
        raise ValueError(f"has the empty range {span}")
    while start < stop:
        free = max(n for n in range(len(str(start))) if start % 10**n == 0 and start + 10**n <= stop)
        lead, digit = divmod(start // 10**free, 10)
        count = min(10 - digit, (stop - start) // 10**free)
        yield f"{lead or ''}[{digit}-{digit + count - 1}]{'[0-9]' * free}"
        start += count * 10**free


@lru_cache(maxsize=1024)
def key_pattern(text: str) -> KeyPattern:
    """Raises `ValueError`, with a message that continues "the pattern ..."."""
    return KeyPattern(text)
