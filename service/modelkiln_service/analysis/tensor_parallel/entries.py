"""Finds the entry of a `tensor_parallel` that decides each node. Entries travel down the model as path rules."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Final

from modelkiln_service.analysis.context import PathRule
from modelkiln_service.analysis.resolve.path_rules import PathRules, matched, start
from modelkiln_service.diagnostics import Code, Diagnostic, suggest
from modelkiln_service.plan.model import Graph, Operation, Repeat, prefixes
from modelkiln_service.plan.tensor_parallel import Entry, Style

_KIND: Final = "tensor_parallel"
_PATH_HINT = "name a node by its path from this block, as in attn.q_proj, layers.*.up_proj or @Linear"


@dataclass
class Entries:
    trie_nodes: dict[Hashable, Any] = field(default_factory=dict)
    written: dict[PathRule, Graph] = field(default_factory=dict)
    used: set[PathRule] = field(default_factory=set)
    """Also those that need not match: the registry's, and those for a node that is switched off."""

    def within(self, graph: Graph, outer: PathRules) -> PathRules:
        """The rules that reach a graph, followed by its own."""
        rules = []
        for entry in graph.tensor_parallel:
            # `whole` reaches all that is within what it names.
            pattern = f"{entry.pattern}.**" if entry.style is Style.WHOLE else entry.pattern
            rules.append(rule := PathRule(_KIND, pattern, entry.origin, entry, repr(entry[2:])))
            self.written[rule] = graph
            if graph.from_registry or not graph.skipped.isdisjoint(prefixes(entry.pattern)):
                self.used.add(rule)
            if entry.style is Style.EXPERTS:  # On a block, it stands for the block's parameters.
                rules.append(replace(rule, key=f"{entry.pattern}.@Parameter"))
        return outer + start(self, rules)

    def decide(self, reaching: PathRules, operation: Operation) -> Entry | None:
        """Of the outermost block's entries, the last. A pattern passes over repeats, and over nodes with no weights."""
        can_split = operation.totals.weight_bytes and not isinstance(operation, Repeat)
        found = [
            rule
            for rule_set in reversed(reaching)
            for rule in matched((rule_set,), _KIND)
            if can_split or not rule.is_pattern or rule.value.style is Style.WHOLE
        ]
        self.used.update(found)
        entry: Entry | None = found[-1].value if found else None
        is_for_contents = entry and entry.style is Style.EXPERTS and isinstance(operation, Graph)
        return None if is_for_contents or (entry and entry.style is Style.WHOLE) else entry

    def unused(self, code: Code, *, is_complete: bool) -> Iterator[Diagnostic]:
        """Unless every block was entered, only a name with no path is sure to match nothing."""
        for rule, graph in self.written.items():
            entry = rule.value
            if rule not in self.used and (is_complete or entry.pattern.isidentifier()):
                ids = [step.id for step in graph.steps] if entry.pattern.isidentifier() else []
                message = f"the tensor_parallel of {entry.pattern:.80} matches no node that can be split"
                yield Diagnostic.at(entry.origin, code, message, hint=suggest(entry.pattern, ids) or _PATH_HINT)
