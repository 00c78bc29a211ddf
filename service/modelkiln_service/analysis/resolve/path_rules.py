"""Overrides, and the patterns of `init` and `trainable`: rules that find their nodes by path.

A rule travels down the model with what is left of its pattern, and is dropped where it can no longer match. Uses of a
block that the same rules reach are therefore still equal, and are still analysed once. Rules that have matched alike
so far travel as one node of a trie, so a step down costs the same however many rules there are.

In a pattern, `*` alone stands for one or more parts of a path, `**` for any number, and `@Type` for a node of that
type at any depth. Within a part, `*` and `?` are as in file names.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Set
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeAlias

from modelkiln_service.analysis.context import PathRule
from modelkiln_service.analysis.resolve.globs import GlobIndex

_ANY_PARTS = "**"
_NEAREST_WINS = "trainable"
"""The kind of rule that counts again each time that it is started, as in a block that contains itself."""
_SEPARATORS = re.compile(r"[./]")


class _Interner(Protocol):
    trie_nodes: dict[Hashable, Any]


class _PartialMatch(NamedTuple):
    """A rule, its place among those written with it, and the parts of its pattern that are still to be matched."""

    position: int
    rule: PathRule
    rest: tuple[str, ...]


class _TrieNode:
    """Rules whose patterns began alike. Its children are made when first needed. Equal nodes are one object."""

    def __init__(self, context: _Interner, matches: tuple[_PartialMatch, ...]) -> None:
        self._context = context
        self._matches = matches

    @cached_property
    def rules(self) -> frozenset[PathRule]:
        return frozenset(match.rule for match in self._matches)

    @cached_property
    def ended(self) -> list[_PartialMatch]:
        return [match for match in self._matches if all(part == _ANY_PARTS for part in match.rest)]

    def after(self, part: str, type_name: str) -> Iterator[_TrieNode]:
        children = self._children
        if loop := self._loop:
            yield loop
            yield from children[_ANY_PARTS].after(part, type_name)
        if type_name and (child := children.get(f"@{type_name}")):
            yield child
        for head in self._globs.matching(part):
            yield children[head]

    @cached_property
    def _children(self) -> dict[str, _TrieNode]:
        by_head = defaultdict(list)
        for position, rule, rest in self._matches:
            if rest:
                by_head[rest[0]].append(_PartialMatch(position, rule, rest[1:]))
        return {head: _interned(self._context, matches) for head, matches in by_head.items()}

    @cached_property
    def _loop(self) -> _TrieNode | None:
        """The rules that are at a `**`, which can take a part and stay."""
        matches = [match for match in self._matches if match.rest[:1] == (_ANY_PARTS,)]
        return _interned(self._context, matches) if matches else None

    @cached_property
    def _globs(self) -> GlobIndex:
        return GlobIndex([head for head in self._children if head != _ANY_PARTS and not head.startswith("@")])


class RuleSet(NamedTuple):
    """What is left of the model's overrides, or of one `init` or `trainable`."""

    kind: str
    nodes: frozenset[_TrieNode]
    dropped: frozenset[PathRule] = frozenset()
    """Rules within the nodes that no longer apply."""


PathRules: TypeAlias = tuple[RuleSet, ...]
"""The outermost first."""


def start(context: _Interner, rules: Iterable[PathRule]) -> PathRules:
    """For rules of one kind that were written together."""
    matches = [_PartialMatch(position, rule, _pattern(rule)) for position, rule in enumerate(rules)]
    return (RuleSet(matches[0].rule.kind, frozenset([_interned(context, matches)])),) if matches else ()


def descend(path_rules: PathRules, name: str, type_name: str = "") -> PathRules:
    """What is left of each pattern after an id, a copy's number or a weight's name."""
    if not path_rules or not name:
        return path_rules
    *outer, last = _SEPARATORS.split(name)
    for part, part_type in (*((part, "") for part in outer), (last, type_name)):
        left: list[RuleSet] = []
        seen: set[_TrieNode] = set()  # A block that contains itself starts its `init` again at each depth.
        for kind, nodes, dropped in path_rules:
            reached = {after for node in nodes for after in node.after(part, part_type)} - seen
            if kind != _NEAREST_WINS:
                seen |= reached
            left += _remaining(kind, reached, dropped)
        path_rules = tuple(left)
    return path_rules


def without(path_rules: PathRules, rules: Set[PathRule]) -> PathRules:
    return tuple(left for kind, nodes, dropped in path_rules for left in _remaining(kind, nodes, dropped | rules))


def matched(path_rules: PathRules, kind: str) -> list[PathRule]:
    """The rules whose pattern ends here, in order."""
    found: list[PathRule] = []
    for each in path_rules:
        if each.kind == kind:
            ended = sorted((match for node in each.nodes for match in node.ended), key=lambda match: match.position)
            found += [match.rule for match in ended if match.rule not in each.dropped]
    return found if kind == _NEAREST_WINS else list(dict.fromkeys(found))


def _remaining(kind: str, nodes: Set[_TrieNode], dropped: frozenset[PathRule]) -> PathRules:
    """Without what can have no effect, so that sets with the same effect are equal."""
    if dropped:
        nodes = {node for node in nodes if not node.rules <= dropped}
        dropped = frozenset(rule for rule in dropped if any(rule in node.rules for node in nodes))
    return (RuleSet(kind, frozenset(nodes), dropped),) if nodes else ()


def _pattern(rule: PathRule) -> tuple[str, ...]:
    path = rule.key.rpartition(".")[0].removesuffix(".params") if rule.kind == "override" else rule.key
    parts: list[str] = []
    for part in _SEPARATORS.split(path) if path else ():
        parts += ["*", _ANY_PARTS] if part == "*" else [_ANY_PARTS, part] if part.startswith("@") else [part]
    # A `trainable` reaches all that is within what it names.
    return (*parts, _ANY_PARTS) if rule.kind == "trainable" else tuple(parts)


def _interned(context: _Interner, matches: Iterable[_PartialMatch]) -> _TrieNode:
    key = tuple(matches)
    node: _TrieNode = context.trie_nodes.setdefault(key, _TrieNode(context, key))
    return node
