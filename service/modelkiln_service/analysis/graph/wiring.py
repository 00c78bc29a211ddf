"""Wiring: a block's graph before any param has a value, with its ids, edges and running order.

It is built once for a block, however often and with whatever params the block is used.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from modelkiln_service.catalog.builtin import Builtin
from modelkiln_service.formulas import ParsedFormula
from modelkiln_service.spec.model import Input, Node, Output

DEFAULT_OUTPUT = "output"


class Link(NamedTuple):
    """A ref, split: `lstm.h_n` is the name `lstm` and the rest `h_n`."""

    name: str
    rest: str = ""
    port: str | None = None
    """The port that it feeds."""


class PlainLayer(NamedTuple):
    """A catalog layer, and the port that each of a node's wires feeds."""

    kind: type[Builtin]
    ports: tuple[str, ...]


@dataclass(slots=True)
class WiredNode:
    """A node with its refs resolved."""

    id: str
    attribute: str
    node: Node
    links: list[Link]
    needs: list[str]
    """The nodes and inputs that it reads."""
    formula: ParsedFormula | None = None
    first_operand: str = ""
    """What a formula with no wires passes through when it is skipped, and chains when it is repeated."""
    first_port: str = ""
    wanted: frozenset[str] = frozenset()
    plain: PlainLayer | None = None
    """Set if it names a catalog layer exactly, its wires fit and name no ports, and it has no keys but its params."""
    broken: bool = False


@dataclass
class Wiring:
    inputs: Sequence[Input]
    nodes: dict[str, WiredNode] = field(default_factory=dict)
    """By id, in written order."""
    order: list[WiredNode] = field(default_factory=list)
    """The same, in running order."""
    outputs: list[tuple[Output, Link]] = field(default_factory=list)
    broken: bool = False
