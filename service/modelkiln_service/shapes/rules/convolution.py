"""The shape rule of convolution and transposed convolution.

It has two steps. Between `input_channels` and `convolve`, the caller matches the channels with its weight: a layer may
take its weight's shape from them, and a formula is given one.
"""

from collections.abc import Collection

from modelkiln_service.shapes import checks
from modelkiln_service.shapes.checker import Checker
from modelkiln_service.shapes.constraints import Constraints
from modelkiln_service.shapes.dtypes import DType
from modelkiln_service.shapes.rules import Conflict, spread
from modelkiln_service.shapes.rules.windows import PerAxis, Windows, slide, unslide
from modelkiln_service.shapes.sizes import Size
from modelkiln_service.shapes.tensors import TensorType


def group_conflicts(channels: Size, groups: Size, side: str, constraints: Constraints | None = None) -> list[Conflict]:
    """Checks that `groups` divides the channels. Only symbolic sizes need `constraints`."""
    if constraints.divisible(channels, groups) if constraints else channels % groups == 0:
        return []
    hint = "groups must divide both in_channels and out_channels"
    return [Conflict("groups", f"which does not divide its {channels} {side} channels", hint)]


def padding_conflicts(padding: object, stride: PerAxis) -> list[Conflict]:
    if padding == "same" and max(spread(stride, 1)) > 1:
        return [Conflict("padding", "which torch has only for a stride of 1", "give the padding as a number")]
    return []


def output_padding_conflicts(along: Windows, output_padding: PerAxis) -> list[Conflict]:
    extras = spread(output_padding, len(along))
    if all(extra < max(window.stride, window.dilation) for window, extra in zip(along, extras, strict=True)):
        return []
    reason = "which must be smaller than the stride or the dilation"
    return [Conflict("output_padding", reason, "lower it, or use less padding")]


def input_channels(checker: Checker, axes: int, dtypes: Collection[DType]) -> Size:
    checks.of_dtype(checker, dtypes)
    leading, _ = checks.spatial(checker, axes)
    return leading[-1]


def convolve(
    checker: Checker, along: Windows, width: Size, filters: Size, *, same: bool, padding_mode: str = "zeros"
) -> TensorType:
    """`width` is the number of input channels in a group. With `same`, the windows' own padding is not used."""
    if padding_mode in ("reflect", "circular"):
        hint = f"{padding_mode} padding copies from the input: use less of it, or another padding_mode"
        for window in along:
            widest = window.span // 2 if same else window.padding
            checks.long_enough(checker, window.axis, widest + (padding_mode == "reflect"), param="padding", hint=hint)
    tensor, axes = checker.inputs["input"], len(along)
    shape = (*tensor.shape[: -axes - 1], filters, *(tensor.shape[-axes:] if same else slide(checker, along)))
    checker.count_macs(*shape, width, *[window.kernel for window in along])
    return tensor.with_shape(shape)


def convolve_transposed(checker: Checker, along: Windows, width: Size, filters: Size, extra: PerAxis) -> TensorType:
    """`width` is the number of output channels in a group."""
    tensor, sizes = checker.inputs["input"], unslide(checker, along, extra)
    checker.count_macs(*tensor.shape, width, *[window.kernel for window in along])
    return tensor.with_shape((*tensor.shape[: -len(along) - 1], filters, *sizes))
