"""Conditions on sizes, as torch.export records them in sympy: evaluating them, and finding counterexamples."""

from __future__ import annotations

import ast
import math
import operator
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial, reduce
from itertools import pairwise, product
from typing import Any, TypeAlias

import sympy
import torch

from modelkiln_service.backends.verification.sizes import Sizes
from modelkiln_service.diagnostics import Problem
from modelkiln_service.registry.python.probe.sympy_sizes import Inexpressible, to_size
from modelkiln_service.shapes import Constraints, Size, evaluate, symbol

Condition: TypeAlias = Any
"""A sympy boolean. Each of its symbols stands for an axis, and is named for that axis's size in the spec."""
Axes: TypeAlias = Mapping[sympy.Symbol, Size]
Operator: TypeAlias = Callable[..., Any]

# Each operator: how Python writes it, and sympy's names for it.
_OPERATORS: dict[Operator, tuple[str, str]] = {
    operator.add: ("{} + {}", "Add"),
    operator.mul: ("{} * {}", "Mul"),
    operator.pow: ("{} ** {}", "Pow PowByNatural FloatPow"),
    operator.floordiv: ("{} // {}", "FloorDiv CleanDiv"),
    operator.truediv: ("{} / {}", "IntTrueDiv FloatTrueDiv"),
    operator.mod: ("{} % {}", "Mod PythonMod"),
    operator.neg: ("-{}", ""),
    torch.sym_max: ("max({}, {})", "Max"),
    torch.sym_min: ("min({}, {})", "Min"),
    torch.sym_float: ("{}", "ToFloat"),
    math.trunc: ("int({})", "TruncToInt"),
    operator.eq: ("{} == {}", "Equality"),
    operator.ne: ("{} != {}", "Unequality"),
    operator.lt: ("{} < {}", "StrictLessThan"),
    operator.le: ("{} <= {}", "LessThan"),
    operator.gt: ("{} > {}", "StrictGreaterThan"),
    operator.ge: ("{} >= {}", "GreaterThan"),
    operator.and_: ("{} and {}", "And"),
    operator.or_: ("{} or {}", "Or"),
    torch.sym_not: ("not {}", "Not"),
}
_BY_NAME = {name: function for function, (_, names) in _OPERATORS.items() for name in names.split()}
_DERIVED: dict[str, Callable[..., Any]] = {
    "FloorToInt": lambda apply, x: apply(operator.floordiv, x, 1),
    "CeilToInt": lambda apply, x: apply(operator.neg, apply(operator.floordiv, apply(operator.neg, x), 1)),
    "OpaqueUnaryFn_sqrt": lambda apply, x: apply(operator.pow, x, 0.5),
}
# The cases in which `gap OP 0` holds. In each, `sign * gap` is at least the bound, or is zero if there is no bound.
_CASES: dict[str, list[tuple[int, int | None]]] = {
    "==": [(1, None)],
    "!=": [(1, 1), (-1, 1)],
    "<": [(-1, 1)],
    "<=": [(-1, 0)],
    ">": [(1, 1)],
    ">=": [(1, 0)],
}
_MOST_RELATIONS = 8
_SCANNED = (*range(1, 257), *(2**power for power in range(9, 32)))


class UnknownFunction(Exception):
    """A condition uses a function that cannot be computed here."""


def compute(expression: Any, values: Mapping[sympy.Symbol, Any], apply: Callable[..., Any] = operator.call) -> Any:
    """Folds the tree with `apply(operator, *operands)`, which may calculate, or build text or a graph."""
    if expression.is_Symbol:
        return values[expression]
    if expression.is_Number:
        return int(expression) if expression.is_Integer else float(expression)
    name, operands = type(expression).__name__, [compute(each, values, apply) for each in expression.args]
    if name in _DERIVED:
        return _DERIVED[name](apply, *operands)
    if name not in _BY_NAME:
        raise UnknownFunction(name)
    step = partial(apply, _BY_NAME[name])
    return step(*operands) if len(operands) == 1 else reduce(step, operands)


def python_text(condition: Condition) -> str:
    def write(function: Operator, *operands: object) -> str:
        return _OPERATORS[function][0].format(*(f"({operand})" for operand in operands))

    text = compute(condition, {each: each.name for each in condition.free_symbols}, write)
    return ast.unparse(ast.parse(text))


def holds(condition: Condition, axes: Axes, sizes: Sizes) -> bool:
    try:
        return bool(compute(condition, {each: evaluate(axes[each], sizes) for each in condition.free_symbols}))
    except ArithmeticError:
        return False


def where_false(condition: Condition, axes: Axes, constraints: Constraints) -> list[Constraints] | None:
    """The parts of the spec's sizes in which the condition is false: none, if it follows from the constraints.

    None means that the condition is beyond integer arithmetic, or too long to take case by case.
    """
    if len(condition.atoms(sympy.Rel)) > _MOST_RELATIONS:
        return None
    parts = []
    try:
        for case in sympy.Or.make_args(sympy.to_dnf(sympy.Not(condition))):
            for bounds in product(*(_cases(relation, axes) for relation in sympy.And.make_args(case))):
                part = constraints.copy()
                if all(part.equal(gap, 0) if bound is None else part.at_least(gap, bound) for gap, bound in bounds):
                    parts.append(part)
    except (Inexpressible, Problem, ZeroDivisionError):
        return None
    return parts


def _cases(relation: Any, axes: Axes) -> list[tuple[Size, int | None]]:
    """Floats round, so a relation that involves one is left to `scan`."""
    parts = [part for side in relation.args for part in sympy.preorder_traversal(side)]
    if not relation.is_Relational or not all(part.is_integer for part in parts):
        raise Inexpressible
    gap = to_size(relation.lhs, axes) - to_size(relation.rhs, axes)
    return [(gap * sign, bound) for sign, bound in _CASES[relation.rel_op]]


def scan(condition: Condition, axes: Axes, constraints: Constraints, typical: Sizes) -> Iterator[Sizes]:
    """For each symbol, the first size at which the condition is false, by a linear scan and then by bisection."""
    for name in constraints.domains:

        def fails(value: int, name: str = name) -> bool:
            return not holds(condition, axes, {**typical, name: value})

        for below, value in pairwise((0, *_SCANNED)):
            if fails(value):
                first = below + 1 + bisect_left(range(below + 1, value), True, key=fails)
                part = constraints.copy()
                if part.at_least(symbol(name), first):
                    with suppress(ValueError):
                        if not holds(condition, axes, sizes := part.example({**typical, name: first})):
                            yield sizes
                            break
