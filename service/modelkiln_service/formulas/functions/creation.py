"""Functions that make a tensor: on the device of the formula's other tensors, and by default in the model's dtype."""

import math
from typing import Any

from modelkiln_service import code
from modelkiln_service.formulas.functions import checks
from modelkiln_service.formulas.functions.arithmetic import new_scalar
from modelkiln_service.formulas.functions.declaration import Api, CallSite, Family
from modelkiln_service.formulas.functions.kinds import (
    Data,
    Detached,
    Dtype,
    Length,
    Lengths,
    NumberType,
    Real,
    Scalar,
    SpreadTensors,
    Text,
)
from modelkiln_service.formulas.numbers import as_arithmetic
from modelkiln_service.formulas.terms import (
    DEVICE,
    MODEL_DTYPE,
    Pieces,
    code_of,
    describe,
    is_known,
    number_kind,
    require_possible,
    type_of,
)
from modelkiln_service.shapes import DType, Shape, Size, Symbolic, TensorType

FAMILY = Family("New tensors")


def new_tensor(call: CallSite, shape: list[Size] | Shape, dtype: DType | None, *numbers: NumberType) -> TensorType:
    """With no dtype given, the numbers that it is made from decide."""
    for size in shape:
        checks.at_least(call, size, 0, "a size")
    if dtype is None and numbers and not checks.promoted(*numbers).is_floating:
        dtype = checks.promoted(*numbers)
    call.follows_model = call.follows_model or dtype is None
    call.pass_on(dtype=code.name(MODEL_DTYPE) if call.follows_model else dtype, device=code.name(DEVICE))
    return TensorType(tuple(shape), dtype or call.checker.dtype)


def _fill_with(call: CallSite, result: TensorType, value: NumberType) -> TensorType:
    checks.fits(value, result.dtype)
    call.pass_on(fill_value=code_of(as_arithmetic(call.values["fill_value"])))
    return result


@FAMILY.declare(Api.TORCH, "zeros", "ones")
def constant(call: CallSite, size: Lengths, *, dtype: Dtype | None = None) -> TensorType:
    return new_tensor(call, size, dtype)


@FAMILY.declare(Api.TORCH, "rand", "randn")
def random(call: CallSite, size: Lengths, *, dtype: Dtype | None = None) -> TensorType:
    return checks.floating(new_tensor(call, size, dtype))


@FAMILY.declare(Api.TORCH)
def full(call: CallSite, size: Lengths, fill_value: Scalar, *, dtype: Dtype | None = None) -> TensorType:
    return _fill_with(call, new_tensor(call, size, dtype, fill_value), fill_value)


@FAMILY.declare(Api.TORCH, "zeros_like", "ones_like")
def constant_like(call: CallSite, input: Detached, *, dtype: Dtype | None = None) -> TensorType:
    return input.with_dtype(dtype or input.dtype)


@FAMILY.declare(Api.TORCH, "rand_like", "randn_like")
def random_like(call: CallSite, input: Detached, *, dtype: Dtype | None = None) -> TensorType:
    return checks.floating(input.with_dtype(dtype or input.dtype))


@FAMILY.declare(Api.TORCH)
def full_like(call: CallSite, input: Detached, fill_value: Scalar, *, dtype: Dtype | None = None) -> TensorType:
    return _fill_with(call, input.with_dtype(dtype or input.dtype), fill_value)


@FAMILY.declare(Api.METHOD, "new_zeros", "new_ones")
def constant_beside(call: CallSite, input: Detached, size: Lengths) -> TensorType:
    for length in size:
        checks.at_least(call, length, 0, "a size")
    return input.with_shape(size)


@FAMILY.declare(Api.METHOD)
def new_full(call: CallSite, input: Detached, size: Lengths, fill_value: Scalar) -> TensorType:
    return _fill_with(call, constant_beside(call, input, size), fill_value)


@FAMILY.declare(Api.TORCH, "arange")
def arange_to(call: CallSite, end: Real, *, dtype: Dtype | None = None) -> TensorType:
    return arange(call, 0, end, dtype=dtype)


@FAMILY.declare(Api.TORCH)
def arange(call: CallSite, start: Real, end: Real, step: Real = 1, *, dtype: Dtype | None = None) -> TensorType:
    result = new_tensor(call, [_count(call, start, end, step)], dtype, start, end, step)
    if not result.dtype.is_floating and step == 1 and call.constraints.always_at_least(result.shape[0], 1):
        call.counts_to = end if isinstance(end, int | Symbolic) else None
    if not result.dtype.is_floating and checks.promoted(start, end, step).is_floating:
        raise checks.wrong_dtype("a floating-point dtype for a range of floats", result.dtype)
    return result.with_dtype(checks.numeric(result.dtype))


def _count(call: CallSite, start: Any, end: Any, step: Any) -> Size:
    if not isinstance(step, int | float) or step == 0:
        raise checks.invalid(f"has a step of {describe(step)}", hint="a step is a fixed number other than 0")
    bounds = [int(n) if isinstance(n, float) and n.is_integer() else n for n in (start, end, step)]
    if all(isinstance(bound, int | Symbolic) for bound in bounds):
        start, end, step = bounds
        span: Size = end - start if step > 0 else start - end
        checks.at_least(call, span, 0, "the span of the range")
        return (span + abs(int(step)) - 1) // abs(int(step))
    if not all(isinstance(n, int | float) for n in bounds) or not 0 <= (end - start) / step < 2**63:
        message = f"cannot count from {describe(start)} to {describe(end)} in steps of {step}"
        raise checks.invalid(message, hint="count in whole numbers, and scale the result")
    return math.ceil(float((end - start) / step))


@FAMILY.declare(Api.TORCH)
def linspace(call: CallSite, start: Real, end: Real, steps: Length, *, dtype: Dtype | None = None) -> TensorType:
    result = checks.floating(new_tensor(call, [steps], dtype))
    for bound in (start, end):
        checks.fits(bound, result.dtype)
    return result


@FAMILY.declare(Api.TORCH)
def meshgrid(call: CallSite, tensors: SpreadTensors, *, indexing: Text = "ij") -> Pieces:
    checks.one_of(indexing, "indexing", ["ij", "xy"])
    for each in tensors:
        checks.has_rank(each, "coordinates", 1, 1)
        checks.has_dtype(each, "all coordinates", tensors[0].dtype)
    shape = [each.shape[0] for each in tensors]
    if indexing == "xy":
        shape[:2] = reversed(shape[:2])
    call.pass_on(indexing=indexing)
    require_possible(grid := tensors[0].with_shape(shape))
    return Pieces((grid,) * len(tensors))


@FAMILY.declare(Api.TORCH)
def eye(call: CallSite, n: Length, m: Length | None = None, *, dtype: Dtype | None = None) -> TensorType:
    return new_tensor(call, [n, n if m is None else m], dtype)


@FAMILY.declare(Api.TORCH)
def tensor(call: CallSite, data: Data, *, dtype: Dtype | None = None) -> TensorType:
    shape, level = [], [call.values["data"]]
    while all(isinstance(row, list) and row and len(row) == len(level[0]) for row in level):
        shape.append(len(level[0]))
        level = [item for row in level for item in row]
    if not all(map(number_kind, level)):
        raise checks.invalid("wants numbers, in lists of equal lengths, as the data of a tensor")
    result = new_tensor(call, tuple(shape), dtype, *type_of(level))
    for item in level:
        checks.fits(item, result.dtype)
    if not is_known(level):
        # An export would freeze the numbers in torch.tensor.
        items = [new_scalar(call, as_arithmetic(item), result.dtype) for item in level]
        call.write("torch.stack(items).reshape(shape)" if shape else "first", items=items, shape=shape, first=items[0])
        return result
    # TorchScript wants a list to hold one kind of number.
    kind = next(kind for kind in (float, int, bool) if any(type(item) is kind for item in level))
    call.pass_on(data=_converted(data, kind))
    return result


def _converted(data: Any, kind: type) -> Any:
    return [_converted(item, kind) for item in data] if isinstance(data, list) else kind(data)
