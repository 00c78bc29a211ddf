"""Conditions on a model's symbols, as a spec's `require` states them: trees of arithmetic, comparisons and logic.

Unlike a size, a tree has no normal form and may hold floats, so it reads and computes just as it was written.
"""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, LiteralString, TypeAlias

from modelkiln_service import code
from modelkiln_service.code import Expr
from modelkiln_service.diagnostics import Problem
from modelkiln_service.shapes import sizes
from modelkiln_service.shapes.sizes import Size

Operator: TypeAlias = Callable[..., Any]


@dataclass(frozen=True, slots=True)
class Operation:
    operator: Operator
    operands: tuple[Tree, ...]

    def __str__(self) -> str:
        return ast.unparse(written(self))


Tree: TypeAlias = Operation | str | bool | int | float
"""A string is a symbol."""

TEMPLATES: Mapping[Operator, LiteralString] = {
    operator.add: "a + b",
    operator.sub: "a - b",
    operator.mul: "a * b",
    operator.truediv: "a / b",
    operator.floordiv: "a // b",
    operator.mod: "a % b",
    operator.pow: "a ** b",
    operator.neg: "-a",
    min: "min(a, b)",
    max: "max(a, b)",
    abs: "abs(a)",
    math.trunc: "int(a)",
    operator.eq: "a == b",
    operator.ne: "a != b",
    operator.lt: "a < b",
    operator.le: "a <= b",
    operator.gt: "a > b",
    operator.ge: "a >= b",
}
"""Besides these, `and_` and `or_` take any number of operands. There is no `not`: see `negated`."""
_PAIRS = ((operator.eq, operator.ne), (operator.lt, operator.ge), (operator.gt, operator.le))
_OPPOSITES: Mapping[Operator, Operator] = {one: other for pair in _PAIRS for one, other in (pair, pair[::-1])}
LOGIC: Mapping[Operator, type[ast.boolop]] = {operator.and_: ast.And, operator.or_: ast.Or}
_ON_SIZES: Mapping[Operator, Operator] = {
    **{each: each for each in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)},
    operator.neg: operator.neg,
    operator.pow: lambda base, exponent: sizes.product([base] * exponent) if exponent in range(1, 9) else None,
    min: sizes.minimum,
    max: sizes.maximum,
    abs: lambda size: sizes.maximum(size, -size),
    math.trunc: lambda size: size,
}


def build(function: Operator, *operands: Tree) -> Tree:
    """The operation, with constants folded. Raises `ArithmeticError` where they have no result."""
    if function in LOGIC:
        decisive = function is operator.or_
        if any(operand is decisive for operand in operands):
            return decisive
        kept = [part for operand in operands if not isinstance(operand, bool) for part in parts_of(operand, function)]
        return Operation(function, tuple(kept)) if len(kept) > 1 else kept[0] if kept else not decisive
    if any(isinstance(operand, Operation | str) for operand in operands):
        return Operation(function, operands)
    result: Tree = _compute(function, *operands)
    return result


def parts_of(tree: Tree, function: Operator) -> tuple[Tree, ...]:
    """The operands of an `and` or an `or`. Any other tree is its own one part."""
    return tree.operands if isinstance(tree, Operation) and tree.operator is function else (tree,)


def is_condition(tree: Tree) -> bool:
    """Whether a tree is a truth value, and not a number."""
    return tree.operator in (*LOGIC, *_OPPOSITES) if isinstance(tree, Operation) else isinstance(tree, bool)


def negated(condition: Tree) -> Tree:
    if not isinstance(condition, Operation):
        return not condition
    if condition.operator not in LOGIC:
        return Operation(_OPPOSITES[condition.operator], condition.operands)
    return build(
        operator.or_ if condition.operator is operator.and_ else operator.and_, *map(negated, condition.operands)
    )


def walk(tree: Tree) -> Iterator[Tree]:
    pending = [tree]
    while pending:
        yield (tree := pending.pop())
        pending += reversed(tree.operands) if isinstance(tree, Operation) else ()


def symbols_of(*trees: Tree) -> list[str]:
    """A tree's symbols, in written order."""
    return list(dict.fromkeys(part for tree in trees for part in walk(tree) if isinstance(part, str)))


def fold(tree: Tree, value_of: Callable[[str], Any], apply: Callable[..., Any]) -> Any:
    """Replaces each symbol by its value, and each operation by `apply(operator, *operands)`."""
    if isinstance(tree, Operation):
        return apply(tree.operator, *(fold(operand, value_of, apply) for operand in tree.operands))
    return value_of(tree) if isinstance(tree, str) else tree


def given(condition: Tree, values: Mapping[str, Tree]) -> Tree:
    """Substitutes values for some symbols. A comparison that then cannot be computed is false."""
    if isinstance(condition, Operation) and condition.operator in LOGIC:
        return build(condition.operator, *(given(operand, values) for operand in condition.operands))
    try:
        folded: Tree = fold(condition, lambda name: values.get(name, name), build)
    except ArithmeticError:
        return False
    return folded


def holds(condition: Tree, values: Mapping[str, int]) -> bool:
    """Evaluates a condition as Python would, from left to right. False if that fails, as by a division by zero."""

    def run(tree: Tree) -> Any:
        if isinstance(tree, Operation) and tree.operator in LOGIC:
            return (all if tree.operator is operator.and_ else any)(map(run, tree.operands))
        return fold(tree, values.__getitem__, _compute)

    try:
        return bool(run(condition))
    except ArithmeticError:
        return False


def as_size(tree: Tree) -> Size | None:
    """A tree as a size, or None unless it is arithmetic on integers."""

    def apply(function: Operator, *operands: Any) -> Any:
        is_exact = function in _ON_SIZES and all(isinstance(operand, Size) for operand in operands)
        return _ON_SIZES[function](*operands) if is_exact else None

    try:
        size = fold(tree, sizes.symbol, apply)
    except (ZeroDivisionError, Problem):
        return None
    return size if isinstance(size, Size) else None


def written(tree: Tree, name_of: Callable[[str], Expr] = ast.Name) -> Expr:
    """A tree as Python source, which is also a formula."""

    def apply(function: Operator, *operands: Any) -> Expr:
        if function in LOGIC:
            return ast.BoolOp(LOGIC[function](), list(operands))
        return code.expr(TEMPLATES[function], **dict(zip("ab", operands, strict=False)))

    return code.literal(fold(tree, name_of, apply))


def joined(function: Operator, operands: list[Tree]) -> Tree:
    """Reduces several operands with a binary operator, such as `min`."""
    return reduce(lambda left, right: build(function, left, right), operands)


def _compute(function: Operator, *operands: Any) -> Any:
    """A power is a float, as in TorchScript, which also bounds its cost."""
    try:
        return math.pow(*operands) if function is operator.pow else function(*operands)
    except ValueError as error:
        raise ArithmeticError from error
