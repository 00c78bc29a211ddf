"""Convolution with a weight that a formula computes or reads, pooling, and patches."""

from modelkiln_service import code
from modelkiln_service.diagnostics import Code
from modelkiln_service.formulas.functions import checks
from modelkiln_service.formulas.functions.declaration import Api, CallSite, Family
from modelkiln_service.formulas.functions.kinds import (
    AxisLengths,
    Flag,
    Length,
    Lengths,
    OptionalTensor,
    Padding,
    PerAxis,
    PooledSizes,
    Tensor,
)
from modelkiln_service.formulas.terms import code_of, describe
from modelkiln_service.shapes import DType, Size, TensorType
from modelkiln_service.shapes.checks import FLOATING
from modelkiln_service.shapes.rules import convolution, patches, pooling
from modelkiln_service.shapes.rules.windows import Windows, windows

FAMILY = Family("Convolution and pooling")

_KEEPING_POOL = '''
    def _{name}(x: torch.Tensor, sizes: list[int]) -> torch.Tensor:
        """A size of 0 keeps that axis. Scripted, torch's function takes no None."""
        return F.{name}(x, [size if size > 0 else x.size(axis - len(sizes)) for axis, size in enumerate(sizes)])
    '''


def _axes(call: CallSite) -> int:
    """The number of spatial axes, which the function's name gives. Patches have two."""
    return int(call.name[-2]) if call.name[-2].isdigit() else 2


def _per_axis(call: CallSite, name: str, given: list[int] | int, least: int) -> tuple[int, ...]:
    values, axes = [given] if isinstance(given, int) else given, _axes(call)
    if len(values) not in (1, axes) or min(values) < least:
        raise checks.invalid(f"has {name} {given}, which should be one integer or {axes}, none less than {least}")
    values = values * (axes // len(values))
    if name in call.values:
        call.pass_on(**{name: values})
    return tuple(values)


def _check_weight(call: CallSite, input: TensorType, weight: TensorType, groups: Size) -> None:
    checks.has_rank(weight, "a weight", _axes(call) + 2, _axes(call) + 2)
    checks.has_dtype(weight, "the weight", input.dtype)
    checks.at_least(call, groups, 1, "groups")
    for length in weight.shape[2:]:
        checks.at_least(call, length, 1, "the window")


def _check_filters(call: CallSite, input: TensorType, filters: Size, bias: TensorType | None) -> None:
    checks.at_least(call, filters, 1, "the number of filters")
    if bias is not None:
        checks.has_dtype(bias, "the bias", input.dtype)
        checks.same_shape(call, bias.shape, (filters,), "a bias")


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
    _check_weight(call, input, weight, groups)
    filters, width, *kernel = weight.shape
    _check_filters(call, input, filters, bias)
    checks.same_size(call, channels, width * groups, "the channels of the input and of the weight's groups")
    ungrouped = convolution.group_conflicts(filters, groups, "output", call.constraints)
    checks.no_conflicts(call, ungrouped, Code.SHAPE_MISMATCH)
    strides = _per_axis(call, "stride", stride, 1)
    paddings = 0 if isinstance(padding, str) else _per_axis(call, "padding", padding, 0)
    along = windows(axes, tuple(kernel), strides, paddings, _per_axis(call, "dilation", dilation, 1))
    checks.no_conflicts(call, convolution.padding_conflicts(padding, strides))
    return convolution.convolve(checker, along, width, filters, same=padding == "same")


@FAMILY.declare(Api.FUNCTIONAL, "conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def convolve_transposed(
    call: CallSite,
    input: Tensor,
    weight: Tensor,
    bias: OptionalTensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: Length = 1,
    dilation: PerAxis = 1,
) -> TensorType:
    checker, axes = checks.ports(call, input), _axes(call)
    channels = convolution.input_channels(checker, axes, FLOATING)
    _check_weight(call, input, weight, groups)
    rows, width, *kernel = weight.shape
    _check_filters(call, input, width * groups, bias)
    checks.same_size(call, channels, rows, "the channels of the input and the first size of the weight")
    ungrouped = convolution.group_conflicts(channels, groups, "input", call.constraints)
    checks.no_conflicts(call, ungrouped, Code.SHAPE_MISMATCH)
    strides, paddings = _per_axis(call, "stride", stride, 1), _per_axis(call, "padding", padding, 0)
    along = windows(axes, tuple(kernel), strides, paddings, _per_axis(call, "dilation", dilation, 1))
    extra = _per_axis(call, "output_padding", output_padding, 0)
    checks.no_conflicts(call, convolution.output_padding_conflicts(along, extra))
    return convolution.convolve_transposed(checker, along, width, width * groups, extra)


def _pool_windows(
    call: CallSite, kernel: PerAxis, stride: PerAxis | None, padding: PerAxis, dilation: PerAxis
) -> Windows:
    kernels = _per_axis(call, "kernel_size", kernel, 1)
    strides = kernels if stride is None else _per_axis(call, "stride", stride, 1)
    paddings, dilations = _per_axis(call, "padding", padding, 0), _per_axis(call, "dilation", dilation, 1)
    along = windows(_axes(call), kernels, strides, paddings, dilations)
    checks.no_conflicts(call, pooling.conflicts(along))
    return along


@FAMILY.declare(Api.FUNCTIONAL, "avg_pool1d", "avg_pool2d", "avg_pool3d")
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
    if len(along) == 3:
        checks.has_dtype(input, "the input", DType.FLOAT32, DType.FLOAT64)
    return pooling.average_pool(checks.ports(call, input), along, ceil_mode=ceil_mode)


@FAMILY.declare(Api.FUNCTIONAL, "max_pool1d", "max_pool2d", "max_pool3d")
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


@FAMILY.declare(Api.FUNCTIONAL, *(f"{kind}_pool{axes}d" for kind in ("avg", "max") for axes in (1, 2, 3)))
def global_pool(
    call: CallSite, input: Tensor, kernel_size: AxisLengths, stride: AxisLengths | None = None
) -> TensorType:
    """A window whose size is not fixed, as in `max_pool1d(x, T)`. On each axis it takes all, or one element."""
    axes = _axes(call)
    checks.has_rank(input, "a batch of channels", axes + 2, axes + 2)
    kernels, strides = (each * axes if len(each) == 1 else each for each in (kernel_size, stride or kernel_size))
    if not len(kernels) == len(strides) == axes:
        raise checks.invalid(f"wants one size or {axes} as kernel_size, and as stride")
    sizes: list[Size | None] = []
    for kernel, step, size in zip(kernels, strides, input.shape[2:], strict=True):
        checks.at_least(call, step, 1, "the stride")
        is_whole = call.constraints.simplify(kernel - size) == 0
        if not is_whole and (kernel, step) != (1, 1):
            hint = "a window must be fixed, or else take all of each axis that it pools"
            raise checks.invalid(f"has a window of {kernel} in steps of {step}, on an axis of size {size}", hint)
        sizes.append(1 if is_whole else None)
    call.write("pool(input, sizes)", pool=_keeping_pool(f"adaptive_{call.name}"), sizes=[size or 0 for size in sizes])
    return pooling.adaptive_max_pool(checks.ports(call, input), sizes)


def _keeping_pool(name: str) -> code.Expr:
    return code.helper(f"_{name}", _KEEPING_POOL.format(name=name))


def _pooled_sizes(call: CallSite, given: PooledSizes) -> list[Size | None]:
    """One for each axis."""
    axes = _axes(call)
    sizes: list[Size | None] = given if isinstance(given, list) else [given] * axes
    if len(sizes) != axes or sizes == [None]:
        wanted = f"one size, or a list of {axes} in which None keeps an axis" if axes > 1 else "one size"
        raise checks.invalid(f"has output_size {describe(given)}, which should be {wanted}")
    for size in sizes:
        checks.at_least(call, 1 if size is None else size, 1, "each size")
    if None in sizes:
        written = [0 if size is None else code_of(size) for size in call.values["output_size"]]
        call.write("pool(input, sizes)", pool=_keeping_pool(call.name), sizes=written)
    return sizes


@FAMILY.declare(Api.FUNCTIONAL, "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d")
def adaptive_average_pool(call: CallSite, input: Tensor, output_size: PooledSizes) -> TensorType:
    if input.rank == _axes(call):
        # Scripted, torch's function wants a leading axis.
        call.write("pool(input.unsqueeze(0), output_size).squeeze(0)", pool=code.attribute(code.name("F"), call.name))
    return pooling.adaptive_average_pool(checks.ports(call, input), _pooled_sizes(call, output_size))


@FAMILY.declare(Api.FUNCTIONAL, "adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(call: CallSite, input: Tensor, output_size: PooledSizes) -> TensorType:
    return pooling.adaptive_max_pool(checks.ports(call, input), _pooled_sizes(call, output_size))


def _patch_windows(call: CallSite, kernel: PerAxis, dilation: PerAxis, padding: PerAxis, stride: PerAxis) -> Windows:
    kernels, strides = _per_axis(call, "kernel_size", kernel, 1), _per_axis(call, "stride", stride, 1)
    return windows(
        2, kernels, strides, _per_axis(call, "padding", padding, 0), _per_axis(call, "dilation", dilation, 1)
    )


@FAMILY.declare(Api.CUSTOM)
def im2col(
    call: CallSite,
    input: Tensor,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
    stride: PerAxis = 1,
) -> TensorType:
    along = _patch_windows(call, kernel_size, dilation, padding, stride)
    call.write_call(code.expr("F.unfold"))
    return patches.unfold(checks.ports(call, input), along)


@FAMILY.declare(Api.FUNCTIONAL)
def fold(
    call: CallSite,
    input: Tensor,
    output_size: Lengths,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
    stride: PerAxis = 1,
) -> TensorType:
    if len(output_size) not in (1, 2):
        raise checks.invalid(f"has output_size {describe(output_size)}, which should be one size or two")
    along, copies = _patch_windows(call, kernel_size, dilation, padding, stride), 2 // len(output_size)
    for size, count in zip(output_size * copies, patches.counts(along, output_size * copies), strict=True):
        checks.at_least(call, size, 1, "each size")
        checks.at_least(call, count, 1, "the number of patches along an axis")
    checks.at_least(call, input.shape[checks.axis_of(call, input, -2)], 1, "the size of a column")
    call.pass_on(output_size=code_of(call.values["output_size"] * copies))
    return patches.fold(checks.ports(call, input), along, output_size * copies)
