"""Takes out of a step what changes nothing, such as the `+ 0` that an empty cache leaves."""

from __future__ import annotations

import ast

from modelkiln_service.capture.program import literal, rewritten
from modelkiln_service.formulas.evaluator import OPERATORS

_NEUTRAL = {ast.Add: 0, ast.Sub: 0, ast.Mult: 1, ast.Div: 1, ast.FloorDiv: 1, ast.Pow: 1}


def unchanged_operand(expr: ast.expr) -> str:
    """The operand that the result equals, provided that it has the operand's type."""
    match expr:
        case ast.Name(name):
            return name
        case ast.BinOp(ast.Name(name), op, ast.Constant(int() | float() as number)):
            is_float = isinstance(op, ast.FloorDiv) and not name.startswith("n")
            return name if _NEUTRAL.get(type(op)) == number and not is_float else ""
        case ast.BinOp(ast.Constant(int() | float() as number), ast.Add() | ast.Mult() as op, ast.Name(name)):
            return name if _NEUTRAL[type(op)] == number else ""
        case ast.Subscript(ast.Name(name), index):
            return name if all(map(_takes_all, index.elts if isinstance(index, ast.Tuple) else [index])) else ""
    return ""


def tidied(expr: ast.expr) -> ast.expr:
    """Simplifies a formula: `0:` becomes `:`, and arithmetic on two integers is folded."""

    def change(node: ast.expr) -> ast.expr | None:
        match node:
            case ast.Subscript(whole, ast.Slice(None | ast.Constant(0), None, None)):
                return ast.Subscript(whole, ast.Constant(Ellipsis))  # `x[:]` would list the copies of a repeat.
            case ast.Slice(ast.Constant(0), upper, step):
                return ast.Slice(None, upper and tidied(upper), step)
            case ast.Call(
                ast.Name("ceil" | "floor") as function,
                [
                    ast.BinOp(
                        ast.BinOp(_, ast.Div()) as quotient, ast.Add() | ast.Sub() as op, ast.Constant(int()) as whole
                    )
                ],
            ):
                return ast.BinOp(ast.Call(function, [tidied(quotient)], []), op, whole)  # Only so is it a size.
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.FloorDiv() | ast.Mod() as op, right):
                match left := tidied(left), (right := tidied(right)):
                    case ast.Constant(int(one)), ast.Constant(int(other)) if other:
                        return literal(OPERATORS[type(op)](one, other))
                return ast.BinOp(left, op, right)
        return None

    result: ast.expr = rewritten(expr, change)
    return result


def _takes_all(index: ast.expr) -> bool:
    match index:
        case ast.Slice(None, None, None):
            return True
    return isinstance(index, ast.Constant) and index.value is Ellipsis
