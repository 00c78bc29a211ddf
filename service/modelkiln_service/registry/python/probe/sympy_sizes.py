"""From the sympy expressions that torch traces with to our sizes. Only a process that has torch imports this."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from fractions import Fraction
from functools import reduce
from typing import Any, NamedTuple

import sympy

from modelkiln_service.registry.python.probe_result import SizeConstraint
from modelkiln_service.shapes import Size, evaluate, maximum, minimum, product, symbol
from modelkiln_service.shapes.sizes import cancel

Names = Mapping[sympy.Symbol, str]

_LARGEST_DENOMINATOR = 1 << 20


class Inexpressible(Exception):
    """Our sizes cannot say this."""


class _Ratio(NamedTuple):
    """Sizes pass through fractions where a module scales them by a float, as `interpolate` does."""

    numerator: Size
    denominator: Size = 1

    def floor(self) -> Size:
        return self.numerator // self.denominator

    def over(self, other: _Ratio) -> _Ratio:
        return _Ratio(self.numerator * other.denominator, self.denominator * other.numerator)


def _sum(left: _Ratio, right: _Ratio) -> _Ratio:
    numerator = left.numerator * right.denominator + right.numerator * left.denominator
    return _Ratio(numerator, left.denominator * right.denominator)


def _whole(ratio: _Ratio) -> Size:
    if ratio.denominator != 1:
        raise Inexpressible
    return ratio.numerator


def _power(base: _Ratio, exponent: _Ratio) -> _Ratio:
    times = _whole(exponent)
    if not isinstance(times, int) or not 0 <= times <= 8:
        raise Inexpressible
    return _Ratio(product([base.numerator] * times), product([base.denominator] * times))


# By the names of sympy's and torch's classes.
_OF_ONE: Mapping[str, Callable[[_Ratio], _Ratio]] = {
    "floor FloorToInt TruncToInt": lambda value: _Ratio(value.floor()),
    "ceiling CeilToInt": lambda value: _Ratio(-(-value.numerator // value.denominator)),
    "ToFloat Identity": lambda value: value,
}
_OF_SEVERAL: Mapping[str, Callable[[_Ratio, _Ratio], _Ratio]] = {
    "Add": _sum,
    "Mul": lambda left, right: _Ratio(left.numerator * right.numerator, left.denominator * right.denominator),
    "Pow PowByNatural": _power,
    "FloorDiv CleanDiv": lambda left, right: _Ratio(left.over(right).floor()),
    "IntTrueDiv FloatTrueDiv": _Ratio.over,
    "Mod PythonMod": lambda left, right: _Ratio(_whole(left) % _whole(right)),
    "Min": lambda left, right: _Ratio(minimum(_whole(left), _whole(right))),
    "Max": lambda left, right: _Ratio(maximum(_whole(left), _whole(right))),
}


def to_size(expression: Any, names: Names) -> Size:
    return _to_ratio(sympy.sympify(expression), names).floor()


def _to_ratio(expression: Any, names: Names) -> _Ratio:
    if expression.is_Symbol and expression in names:
        return _Ratio(symbol(names[expression]))
    if expression.is_Rational:
        return _Ratio(int(expression.p), int(expression.q))
    # A float such as 1.5 is exact. One such as 0.1 rounds, and a size made with it follows no formula of ours.
    if expression.is_Float and (exact := Fraction(float(expression))).denominator <= _LARGEST_DENOMINATOR:
        return _Ratio(exact.numerator, exact.denominator)
    kind, operands = type(expression).__name__, (_to_ratio(argument, names) for argument in expression.args)
    for kinds, function in _OF_ONE.items():
        if kind in kinds.split():
            return function(*operands)
    for kinds, operator in _OF_SEVERAL.items():
        if kind in kinds.split():
            return reduce(operator, operands)
    raise Inexpressible


def to_demands(guard: Any, names: Names, values: Mapping[str, int]) -> Iterator[SizeConstraint]:
    """Demands that hold at `values` and imply the guard; none for a part that we cannot say."""
    if isinstance(guard, sympy.And | sympy.Or):
        for part in guard.args:
            if not is_false(part, names, values):
                yield from to_demands(part, names, values)
        return
    if not guard.is_Relational:
        return
    try:
        if guard.rel_op == "==" and guard.rhs == 0 and type(guard.lhs).__name__ in ("Mod", "PythonMod"):
            yield SizeConstraint("%", *cancel(*(to_size(argument, names) for argument in guard.lhs.args)))
            return
        left, right = (_whole(_to_ratio(side, names)) for side in guard.args)
    except Inexpressible:
        return
    is_above = guard.rel_op in (">", ">=") or (guard.rel_op == "!=" and evaluate(left - right, values) > 0)
    larger, smaller = (left, right) if is_above or guard.rel_op == "==" else (right, left)
    yield SizeConstraint("==" if guard.rel_op == "==" else ">=", larger, smaller + (guard.rel_op in ("<", ">", "!=")))


def constants(guards: Iterable[Any]) -> set[int]:
    return {abs(int(number)) for guard in guards for number in guard.atoms(sympy.Integer)}


def is_false(guard: Any, names: Names, values: Mapping[str, int]) -> bool:
    try:
        return guard.xreplace({each: sympy.Integer(values[name]) for each, name in names.items()}) is sympy.false
    except (ZeroDivisionError, AssertionError):
        return True
