"""Binds the folded text of a formula again, for a check that needs the type of each of its parts."""

import ast
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from modelkiln_service.formulas.binding import Binder
from modelkiln_service.formulas.scope import UNDEFINED, FlatScope, Variable
from modelkiln_service.limits import Limits
from modelkiln_service.shapes import Symbolic
from modelkiln_service.shapes.checker import Checker

_NO_LIMITS = Limits(max_value_items=sys.maxsize, max_formula_chars=sys.maxsize)
"""The formula met the server's when it was first bound."""


def bind_subexpressions(tree: ast.expr, operands: Mapping[str, Any], checker: Checker) -> dict[ast.AST, Any]:
    """What each part gives: plain data, or a Term. An operand is a `Variable`'s type, or a fixed size."""
    recorder = _Recorder(_OperandScope(operands), checker)
    recorder.visit(tree)
    return recorder.bound


@dataclass
class _OperandScope(FlatScope):
    operands: Mapping[str, Any]

    def lookup(self, name: str, port: str | None = None) -> object:
        found = self.operands.get(name, UNDEFINED)
        return found if found is UNDEFINED or isinstance(found, int) else Variable(name, found)

    def carrier(self, size: Symbolic) -> None:
        return None

    def names(self) -> Iterable[str]:
        return self.operands


class _Recorder(Binder):
    def __init__(self, scope: _OperandScope, checker: Checker) -> None:
        super().__init__(scope, checker, _NO_LIMITS)
        self.bound: dict[ast.AST, Any] = {}

    def visit(self, node: ast.AST) -> Any:
        self.bound[node] = result = super().visit(node)
        return result
