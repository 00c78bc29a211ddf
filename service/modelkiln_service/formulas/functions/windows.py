"""Convolution with a weight that a formula computes or reads, and pooling."""

from modelkiln_service.formulas.functions import checks
from modelkiln_service.formulas.functions.declaration import Call, Family, Home
from modelkiln_service.formulas.functions.kinds import Flag, Length, OptionalTensor, Padding, PerAxis, Tensor
from modelkiln_service.shapes import DType, Size, TensorType
from modelkiln_service.shapes.rules.windows import Window

FAMILY = Family("Convolution and pooling")


def _axes(call: Call, tensor: TensorType) -> int:
    """The number of spatial axes, which the function's name gives."""
    axes = int(call.name[-2])
    checks.has_rank(tensor, "an input", axes + 1, axes + 2)
    checks.not_empty(call, tensor, -axes - 1)
    return axes


def _per_axis(call: Call, name: str, given: list[int] | int, axes: int, least: int) -> list[int]:
    values = [given] if isinstance(given, int) else given
    if len(values) not in (1, axes) or min(values) < least:
        raise checks.invalid(f"has {name} {given}, which should be one integer or {axes}, none less than {least}")
    values = values * (axes // len(values))
    if name in call.values:
        call.pass_on(**{name: values})
    return values


def _positions(call: Call, size: Size, window: Window, *, ceil_mode: bool = False) -> Size:
    checks.at_least(call, size, -window.overhang(ceil_mode=ceil_mode), f"the size of axis {window.axis}")
    return window.positions(size, ceil_mode=ceil_mode)


@FAMILY.declare(Home.FUNCTIONAL, "conv1d", "conv2d", "conv3d")
def convolve(
    call: Call,
    input: Tensor,
    weight: Tensor,
    bias: OptionalTensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: Length = 1,
) -> TensorType:
    axes = _axes(call, checks.floating(input))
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
    strides = _per_axis(call, "stride", stride, axes, 1)
    paddings = [0] * axes if isinstance(padding, str) else _per_axis(call, "padding", padding, axes, 0)
    dilations = _per_axis(call, "dilation", dilation, axes, 1)
    if padding == "same" and max(strides) > 1:
        raise checks.invalid("has padding 'same', which torch has only for a stride of 1", "give it as a number")
    sides = []
    for axis, length, step, amount, gap in zip(range(-axes, 0), kernel, strides, paddings, dilations, strict=True):
        checks.at_least(call, length, 1, "the window")
        size = input.shape[axis]
        if padding == "same":
            sides.append(size)
        else:
            # A kernel's length may vary, so the window is its first tap, and the rest comes off the size.
            checks.at_least(call, size, gap * (length - 1) + 1 - 2 * amount, f"the size of axis {axis}")
            sides.append(Window(axis, 1, step, amount, 1).positions(size - gap * (length - 1)))
    result = input.with_shape((*input.shape[: -axes - 1], filters, *sides))
    call.checker.count_macs(*result.shape, width, *kernel)
    return result


def _windows(
    call: Call, axes: int, kernel_size: PerAxis, stride: PerAxis | None, padding: PerAxis, dilation: PerAxis = 1
) -> list[Window]:
    kernel = _per_axis(call, "kernel_size", kernel_size, axes, 1)
    strides = kernel if stride is None else _per_axis(call, "stride", stride, axes, 1)
    paddings = _per_axis(call, "padding", padding, axes, 0)
    if any(2 * amount > span for amount, span in zip(paddings, kernel, strict=True)):
        raise checks.invalid(f"has padding {paddings}, which is more than half of kernel_size {kernel}")
    dilations = _per_axis(call, "dilation", dilation, axes, 1)
    return [Window(*row) for row in zip(range(-axes, 0), kernel, strides, paddings, dilations, strict=True)]


def _pooled(call: Call, tensor: TensorType, along: list[Window], ceil_mode: bool) -> TensorType:
    sides = [_positions(call, tensor.shape[window.axis], window, ceil_mode=ceil_mode) for window in along]
    return tensor.with_shape((*tensor.shape[: -len(along)], *sides))


@FAMILY.declare(Home.FUNCTIONAL, "avg_pool1d", "avg_pool2d")
def average_pool(
    call: Call,
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: Flag = False,
    count_include_pad: Flag = True,
) -> TensorType:
    if input.dtype is not DType.INT64:
        checks.floating(input)
    return _pooled(call, input, _windows(call, _axes(call, input), kernel_size, stride, padding), ceil_mode)


@FAMILY.declare(Home.FUNCTIONAL, "max_pool1d", "max_pool2d")
def max_pool(
    call: Call,
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: Flag = False,
) -> TensorType:
    axes = _axes(call, input)
    checks.numeric((input if axes > 1 else checks.floating(input)).dtype)
    along = _windows(call, axes, kernel_size, stride, padding, dilation)
    for window in along:
        if window.may_skip:
            checks.at_least(call, input.shape[window.axis], window.dilation, f"the size of axis {window.axis}")
    return _pooled(call, input, along, ceil_mode)
