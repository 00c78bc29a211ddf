"""A solution of the relations so far, so that a new constraint is checked without solving them all again."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from modelkiln_service.shapes.facts import Relation
from modelkiln_service.shapes.sizes import evaluate


@dataclass(frozen=True, slots=True)
class Witness:
    values: Mapping[str, int] = field(default_factory=dict)
    by_symbol: Mapping[str, Mapping[Hashable, Relation]] = field(default_factory=dict)
    """The relations on each symbol. Of inequalities that differ only in their constant, the strongest."""

    def meets(self, relation: Relation) -> bool:
        if not self.values.keys() >= relation.size.symbols:
            return False
        try:
            value = evaluate(relation.size, self.values)
        except ZeroDivisionError:
            return False
        return value == 0 if relation.exactly else value >= 0

    def with_relations(self, relations: Iterable[Relation]) -> Witness:
        changed: dict[str, dict[Hashable, Relation]] = {}
        for relation in relations:
            key = relation if relation.exactly else relation.size - _constant(relation)
            for name in relation.size.symbols:
                if name not in changed:
                    changed[name] = dict(self.by_symbol.get(name, {}))
                if _constant(relation) <= _constant(changed[name].get(key, relation)):
                    changed[name][key] = relation
        return replace(self, by_symbol={**self.by_symbol, **changed}) if changed else self

    def with_values(self, values: Mapping[str, int]) -> Witness:
        return replace(self, values={**self.values, **values})

    def relations_on(self, names: Iterable[str]) -> dict[Relation, None]:
        return {relation: None for name in sorted(names) for relation in self.by_symbol.get(name, {}).values()}

    def connected(self, names: Iterable[str]) -> set[str]:
        """These symbols, and those that a chain of relations joins them to."""
        found, latest = set(names), set(names)
        while latest:
            latest = {name for relation in self.relations_on(latest) for name in relation.size.symbols} - found
            found |= latest
        return found


def _constant(relation: Relation) -> int:
    return relation.size.terms.get((), 0)
