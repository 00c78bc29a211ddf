"""Layers that resize an image, or move its values between the channels and the spatial axes."""

from collections.abc import Iterator, Mapping
from itertools import starmap
from typing import Annotated, Literal

from modelkiln_service.catalog.builtin import Builtin
from modelkiln_service.catalog.component import Component, InferContext
from modelkiln_service.catalog.params import MAX_WINDOW, Count, Flag, Sizes, integer, number, one_or_listed, per_axis
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.shapes import TensorType, checks
from modelkiln_service.shapes.rules import patches, resizing, spread
from modelkiln_service.shapes.rules.windows import Windows, windows

_Size = Annotated[int | tuple[int, ...], one_or_listed(integer(1, MAX_WINDOW), most=3)]
_Factor = Annotated[float | tuple[float, ...], one_or_listed(number(0, MAX_WINDOW), most=3)]
_Padding = Annotated[int | tuple[int, ...], per_axis(integer(0, MAX_WINDOW))]


class _Resize(Builtin):
    size: _Size | None = None
    scale_factor: _Factor | None = None


class Upsample(_Resize):
    """Resizes the axes after the batch and the channels, to a size or by a factor."""

    mode: Literal["nearest", "nearest-exact", "area", "linear", "bilinear", "bicubic", "trilinear"] = "nearest"
    align_corners: Flag | None = None
    recompute_scale_factor: Flag | None = None

    def conflicts(self) -> Iterator[Problem]:
        size, factor = self.size, self.scale_factor
        if size is None and factor is None:
            yield Problem(Code.MISSING_PARAM, "needs size or scale_factor", "add one of them to its params")
        found = resizing.conflicts(self.mode, size, factor, self.align_corners, self.recompute_scale_factor)
        yield from starmap(self.refuse, found)

    def canonical(self) -> Component:
        return self.but(
            align_corners=self.align_corners or None, recompute_scale_factor=self.recompute_scale_factor or None
        )

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        output = resizing.interpolate(context, self.mode, self.size, self.scale_factor)
        for param, value in (("size", self.size), ("scale_factor", self.scale_factor)):
            if isinstance(value, tuple) and len(set(value)) == 1:
                context.filled[param] = value[0]
        return {"output": output}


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
        return {"output": resizing.pixel_shuffle(context, self.upscale_factor)}


class PixelUnshuffle(Builtin):
    """Gathers squares of pixels into channels."""

    downscale_factor: Count

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        return {"output": resizing.pixel_unshuffle(context, self.downscale_factor)}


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

    def _windows(self) -> Windows:
        return windows(self.axes, self.kernel_size, self.stride, self.padding, self.dilation)


class Unfold(_Patches):
    """Cuts an image into patches, each flattened into a column."""

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        return {"output": patches.unfold(context, self._windows())}


class Fold(_Patches):
    """Sums columns of patches into an image."""

    output_size: Sizes

    def conflicts(self) -> Iterator[Problem]:
        counts = patches.counts(self._windows(), spread(self.output_size, 2))
        if any(isinstance(count, int) and count < 1 for count in counts):
            yield self.refuse("output_size", "in which no patch fits", "use a smaller kernel or more padding")

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        return {"output": patches.fold(context, self._windows(), spread(self.output_size, 2))}
