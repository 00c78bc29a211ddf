"""Conversion of the sympy expressions and guards in a torch trace to our sizes and constraints."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from fractions import Fraction
from functools import reduce
from typing import Any, NamedTuple

import sympy

from modelkiln_service.registry.python.probe_result import SizeConstraint
from modelkiln_service.shapes import Size, evaluate, maximum, minimum, product
from modelkiln_service.shapes.sizes import cancel

Symbols = Mapping[sympy.Symbol, Size]
"""The size that each of torch's symbols stands for."""

_LARGEST_DENOMINATOR = 1 << 20


class Inexpressible(Exception):
    """The expression has no equivalent among our sizes."""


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
_UNARY: Mapping[str, Callable[[_Ratio], _Ratio]] = {
    **dict.fromkeys(("floor", "FloorToInt", "TruncToInt"), lambda value: _Ratio(value.floor())),
    **dict.fromkeys(("ceiling", "CeilToInt"), lambda value: _Ratio(-(-value.numerator // value.denominator))),
    **dict.fromkeys(("ToFloat", "Identity"), lambda value: value),
}
_VARIADIC: Mapping[str, Callable[[_Ratio, _Ratio], _Ratio]] = {
    "Add": _sum,
    "Mul": lambda left, right: _Ratio(left.numerator * right.numerator, left.denominator * right.denominator),
    **dict.fromkeys(("Pow", "PowByNatural"), _power),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), lambda left, right: _Ratio(left.over(right).floor())),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), _Ratio.over),
    **dict.fromkeys(("Mod", "PythonMod"), lambda left, right: _Ratio(_whole(left) % _whole(right))),
    "Min": lambda left, right: _Ratio(minimum(_whole(left), _whole(right))),
    "Max": lambda left, right: _Ratio(maximum(_whole(left), _whole(right))),
}


def to_size(expression: Any, symbols: Symbols) -> Size:
    return _to_ratio(sympy.sympify(expression), symbols).floor()


def _to_ratio(expression: Any, symbols: Symbols) -> _Ratio:
    if expression.is_Symbol and expression in symbols:
        return _Ratio(symbols[expression])
    if expression.is_Rational:
        return _Ratio(int(expression.p), int(expression.q))
    # A float such as 1.5 is exact. One such as 0.1 rounds, and a size made with it follows no formula of ours.
    if expression.is_Float and (exact := Fraction(float(expression))).denominator <= _LARGEST_DENOMINATOR:
        return _Ratio(exact.numerator, exact.denominator)
    kind, operands = type(expression).__name__, (_to_ratio(argument, symbols) for argument in expression.args)
    if kind in _UNARY:
        return _UNARY[kind](*operands)
    if kind in _VARIADIC:
        return reduce(_VARIADIC[kind], operands)
    raise Inexpressible


def to_constraints(guard: Any, symbols: Symbols, values: Mapping[str, int]) -> Iterator[SizeConstraint]:
    """Constraints that hold at `values` and imply the guard. An inexpressible part gives none."""
    if isinstance(guard, sympy.And | sympy.Or):
        for part in guard.args:
            if not is_false(part, symbols, values):
                yield from to_constraints(part, symbols, values)
        return
    if not guard.is_Relational:
        return
    try:
        if guard.rel_op == "==" and guard.rhs == 0 and type(guard.lhs).__name__ in ("Mod", "PythonMod"):
            yield SizeConstraint("%", *cancel(*(to_size(argument, symbols) for argument in guard.lhs.args)))
            return
        left, right = (_whole(_to_ratio(side, symbols)) for side in guard.args)
    except Inexpressible:
        return
    is_above = guard.rel_op in (">", ">=") or (guard.rel_op == "!=" and evaluate(left - right, values) > 0)
    larger, smaller = (left, right) if is_above or guard.rel_op == "==" else (right, left)
    yield SizeConstraint("==" if guard.rel_op == "==" else ">=", larger, smaller + (guard.rel_op in ("<", ">", "!=")))


def constants(guards: Iterable[Any]) -> set[int]:
    return {abs(int(number)) for guard in guards for number in guard.atoms(sympy.Integer)}


def substituted(expression: Any, symbols: Symbols, values: Mapping[str, int]) -> Any:
    numbers = {each: sympy.Integer(evaluate(size, values)) for each, size in symbols.items()}
    return sympy.sympify(expression).xreplace(numbers)


def is_false(guard: Any, symbols: Symbols, values: Mapping[str, int]) -> bool:
    try:
        return substituted(guard, symbols, values) is sympy.false
    except (ZeroDivisionError, AssertionError):
        return True
