"""A trace once it is typed: tensors and numbers, the operations that make them, and the module calls around those."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from modelkiln_service.capture.trace import ModuleRecord, TensorRecord
from modelkiln_service.catalog.component import Component
from modelkiln_service.diagnostics import Origin
from modelkiln_service.shapes import Symbolic, TensorType


@dataclass(eq=False, slots=True)
class Tensor:
    type: TensorType
    maker: Operation | None = None
    """None for an input of the model, and for a tensor that a module holds."""
    held: TensorRecord | None = None
    key: str = ""
    """Of a held tensor: the one of its keys that it is read by."""
    name: str = ""
    """What the user's code calls it."""
    is_guessed: bool = False
    """Whether it follows a step that failed, so that its sizes may not be the true ones."""
    needs: frozenset[Tensor] = frozenset()
    """The optional inputs without any one of which it is None. Its type is the one that it has with them."""

    @property
    def may_be_none(self) -> bool:
        return self.type.optional or bool(self.needs)


@dataclass(eq=False, slots=True)
class Number:
    """A number that is not fixed: a size, or a float that follows from sizes."""

    expr: ast.expr
    operands: dict[str, Operand]
    size: Symbolic | None
    traced: float
    call: Call
    order: int
    weight: int = 1
    """The operations in it, with those of its operands."""


Operand: TypeAlias = Tensor | Number


@dataclass(eq=False, slots=True)
class Layer:
    kind: type[Component]
    component: Component
    """In its canonical form, which may be of another kind."""
    params: dict[str, Any]
    """All but those that follow from the input."""
    default_port: str


@dataclass(eq=False, slots=True)
class Operation:
    """A formula over its operands' names; or a catalog layer, whose operands are by port."""

    expr: ast.expr | Layer
    operands: dict[str, Operand]
    call: Call
    order: int
    origin: Origin
    results: list[Tensor] = field(default_factory=list)
    ports: tuple[str, ...] = ()
    """Of the results of a layer, or of a formula that gives pieces."""


@dataclass(eq=False, slots=True)
class Call:
    module: ModuleRecord
    path: str
    caller: Call | None
    order: int
    origin: Origin
    arguments: dict[Operand, str] = field(default_factory=dict)
    returns: dict[Operand, str] = field(default_factory=dict)
    items: list[Operation | Call] = field(default_factory=list)

    def stack(self) -> Iterator[Call]:
        """Itself, and the calls that it is within, from the inside out."""
        call: Call | None = self
        while call:
            yield call
            call = call.caller

    def calls(self) -> Iterator[Call]:
        """Itself and all within it, each before those that it makes."""
        yield self
        for item in self.items:
            if isinstance(item, Call):
                yield from item.calls()

    @property
    def layer(self) -> Operation | None:
        first = self.items[0] if self.items else None
        return first if isinstance(first, Operation) and isinstance(first.expr, Layer) else None


def ancestors(path: str) -> Iterator[str]:
    """The paths of the modules around a path or key, from the inside out. The last is the root's, which is empty."""
    while path:
        path = path.rpartition(".")[0]
        yield path


def is_within(path: str, outer: str) -> bool:
    return path != outer and (not outer or path.startswith(f"{outer}."))


def relative(path: str, outer: str) -> str:
    return path[len(outer) + 1 :] if outer else path


_BRANCHES: Mapping[type, tuple[str, ...]] = {
    ast.Attribute: ("value",),
    ast.BinOp: ("left", "right"),
    ast.BoolOp: ("values",),
    ast.Call: ("args", "keywords"),
    ast.Compare: ("left", "comparators"),
    ast.Dict: ("keys", "values"),
    ast.IfExp: ("test", "body", "orelse"),
    ast.List: ("elts",),
    ast.Slice: ("lower", "upper", "step"),
    ast.Subscript: ("value", "slice"),
    ast.Tuple: ("elts",),
    ast.UnaryOp: ("operand",),
    ast.keyword: ("value",),
}
"""Where a formula's parts hold others. Visiting only these is several times faster than visiting every field."""


def rewritten(node: Any, change: Callable[[ast.expr], ast.expr | None]) -> Any:
    """A tree in which each part that `change` has an answer for is replaced. Functions' names are not asked."""
    if isinstance(node, list):
        return [rewritten(item, change) for item in node]
    if isinstance(node, ast.expr) and (changed := change(node)):
        return changed
    if not (fields := _BRANCHES.get(type(node))):
        return node
    return type(node)(**vars(node) | {name: rewritten(getattr(node, name, None), change) for name in fields})


def renamed(node: ast.expr, change: Callable[[str], ast.expr | None]) -> ast.expr:
    result: ast.expr = rewritten(node, lambda part: change(part.id) if isinstance(part, ast.Name) else None)
    return result


def names_in(node: ast.expr) -> Iterator[str]:
    """Every name in a tree, those of functions too, as often as it stands there."""
    return (part.id for part in ast.walk(node) if isinstance(part, ast.Name))


def literal(number: float) -> ast.expr:
    """As a formula spells it, where `inf` is a name and a sign is an operator."""
    return ast.parse(repr(number), mode="eval").body
