"""Convolution with a weight that a formula computes or reads, and pooling."""

from modelkiln_service.diagnostics import Code
from modelkiln_service.formulas.functions import checks
from modelkiln_service.formulas.functions.declaration import Api, CallSite, Family
from modelkiln_service.formulas.functions.kinds import Flag, Length, OptionalTensor, Padding, PerAxis, Tensor
from modelkiln_service.shapes import TensorType
from modelkiln_service.shapes.checks import FLOATING
from modelkiln_service.shapes.rules import convolution, pooling
from modelkiln_service.shapes.rules.windows import Windows, windows

FAMILY = Family("Convolution and pooling")


def _axes(call: CallSite) -> int:
    """The number of spatial axes, which the function's name gives."""
    return int(call.name[-2])


def _per_axis(call: CallSite, name: str, given: list[int] | int, least: int) -> tuple[int, ...]:
    values, axes = [given] if isinstance(given, int) else given, _axes(call)
    if len(values) not in (1, axes) or min(values) < least:
        raise checks.invalid(f"has {name} {given}, which should be one integer or {axes}, none less than {least}")
    values = values * (axes // len(values))
    if name in call.values:
        call.pass_on(**{name: values})
    return tuple(values)


@FAMILY.declare(Api.FUNCTIONAL, "conv1d", "conv2d", "conv3d")
def convolve(
    call: CallSite,
    input: Tensor,
    weight: Tensor,
    bias: OptionalTensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: Length = 1,
) -> TensorType:
    checker, axes = checks.ports(call, input), _axes(call)
    channels = convolution.input_channels(checker, axes, FLOATING)
    checks.has_rank(weight, "a weight", axes + 2, axes + 2)
    checks.has_dtype(weight, "the weight", input.dtype)
    filters, width, *kernel = weight.shape
    checks.at_least(call, groups, 1, "groups")
    checks.at_least(call, filters, 1, "the number of filters")
    checks.same_size(call, channels, width * groups, "the channels of the input and of the weight's groups")
    ungrouped = convolution.group_conflicts(filters, groups, "output", call.constraints)
    checks.no_conflicts(call, ungrouped, Code.SHAPE_MISMATCH)
    if bias is not None:
        checks.has_dtype(bias, "the bias", input.dtype)
        checks.same_shape(call, bias.shape, (filters,), "a bias")
    strides = _per_axis(call, "stride", stride, 1)
    paddings = 0 if isinstance(padding, str) else _per_axis(call, "padding", padding, 0)
    along = windows(axes, tuple(kernel), strides, paddings, _per_axis(call, "dilation", dilation, 1))
    checks.no_conflicts(call, convolution.padding_conflicts(padding, strides))
    for length in kernel:
        checks.at_least(call, length, 1, "the window")
    return convolution.convolve(checker, along, width, filters, same=padding == "same")


def _pool_windows(
    call: CallSite, kernel: PerAxis, stride: PerAxis | None, padding: PerAxis, dilation: PerAxis
) -> Windows:
    kernels = _per_axis(call, "kernel_size", kernel, 1)
    strides = kernels if stride is None else _per_axis(call, "stride", stride, 1)
    paddings, dilations = _per_axis(call, "padding", padding, 0), _per_axis(call, "dilation", dilation, 1)
    along = windows(_axes(call), kernels, strides, paddings, dilations)
    checks.no_conflicts(call, pooling.conflicts(along))
    return along


@FAMILY.declare(Api.FUNCTIONAL, "avg_pool1d", "avg_pool2d")
def average_pool(
    call: CallSite,
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: Flag = False,
    count_include_pad: Flag = True,
) -> TensorType:
    along = _pool_windows(call, kernel_size, stride, padding, 1)
    return pooling.average_pool(checks.ports(call, input), along, ceil_mode=ceil_mode)


@FAMILY.declare(Api.FUNCTIONAL, "max_pool1d", "max_pool2d")
def max_pool(
    call: CallSite,
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: Flag = False,
) -> TensorType:
    along = _pool_windows(call, kernel_size, stride, padding, dilation)
    return pooling.max_pool(checks.ports(call, input), along, ceil_mode=ceil_mode)
