"""Joins a call's single operations into formulas of about a line each."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from modelkiln_service.capture.program import Call, Operation, Tensor, renamed
from modelkiln_service.plan.effects import has_draw

# In parts of a tree, and not in characters, so that the digits of a constant cannot make two copies of a layer differ.
_LINE = 30
_LONG_LINE = 48
"""What the user's code gave no name may make a longer formula."""


@dataclass(eq=False, slots=True)
class Formula:
    expr: ast.expr
    operands: dict[str, Tensor]
    operation: Operation
    """The last of those in it."""
    length: int
    is_random: bool
    name: str
    """The variable that the user's code assigns it to, or else that of the one tensor that it goes on from."""


def inlined(call: Call, read_elsewhere: Iterable[Tensor]) -> Iterator[Formula | Call]:
    """The call's items, less the operations that are now within the one formula that reads them."""
    uses = Counter(read_elsewhere)
    uses.update(list(uses))  # Twice, so that what is read elsewhere is never inlined.
    for item in call.items:
        if isinstance(item, Operation):
            uses.update(tensor for _, tensor in _reads(item))
    items: dict[Operation | Call, Formula | Call] = {}
    for item in call.items:
        if isinstance(item, Call):
            items[item] = item
            continue
        assert isinstance(item.expr, ast.expr)
        formula = Formula(item.expr, {}, item, _length(item.expr), has_draw(item.expr), item.results[0].name)
        parts: dict[str, ast.expr] = {}
        # From the last, since only the draw just before can move here and keep the order of the draws.
        for name, tensor in sorted(_reads(item), key=lambda pair: -(pair[1].maker.order if pair[1].maker else 0)):
            inner = items.get(tensor.maker) if tensor.maker and uses[tensor] == 1 and not tensor.maker.ports else None
            if isinstance(inner, Formula) and _fits(inner, formula, tensor, next(reversed(items))):
                del items[inner.operation]
                parts[name] = inner.expr
                formula.operands |= inner.operands
                formula.length += inner.length - 1
                formula.is_random |= inner.is_random
                formula.name = formula.name or (inner.name if len(item.operands) == 1 else "")
            else:
                parts[name] = ast.Name(key := f"_{id(tensor)}")
                formula.operands[key] = tensor
        formula.expr = renamed(item.expr, parts.get)
        items[item] = formula
    return iter(items.values())


def _fits(inner: Formula, outer: Formula, tensor: Tensor, last: Operation | Call) -> bool:
    is_short = inner.length + outer.length <= (_LINE if tensor.name else _LONG_LINE)
    return is_short and not (inner.is_random and (last is not inner.operation or outer.is_random))


def _reads(operation: Operation) -> Iterator[tuple[str, Tensor]]:
    assert isinstance(operation.expr, ast.expr)
    for node in ast.walk(operation.expr):
        if isinstance(node, ast.Name) and isinstance(tensor := operation.operands.get(node.id), Tensor):
            yield node.id, tensor


def _length(expr: ast.expr) -> int:
    return sum(
        isinstance(node, ast.expr | ast.keyword) and not isinstance(node, ast.UnaryOp) for node in ast.walk(expr)
    )
