"""The shape rules of resizing: interpolation, and the pixel shuffles that trade channels for pixels."""

import math
from collections.abc import Iterator
from fractions import Fraction

from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.shapes import checks
from modelkiln_service.shapes.checker import Checker
from modelkiln_service.shapes.dtypes import DType
from modelkiln_service.shapes.rules import Conflict, spread
from modelkiln_service.shapes.sizes import Size
from modelkiln_service.shapes.tensors import Shape, TensorType

SPATIAL_AXES = {
    **dict.fromkeys(("nearest", "nearest-exact", "area"), (1, 2, 3)),
    "linear": (1,),
    "bilinear": (2,),
    "bicubic": (2,),
    "trilinear": (3,),
}
"""By mode, the numbers of spatial axes that it works on."""
_FLOATS_AND_BYTES = checks.FLOATING | {DType.UINT8}


def conflicts(
    mode: str, size: object, scale_factor: object, align_corners: bool | None, recompute_scale_factor: bool | None
) -> Iterator[Conflict]:
    if size is not None and scale_factor is not None:
        yield Conflict("scale_factor", "and a size too", "keep one of them")
    if align_corners is not None and not mode.endswith(("linear", "cubic")):
        yield Conflict("align_corners", f"which the mode {mode} does not take", "leave it out")
    if recompute_scale_factor and size is not None:
        yield Conflict("recompute_scale_factor", "and no scale_factor", "leave it out")


def interpolate(
    checker: Checker, mode: str, size: Size | Shape | None, scale_factor: float | tuple[float, ...] | None
) -> TensorType:
    """One of `size` and `scale_factor` is given."""
    takes_bytes = mode not in ("area", "linear", "trilinear")
    checks.of_dtype(checker, _FLOATS_AND_BYTES if takes_bytes else checks.FLOATING)
    tensor = checks.of_rank(checker, *(f"N, C, {checks.spatial_form(axes)}" for axes in SPATIAL_AXES[mode]))
    axes = tensor.rank - 2
    for param, value in (("size", size), ("scale_factor", scale_factor)):
        if isinstance(value, tuple) and len(value) != axes:
            wants, hint = f"{len(value)} spatial axes", f"give {param} one entry for each axis after the channels"
            raise checker.mismatch("input", wants, expected=len(value), actual=axes, hint=hint, param=param)
    if size is not None:
        return tensor.with_shape(tensor.shape[:2] + spread(size, axes))
    assert scale_factor is not None
    return tensor.with_shape(tensor.shape[:2] + scaled(checker, spread(scale_factor, axes), "scale_factor"))


def scaled(checker: Checker, factors: tuple[float, ...], param: str) -> Shape:
    """The input's last sizes times these factors."""
    sizes = checker.inputs["input"].shape[-len(factors) :]
    return tuple(_scale(checker, size, factor, param) for size, factor in zip(sizes, factors, strict=True))


def _scale(checker: Checker, size: Size, factor: float, param: str) -> Size:
    """The size times the factor, rounded down. torch multiplies floats, which can fall short of the ratio."""
    size = checker.constraints.simplify(size)
    result: Size
    if isinstance(size, int):
        result = math.floor(size * factor)
    else:
        ratio = Fraction(factor).limit_denominator(1 << 20)
        result = size * ratio.numerator // ratio.denominator
        if ratio - Fraction(factor) > ratio / 2**54:
            message = f"has {param} {factor}, which is just under {ratio} as a float: some sizes come out 1 smaller"
            hint = f"use {math.nextafter(factor, math.inf)}, or give the size itself"
            checker.warnings.append(Problem(Code.SUSPICIOUS_PARAM, message, hint, param))
    if not checker.constraints.at_least(result, 1):
        message = f"has {param} {factor}, which leaves nothing of a size of {size}"
        raise Problem(Code.SHAPE_MISMATCH, message, f"use a larger {param}", param, "input", actual=str(size))
    return result


def pixel_shuffle(checker: Checker, factor: int) -> TensorType:
    checks.of_rank(checker, "..., C, H, W")
    tensor = checks.not_empty(checker)
    hint = "the channels must be a multiple of upscale_factor squared"
    channels = checks.multiple_of(checker, -3, factor**2, param="upscale_factor", hint=hint)
    return tensor.with_shape((*tensor.shape[:-3], channels, *(size * factor for size in tensor.shape[-2:])))


def pixel_unshuffle(checker: Checker, factor: int) -> TensorType:
    checks.of_rank(checker, "..., C, H, W")
    tensor = checks.not_empty(checker)
    hint = "pad the input, or change downscale_factor"
    sizes = [checks.multiple_of(checker, axis, factor, param="downscale_factor", hint=hint) for axis in (-2, -1)]
    return tensor.with_shape((*tensor.shape[:-3], tensor.shape[-3] * factor**2, *sizes))
