"""Graph: what one call of a module does, as nodes with no names yet. Equal graphs become one block."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from modelkiln_service.diagnostics import NOWHERE, Origin
from modelkiln_service.spec.model import Value

SYMBOL_MARK = "$"
"""Starts the name of a size in a formula's tree. There, `_0` is the first input and `_c0` the first constant."""


class Ref(NamedTuple):
    node: GraphNode | None
    """None is the graph's own inputs."""
    port: int


class Setting(NamedTuple):
    """A place on a node for a value that may differ between the uses of a block."""

    section: str
    """A key of the node, such as `params`, or `expr` for a constant in its formula."""
    name: str = ""


@dataclass(eq=False, slots=True)
class GraphNode:
    operation: str | Graph | ast.expr
    """A catalog type, a block or a formula."""
    name: str = ""
    """If it `has_tensors`, its path from the graph's module, which its keys need. Otherwise only a suggestion."""
    has_tensors: bool = False
    inputs: list[Ref] = field(default_factory=list)
    input_ports: tuple[str, ...] = ()
    """Of a catalog layer."""
    output_ports: tuple[str, ...] = ()
    """Of a catalog layer, or of a formula that gives pieces."""
    settings: dict[Setting, Value] = field(default_factory=dict)
    defaults: dict[Setting, Value] = field(default_factory=dict)
    """What a setting need not be written for."""
    tie: dict[str, str] = field(default_factory=dict)
    origin: Origin = NOWHERE
    copies: list[GraphNode] = field(default_factory=list)
    """Of a repeat, on its first copy: all of them."""
    is_chained: bool = True

    @property
    def is_tensor(self) -> bool:
        return self.operation in ("Parameter", "Buffer")


@dataclass(eq=False, slots=True)
class Graph:
    kind: str
    """The module's class."""
    attributes: dict[str, Any] = field(default_factory=dict)
    """The module's, which lend their names to params."""
    inputs: list[str] = field(default_factory=list)
    """Suggested names."""
    symbols: dict[str, tuple[int, int, int]] = field(default_factory=dict)
    """For each size that its formulas name: the input that has it, the axis, and that input's rank."""
    nodes: list[GraphNode] = field(default_factory=list)
    outputs: list[tuple[str, Ref]] = field(default_factory=list)
    optional: frozenset[int] = frozenset()
    """The inputs that may be None."""
    origin: Origin = NOWHERE
