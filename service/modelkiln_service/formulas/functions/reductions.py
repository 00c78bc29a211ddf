"""Functions that reduce, accumulate or order along axes."""

from modelkiln_service import code
from modelkiln_service.formulas.functions import checks
from modelkiln_service.formulas.functions.declaration import Api, CallSite, Family
from modelkiln_service.formulas.functions.kinds import Dims, Dtype, FixedFloat, Flag, Int, Length, Tensor
from modelkiln_service.formulas.terms import Gap, Pieces, code_of
from modelkiln_service.shapes import DType, TensorType, product
from modelkiln_service.shapes.checks import floating_result

FAMILY = Family("Reductions and order")


def _reduce(call: CallSite, tensor: TensorType, dim: int | list[int] | None, keepdim: bool) -> TensorType:
    axes = list(range(tensor.rank)) if dim is None else checks.axes_of(call, tensor, dim)
    if dim is None and keepdim:
        call.pass_on(dim=axes or [0])
    kept = (1 if axis in axes else size for axis, size in enumerate(tensor.shape) if keepdim or axis not in axes)
    return tensor.with_shape(kept)


def _pick(call: CallSite, tensor: TensorType, dim: int | list[int] | None, keepdim: bool) -> TensorType:
    """A reduction that has no answer for an empty axis."""
    for axis in range(tensor.rank) if dim is None else checks.axes_of(call, tensor, dim):
        for size in tensor.shape[axis : axis + 1]:
            checks.at_least(call, size, 1, f"the size of axis {axis}")
    return _reduce(call, tensor, dim, keepdim)


def _accumulator(call: CallSite, tensor: TensorType, dtype: DType | None) -> DType:
    if dtype and tensor.dtype.is_floating and not dtype.is_floating:
        # torch casts first too, but refuses to where the floats need a gradient.
        call.pass_on(input=code.expr("x.to(dtype)", x=code_of(call.values["input"]), dtype=dtype))
    return checks.numeric(dtype or (tensor.dtype if tensor.dtype.is_floating else DType.INT64))


def with_indices(values: TensorType) -> Pieces:
    return Pieces((values, values.with_dtype(DType.INT64)), ("values", "indices"))


@FAMILY.declare(Api.METHOD, "sum")
def total(
    call: CallSite, input: Tensor, dim: Dims | None = None, keepdim: Flag = False, *, dtype: Dtype | None = None
) -> TensorType:
    return _reduce(call, input, dim, keepdim).with_dtype(_accumulator(call, input, dtype))


@FAMILY.declare(Api.METHOD)
def mean(
    call: CallSite, input: Tensor, dim: Dims | None = None, keepdim: Flag = False, *, dtype: Dtype | None = None
) -> TensorType:
    return checks.floating(_reduce(call, input, dim, keepdim).with_dtype(dtype or input.dtype))


@FAMILY.declare(Api.METHOD, "prod")
def prod_of_all(call: CallSite, input: Tensor, *, dtype: Dtype | None = None) -> TensorType:
    return total(call, input, dtype=dtype)


@FAMILY.declare(Api.METHOD)
def prod(call: CallSite, input: Tensor, dim: Int, keepdim: Flag = False, *, dtype: Dtype | None = None) -> TensorType:
    return total(call, input, dim, keepdim, dtype=dtype)


@FAMILY.declare(Api.METHOD, "var", "std")
def spread(
    call: CallSite,
    input: Tensor,
    dim: Dims | None = None,
    unbiased: Flag = True,
    keepdim: Flag = False,
    *,
    correction: Int | None = None,
) -> TensorType:
    if not unbiased and correction is not None:
        raise checks.invalid("has both unbiased and correction", hint="keep one")
    call.omit("unbiased")
    correction = int(unbiased) if correction is None else correction
    call.pass_on(correction=correction)
    axes = range(input.rank) if dim is None else checks.axes_of(call, input, dim)
    sizes = [call.constraints.resolve(size) for axis, size in enumerate(input.shape) if axis in axes]
    if all(isinstance(size, int) for size in sizes) and product(sizes) in range(1, correction + 1):
        reason = f"{call.name} has a sample of {product(sizes)} and a correction of {correction}, so it divides by zero"
        call.lacks_derivative(Gap(reason, "reduce a longer axis, or write correction=0"), "input")
    return _reduce(call, checks.floating(input), dim, keepdim)


@FAMILY.declare(Api.METHOD, "amax", "amin")
def extreme(call: CallSite, input: Tensor, dim: Dims | None = None, keepdim: Flag = False) -> TensorType:
    if dim is None:
        call.pass_on(dim=list(range(input.rank)) or [0])
    return _pick(call, input, dim, keepdim)


@FAMILY.declare(Api.METHOD, "max", "min")
def extreme_of_all(call: CallSite, input: Tensor) -> TensorType:
    return _pick(call, input, None, keepdim=False)


@FAMILY.declare(Api.METHOD, "max", "min")
def extreme_with_index(call: CallSite, input: Tensor, dim: Int, keepdim: Flag = False) -> Pieces:
    return with_indices(_pick(call, input, dim, keepdim))


@FAMILY.declare(Api.TORCH, "max", "min")
def extreme_of_two(call: CallSite, input: Tensor, other: Tensor) -> TensorType:
    return TensorType(checks.broadcast(call, input, other), checks.promoted(input, other))


@FAMILY.declare(Api.METHOD, "argmax", "argmin")
def index_of_extreme(call: CallSite, input: Tensor, dim: Int | None = None, keepdim: Flag = False) -> TensorType:
    checks.numeric(input.dtype)
    result = _pick(call, input, dim, keepdim).with_dtype(DType.INT64)
    if dim is None:
        call.omit("dim")
    return result


@FAMILY.declare(Api.METHOD, "any", "all")
def logical(call: CallSite, input: Tensor, dim: Dims | None = None, keepdim: Flag = False) -> TensorType:
    return _reduce(call, input, dim, keepdim).with_dtype(DType.UINT8 if input.dtype is DType.UINT8 else DType.BOOL)


@FAMILY.declare(Api.TORCH)
def logsumexp(call: CallSite, input: Tensor, dim: Dims, keepdim: Flag = False) -> TensorType:
    return _reduce(call, input, dim, keepdim).with_dtype(floating_result(input.dtype))


@FAMILY.declare(Api.TORCH)
def norm(
    call: CallSite, input: Tensor, p: FixedFloat = 2.0, dim: Dims | None = None, keepdim: Flag = False
) -> TensorType:
    result = _pick(call, checks.floating(input), dim, keepdim)
    call.write("torch.linalg.vector_norm(input, p, dim, keepdim)")
    return result


@FAMILY.declare(Api.METHOD, "cumsum", "cumprod")
def running(call: CallSite, input: Tensor, dim: Int, *, dtype: Dtype | None = None) -> TensorType:
    call.checker.axis(dim, input.rank)
    return input.with_dtype(_accumulator(call, input, dtype))


@FAMILY.declare(Api.TORCH)
def logcumsumexp(call: CallSite, input: Tensor, dim: Int) -> TensorType:
    call.checker.axis(dim, input.rank)
    return checks.floating(input)


@FAMILY.declare(Api.TORCH)
def diff(call: CallSite, input: Tensor, n: Int = 1, dim: Int = -1) -> TensorType:
    checks.has_rank(input, "a tensor", 1)
    checks.at_least(call, n, 0, "n")
    if n == 0:
        return input
    axis = checks.axis_of(call, input, dim)
    return checks.resized(input, axis, call.constraints.maximum(input.shape[axis] - n, 0))


@FAMILY.declare(Api.METHOD)
def topk(call: CallSite, input: Tensor, k: Length, dim: Int = -1, largest: Flag = True, sorted: Flag = True) -> Pieces:
    checks.numeric(input.dtype)
    axis = checks.axis_of(call, input, dim)
    checks.at_least(call, k, 0, "k")
    checks.at_least(call, input.shape[axis], k, f"the size of axis {dim}")
    return with_indices(checks.resized(input, axis, k))


@FAMILY.declare(Api.METHOD)
def sort(call: CallSite, input: Tensor, dim: Int = -1, descending: Flag = False, *, stable: Flag = False) -> Pieces:
    call.checker.axis(dim, input.rank)
    return with_indices(input)


@FAMILY.declare(Api.METHOD)
def argsort(
    call: CallSite, input: Tensor, dim: Int = -1, descending: Flag = False, *, stable: Flag = False
) -> TensorType:
    return sort(call, input, dim, descending).types[1]
