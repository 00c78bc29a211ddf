"""Checks of a formula function's arguments, and the `Checker` with which it calls a shared shape rule."""

import ast
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from modelkiln_service.diagnostics import Code, Problem, suggest
from modelkiln_service.formulas.functions.declaration import CallSite
from modelkiln_service.formulas.functions.kinds import NumberType
from modelkiln_service.formulas.terms import Number, number_kind, source_of, type_of
from modelkiln_service.shapes import DType, Shape, Size, TensorType, format_shape
from modelkiln_service.shapes.checker import Checker
from modelkiln_service.shapes.dtypes import RANGES
from modelkiln_service.shapes.rules import Conflict
from modelkiln_service.shapes.tensors import result_dtype

_NUMBER_DTYPES = {Number.BOOL: DType.BOOL, Number.INT: DType.INT64, Number.FLOAT: DType.FLOAT32}
_RANGES = RANGES | {DType.FLOAT32: (-3.4028234663852886e38, 3.4028234663852886e38)}


@dataclass(kw_only=True)
class _ArgumentChecker(Checker):
    """Checks the arguments of one call. They have no producers, so its errors are worded without."""

    rank_hint = "add axes with unsqueeze or unflatten, or remove them with flatten or squeeze"

    formula: Checker

    def count_macs(self, *factors: Size) -> None:
        self.formula.count_macs(*factors)

    def producer(self, port: str) -> str:
        return "the first tensor" if port == "0" else port

    def mismatch(self, port: str, wants: str, *, actual: object = None, **details: Any) -> Problem:
        if isinstance(actual, DType):
            return wrong_dtype(wants, actual)
        named = super().mismatch(port, wants, actual=actual, **details)
        message = f"wants {wants}, and has {named.actual}"
        return Problem(named.code, message, named.hint, expected=named.expected, actual=named.actual)

    @staticmethod
    def refuse(param: str, value: object, reason: str, hint: str = "") -> Problem:
        return invalid(f"has {param} {value!r}, {reason}", hint)


def ports(call: CallSite, given: TensorType | list[TensorType]) -> Checker:
    """The checker for a rule of `shapes.rules`, with these tensors on its ports."""
    inputs = {str(n): tensor for n, tensor in enumerate(given)} if isinstance(given, list) else {"input": given}
    outer = call.checker
    return _ArgumentChecker(
        constraints=outer.constraints, dtype=outer.dtype, inputs=inputs, warnings=outer.warnings, formula=outer
    )


def no_conflicts(call: CallSite, conflicts: Iterable[Conflict], code: Code = Code.INVALID_FORMULA) -> None:
    for param, reason, hint in conflicts:
        raise Problem(code, f"has {param} {type_of(call.values[param])!r}, {reason}", hint)


def invalid(message: str, hint: str = "") -> Problem:
    return Problem(Code.INVALID_FORMULA, message, hint)


def shape_error(message: str, hint: str = "") -> Problem:
    return Problem(Code.SHAPE_MISMATCH, message, hint)


def wrong_dtype(wanted: str, actual: DType, fix: DType | None = None) -> Problem:
    hint = f"convert it with to(..., {fix})" if fix else "convert it with to(...) or type_as(...)"
    return Problem(Code.DTYPE_MISMATCH, f"wants {wanted}, and has {actual}", hint, expected=wanted, actual=actual)


def promoted(*operands: TensorType | NumberType) -> DType:
    tensors = [operand for operand in operands if isinstance(operand, TensorType)]
    return result_dtype(tensors, [_NUMBER_DTYPES[kind] for kind in map(number_kind, operands) if kind])


def broadcast(call: CallSite, *operands: TensorType | NumberType | None) -> Shape:
    return call.checker.broadcast(*(operand.shape for operand in operands if isinstance(operand, TensorType)))


def floating(tensor: TensorType) -> TensorType:
    if not tensor.dtype.is_floating:
        raise wrong_dtype("a floating-point tensor", tensor.dtype)
    return tensor


def numeric(dtype: DType) -> DType:
    if dtype is DType.BOOL:
        raise wrong_dtype("numbers", dtype)
    return dtype


def has_dtype(tensor: TensorType, what: str, *dtypes: DType) -> None:
    if tensor.dtype not in dtypes:
        raise wrong_dtype(f"{' or '.join(dict.fromkeys(dtypes))} as {what}", tensor.dtype, dtypes[0])


def has_rank(tensor: TensorType, what: str, low: int, high: float = math.inf) -> None:
    if not low <= tensor.rank <= high:
        count = f"{low}" if low == high else f"{low} or more" if high == math.inf else f"{low} to {high}"
        raise shape_error(f"wants {what} with {count} {'axis' if high == 1 else 'axes'}, and has {tensor}")


def same_size(call: CallSite, left: Size, right: Size, what: str) -> None:
    if not call.constraints.equal(left, right):
        message = f"wants {what} to be equal, and has {left} and {right}"
        raise Problem(Code.SHAPE_MISMATCH, message, expected=str(left), actual=str(right))


def same_shape(call: CallSite, actual: Shape, wanted: Shape, what: str) -> None:
    if len(actual) != len(wanted) or not all(map(call.constraints.equal, actual, wanted)):
        raise shape_error(f"wants {what} of shape {format_shape(wanted)}, and has {format_shape(actual)}")


def broadcasts_to(call: CallSite, tensor: TensorType, shape: Shape, what: str) -> None:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    fits = (call.constraints.resolve(size) == 1 or call.constraints.equal(size, to) for size, to in pairs)
    if tensor.rank > len(shape) or not all(fits):
        raise shape_error(f"cannot broadcast {what} from {format_shape(tensor.shape)} to {format_shape(shape)}")


def at_least(call: CallSite, size: Size, floor: Size, what: str) -> None:
    if not call.constraints.at_least(size, floor):
        raise shape_error(f"wants {what} to be at least {floor}, and it is {size}")


def not_empty(call: CallSite, tensor: TensorType) -> None:
    if not all(map(call.constraints.not_empty, tensor.shape)):
        raise shape_error(f"wants a tensor that is not empty, and has {tensor}", "check the slices that lead to it")


def one_of(value: str, what: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise invalid(f"has the unknown {what} {value!r:.40}", suggest(value, choices))


def probability(call: CallSite, argument: str) -> None:
    """Checks that an argument is from 0 to 1, as is each constant branch of `0.1 if training else 0`."""
    pending = [source_of(call.values.get(argument, 0.0))]
    while pending:
        match pending.pop():
            case ast.IfExp(_, first, second):
                pending += [first, second]
            case ast.Constant() | ast.UnaryOp(operand=ast.Constant()) as fixed:
                if not 0 <= (value := ast.literal_eval(fixed)) <= 1:
                    raise invalid(f"has {argument} {value}, which is not from 0 to 1")
            case ast.BinOp(integer, ast.Mult(), ast.Constant(1.0)):
                pending.append(integer)
            case ast.Call(ast.Name("float"), [ast.Constant(text)]):
                raise invalid(f"has {argument} {text!s}, which is not from 0 to 1")


def fits(value: object, dtype: DType) -> None:
    """torch refuses to fill a tensor with a number that its dtype cannot hold."""
    if not isinstance(value, int | float) or dtype not in _RANGES or (dtype.is_floating and not math.isfinite(value)):
        return
    low, high = _RANGES[dtype]
    if not low <= value <= high:
        hint = "use inf or -inf, or a smaller number" if dtype.is_floating else ""
        raise Problem(Code.DTYPE_MISMATCH, f"has the value {value}, which {dtype} cannot hold", hint)


def axis_of(call: CallSite, tensor: TensorType, dim: int) -> int:
    """The index of an axis. Unlike `Checker.axis`, it refuses a tensor without axes."""
    has_rank(tensor, "a tensor", 1)
    return call.checker.axis(dim, tensor.rank)


def axes_of(call: CallSite, tensor: TensorType, dims: int | Iterable[int]) -> list[int]:
    axes = [call.checker.axis(dim, tensor.rank) for dim in ([dims] if isinstance(dims, int) else dims)]
    if len(set(axes)) < len(axes):
        raise invalid("names one axis twice")
    return axes


def resized(tensor: TensorType, axis: int, *sizes: Size) -> TensorType:
    """The tensor with these sizes in place of one axis."""
    return tensor.with_shape((*tensor.shape[:axis], *sizes, *tensor.shape[axis + 1 :]))
