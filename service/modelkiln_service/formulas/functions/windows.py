"""Convolution with a weight that a formula computes or reads, and pooling."""

from modelkiln_service.formulas.functions import checks
from modelkiln_service.formulas.functions.declaration import Call, Family, Home
from modelkiln_service.formulas.functions.kinds import Length, OptionalTensor, PerAxis, Tensor
from modelkiln_service.shapes import Size, TensorType

FAMILY = Family("Convolution and pooling")


def _axes(call: Call, tensor: TensorType) -> int:
    """The number of spatial axes, which the function's name gives."""
    axes = int(call.name[-2])
    checks.has_rank(checks.floating(tensor), "an input", axes + 1, axes + 2)
    for size in tensor.shape[-axes - 1 :]:
        checks.at_least(call, size, 1, "each size")
    return axes


def _per_axis(call: Call, name: str, given: list[int] | int, axes: int, least: int) -> list[int]:
    values = [given] if isinstance(given, int) else given
    if len(values) not in (1, axes) or min(values) < least:
        raise checks.invalid(f"has {name} {given}, which should be one integer or {axes}, none less than {least}")
    values = values * (axes // len(values))
    if name in call.values:
        call.pass_on(**{name: values})
    return values


def _steps(call: Call, size: Size, span: Size, stride: int, padding: int) -> Size:
    checks.at_least(call, span, 1, "the window")
    checks.at_least(call, size + 2 * padding, span, "a padded side")
    return (size + 2 * padding - span) // stride + 1


@FAMILY.declare(Home.FUNCTIONAL, "conv1d", "conv2d", "conv3d")
def convolve(
    call: Call,
    input: Tensor,
    weight: Tensor,
    bias: OptionalTensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: Length = 1,
) -> TensorType:
    axes = _axes(call, input)
    checks.has_rank(weight, "a weight", axes + 2, axes + 2)
    checks.has_dtype(weight, "the weight", input.dtype)
    filters, width, *kernel = weight.shape
    checks.at_least(call, groups, 1, "groups")
    checks.at_least(call, filters, 1, "the number of filters")
    checks.same_size(
        call, input.shape[-axes - 1], width * groups, "the channels of the input and of the weight's groups"
    )
    if not call.constraints.divisible(filters, groups):
        raise checks.misshapen(f"cannot share {filters} filters among {groups} groups")
    if bias is not None:
        checks.has_dtype(bias, "the bias", input.dtype)
        checks.same_shape(call, bias.shape, (filters,), "a bias")
    strides, paddings = _per_axis(call, "stride", stride, axes, 1), _per_axis(call, "padding", padding, axes, 0)
    dilations = _per_axis(call, "dilation", dilation, axes, 1)
    spans = [gap * (size - 1) + 1 for size, gap in zip(kernel, dilations, strict=True)]
    sides = [_steps(call, *each) for each in zip(input.shape[-axes:], spans, strides, paddings, strict=True)]
    result = input.with_shape((*input.shape[: -axes - 1], filters, *sides))
    call.checker.count_macs(*result.shape, width, *kernel)
    return result


@FAMILY.declare(Home.FUNCTIONAL, "avg_pool1d", "avg_pool2d", "max_pool1d", "max_pool2d")
def pool(
    call: Call, input: Tensor, kernel_size: PerAxis, stride: PerAxis | None = None, padding: PerAxis = 0
) -> TensorType:
    axes = _axes(call, input)
    kernel, paddings = (
        _per_axis(call, "kernel_size", kernel_size, axes, 1),
        _per_axis(call, "padding", padding, axes, 0),
    )
    strides = kernel if stride is None else _per_axis(call, "stride", stride, axes, 1)
    if any(2 * amount > span for amount, span in zip(paddings, kernel, strict=True)):
        raise checks.invalid(f"has padding {paddings}, which is more than half of kernel_size {kernel}")
    sides = [_steps(call, *each) for each in zip(input.shape[-axes:], kernel, strides, paddings, strict=True)]
    return input.with_shape((*input.shape[:-axes], *sides))
