"""Convolutions, and their transposes."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from modelkiln_service import code
from modelkiln_service.catalog.builtin import Builtin, by_fan_in, known, lazy
from modelkiln_service.catalog.component import Call, Component, InferContext, Port
from modelkiln_service.catalog.initialisers import Weight
from modelkiln_service.catalog.params import MAX_WINDOW, Count, Flag, Margins, Sizes, Steps, integer, per_axis, spread
from modelkiln_service.catalog.windows import output_size_keyword, requested_sizes, slide, unslide, windows
from modelkiln_service.code import Expr
from modelkiln_service.diagnostics import Problem
from modelkiln_service.shapes import Shape, TensorType, checks

_Padding = Annotated[
    int | tuple[int, ...] | Literal["same", "valid"],
    per_axis(integer(0, MAX_WINDOW), spreads=True, words=("same", "valid")),
]
_AFTER_PADDING = ("dilation", "groups", "bias", "padding_mode")


class _Convolution(Builtin):
    in_channels: Count | None = None
    out_channels: Count
    kernel_size: Sizes
    stride: Steps = 1
    dilation: Steps = 1
    groups: Count = 1
    bias: Flag = True

    def keywords(self) -> dict[str, Any]:
        """In torch's order, which has the padding before the dilation."""
        return dict(sorted(super().keywords().items(), key=lambda item: item[0] in _AFTER_PADDING))

    def conflicts(self) -> Iterator[Problem]:
        if self.out_channels % self.groups:
            yield self._ungrouped(self.out_channels, "output")
        elif self.in_channels and self.in_channels % self.groups:
            yield self._ungrouped(self.in_channels, "input")

    def _ungrouped(self, channels: int, side: str) -> Problem:
        hint = "groups must divide both in_channels and out_channels"
        return self.refuse("groups", f"which does not divide its {channels} {side} channels", hint)

    def _read(self, context: InferContext) -> tuple[Shape, int, Shape]:
        """The output's sizes up to its channels, the input's channels, and the input's spatial sizes."""
        checks.like_weights(context)
        leading, sizes = checks.spatial(context, self.axes)
        hint = self._if_batch_is_missing() if len(leading) == 1 else ""
        channels = context.size_param("in_channels", self.in_channels, leading[-1], "input channels", if_unfixed=hint)
        if channels % self.groups:
            raise self._ungrouped(channels, "input")
        return (*leading[:-1], self.out_channels), channels, sizes

    def _if_batch_is_missing(self) -> str:
        smaller = self.type_name().replace(f"{self.axes}d", f"{self.axes - 1}d")
        return (
            f"{self.axes + 1} axes are read as one sample, [C, {checks.spatial_form(self.axes)}]: for a batch, "
            f"{f'use {smaller}, or ' if self.axes > 1 else ''}add the channel axis with Unsqueeze"
        )

    def _filter(self, channels: int) -> tuple[int, ...]:
        return (channels // self.groups, *spread(self.kernel_size, self.axes))

    def _weights(self, count: int, shape: tuple[int, ...]) -> Iterator[Weight]:
        initialiser = by_fan_in(math.prod(shape))
        yield Weight("weight", (count, *shape), initialiser)
        if self.bias:
            yield Weight("bias", (self.out_channels,), initialiser)


class _Conv(_Convolution):
    """A convolution, over a batch or one sample."""

    padding: _Padding = 0
    padding_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros"

    def conflicts(self) -> Iterator[Problem]:
        yield from super().conflicts()
        if self.padding == "same" and self.stride != 1:
            yield self.refuse("padding", "which torch has only for a stride of 1", "give the padding as a number")

    def canonical(self) -> Component:
        return self.but(padding=0) if self.padding == "valid" else self

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        leading, channels, sizes = self._read(context)
        padding = 0 if isinstance(self.padding, str) else self.padding
        along = windows(self.axes, self.kernel_size, self.stride, padding, self.dilation)
        if self.padding_mode in ("reflect", "circular"):
            for window in along:
                widest = window.span // 2 if self.padding == "same" else window.padding
                hint = f"{self.padding_mode} padding copies from the input: use less of it, or another padding_mode"
                least = widest + (self.padding_mode == "reflect")
                checks.long_enough(context, window.axis, least, param="padding", hint=hint)
        output = TensorType(leading + (sizes if self.padding == "same" else slide(context, along)), context.dtype)
        context.count_macs(*output.shape, *self._filter(channels))
        return {"output": output}

    def weights(self) -> Iterator[Weight]:
        return self._weights(self.out_channels, self._filter(known(self.in_channels)))


class _ConvTranspose(_Convolution):
    """A transposed convolution. A tensor wired to `output_size` lends its spatial sizes to the output."""

    input_ports = (Port("input"), Port("output_size", optional=True, differentiable=False))

    padding: Margins = 0
    output_padding: Margins = 0
    padding_mode: Literal["zeros"] = "zeros"

    def conflicts(self) -> Iterator[Problem]:
        yield from super().conflicts()
        along = windows(self.axes, self.kernel_size, self.stride, self.padding, self.dilation)
        extras = spread(self.output_padding, self.axes)
        if any(extra >= max(window.stride, window.dilation) for window, extra in zip(along, extras, strict=True)):
            reason = "which must be smaller than the stride or the dilation"
            yield self.refuse("output_padding", reason, "lower it, or use less padding")

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        leading, _, _ = self._read(context)
        along = windows(self.axes, self.kernel_size, self.stride, self.padding, self.dilation)
        if "output_size" in context.inputs:
            sizes = requested_sizes(context, along, may_shrink=False)
        else:
            sizes = unslide(context, along, self.output_padding)
        context.count_macs(*context.inputs["input"].shape, *self._filter(self.out_channels))
        return {"output": TensorType(leading + sizes, context.dtype)}

    def weights(self) -> Iterator[Weight]:
        return self._weights(known(self.in_channels), self._filter(self.out_channels))

    def call(self, call: Call) -> Expr:
        return code.call(call.module, [call.inputs["input"]], output_size_keyword(call, self.axes))


class Conv1d(_Conv):
    axes = 1


class Conv2d(_Conv):
    axes = 2


class Conv3d(_Conv):
    axes = 3


class ConvTranspose1d(_ConvTranspose):
    axes = 1


class ConvTranspose2d(_ConvTranspose):
    axes = 2


class ConvTranspose3d(_ConvTranspose):
    axes = 3


LazyConv1d = lazy(Conv1d, "in_channels")
LazyConv2d = lazy(Conv2d, "in_channels")
LazyConv3d = lazy(Conv3d, "in_channels")
LazyConvTranspose1d = lazy(ConvTranspose1d, "in_channels")
LazyConvTranspose2d = lazy(ConvTranspose2d, "in_channels")
LazyConvTranspose3d = lazy(ConvTranspose3d, "in_channels")
