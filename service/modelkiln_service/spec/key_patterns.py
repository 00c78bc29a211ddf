"""Key patterns: globs over the dotted parts of a checkpoint's keys, whose wildcards carry over to another pattern.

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

_TOKEN = re.compile(r"\*|\?|\[!?[\w-]+\]|\{[A-Za-z_]\w*\}|[^*?\[\]{}]+", re.ASCII)
_PART = r"[^.]*+\."
_PARTS = {"**": rf"((?:{_PART})*?)", "*": rf"((?:{_PART})+?)"}
_INDEX = r"(?<![0-9])(?P<{}>0|[1-9][0-9]{{0,8}})(?![0-9])"


class Binding(NamedTuple):
    """What a pattern's wildcards and indices stand for in one key."""

    wildcards: tuple[str, ...]
    indices: Mapping[str, str]


class KeyPattern:
    """`**` is any number of parts and `*` one or more; within a part, `*`, `?` and `[0-3]` are as in file names.

    `{name}` is an index: a whole number. A key is matched with a dot added, so that every part ends with one.
    """

    def __init__(self, text: str) -> None:
        if len(text) > MAX_PATTERN_CHARS:
            raise ValueError(f"has {len(text):,} characters, and a pattern may have {MAX_PATTERN_CHARS}")
        self.text = text
        self.indices: list[str] = []
        self.wildcards: list[str] = []
        """The kind of each, in order: `**` for whole parts, and `*` for text within one."""
        self._template, self._literal = "", ""
        self._groups: list[int] = []
        pieces = [self._parts(part) if part in _PARTS else self._part(part) for part in text.split(".")]
        if len(self.wildcards) + len(self.indices) > MAX_WILDCARDS:
            raise ValueError(f"has more than {MAX_WILDCARDS} wildcards and indices")
        try:
            self._match = re.compile(_committed(pieces)).fullmatch
        except re.error:
            raise ValueError("has a [...] that is not a range of characters") from None

    def __repr__(self) -> str:
        return repr(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, KeyPattern) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def matches(self, key: str) -> bool:
        return self._literal in key and self._match(f"{key}.") is not None

    def bindings(self, keys: Iterable[str]) -> Iterator[tuple[str, Binding]]:
        """The keys that match."""
        literal = self._literal
        for key in [key for key in keys if literal in key]:
            if found := self._match(f"{key}."):
                yield key, Binding(tuple([found[group] for group in self._groups]), found.groupdict())

    def key(self, wildcards: Sequence[str], indices: Mapping[str, object]) -> str:
        return self._template.format(*wildcards, **{f"_{name}": value for name, value in indices.items()})[:-1]

    def _parts(self, part: str) -> tuple[str, bool]:
        self._wildcard("**")
        return _PARTS[part], True

    def _part(self, part: str) -> tuple[str, bool]:
        tokens = _TOKEN.findall(part)
        if not part:
            raise ValueError("has an empty part")
        if "**" in part:
            raise ValueError("has a ** that is not a whole part")
        if "".join(tokens) != part:
            raise ValueError("has a bracket that is not an index such as {e}, or a range such as [0-3]")
        pieces = [(self._token(token), token == "*") for token in tokens]
        self._template += "."
        return _committed([*pieces, (r"\.", False)]), False

    def _token(self, token: str) -> str:
        if token[0] == "{":
            if (name := token[1:-1]) in self.indices:
                raise ValueError(f"has the index {token} twice")
            self.indices.append(name)
            self._template += f"{{_{name}}}"
            return _INDEX.format(name)
        if token[0] in "*?[":
            self._wildcard("*")
            if token[0] == "[" and "--" in token:
                raise ValueError("has a [...] that is not a range of characters")
            return {"*": "([^.]*?)", "?": "([^.])"}.get(token) or rf"(?!\.)({token.replace('!', '^')})"
        self._template += token
        self._literal = max(self._literal, token, key=len)
        return re.escape(token)

    def _wildcard(self, kind: str) -> None:
        self.wildcards.append(kind)
        self._groups.append(len(self.wildcards) + len(self.indices))
        self._template += "{}"


@lru_cache(maxsize=1024)
def key_pattern(text: str) -> KeyPattern:
    """Raises `ValueError`, with a message that continues "the pattern ..."."""
    return KeyPattern(text)


def _committed(pieces: Iterable[tuple[str, bool]]) -> str:
    """Joins regular expressions, of which some are lazy. Each of those but the last keeps its first match."""
    stretches = [""]
    for piece, is_lazy in pieces:
        if is_lazy:
            stretches.append("")
        stretches[-1] += piece
    return "".join(f"(?>{stretch})" for stretch in stretches[:-1]) + stretches[-1]
