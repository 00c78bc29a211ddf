"""Layers that resize an image, or move its values between the channels and the spatial axes."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Literal

from modelkiln_service.catalog.builtin import Builtin
from modelkiln_service.catalog.component import Component, InferContext
from modelkiln_service.catalog.params import (
    MAX_WINDOW,
    Count,
    Flag,
    Sizes,
    integer,
    number,
    one_or_listed,
    per_axis,
    spread,
)
from modelkiln_service.catalog.windows import slide, windows
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.shapes import DType, Shape, Size, TensorType, checks, product
from modelkiln_service.shapes.rules import resizing
from modelkiln_service.shapes.rules.windows import Window

_Size = Annotated[int | tuple[int, ...], one_or_listed(integer(1, MAX_WINDOW), most=3)]
_Factor = Annotated[float | tuple[float, ...], one_or_listed(number(0, MAX_WINDOW), most=3)]
_Padding = Annotated[int | tuple[int, ...], per_axis(integer(0, MAX_WINDOW))]


def scaled(context: InferContext, factors: tuple[float, ...], param: str) -> Shape:
    """The input's last sizes times these factors, rounded down as torch does it."""
    sizes = context.inputs["input"].shape[-len(factors) :]
    return tuple(resizing.scale(context, size, factor, param) for size, factor in zip(sizes, factors, strict=True))


class _Resize(Builtin):
    size: _Size | None = None
    scale_factor: _Factor | None = None

    def conflicts(self) -> Iterator[Problem]:
        if self.size is None and self.scale_factor is None:
            yield Problem(Code.MISSING_PARAM, "needs size or scale_factor", "add one of them to its params")
        elif self.size is not None and self.scale_factor is not None:
            yield self.refuse("scale_factor", "and a size too", "keep one of them")


class Upsample(_Resize):
    """Resizes the axes after the batch and the channels, to a size or by a factor."""

    mode: Literal["nearest", "nearest-exact", "area", "linear", "bilinear", "bicubic", "trilinear"] = "nearest"
    align_corners: Flag | None = None
    recompute_scale_factor: Flag | None = None

    def conflicts(self) -> Iterator[Problem]:
        yield from super().conflicts()
        if self.align_corners is not None and not resizing.takes_corners(self.mode):
            yield self.refuse("align_corners", f"which the mode {self.mode} does not take", "leave it out")
        if self.recompute_scale_factor and self.size is not None:
            yield self.refuse("recompute_scale_factor", "and no scale_factor", "leave it out")

    def canonical(self) -> Component:
        return self.but(
            align_corners=self.align_corners or None, recompute_scale_factor=self.recompute_scale_factor or None
        )

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        checks.of_dtype(context, resizing.dtypes_for(self.mode))
        tensor = checks.of_rank(context, *(f"N, C, {checks.spatial_form(n)}" for n in resizing.SPATIAL_AXES[self.mode]))
        axes = tensor.rank - 2
        param = "scale_factor" if self.size is None else "size"
        if isinstance(value := getattr(self, param), tuple):
            if len(value) != axes:
                wants = f"{len(value)} spatial axes"
                hint = f"give {param} one entry for each axis after the channels"
                raise context.mismatch("input", wants, expected=len(value), actual=axes, hint=hint, param=param)
            if len(set(value)) == 1:
                context.filled[param] = value[0]
        sizes = scaled(context, spread(value, axes), param) if self.size is None else spread(self.size, axes)
        return {"output": tensor.with_shape(tensor.shape[:2] + sizes)}


class UpsamplingNearest2d(_Resize):
    """Upsample, in the mode `nearest`."""

    def canonical(self) -> Component:
        return Upsample.configure(dict(self))


class UpsamplingBilinear2d(_Resize):
    """Upsample, in the mode `bilinear` with aligned corners."""

    def canonical(self) -> Component:
        return Upsample.configure(dict(self, mode="bilinear", align_corners=True))


class PixelShuffle(Builtin):
    """Spreads groups of channels over squares of pixels."""

    upscale_factor: Count

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        tensor, factor = checks.of_rank(context, "..., C, H, W"), self.upscale_factor
        checks.not_empty(context)
        hint = "the channels must be a multiple of upscale_factor squared"
        channels = checks.multiple_of(context, -3, factor**2, param="upscale_factor", hint=hint)
        return {"output": tensor.with_shape((*tensor.shape[:-3], channels, *(n * factor for n in tensor.shape[-2:])))}


class PixelUnshuffle(Builtin):
    """Gathers squares of pixels into channels."""

    downscale_factor: Count

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        tensor, factor = checks.of_rank(context, "..., C, H, W"), self.downscale_factor
        checks.not_empty(context)
        hint = "pad the input, or change downscale_factor"
        sizes = [checks.multiple_of(context, axis, factor, param="downscale_factor", hint=hint) for axis in (-2, -1)]
        return {"output": tensor.with_shape((*tensor.shape[:-3], tensor.shape[-3] * factor**2, *sizes))}


class ChannelShuffle(Builtin):
    """Interleaves groups of channels."""

    groups: Count

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        tensor = checks.of_rank(context, "N, C, L, ...")
        checks.long_enough(context, 1, 1, param="groups", hint="check the slices that lead to it")
        checks.multiple_of(context, 1, self.groups, param="groups", hint="groups must divide the channels")
        return {"output": tensor}


class _Patches(Builtin):
    axes = 2

    kernel_size: Sizes
    dilation: Sizes = 1
    padding: _Padding = 0
    stride: Sizes = 1

    def _windows(self) -> list[Window]:
        return windows(self.axes, self.kernel_size, self.stride, self.padding, self.dilation)

    @property
    def _area(self) -> int:
        return math.prod(spread(self.kernel_size, self.axes))


class Unfold(_Patches):
    """Cuts an image into patches, each flattened into a column."""

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        tensor = checks.of_dtype(context, checks.FLOATING | {DType.BOOL})
        leading, _ = checks.spatial(context, self.axes)
        patches = product(slide(context, self._windows()))
        return {"output": tensor.with_shape((*leading[:-1], leading[-1] * self._area, patches))}


class Fold(_Patches):
    """Sums columns of patches into an image."""

    output_size: Sizes

    def _counts(self) -> list[Size]:
        return [
            window.positions(size) for window, size in zip(self._windows(), spread(self.output_size, 2), strict=True)
        ]

    def conflicts(self) -> Iterator[Problem]:
        if any(isinstance(count, int) and count < 1 for count in self._counts()):
            yield self.refuse("output_size", "in which no patch fits", "use a smaller kernel or more padding")

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        checks.of_dtype(context, checks.FLOATING | {DType.BOOL})
        tensor = checks.of_rank(context, "N, values, patches", "values, patches")
        hint = "each column holds a whole patch of every channel"
        channels = checks.multiple_of(context, -2, self._area, param="kernel_size", hint=hint)
        patches = product(self._counts())
        if not context.constraints.equal(tensor.shape[-1], patches):
            hint = "match the kernel_size, stride, padding and dilation that cut the patches"
            raise context.mismatch("input", f"{patches} patches", expected=patches, actual=tensor.shape[-1], hint=hint)
        return {"output": tensor.with_shape((*tensor.shape[:-2], channels, *spread(self.output_size, 2)))}
