"""A rewrite that keeps both branches of a formula's `a if T > 100 else b`, where torch.export would keep one.

Both are valid at every size and have one type, since validation demands that. So both can be computed.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

_PREFIX = "_modelkiln_"
_NUMBERS = (bool | torch.SymBool, int | torch.SymInt, float | torch.SymFloat)


def keep_both_branches(source: ast.Module) -> ast.Module:
    """The source with a call of `select` for each conditional expression in a `forward` that compares numbers."""
    functions = [node for node in ast.walk(source) if isinstance(node, ast.FunctionDef)]
    for function in (each for each in functions if each.name.startswith("forward")):
        _Rewriter().visit(function)
    helpers = [ast.alias(name, _PREFIX + name) for name in ("select", "specialise")]
    source.body.append(ast.ImportFrom(__name__, helpers, 0))
    return ast.fix_missing_locations(source)


def select(test: Any, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
    if not isinstance(test, torch.SymBool):
        return first() if test else second()
    if statically_known_true(test):
        return first()
    if statically_known_true(torch.sym_not(test)):
        return second()
    one, other = first(), second()
    bit = torch.sym_ite(test, 1, 0)
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return torch.where(torch.scalar_tensor(bit, dtype=torch.int64) == 1, one, other)
    truth, integer, real = (isinstance(one, kind) and isinstance(other, kind) for kind in _NUMBERS)
    if truth:
        return bit * _as_bit(one) + (1 - bit) * _as_bit(other) == 1
    if integer or (real and all(isinstance(side, torch.SymFloat) or math.isfinite(side) for side in (one, other))):
        return bit * one + (1 - bit) * other
    return one if test else other


def specialise(argument: Any) -> Any:
    """A flag such as `is_causal=T > 1` as the plain bool that torch wants. This keeps one branch only."""
    return bool(argument) if isinstance(argument, torch.SymBool) else argument


def _as_bit(truth: Any) -> Any:
    return torch.sym_ite(truth, 1, 0) if isinstance(truth, torch.SymBool) else int(truth)


class _Rewriter(ast.NodeTransformer):
    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        self.generic_visit(node)
        operators = (op for each in ast.walk(node.test) if isinstance(each, ast.Compare) for op in each.ops)
        if all(isinstance(op, ast.Is | ast.IsNot) for op in operators):
            return node
        return ast.copy_location(_selection(_without_logic(node.test), node.body, node.orelse), node)

    def visit_keyword(self, node: ast.keyword) -> ast.keyword:
        self.generic_visit(node)
        if isinstance(node.value, ast.Compare | ast.BoolOp):
            node.value = ast.Call(ast.Name(f"{_PREFIX}specialise", ast.Load()), [node.value], [])
        return node


def _without_logic(test: ast.expr) -> ast.expr:
    """`and`, `or` and `not` would each ask for a plain bool."""
    true, false = ast.Constant(True), ast.Constant(False)
    match test:
        case ast.BoolOp(ast.And(), values):
            return reduce(lambda left, right: _selection(left, right, false), map(_without_logic, values))
        case ast.BoolOp(ast.Or(), values):
            return reduce(lambda left, right: _selection(left, true, right), map(_without_logic, values))
        case ast.UnaryOp(ast.Not(), operand):
            return _selection(_without_logic(operand), false, true)
    return test


def _selection(test: ast.expr, *sides: ast.expr) -> ast.expr:
    thunks = [ast.Lambda(ast.arguments([], [], None, [], [], None, []), side) for side in sides]
    return ast.Call(ast.Name(f"{_PREFIX}select", ast.Load()), [test, *thunks], [])
