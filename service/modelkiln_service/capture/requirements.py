"""Turns what a trace assumed about sizes into the model's `require`. What always holds is left out."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from itertools import groupby

from modelkiln_service.capture.binding import Binder
from modelkiln_service.capture.program import Number, Operand, renamed
from modelkiln_service.diagnostics import Origin
from modelkiln_service.shapes import Size, Symbolic
from modelkiln_service.shapes.domains import Domain, narrow

_SIGNS: Mapping[type[ast.cmpop], str] = {
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
}


class Requirements:
    def __init__(self, binder: Binder) -> None:
        self.binder, self.constraints = binder, binder.constraints
        self.pinned: dict[str, Origin] = {}
        """The conditions that leave a symbol one value, each with the line that made it so."""
        self._domains: dict[str, Domain] = {}
        self._conditions: dict[str, None] = {}

    def assume(self, condition: ast.expr, operands: Mapping[str, Operand], origin: Origin) -> None:
        if self.binder.number(condition, operands) is True:
            return
        if isinstance(condition, ast.Compare) and len(condition.ops) == 1 and type(condition.ops[0]) in _SIGNS:
            left, right = (self.binder.number(side, operands) for side in (condition.left, *condition.comparators))
            left, right = (
                int(side) if isinstance(side, float) and side.is_integer() else side for side in (left, right)
            )
            if isinstance(left, int | Symbolic) and isinstance(right, int | Symbolic):
                self.compare(left, _SIGNS[type(condition.ops[0])], right, origin)
                return
        self._conditions.setdefault(ast.unparse(_in_symbols(condition, operands)))

    def compare(self, left: Size, sign: str, right: Size, origin: Origin) -> None:
        left, right = self.constraints.simplify(left), self.constraints.simplify(right)
        always = self.constraints.always_at_least
        if sign == "!=":
            sign = ">" if always(left, right) else "<" if always(right, left) else sign
        if sign == "!=":
            if not always(left, right + 1) and not always(right, left + 1):
                self._conditions.setdefault(f"{left} != {right}")
        elif sign == "==":
            if left != right and not (always(left, right) and always(right, left)):
                left, right = (right, left) if isinstance(left, int) else (left, right)
                self._add(f"{left} == {right}", left - right, origin, exactly=True)
                self.constraints.equal(left, right)
        else:
            larger, smaller = (left, right) if sign[0] == ">" else (right, left)
            margin = int(len(sign) == 1)
            if not always(larger, smaller + margin):
                text = (
                    f"{smaller} <= {larger - margin}" if isinstance(larger, int) else f"{larger} >= {smaller + margin}"
                )
                self._add(text, larger - smaller - margin, origin, exactly=False)
                self.constraints.at_least(larger, smaller + margin)

    def _add(self, text: str, gap: Size, origin: Origin, *, exactly: bool) -> None:
        """The conditions on one symbol are gathered, so that five halvings read as `H % 32 == 0`."""
        if isinstance(gap, Symbolic) and len(gap.symbols) == 1:
            (name,) = gap.symbols
            if (domain := narrow(self._domains.get(name, Domain()), gap, exactly=exactly)) and not domain.is_empty:
                self._domains[name] = domain
                if domain.low == domain.high:
                    self.pinned.setdefault(f"{name} == {domain.low}", origin)
                return
        self._conditions.setdefault(text)

    def conditions(self) -> list[str]:
        described = [text for name, domain in self._domains.items() for text in domain.describe(name)]
        return [*map(_without_tuples, described), *self._conditions]

    def pin(self, operand: Operand, origin: Origin) -> None:
        """Assumes that each size in a number stays as it was traced."""
        if isinstance(operand, Number) and operand.size:
            self.compare(operand.size, "==", int(operand.traced), origin)
        elif isinstance(operand, Number):
            for inner in operand.operands.values():
                self.pin(inner, origin)


def _without_tuples(condition: str) -> str:
    size, _, members = condition.partition(" in ")
    if not members:
        return condition
    runs = [
        [each for _, each in run] for _, run in groupby(enumerate(ast.literal_eval(members)), lambda it: it[1] - it[0])
    ]
    return " or ".join(f"{run[0]} <= {size} <= {run[-1]}" if run[1:] else f"{size} == {run[0]}" for run in runs)


def _in_symbols(expr: ast.expr, operands: Mapping[str, Operand]) -> ast.expr:
    def spelled(name: str) -> ast.expr | None:
        operand = operands.get(name)
        return ast.parse(str(operand.size), mode="eval").body if isinstance(operand, Number) else None

    return renamed(expr, spelled)
