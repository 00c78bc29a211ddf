"""Asks the formula language for the type of one step, whose operands are given by name."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from modelkiln_service.capture.optional_inputs import with_run_time_tests
from modelkiln_service.capture.program import Operand, Tensor
from modelkiln_service.formulas import UNDEFINED, ParsedFormula, Pieces, Variable, bind_formula, parse_formula
from modelkiln_service.formulas.binding import bind_value
from modelkiln_service.formulas.terms import type_of
from modelkiln_service.limits import Limits
from modelkiln_service.shapes import Constraints, DType, Symbolic, TensorType
from modelkiln_service.shapes.checker import Checker


@dataclass(slots=True)
class Binder:
    constraints: Constraints
    dtype: DType
    limits: Limits

    def tensor(self, expr: ast.expr, operands: Mapping[str, Operand]) -> TensorType | Pieces | None:
        return bind_formula(self._parsed(expr), _Operands(operands), Checker(self.constraints, self.dtype)).type

    def number(self, expr: ast.expr, operands: Mapping[str, Operand]) -> Any:
        """A plain number, a size, or the kind of a number that is neither."""
        return type_of(bind_value(self._parsed(expr), _Operands(operands), Checker(self.constraints, self.dtype)))

    def _parsed(self, expr: ast.expr) -> ParsedFormula:
        return parse_formula(ast.unparse(with_run_time_tests(expr)), self.limits)


@dataclass(slots=True)
class _Operands:
    """A `FormulaScope`."""

    operands: Mapping[str, Operand]

    def lookup(self, name: str, port: str | None = None) -> object:
        operand = None if port else self.operands.get(name)
        if isinstance(operand, Tensor):
            return Variable(name, operand.type)
        return Variable(name, operand.size) if operand and operand.size else UNDEFINED

    def copies(self, name: str, port: str | None = None) -> None:
        return None

    def pieces(self, name: str) -> Iterable[str]:
        return ()

    def siblings(self, name: str) -> str:
        return ""

    def anchor(self) -> None:
        return None

    def carrier(self, size: Symbolic) -> Variable:
        return Variable(str(size), TensorType((size,), DType.BOOL))

    def names(self) -> Iterable[str]:
        return ()
