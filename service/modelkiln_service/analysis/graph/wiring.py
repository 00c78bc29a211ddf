"""A block's graph as written, before any param has a value: ids, edges, running order and dead nodes.

This is worked out once for a block, however often and with whatever params it is used.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from modelkiln_service.formulas import ParsedFormula
from modelkiln_service.spec.model import Block, Input, Node, Output

EVERY_COPY = "[:]"
DEFAULT_OUTPUT = "output"
_DEFAULT_INPUTS = (Input(name="x"),)


class Link(NamedTuple):
    """A ref, split: `lstm.h_n` is the name `lstm` and the rest `h_n`."""

    name: str
    rest: str = ""
    port: str | None = None
    """The port that it feeds."""


@dataclass(slots=True)
class WiredNode:
    id: str
    node: Node
    links: list[Link]
    needs: list[str]
    """The nodes and inputs that it reads."""
    attribute: str = ""
    formula: ParsedFormula | None = None
    first_operand: str = ""
    """What a formula with no wires hands on when it is skipped, and chains when it is repeated."""
    first_port: str = ""
    wanted: frozenset[str] = frozenset()
    is_plain: bool = False
    """Whether it has a type, params and inputs, and nothing more."""
    broken: bool = False


@dataclass
class Wiring:
    inputs: Sequence[Input]
    nodes: list[WiredNode] = field(default_factory=list)
    """In running order."""
    written: list[WiredNode] = field(default_factory=list)
    """The same, in written order."""
    outputs: list[tuple[Output, Link]] = field(default_factory=list)
    broken: bool = False


def inputs_of(block: Block) -> Sequence[Input]:
    return block.inputs or _DEFAULT_INPUTS
