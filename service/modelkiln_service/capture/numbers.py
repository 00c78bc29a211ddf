"""The numbers of a trace. The shape rules say which are fixed, and those are folded into the steps that read them."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Iterator

from modelkiln_service.capture.program import Call, Number, Operand, Tensor, literal, renamed
from modelkiln_service.capture.requirements import Requirements
from modelkiln_service.capture.tidying import tidied, unchanged_operand
from modelkiln_service.diagnostics import Code, Origin, Problem
from modelkiln_service.formulas.terms import Number as NumberKind
from modelkiln_service.shapes import Symbolic

_MOST_OPERATIONS_IN_A_NUMBER = 200


class Numbers:
    def __init__(self, requirements: Requirements, order: Iterator[int]) -> None:
        self.requirements, self.binder, self._order = requirements, requirements.binder, order
        self._fixed: set[Number] = set()
        """Those that are pinned, though the constraints cannot fold them."""

    def folded(
        self, expr: ast.expr, find: Callable[[str], Operand | float | None], operands: dict[str, Operand]
    ) -> ast.expr:
        """Constant folding: fixed numbers become literals, and other non-sizes are inlined. It fills `operands`."""

        def fold(name: str) -> ast.expr | None:
            match value := find(name):
                case Number() if value in self._fixed:
                    return literal(value.traced)
                case int() | float():
                    return literal(value)
                case Number(size=None):
                    operands.update(value.operands)
                    return value.expr
                case Number(size=Symbolic() as size) if isinstance(
                    fixed := self.binder.constraints.simplify(size), int
                ):
                    return literal(fixed)
                case Number() | Tensor():
                    operands[name] = value
            return None

        return tidied(renamed(expr, fold))

    def evaluated(
        self, expr: ast.expr, operands: dict[str, Operand], traced: float, call: Call, origin: Origin
    ) -> Operand | float:
        if isinstance(expr, ast.BinOp) and isinstance(expr.op, ast.FloorDiv | ast.Mod):
            expr = ast.BinOp(expr.left, expr.op, self._divisor(expr.right, operands, origin))
        same = operands.get(unchanged_operand(expr))
        if isinstance(same, Number) and type(same.traced) is type(traced):
            return same
        weight = 1 + sum(
            each.weight for node in ast.walk(expr) if isinstance(each := operands.get(getattr(node, "id", "")), Number)
        )
        try:
            result = self.binder.number(expr, operands)
        except Problem:
            result = None
        result = self.binder.constraints.simplify(result) if isinstance(result, Symbolic) else result
        if isinstance(result, Symbolic) and not math.isfinite(traced):
            raise Problem(Code.NOT_CAPTURABLE, f"has the size {result}, which is recorded as {traced}")
        if (
            isinstance(result, Symbolic | NumberKind)
            and max(weight, sum(1 for _ in ast.walk(expr)) // 4) <= _MOST_OPERATIONS_IN_A_NUMBER
        ):
            return Number(
                expr,
                operands,
                result if isinstance(result, Symbolic) else None,
                traced,
                call,
                next(self._order),
                weight,
            )
        if not isinstance(result, int | float):
            for operand in operands.values():
                self.requirements.pin(operand, origin)
        return traced

    def _divisor(self, expr: ast.expr, operands: dict[str, Operand], origin: Origin) -> ast.expr:
        """One that is the least of several sizes, as a window that shrinks to fit, is pinned: no solver follows it."""
        match operands.get(getattr(expr, "id", "")):
            case Number(ast.Call(ast.Name("min")), sizes) as number if number.size and len(sizes) > 1:
                for each in sizes.values():
                    if isinstance(each, Number) and each.size:
                        self.requirements.compare(each.size, ">=", int(number.traced), origin)
                self.requirements.pin(number, origin)
                self._fixed.add(number)
                return literal(number.traced)
        return expr
