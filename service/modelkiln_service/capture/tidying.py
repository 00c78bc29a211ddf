"""Takes out of a step what changes nothing, such as the `+ 0` that an empty cache leaves."""

from __future__ import annotations

import ast

from modelkiln_service.capture.program import rewritten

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
    """`x[0:, :]` as `x[:, :]`, which a formula never takes for the list `x[:]`."""

    def change(node: ast.expr) -> ast.expr | None:
        match node:
            case ast.Slice(ast.Constant(0), upper, step):
                return ast.Slice(None, upper, step)
        return None

    result: ast.expr = rewritten(expr, change)
    return result


def _takes_all(index: ast.expr) -> bool:
    match index:
        case ast.Slice(None, None, None):
            return True
    return isinstance(index, ast.Constant) and index.value is Ellipsis
