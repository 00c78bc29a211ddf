"""Overrides and initialiser patterns: rules that find their nodes by path.

A rule travels down the model with what is left of its pattern, and is dropped where it can no longer match. Uses of a
block that the same rules reach are therefore still equal, and are still analysed once.

In a pattern, `*` alone stands for one or more parts of a path, `**` for any number, and `@Type` for a node of that
type at any depth. Within a part, `*` and `?` are as in file names.
"""

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple, TypeAlias

from modelkiln_service.analysis.context import PathRule

_ANY_PARTS = "**"
_SEPARATORS = re.compile(r"[./]")


class PartialMatch(NamedTuple):
    """A rule, and the parts of its pattern that are still to be matched."""

    rest: tuple[str, ...]
    rule: PathRule


PathRules: TypeAlias = tuple[PartialMatch, ...]


def start(rule: PathRule) -> PartialMatch:
    path = rule.key if rule.kind == "init" else rule.key.rpartition(".")[0].removesuffix(".params")
    parts: list[str] = []
    for part in _SEPARATORS.split(path) if path else ():
        parts += ["*", _ANY_PARTS] if part == "*" else [_ANY_PARTS, part] if part.startswith("@") else [part]
    return PartialMatch(tuple(parts), rule)


def descend(path_rules: PathRules, name: str, type_name: str = "") -> PathRules:
    """What is left of each pattern after an id, a copy's number or a weight's name."""
    if not path_rules or not name:
        return path_rules
    *outer, last = _SEPARATORS.split(name)
    for part, part_type in (*((part, "") for part in outer), (last, type_name)):
        left = (PartialMatch(after, rule) for rest, rule in path_rules for after in _after(rest, part, part_type))
        path_rules = tuple(dict.fromkeys(left))
    return path_rules


def matched(path_rules: Iterable[PartialMatch], kind: str) -> list[PathRule]:
    """The rules whose pattern ends here, in order."""
    ended = (rule for rest, rule in path_rules if rule.kind == kind and all(part == _ANY_PARTS for part in rest))
    return list(dict.fromkeys(ended))


def _after(pattern: tuple[str, ...], part: str, type_name: str) -> Iterator[tuple[str, ...]]:
    while pattern and pattern[0] == _ANY_PARTS:
        yield pattern
        pattern = pattern[1:]
    if pattern:
        head = pattern[0]
        if head[1:] == type_name != "" if head.startswith("@") else head == part or fnmatchcase(part, head):
            yield pattern[1:]
