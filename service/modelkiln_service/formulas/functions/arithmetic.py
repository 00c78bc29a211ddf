"""Element-wise functions of two or more operands, and the operators that stand for them."""

import ast
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from modelkiln_service import code
from modelkiln_service.formulas.functions import checks
from modelkiln_service.formulas.functions.declaration import Api, CallSite, Family
from modelkiln_service.formulas.functions.kinds import Operand, Real, Tensor, Text
from modelkiln_service.formulas.numbers import as_arithmetic, write_operation
from modelkiln_service.formulas.terms import DEVICE, MODEL_DTYPE, Gap, Number, code_of, number_kind
from modelkiln_service.shapes import DType, TensorType
from modelkiln_service.shapes.checks import floating_result

FAMILY = Family("Arithmetic, comparisons and logic")


def _unchanged(dtype: DType) -> DType:
    return dtype


def _truth(dtype: DType) -> DType:
    return DType.BOOL


def _bits(dtype: DType) -> DType:
    if dtype.is_floating:
        raise checks.wrong_dtype("bools or integers", dtype)
    return dtype


class Operator(NamedTuple):
    syntax: type[ast.operator | ast.cmpop]
    result: Callable[[DType], DType]
    """From the dtype that the operands promote to."""
    reflects: bool = True
    """Whether TorchScript takes a number on its left."""
    gap: Gap | None = None


_NO_FLOOR_DERIVATIVE = Gap(
    "torch has no derivative for // of floats",
    "write floor(a / b), whose derivative is zero, or detach(...) the result",
)
BINARY: Mapping[str, Operator] = {
    "add": Operator(ast.Add, _unchanged),
    "sub": Operator(ast.Sub, _unchanged),
    "mul": Operator(ast.Mult, _unchanged),
    "true_divide": Operator(ast.Div, floating_result),
    "floor_divide": Operator(ast.FloorDiv, checks.numeric, reflects=False, gap=_NO_FLOOR_DERIVATIVE),
    "remainder": Operator(ast.Mod, checks.numeric, reflects=False),
    "pow": Operator(ast.Pow, checks.numeric),
    "bitwise_and": Operator(ast.BitAnd, _bits, reflects=False),
    "bitwise_or": Operator(ast.BitOr, _bits, reflects=False),
    "bitwise_xor": Operator(ast.BitXor, _bits, reflects=False),
    "eq": Operator(ast.Eq, _truth),
    "ne": Operator(ast.NotEq, _truth),
    "lt": Operator(ast.Lt, _truth),
    "le": Operator(ast.LtE, _truth),
    "gt": Operator(ast.Gt, _truth),
    "ge": Operator(ast.GtE, _truth),
}

OF_TWO_TENSORS: Mapping[str, Callable[[DType], DType]] = {
    "maximum": _unchanged,
    "minimum": _unchanged,
    "atan2": floating_result,
    "xlogy": floating_result,
    "logical_and": _truth,
    "logical_or": _truth,
    "logical_xor": _truth,
}


def new_scalar(call: CallSite, number: Any, dtype: DType) -> ast.expr:
    written = code.name(MODEL_DTYPE) if call.follows_model else dtype
    return code.expr("torch.full([], n, dtype=t, device=d)", n=code_of(number), t=written, d=code.name(DEVICE))


@FAMILY.declare(Api.TORCH, *(name for name in BINARY if name != "pow"))
def binary(call: CallSite, input: Operand, other: Operand) -> TensorType:
    return _operate(call, BINARY[call.name], input, other)


@FAMILY.declare(Api.TORCH, "pow")
def power(call: CallSite, input: Operand, exponent: Operand) -> TensorType:
    result = _operate(call, BINARY["pow"], input, exponent)
    if result.dtype.is_integer and isinstance(exponent, int) and exponent < 0:
        raise checks.wrong_dtype("a floating-point tensor for a negative power", result.dtype)
    checks.fits(exponent, result.dtype)
    return result


def _operate(call: CallSite, operator: Operator, left: Operand, right: Operand) -> TensorType:
    if not isinstance(left, TensorType) and not isinstance(right, TensorType):
        raise checks.invalid(f"wants a tensor among the arguments of {call.name}", hint="use operators on numbers")
    common = checks.promoted(left, right)
    dtype = operator.result(common)
    if operator.syntax is ast.Sub:
        for side in (left, right):
            checks.numeric(checks.promoted(side))
    if operator.syntax in (ast.FloorDiv, ast.Mod) and dtype.is_integer:
        checks.numeric(checks.promoted(right))
        if right == 0:
            raise checks.invalid("divides by zero")
    values = list(call.values.values())[:2]
    sides = [code_of(as_arithmetic(value)) for value in values]
    for position, value in enumerate(values):
        kind = number_kind(value)
        if (kind is Number.BOOL and common is DType.BOOL) or (kind and position == 0 and not operator.reflects):
            checks.fits(value, common)
            sides[position] = new_scalar(call, as_arithmetic(value), common)
    if operator.gap:
        call.lacks_derivative(operator.gap, *call.values)
    call.write("operation", operation=write_operation(operator.syntax())(*sides))
    return TensorType(checks.broadcast(call, left, right), dtype)


@FAMILY.declare(Api.TORCH, "add", "sub")
def scaled(call: CallSite, input: Tensor, other: Tensor, *, alpha: Real = 1) -> TensorType:
    dtype = checks.promoted(input, other)
    for side in (input, other):
        checks.numeric(side.dtype)
    if number_kind(alpha) is Number.FLOAT and not dtype.is_floating:
        raise checks.wrong_dtype("floating-point tensors for such an alpha", dtype)
    checks.fits(alpha, dtype)
    return TensorType(checks.broadcast(call, input, other), dtype)


@FAMILY.declare(Api.TORCH)
def div(call: CallSite, input: Operand, other: Operand, *, rounding_mode: Text | None = None) -> TensorType:
    if rounding_mode is None:
        return _operate(call, BINARY["true_divide"], input, other)
    checks.one_of(rounding_mode, "rounding_mode", ["floor", "trunc"])
    # Unlike `//`, torch's div has a derivative.
    result = _operate(call, BINARY["floor_divide"]._replace(gap=None), input, other)
    numerator, denominator = (as_arithmetic(call.values[name]) for name in ("input", "other"))
    if not isinstance(input, TensorType):
        call.pass_on(input=new_scalar(call, numerator, result.dtype))
    call.write("torch.div(input, other, rounding_mode=rounding_mode)", other=code_of(denominator))
    return result


@FAMILY.declare(Api.TORCH, *OF_TWO_TENSORS)
def of_two_tensors(call: CallSite, input: Tensor, other: Tensor) -> TensorType:
    return TensorType(checks.broadcast(call, input, other), OF_TWO_TENSORS[call.name](checks.promoted(input, other)))


@FAMILY.declare(Api.TORCH)
def neg(call: CallSite, input: Tensor) -> TensorType:
    call.write("-input")
    return input.with_dtype(checks.numeric(input.dtype))


@FAMILY.declare(Api.TORCH)
def bitwise_not(call: CallSite, input: Tensor) -> TensorType:
    call.write("~input")
    return input.with_dtype(_bits(input.dtype))


@FAMILY.declare(Api.TORCH)
def where(call: CallSite, condition: Tensor, input: Operand, other: Operand) -> TensorType:
    checks.has_dtype(condition, "the condition", DType.BOOL)
    dtype = checks.promoted(input, other)
    for name, side in (("input", input), ("other", other)):
        checks.fits(side, dtype)
        if kind := number_kind(side):
            value = as_arithmetic(call.values[name])
            call.pass_on(**{name: new_scalar(call, value, dtype) if kind is Number.BOOL else code_of(value)})
    return TensorType(checks.broadcast(call, condition, input, other), dtype)


@FAMILY.declare(Api.TORCH, "clamp", "clip")
def clamp(call: CallSite, input: Tensor, min: Real | None = None, max: Real | None = None) -> TensorType:
    bounds = [bound for bound in (min, max) if bound is not None]
    if not bounds:
        raise checks.invalid(f"wants min or max for {call.name}")
    dtype = checks.promoted(input, *bounds)
    for bound in bounds:
        checks.fits(bound, dtype)
    return input.with_dtype(checks.numeric(dtype))


@FAMILY.declare(Api.TORCH, "clamp", "clip")
def clamp_to_tensors(call: CallSite, input: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> TensorType:
    dtype = checks.promoted(input, *(bound for bound in (min, max) if bound is not None))
    # Under TorchScript's optimiser, torch.clamp sends no gradient to its bounds.
    if min is None or max is None:
        call.write("input.clamp_max(max)" if min is None else "input.clamp_min(min)")
    elif checks.promoted(input, min) is dtype and checks.promoted(input.with_dtype(dtype), max) is dtype:
        call.write("input.clamp_min(min).clamp_max(max)")
    else:  # Two steps could promote, and so round, otherwise than one.
        call.write("input.to(dtype).clamp_min(min.to(dtype)).clamp_max(max.to(dtype))", dtype=dtype)
    return TensorType(checks.broadcast(call, input, min, max), checks.numeric(dtype))


@FAMILY.declare(Api.TORCH)
def clamp_min(call: CallSite, input: Tensor, min: Real) -> TensorType:
    return clamp(call, input, min=min)


@FAMILY.declare(Api.TORCH)
def clamp_max(call: CallSite, input: Tensor, max: Real) -> TensorType:
    return clamp(call, input, max=max)


@FAMILY.declare(Api.TORCH)
def fmod(call: CallSite, input: Tensor, other: Operand) -> TensorType:
    result = _operate(call, BINARY["remainder"], input, other)
    call.write("torch.fmod(input, other)", other=code_of(as_arithmetic(call.values["other"])))
    return result


@FAMILY.declare(Api.TORCH)
def lerp(call: CallSite, input: Tensor, end: Tensor, weight: Operand) -> TensorType:
    checks.has_dtype(end, "end", checks.floating(input).dtype)
    if isinstance(weight, TensorType):
        checks.has_dtype(weight, "weight", input.dtype)
    call.pass_on(weight=code_of(as_arithmetic(call.values["weight"])))
    return input.with_shape(checks.broadcast(call, input, end, weight))


@FAMILY.declare(Api.TORCH, "logaddexp", "hypot")
def of_two_floats(call: CallSite, input: Tensor, other: Tensor) -> TensorType:
    dtype = checks.promoted(checks.floating(input), checks.floating(other))
    return TensorType(checks.broadcast(call, input, other), dtype)
