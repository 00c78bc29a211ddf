"""Element-wise maths on one tensor, activations, and changes of dtype."""

from collections.abc import Callable, Mapping

from modelkiln_service import code
from modelkiln_service.formulas.functions import checks
from modelkiln_service.formulas.functions.declaration import Api, CallSite, Family
from modelkiln_service.formulas.functions.kinds import Detached, Dtype, FixedFloat, Float, Int, Tensor, Text
from modelkiln_service.shapes import DType, TensorType
from modelkiln_service.shapes.checks import floating_result
from modelkiln_service.shapes.dtypes import DTYPE_NAMES
from modelkiln_service.shapes.rules import layout

MATHS = Family("Element-wise maths")
ACTIVATIONS = Family("Activations")
DTYPES = Family("Dtypes and gradients")


def _floating(dtype: DType) -> DType:
    return checks.floating(TensorType((), dtype)).dtype


_TO_FLOATS = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal", "sigmoid"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "sinc"),
    *("erf", "erfc", "erfinv", "lgamma", "digamma"),
)
_MATHS: Mapping[str, Callable[[DType], DType]] = {
    **dict.fromkeys(_TO_FLOATS, floating_result),
    **dict.fromkeys(("abs", "sign", "square", "floor", "ceil", "round", "trunc"), checks.numeric),
    **dict.fromkeys(("isnan", "isinf", "isfinite", "logical_not"), lambda dtype: DType.BOOL),
    "frac": _floating,
}
_ACTIVATIONS: Mapping[str, Callable[[DType], DType]] = {
    **dict.fromkeys(("relu", "relu6"), checks.numeric),
    **dict.fromkeys(("silu", "mish", "selu", "logsigmoid", "hardsigmoid", "hardswish"), _floating),
    **dict.fromkeys(("softsign", "tanhshrink"), lambda dtype: floating_result(checks.numeric(dtype))),
}
_RESULTS = {**_MATHS, **_ACTIVATIONS}


@MATHS.declare(Api.TORCH, *_MATHS)
@ACTIVATIONS.declare(Api.FUNCTIONAL, *_ACTIVATIONS)
def unary(call: CallSite, input: Tensor) -> TensorType:
    return input.with_dtype(_RESULTS[call.name](input.dtype))


@MATHS.declare(Api.TORCH)
def logit(call: CallSite, input: Tensor, eps: FixedFloat | None = None) -> TensorType:
    return input.with_dtype(floating_result(input.dtype))


@MATHS.declare(Api.TORCH)
def nan_to_num(
    call: CallSite,
    input: Tensor,
    nan: FixedFloat = 0.0,
    posinf: FixedFloat | None = None,
    neginf: FixedFloat | None = None,
) -> TensorType:
    return input


@ACTIVATIONS.declare(Api.FUNCTIONAL)
def gelu(call: CallSite, input: Tensor, approximate: Text = "none") -> TensorType:
    checks.one_of(approximate, "approximation", ["none", "tanh"])
    return checks.floating(input)


@ACTIVATIONS.declare(Api.FUNCTIONAL)
def leaky_relu(call: CallSite, input: Tensor, negative_slope: Float = 0.01) -> TensorType:
    return checks.floating(input)


@ACTIVATIONS.declare(Api.FUNCTIONAL, "elu", "celu")
def exponential_unit(call: CallSite, input: Tensor, alpha: Float = 1.0) -> TensorType:
    if call.name == "celu" and alpha == 0:
        raise checks.invalid("has alpha 0, by which celu divides")
    return checks.floating(input)


@ACTIVATIONS.declare(Api.FUNCTIONAL)
def softplus(call: CallSite, input: Tensor, beta: Float = 1.0, threshold: Float = 20.0) -> TensorType:
    return checks.floating(input)


@ACTIVATIONS.declare(Api.FUNCTIONAL)
def hardtanh(call: CallSite, input: Tensor, min_val: FixedFloat = -1.0, max_val: FixedFloat = 1.0) -> TensorType:
    if min_val > max_val:
        raise checks.invalid(f"has min_val {min_val} above max_val {max_val}")
    for bound in (min_val, max_val):
        checks.fits(bound, checks.numeric(input.dtype))
    return input


@ACTIVATIONS.declare(Api.FUNCTIONAL, "softshrink", "hardshrink")
def shrink(call: CallSite, input: Tensor, lambd: FixedFloat = 0.5) -> TensorType:
    if call.name == "softshrink" and lambd < 0:
        raise checks.invalid(f"has lambd {lambd}, which is negative")
    checks.fits(lambd, checks.floating(input).dtype)
    return input


@ACTIVATIONS.declare(Api.FUNCTIONAL)
def glu(call: CallSite, input: Tensor, dim: Int = -1) -> TensorType:
    return layout.glu(checks.ports(call, input), dim)


@ACTIVATIONS.declare(Api.FUNCTIONAL)
def threshold(call: CallSite, input: Tensor, threshold: Float, value: Float) -> TensorType:
    for number in (threshold, value):
        checks.fits(number, checks.numeric(input.dtype))
    return input


@ACTIVATIONS.declare(Api.FUNCTIONAL)
def prelu(call: CallSite, input: Tensor, weight: Tensor) -> TensorType:
    checks.has_dtype(weight, "the weight", checks.floating(input).dtype)
    checks.has_rank(weight, "a weight", 0, 1)
    if weight.numel != 1:
        checks.same_shape(call, weight.shape, input.shape[1:2] or (1,), "a weight")
    return input


@ACTIVATIONS.declare(Api.FUNCTIONAL)
def softmin(call: CallSite, input: Tensor, dim: Int) -> TensorType:
    return softmax(call, input, dim)


@ACTIVATIONS.declare(Api.TORCH, "softmax", "log_softmax")
def softmax(call: CallSite, input: Tensor, dim: Int, dtype: Dtype | None = None) -> TensorType:
    call.checker.axis(dim, input.rank)
    if dtype:  # Given `dtype`, TorchScript's optimiser sends the gradient back in it.
        call.write("function(input.to(dtype), dim)", function=code.attribute(code.name("torch"), call.name))
    return checks.floating(input.with_dtype(dtype or input.dtype))


@DTYPES.declare(Api.METHOD)
def to(call: CallSite, input: Tensor, dtype: Dtype) -> TensorType:
    return input.with_dtype(dtype)


@DTYPES.declare(Api.METHOD, "type_as", "to")
def type_as(call: CallSite, input: Tensor, other: Detached) -> TensorType:
    call.follows_model = other.follows(call.checker.dtype)
    return input.with_dtype(other.dtype)


@DTYPES.declare(Api.METHOD, "float", "double", "half", "bfloat16", "int", "long", "bool")
def cast(call: CallSite, input: Tensor) -> TensorType:
    call.follows_model = False
    # TorchScript lacks some of these methods.
    call.write("input.to(dtype)", dtype=DTYPE_NAMES[call.name])
    return input.with_dtype(DTYPE_NAMES[call.name])


@DTYPES.declare(Api.METHOD)
def detach(call: CallSite, input: Detached) -> TensorType:
    return input


@DTYPES.declare(Api.METHOD, "clone", "contiguous")
def unchanged(call: CallSite, input: Tensor) -> TensorType:
    return input
