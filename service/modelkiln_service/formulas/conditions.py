"""Conditional expressions that are decided at run time: on `training`, a size, or an optional input being None.

A condition remembers which optional operands it shows to be present, by the rules that TorchScript itself refines by.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.formulas.functions import apply
from modelkiln_service.formulas.functions.checks import promoted
from modelkiln_service.formulas.numbers import as_arithmetic, as_float, write_operation
from modelkiln_service.formulas.terms import Number, Term, compose, describe, flow_of, is_tensor, number_kind, type_of
from modelkiln_service.shapes import Shape, Size, Symbolic, TensorType, substitute
from modelkiln_service.shapes.checker import Checker


def as_condition(value: Any) -> bool | Term:
    if not isinstance(value, Term):
        return bool(value)
    if value.type is Number.BOOL:
        return value
    if number_kind(value):
        return compose(Number.BOOL, write_operation(ast.NotEq()), value, 0)
    hint = "choose by element with where(...), combine masks with & | ~, or test an optional input with `is None`"
    raise Problem(Code.INVALID_FORMULA, f"uses {describe(value)} as a condition", hint)


def negate(value: Any) -> bool | Term:
    condition = as_condition(value)
    if isinstance(condition, bool):
        return not condition
    negation = compose(Number.BOOL, write_operation(ast.Not()), condition)
    return replace(negation, present_if_true=condition.present_if_false, present_if_false=condition.present_if_true)


def compare_with_none(op: ast.Is | ast.IsNot, value: Term) -> bool | Term:
    if not isinstance(value.type, TensorType) or not value.type.optional:
        return isinstance(op, ast.IsNot)
    test = compose(Number.BOOL, write_operation(op), value, None)
    operands = frozenset([value.code.id] if isinstance(value.code, ast.Name) else [])
    return (
        replace(test, present_if_false=operands) if isinstance(op, ast.Is) else replace(test, present_if_true=operands)
    )


def combine(op: ast.boolop, left: Term, right: bool | Term) -> bool | Term:
    is_or = isinstance(op, ast.Or)
    if isinstance(right, bool):
        return right if right == is_or else left

    def write(first: ast.expr, second: ast.expr) -> ast.expr:
        # Nested, a long run of conditions would be too deep to write out.
        earlier = first.values if isinstance(first, ast.BoolOp) and type(first.op) is type(op) else [first]
        return ast.BoolOp(op, [*earlier, second])

    both = compose(Number.BOOL, write, left, right)
    if is_or:
        return replace(both, present_if_false=left.present_if_false | right.present_if_false)
    return replace(both, present_if_true=left.present_if_true | right.present_if_true)


def choose(
    condition: Term, first: Any, second: Any, checker: Checker, measure: Callable[[Size], Any], lost: frozenset[str]
) -> Any:
    """`first if condition else second`, whose type must not depend on which it is.

    A tensor that broadcasts to the other is expanded to its shape, with sizes that `measure` knows how to read.
    The symbols in `lost` count as 0 on the side that lacks their input, so `[T]` there is `[P + T]` on the other.
    """
    full_side = 0 if condition.present_if_true else 1
    kinds = {number_kind(first), number_kind(second)}
    if None not in kinds:
        sizes = type_of([first, second])
        full = sizes[full_side]
        if kinds == {Number.INT} and isinstance(full, Symbolic) and _without(lost, (full,)) == (sizes[1 - full_side],):
            return compose(full, ast.IfExp, condition, first, second)
        kind = next(kind for kind in (Number.FLOAT, Number.INT, Number.BOOL) if kind in kinds)
        if kind is not Number.BOOL:
            first, second = map(as_float if kind is Number.FLOAT else as_arithmetic, (first, second))
        same = not isinstance(first, Term) and first == second
        return first if same else compose(kind, ast.IfExp, condition, first, second)
    first, second = _as_tensor(first, second, checker), _as_tensor(second, first, checker)
    sides = [side for side in (first, second) if side is not None]
    if not sides:
        return None
    message = f"chooses at run time between {describe(first)} and {describe(second)}"
    if not all(map(is_tensor, sides)):
        raise Problem(Code.INVALID_FORMULA, message, hint="each must be a number, or else a tensor or None")
    one, other = type_of(sides[0]), type_of(sides[-1])
    if one.dtype is not other.dtype:
        raise Problem(Code.DTYPE_MISMATCH, message, hint="give both the same dtype")
    shape, other_shape = (tuple(map(checker.constraints.resolve, side.shape)) for side in (one, other))
    full, bare = (other_shape, shape) if full_side else (shape, other_shape)
    if lost and _without(lost, full) == bare:
        one, other = one._replace(shape=full), other._replace(shape=full)
    elif _is_smaller(shape, other_shape) and not one.optional:
        first = _expanded(first, shape, other_shape, checker, measure)
        one = first.type
    elif _is_smaller(other_shape, shape) and not other.optional:
        second = _expanded(second, other_shape, shape, checker, measure)
        other = second.type
    if one.rank != other.rank or not all(map(checker.constraints.equal, one.shape, other.shape)):
        raise Problem(Code.SHAPE_MISMATCH, message, hint="give both the same shape, with expand(...) if need be")
    optional = len(sides) == 1 or one.optional or other.optional
    result = one._replace(optional=optional, counts_to=None, pinned=one.pinned or other.pinned)
    flow = flow_of(_trained(condition, first, second))
    return replace(compose(result, ast.IfExp, condition, first, second), flow=flow)


def _trained(condition: Term, first: Any, second: Any) -> list[Any]:
    """The sides that may run in training."""
    match condition.source:
        case ast.Name("training"):
            return [first]
        case ast.UnaryOp(ast.Not(), ast.Name("training")):
            return [second]
    return [first, second]


def _as_tensor(side: Any, other: Any, checker: Checker) -> Any:
    """The 0 of `0 if bias is None else bias`, in the other side's dtype."""
    if not (number_kind(side) and is_tensor(other)) or promoted(other.type, type_of(side)) is not other.type.dtype:
        return side
    if other.type.follows(checker.dtype):
        return apply("full", [[], as_float(side)], {}, checker)
    return apply("full", [[], side], {"dtype": other.type.dtype}, checker)


def _without(symbols: frozenset[str], shape: Shape) -> Shape | None:
    try:
        return tuple(substitute(size, dict.fromkeys(symbols, 0)) for size in shape)
    except ZeroDivisionError:
        return None


def _is_smaller(shape: Shape, target: Shape) -> bool:
    """Whether it differs from the target, and only by missing leading axes and sizes of 1."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return shape != target and len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def _expanded(tensor: Term, shape: Shape, target: Shape, checker: Checker, measure: Callable[[Size], Any]) -> Any:
    padded = (None,) * (len(target) - len(shape)) + shape
    sizes = [-1 if size == wanted else measure(wanted) for size, wanted in zip(padded, target, strict=True)]
    return apply("expand", [tensor, sizes], {}, checker)
