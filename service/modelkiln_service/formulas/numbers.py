"""Arithmetic on Python numbers that only the running model knows: sizes, and what follows from them or `training`.

The code avoids `float()` and `math`, which would freeze a dynamic size under torch.export.
"""

from __future__ import annotations

import ast
from dataclasses import replace
from fractions import Fraction
from functools import reduce
from typing import Any

from modelkiln_service import code
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.formulas.evaluator import OPERATORS, unfit
from modelkiln_service.formulas.terms import Number, Term, compose, describe, in_pairs, number_kind, type_of
from modelkiln_service.shapes import Constraints, Symbolic

_ON_SIZES = (ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod, ast.USub)
_COMPARISONS = (ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_HIGHEST_POWER = 8


def write_operation(op: ast.AST) -> Any:
    """What builds the tree of this operator from the trees of its operands."""
    if isinstance(op, ast.unaryop):
        return lambda operand: ast.UnaryOp(op, operand)
    if isinstance(op, ast.cmpop):
        return lambda left, right: ast.Compare(left, [op], [right])
    assert isinstance(op, ast.operator)
    return lambda left, right: ast.BinOp(left, op, right)


def operate(op: ast.AST, operands: list[Any], constraints: Constraints) -> Any:
    if not isinstance(op, (*_ON_SIZES, *_COMPARISONS, ast.Div, ast.Pow)) or not all(map(number_kind, operands)):
        raise unfit(operands)
    operands = [as_arithmetic(operand) for operand in operands]
    types = type_of(operands)
    if isinstance(op, ast.Div | ast.FloorDiv | ast.Mod):
        _require_divisor(types[1], constraints)
    if isinstance(op, _COMPARISONS):
        if _are_sizes(types) and isinstance(gap := types[0] - types[1], int):
            return OPERATORS[type(op)](gap, 0)
        return compose(Number.BOOL, write_operation(op), *operands)
    if isinstance(op, _ON_SIZES) and _are_sizes(types):
        return _size(OPERATORS[type(op)](*types), write_operation(op), *operands)
    if isinstance(op, ast.Pow) and _are_sizes(types) and types[1] in range(1, _HIGHEST_POWER + 1):
        # TorchScript makes a float of any power.
        return reduce(lambda left, right: operate(ast.Mult(), [left, right], constraints), [operands[0]] * types[1])
    if isinstance(op, ast.Pow):
        operands[1] = as_float(operands[1])
    exact = not isinstance(op, ast.Div) and all(number_kind(operand) is Number.INT for operand in operands)
    result = compose(Number.INT if exact else Number.FLOAT, write_operation(op), *operands)
    return replace(result, ratio=_ratio(op, *operands)) if isinstance(op, ast.Mult | ast.Div) else result


def _ratio(op: ast.Mult | ast.Div, left: Any, right: Any) -> tuple[Term, Fraction] | None:
    size, number = (right, left) if isinstance(op, ast.Mult) and isinstance(right, Term) else (left, right)
    if not isinstance(type_of(size), Symbolic) or isinstance(number, Term) or not 0 < number < 2**31:
        return None
    # 0.75 is exact in binary, and 0.7 is not: `int(T * 0.7)` follows no formula in integers.
    factor = Fraction(number)
    return (size, factor if isinstance(op, ast.Mult) else 1 / factor) if factor.denominator <= 1024 else None


def _rounded(name: str, size: Term, factor: Fraction, constraints: Constraints) -> Any:
    if factor.numerator != 1:
        size = operate(ast.Mult(), [size, factor.numerator], constraints)
    if name == "ceil":
        size = operate(ast.Add(), [size, factor.denominator - 1], constraints)
    return operate(ast.FloorDiv(), [size, factor.denominator], constraints)


def call(name: str, arguments: list[Any], constraints: Constraints) -> Any:
    """The result of a function on numbers, or None if it takes a tensor to compute it."""
    match name, arguments:
        case "float", [value]:
            return as_float(value)
        case "int" | "round" | "floor" | "ceil", [value] if number_kind(value) is not Number.FLOAT:
            return as_arithmetic(value)
        case "int" | "floor" | "ceil", [Term(ratio=(Term(type=Symbolic() as size) as term, Fraction() as factor))] if (
            name != "int" or constraints.always_at_least(size, 0)
        ):
            return _rounded(name, term, factor, constraints)
        case "int" | "round" | "floor" | "ceil", [value]:
            raise Problem(Code.INVALID_FORMULA, f"cannot round {describe(value)}", hint="divide sizes with //")
        case "sqrt" | "rsqrt", [value]:
            return operate(ast.Pow(), [value, 0.5 if name == "sqrt" else -0.5], constraints)
        case "abs", [value]:
            return call("max", [value, operate(ast.USub(), [value], constraints)], constraints)
        case "min" | "max", [_, _, *_]:
            return in_pairs(lambda left, right: _extreme(name, [left, right], constraints), arguments)
    return None


def as_float(value: Any) -> Any:
    """TorchScript does not take an int where it wants a float."""
    if number_kind(value) in (Number.FLOAT, None):
        return value
    if not isinstance(value, Term):
        return float(value)
    return compose(Number.FLOAT, write_operation(ast.Mult()), as_arithmetic(value), 1.0)


def as_arithmetic(value: Any) -> Any:
    """TorchScript does no arithmetic on bools."""
    if number_kind(value) is not Number.BOOL:
        return value
    return compose(Number.INT, ast.IfExp, value, 1, 0) if isinstance(value, Term) else int(value)


def _extreme(name: str, pair: list[Any], constraints: Constraints) -> Any:
    def write(*sides: ast.expr) -> ast.expr:
        return code.call(code.name(name), sides)

    if _are_sizes(types := type_of(pair)):
        return _size((constraints.minimum if name == "min" else constraints.maximum)(*types), write, *pair)
    return compose(Number.FLOAT, write, *map(as_float, pair))


def _size(size: int | Symbolic, write: Any, *operands: Any) -> Any:
    return size if isinstance(size, int) else compose(size, write, *operands)


def _are_sizes(types: list[Any]) -> bool:
    return all(type(size) in (int, Symbolic) for size in types)


def _require_divisor(divisor: Any, constraints: Constraints) -> None:
    if isinstance(divisor, Symbolic):
        nonzero = constraints.always_at_least(-divisor, 1) or constraints.at_least(divisor, 1)
    else:
        nonzero = divisor != 0
    if not nonzero:
        raise Problem(Code.INVALID_FORMULA, "divides by zero")
