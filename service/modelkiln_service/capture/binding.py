"""Asks the formula language for the type of one step, whose operands are given by name."""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from modelkiln_service.capture.optional_inputs import with_run_time_tests
from modelkiln_service.capture.program import Operand, Tensor
from modelkiln_service.formulas import UNDEFINED, Pieces, Variable, bind_formula, parse_formula
from modelkiln_service.formulas.binding import Formula, bind_value
from modelkiln_service.formulas.scope import FlatScope
from modelkiln_service.formulas.terms import type_of
from modelkiln_service.limits import Limits
from modelkiln_service.registry import Registry
from modelkiln_service.shapes import Constraints, DType, Symbolic, TensorType
from modelkiln_service.shapes.checker import Checker


@dataclass(slots=True)
class Binder:
    constraints: Constraints
    dtype: DType
    limits: Limits
    registry: Registry | None = None
    _known: dict[Hashable, Any] = field(default_factory=dict)

    def tensor(self, expr: ast.expr, operands: Mapping[str, Operand]) -> TensorType | Pieces | None:
        result: TensorType | Pieces | None = self._type(bind_formula, expr, operands)
        return result

    def number(self, expr: ast.expr, operands: Mapping[str, Operand]) -> Any:
        """A plain number, a size, or the kind of a number that is neither."""
        return self._type(bind_value, expr, operands)

    def _type(self, bind: Callable[..., Any], expr: ast.expr, operands: Mapping[str, Operand]) -> Any:
        """Memoised, since each copy of a layer has the same steps. What a step needs of sizes is imposed only once."""
        scope = _Operands(operands)
        if (key := (bind, scope.memo_key(expr, {}))) not in self._known:
            parsed = parse_formula(ast.unparse(with_run_time_tests(expr)), self.limits)
            bound = bind(parsed, scope, Checker(self.constraints, self.dtype))
            self._known[key] = bound.type if isinstance(bound, Formula) else type_of(bound)
        return self._known[key]


@dataclass(slots=True)
class _Operands(FlatScope):
    operands: Mapping[str, Operand]

    def memo_key(self, node: Any, seen: dict[str, int]) -> Hashable:
        """Equal for trees that differ only in the names of their operands, and not in their types."""
        if isinstance(node, ast.Name):
            operand = self.operands.get(node.id)
            if operand is None:
                return node.id
            return seen.setdefault(node.id, len(seen)), operand.type if isinstance(operand, Tensor) else operand.size
        if isinstance(node, ast.AST):
            return type(node), *[self.memo_key(getattr(node, name, None), seen) for name in node._fields]
        return tuple([self.memo_key(item, seen) for item in node]) if isinstance(node, list) else (repr(node),)

    def lookup(self, name: str, port: str | None = None) -> object:
        operand = None if port else self.operands.get(name)
        if isinstance(operand, Tensor):
            return Variable(name, operand.type)
        return Variable(name, operand.size) if operand and operand.size else UNDEFINED

    def carrier(self, size: Symbolic) -> Variable:
        return Variable(str(size), TensorType((size,), DType.BOOL))

    def names(self) -> Iterable[str]:
        return ()
