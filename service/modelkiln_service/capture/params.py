"""A block's params: one for each setting that differs between the graphs that it serves."""

from __future__ import annotations

from typing import Any

from modelkiln_service.capture.graph import Graph
from modelkiln_service.capture.naming import Names
from modelkiln_service.spec.model import Param, Value


class BlockParams:
    def __init__(self, graphs: list[Graph], names: Names) -> None:
        self._graphs, self._names = graphs, names
        self.arguments: dict[Graph, dict[str, Value]] = {graph: {} for graph in graphs}
        """The params that make the block each of its graphs."""
        self.declared: dict[str, Param] = {}
        """By their values in all the graphs, so that settings which always agree have one."""

    def value(self, rows: list[list[Value]], suggestion: str) -> Value:
        """What stands for a setting that has these values: a row for each graph, with one for each copy of the node."""
        is_indexed = not all(map(_are_alike, rows))
        column = rows if is_indexed else [row[0] for row in rows]
        if _are_alike(column) and not is_indexed:
            return escaped(column[0])
        if _are_alike(column) and (progression := _progression(rows[0])):
            return progression
        if (key := repr(column)) not in self.declared:
            self.declared[key] = self._param(self._names.new(self._attribute_with(key) or suggestion, "value"), column)
        return f"$({self.declared[key].name}[index])" if is_indexed else f"${self.declared[key].name}"

    def _param(self, name: str, column: list[Value]) -> Param:
        if _are_alike(column):
            return Param(name=name, default=escaped(column[0]))
        for graph, value in zip(self._graphs, column, strict=True):
            self.arguments[graph][name] = value
        return Param(name=name, type=_type_of(column), optional=None in column)

    def _attribute_with(self, column: str) -> str:
        """The modules' attribute that has these values, if one does."""
        graphs = self._graphs
        return next(
            (name for name in graphs[0].attributes if repr([each.attributes.get(name) for each in graphs]) == column),
            "",
        )


def _are_alike(values: list[Value]) -> bool:
    """By repr, since 1, 1.0 and True are equal."""
    return len(set(map(repr, values))) == 1


def _progression(values: list[Value]) -> str:
    """`$(2 * index + 1)`, if that is what the copies have."""
    if len(values) < 3 or any(type(value) is not int for value in values):
        return ""
    start, step = values[0], values[1] - values[0]
    if any(value != start + step * index for index, value in enumerate(values)):
        return ""
    return f"$({'' if step == 1 else f'{step} * '}index{f' + {start}' if start else ''})"


def _type_of(values: list[Value]) -> Any:
    kinds = {type(value).__name__ for value in values if value is not None}
    return kinds.pop() if len(kinds) == 1 else "any"


def escaped(value: Value) -> Value:
    if isinstance(value, list):
        return list(map(escaped, value))
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    return f"${value}" if isinstance(value, str) and value.startswith("$") else value
