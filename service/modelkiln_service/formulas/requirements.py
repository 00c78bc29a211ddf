"""Reads one condition of a `require` into a tree over the model's symbols, with params and fixed sizes folded in."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any

from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.formulas.evaluator import OPERATORS, Evaluator, blaming, truth, unfit
from modelkiln_service.formulas.grammar import parse_formula, too_long
from modelkiln_service.limits import Limits
from modelkiln_service.shapes import Symbolic, conditions
from modelkiln_service.shapes.conditions import Operation, Tree, build, is_condition, negated

_FUNCTIONS: Mapping[str, Callable[[Tree], Tree]] = {
    "abs": lambda number: build(abs, number),
    "int": lambda number: build(math.trunc, number),
    "float": lambda number: build(operator.mul, number, 1.0),
    "floor": lambda number: build(operator.floordiv, number, 1),
    "ceil": lambda number: build(operator.neg, build(operator.floordiv, build(operator.neg, number), 1)),
    "sqrt": lambda number: build(operator.pow, number, 0.5),
}
_EXTREMES = {"min": min, "max": max}


def read_condition(text: str, lookup: Callable[[str], object], limits: Limits) -> Tree:
    """True or False if it does not depend on a symbol."""
    result = _ConditionReader(lookup, limits).visit(parse_formula(text, limits).tree)
    if not isinstance(result, bool) and not (isinstance(result, _Varying) and is_condition(result.tree)):
        raise Problem(Code.INVALID_FORMULA, "is neither true nor false", hint="compare it, as in T % 2 == 0")
    tree = _tree(result)
    # Folding can repeat a subtree. An expanded spec must be able to hold the result, too.
    if next(islice(conditions.walk(tree), limits.max_formula_chars, None), None) is not None:
        raise too_long(limits)
    parse_formula(str(tree), limits)
    return tree


class _Varying:
    """Tells a symbol from a string."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree

    def __repr__(self) -> str:
        return str(self.tree)


def _tree(value: Any) -> Tree:
    tree: Tree = value.tree if isinstance(value, _Varying) else value
    return tree


def _value(tree: Tree) -> Any:
    return _Varying(tree) if isinstance(tree, Operation | str) else tree


def _number(value: Any) -> Tree:
    is_number = not is_condition(value.tree) if isinstance(value, _Varying) else isinstance(value, int | float)
    if not is_number:
        raise unfit([value])
    return _tree(+value if isinstance(value, bool) else value)


def _condition(value: Any) -> Tree:
    if not isinstance(value, _Varying):
        return truth(value)
    return value.tree if is_condition(value.tree) else build(operator.ne, value.tree, 0)


def _varies(value: Any) -> bool:
    return any(map(_varies, value)) if isinstance(value, list) else isinstance(value, _Varying)


class _ConditionReader(Evaluator):
    def __init__(self, lookup: Callable[[str], object], limits: Limits) -> None:
        super().__init__(lambda name: self._adopt(lookup(name)), limits)

    def _adopt(self, value: object) -> Any:
        if isinstance(value, Symbolic):
            return _ConditionReader(_Varying, self.limits).visit(parse_formula(str(value), self.limits).tree)
        return [self._adopt(item) for item in value] if isinstance(value, list) else value

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        is_or, parts = isinstance(node.op, ast.Or), []
        for operand in node.values:
            value = self.visit(operand)
            if isinstance(value, _Varying) or truth(value) == is_or or operand is node.values[-1]:
                parts.append(value)
                if not isinstance(value, _Varying):
                    break
        function = operator.or_ if is_or else operator.and_
        return parts[0] if len(parts) == 1 else _value(build(function, *map(_condition, parts)))

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if not isinstance(test := self.visit(node.test), _Varying):
            return self.visit(node.body if truth(test) else node.orelse)
        with blaming(node):
            raise Problem(Code.INVALID_FORMULA, "chooses by a size that is not fixed", hint="use `and` and `or`")

    def conjoin(self, comparisons: list[Any]) -> Any:
        return _value(build(operator.and_, *map(_condition, comparisons)))

    def operate(self, op: ast.AST, *operands: Any) -> Any:
        if not _varies(list(operands)) or isinstance(op, ast.Is | ast.IsNot):
            return super().operate(op, *operands)
        if isinstance(op, ast.Not):
            return _value(negated(_condition(operands[0])))
        if isinstance(op, ast.UAdd):
            return operands[0]
        if isinstance(op, ast.In | ast.NotIn) and isinstance(operands[1], list):
            found = build(operator.or_, *(_tree(self.operate(ast.Eq(), operands[0], item)) for item in operands[1]))
            return _value(found if isinstance(op, ast.In) else negated(found))
        if OPERATORS[type(op)] not in conditions.TEMPLATES:
            raise unfit(operands)
        if isinstance(op, ast.Div | ast.FloorDiv | ast.Mod) and operands[1] == 0:
            raise Problem(Code.INVALID_FORMULA, "divides by zero")
        return _value(build(OPERATORS[type(op)], *map(_number, operands)))

    def call(self, name: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        if not _varies(arguments) or name == "len":
            return super().call(name, arguments, keywords)
        if name in _EXTREMES and 1 < len(arguments) <= self.limits.max_formula_depth and not keywords:
            return _value(conditions.joined(_EXTREMES[name], list(map(_number, arguments))))
        if name in _FUNCTIONS and len(arguments) == 1 and not keywords:
            return _value(_FUNCTIONS[name](_number(arguments[0])))
        hint = f"a size that is not fixed takes {', '.join([*_EXTREMES, *_FUNCTIONS])}"
        raise Problem(Code.INVALID_FORMULA, f"cannot call {name} with these arguments", hint)
