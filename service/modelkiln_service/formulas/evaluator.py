"""The evaluator of constant expressions, with a bound on its cost.

Whatever could grow is measured before it is made: integers stay within 64 bits, and lists and strings draw on a budget.
"""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

from modelkiln_service.diagnostics import Code, Problem, suggest
from modelkiln_service.formulas.grammar import quote
from modelkiln_service.formulas.terms import describe
from modelkiln_service.limits import Limits
from modelkiln_service.shapes import Symbolic, maximum, minimum

OPERATORS: Mapping[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: lambda value: not value if isinstance(value, bool) else ~value,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}


def _extreme(of_numbers: Callable[..., Any], of_sizes: Callable[..., Any]) -> Callable[..., Any]:
    def pick(*values: Any) -> Any:
        items = values[0] if len(values) == 1 else values
        return reduce(of_sizes, items) if any(isinstance(item, Symbolic) for item in items) else of_numbers(items)

    return pick


NUMBER_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    "len": len,
    "min": _extreme(min, minimum),
    "max": _extreme(max, maximum),
    "sum": partial(sum, start=0),
    "abs": abs,
    "int": int,
    "float": float,
    "bool": bool,
    "round": lambda number, digits=None: round(number, digits and max(digits, -400)),
    "rsqrt": lambda number: 1 / math.sqrt(number),
    **{name: getattr(math, name) for name in ("sqrt", "exp", "expm1", "log", "log1p", "log2", "log10")},
    **{name: getattr(math, name) for name in ("sin", "cos", "tan", "tanh", "floor", "ceil")},
}

_INTEGERS = range(-(2**63), 2**63)


class Evaluator(ast.NodeVisitor):
    """An interpreter over plain data. A subclass for other kinds of value overrides `operate`, `call` and `index`."""

    def __init__(self, lookup: Callable[[str], object], limits: Limits) -> None:
        self.lookup = lookup
        self.limits = limits
        self.items_left = limits.max_value_items

    def visit_Constant(self, node: ast.Constant) -> Any:
        return self.bounded(node.value)

    def visit_Name(self, node: ast.Name) -> Any:
        return self.bounded(self.lookup(node.id))

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        raise Problem(Code.INVALID_FORMULA, f"has {quote(node)}, and only a formula's nodes have ports")

    def visit_List(self, node: ast.List | ast.Tuple) -> Any:
        return self.bounded([self.visit(item) for item in node.elts])

    visit_Tuple = visit_List

    def visit_Dict(self, node: ast.Dict) -> Any:
        items = {self.visit(key): self.visit(value) for key, value in zip(node.keys, node.values, strict=True) if key}
        if len(items) < len(node.keys) or not is_plain_data(self.bounded(items)):
            raise Problem(Code.INVALID_FORMULA, f"has {quote(node)}, and a dict has each key once, with a fixed value")
        return items

    def visit_Slice(self, node: ast.Slice) -> Any:
        return slice(*(part and self.visit(part) for part in (node.lower, node.upper, node.step)))

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        left, right = self.visit(node.left), self.visit(node.right)
        with blaming(node):
            return self.operate(node.op, left, right)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        operand = self.visit(node.operand)
        with blaming(node):
            return self.operate(node.op, operand)

    def visit_Compare(self, node: ast.Compare) -> Any:
        sides = [self.visit(side) for side in (node.left, *node.comparators)]
        with blaming(node):
            return self.conjoin([self.operate(op, *sides[n : n + 2]) for n, op in enumerate(node.ops)])

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        for operand in node.values[:-1]:
            if truth(value := self.visit(operand)) == isinstance(node.op, ast.Or):
                return value
        return self.visit(node.values[-1])

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        return self.visit(node.body if truth(self.visit(node.test)) else node.orelse)

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        # Only the item is charged, or a repeat that takes one from a list for each copy would cost its count squared.
        value = self.lookup(node.value.id) if isinstance(node.value, ast.Name) else self.visit(node.value)
        return self.subscript(value, node)

    def subscript(self, value: Any, node: ast.Subscript) -> Any:
        keys = self.keys_of(node)
        with blaming(node):
            return self.index(value, keys)

    def keys_of(self, node: ast.Subscript) -> list[Any]:
        return [self.visit(key) for key in (node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice])]

    def visit_Call(self, node: ast.Call) -> Any:
        assert isinstance(node.func, ast.Name)
        arguments = [self.visit(argument) for argument in node.args]
        keywords = {str(keyword.arg): self.visit(keyword.value) for keyword in node.keywords}
        with blaming(node):
            return self.call(node.func.id, arguments, keywords)

    def conjoin(self, comparisons: list[Any]) -> Any:
        return all(comparisons)

    def operate(self, op: ast.AST, *operands: Any) -> Any:
        match op, operands:
            case ast.Not(), (value,):
                return not truth(value)
            case ast.Is() | ast.IsNot(), (left, right) if left is not None and right is not None:
                raise Problem(Code.INVALID_FORMULA, "uses `is` with something other than None", hint="use ==")
            case ast.Eq() | ast.NotEq() | ast.In() | ast.NotIn(), (left, right) if left != right:
                _require_fixed([left, right])
            case (ast.Mult(), (list() | str() as items, int(count)) | (int(count), list() | str() as items)):
                if len(items) * count > self.items_left:
                    raise self._too_many()
            case ast.Pow(), (int(base), int(exponent)) if abs(base) > 1 and exponent > 64:
                raise _too_large()
            case ast.Mod(), (str(), _):
                raise unfit(operands)
        if isinstance(op, ast.operator) and any(isinstance(operand, Symbolic) for operand in operands):
            _require_whole(operands)
        return self.bounded(_attempt(OPERATORS[type(op)], *operands))

    def call(self, name: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        if name not in NUMBER_FUNCTIONS:
            raise unknown_function(name, NUMBER_FUNCTIONS)
        if keywords:
            raise Problem(Code.INVALID_FORMULA, f"names an argument of {name}, which takes numbers by position")
        if name != "len":
            items = arguments[0] if len(arguments) == 1 and isinstance(arguments[0], list) else arguments
            self.spend(len(items))
            if name not in ("min", "max", "sum"):
                _require_fixed(items)
            elif any(isinstance(item, Symbolic) for item in items):
                _require_whole(items)
        return self.bounded(_attempt(NUMBER_FUNCTIONS[name], *arguments))

    def index(self, value: Any, keys: list[Any]) -> Any:
        try:
            return self.bounded(_attempt(operator.getitem, value, *keys))
        except LookupError:
            message = f"has no item {describe(keys[0])} among the {len(value)} of {describe(value)}"
            raise Problem(Code.INVALID_FORMULA, message) from None

    def bounded(self, value: Any) -> Any:
        """The value, once all that it holds is charged to the budget."""
        level = [value]
        for _ in range(self.limits.max_nesting + 1):
            if len(level) > _FEW and _are_plain_numbers(level):
                return value
            for item in level:
                if isinstance(item, complex):
                    raise Problem(Code.INVALID_FORMULA, "gives a complex number")
                if isinstance(item, int) and item not in _INTEGERS:
                    raise _too_large()
                if type(item) in (*_GROUPS, str):
                    self.spend(len(item))
            groups = (item.values() if isinstance(item, dict) else item for item in level if type(item) in _GROUPS)
            if not (level := [inner for group in groups for inner in group]):
                return value
        message = f"has a value that nests more than {self.limits.max_nesting} deep (max_nesting)"
        raise Problem(Code.LIMIT_EXCEEDED, message)

    def spend(self, items: int) -> None:
        self.items_left -= items
        if self.items_left < 0:
            raise self._too_many()

    def _too_many(self) -> Problem:
        message = f"makes a value of more than {self.limits.max_value_items} items (max_value_items)"
        return Problem(Code.LIMIT_EXCEEDED, message)


_GROUPS = (list, tuple, dict)
_SCALARS = (type(None), bool, int, float, str)
_FEW = 16


def is_plain_data(value: object) -> bool:
    """Whether it is what JSON can say: no tensor, size or dtype is within."""
    if isinstance(value, dict):
        return all(type(key) is str and is_plain_data(item) for key, item in value.items())
    return all(map(is_plain_data, value)) if isinstance(value, list) else type(value) in _SCALARS


def _are_plain_numbers(items: list[Any]) -> bool:
    """Checks a long list with no Python step for each item."""
    kinds = set(map(type, items))
    return kinds <= {float, bool} or (kinds <= {int, bool} and min(items) in _INTEGERS and max(items) in _INTEGERS)


@contextmanager
def blaming(node: ast.expr) -> Iterator[None]:
    """Says which part of an expression a problem is in."""
    try:
        yield
    except Problem as problem:
        problem.message += f", in {quote(node)}"
        problem.param, problem.subexpression = "", quote(node)
        raise


def truth(value: Any) -> bool:
    if not isinstance(value, list):
        _require_fixed(value)
    return bool(value)


def unknown_function(name: str, known: Mapping[str, object]) -> Problem:
    message = f"calls {name}, which is not a known function"
    return Problem(Code.UNKNOWN_NAME, message, suggest(name, known), actual=f"{name}()")


def _require_whole(operands: Sequence[Any]) -> None:
    if not all(isinstance(operand, int | Symbolic) for operand in operands):
        raise unfit(operands[:8])


def _require_fixed(value: Any) -> None:
    for item in value if isinstance(value, list) else ():
        _require_fixed(item)
    if isinstance(value, Symbolic):
        message = f"depends on {describe(value)}, which is not known until the model runs"
        raise Problem(Code.INVALID_FORMULA, message, hint="give that size as an integer")


def _attempt(function: Callable[..., Any], *operands: Any) -> Any:
    try:
        return function(*operands)
    except ZeroDivisionError:
        raise Problem(Code.INVALID_FORMULA, "divides by zero") from None
    except OverflowError:
        raise _too_large() from None
    except (TypeError, ValueError, AttributeError):
        raise unfit(operands) from None


def unfit(operands: Any) -> Problem:
    sizes = any(isinstance(operand, Symbolic) for operand in operands)
    hint = "a size that is not fixed takes only + - * // % min max, with integers" if sizes else ""
    return Problem(Code.INVALID_FORMULA, f"cannot work with {' and '.join(map(describe, operands))}", hint)


def _too_large() -> Problem:
    return Problem(Code.LIMIT_EXCEEDED, "makes a number that does not fit in 64 bits")
