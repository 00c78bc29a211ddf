"""Convolutions, and their transposes. `weight_norm` is as in [Linear](#linear)."""

from collections.abc import Iterator, Mapping
from itertools import starmap
from typing import Annotated, Any, Literal, Self

from modelkiln_service import code
from modelkiln_service.catalog.builtin import known, lazy, variants
from modelkiln_service.catalog.component import Call, InferContext, Port
from modelkiln_service.catalog.initialisers import Weight
from modelkiln_service.catalog.params import MAX_WINDOW, Count, Flag, Integer, Margins, Sizes, Steps, integer, per_axis
from modelkiln_service.catalog.weight_norm import WeightNormable
from modelkiln_service.catalog.windows import output_size_keyword
from modelkiln_service.code import Expr
from modelkiln_service.diagnostics import Problem
from modelkiln_service.shapes import TensorType, checks
from modelkiln_service.shapes.rules import Conflict, convolution, spread
from modelkiln_service.shapes.rules.windows import Windows, windows

_Padding = Annotated[
    int | tuple[int, ...] | Literal["same", "valid"],
    per_axis(integer(0, MAX_WINDOW), spreads=True, words=("same", "valid")),
]
_AFTER_PADDING = ("dilation", "groups", "bias", "padding_mode", "weight_norm_dim")


class _Convolution(WeightNormable):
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

    def _group_conflicts(self) -> list[Conflict]:
        of_output = convolution.group_conflicts(self.out_channels, self.groups, "output")
        return of_output or convolution.group_conflicts(self.in_channels or 0, self.groups, "input")

    def _in_channels(self, context: InferContext) -> int:
        actual = convolution.input_channels(context, self.axes, (context.dtype,))
        hint = self._if_batch_is_missing() if len(context.inputs["input"].shape) == self.axes + 1 else ""
        channels = context.size_param("in_channels", self.in_channels, actual, "input channels", if_unfixed=hint)
        for conflict in convolution.group_conflicts(channels, self.groups, "input"):
            raise self.refuse(*conflict)
        return channels

    def _if_batch_is_missing(self) -> str:
        smaller = self.type_name().replace(f"{self.axes}d", f"{self.axes - 1}d")
        return (
            f"{self.axes + 1} axes are read as one sample, [C, {checks.spatial_form(self.axes)}]: for a batch, "
            f"{f'use {smaller}, or ' if self.axes > 1 else ''}add the channel axis with Unsqueeze"
        )

    def _filter(self, channels: int) -> tuple[int, ...]:
        return (channels // self.groups, *spread(self.kernel_size, self.axes))

    def _weights(self, count: int, shape: tuple[int, ...]) -> Iterator[Weight]:
        return self.weight_and_bias((count, *shape), self.out_channels * self.bias)


class _Conv(_Convolution):
    """A convolution, over a batch or one sample."""

    padding: _Padding = 0
    padding_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros"
    weight_norm: Flag = False
    weight_norm_dim: Integer | None = 0

    def conflicts(self) -> Iterator[Problem]:
        of_padding = convolution.padding_conflicts(self.padding, self.stride)
        yield from starmap(self.refuse, self._group_conflicts() + of_padding)
        yield from super().conflicts()

    def canonical(self) -> Self:
        return self.but(padding=0).canonical() if self.padding == "valid" else super().canonical()

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        width, same, mode = self._in_channels(context) // self.groups, self.padding == "same", self.padding_mode
        padding = 0 if isinstance(self.padding, str) else self.padding
        along = windows(self.axes, self.kernel_size, self.stride, padding, self.dilation)
        return {"output": convolution.convolve(context, along, width, self.out_channels, same=same, padding_mode=mode)}

    def weights(self) -> Iterator[Weight]:
        return self._weights(self.out_channels, self._filter(known(self.in_channels)))


class _ConvTranspose(_Convolution):
    """A transposed convolution. A tensor wired to `output_size` lends its spatial sizes to the output."""

    input_ports = (Port("input"), Port("output_size", optional=True, differentiable=False))

    padding: Margins = 0
    output_padding: Margins = 0
    padding_mode: Literal["zeros"] = "zeros"
    weight_norm: Flag = False
    weight_norm_dim: Integer | None = 0

    def _windows(self) -> Windows:
        return windows(self.axes, self.kernel_size, self.stride, self.padding, self.dilation)

    def conflicts(self) -> Iterator[Problem]:
        of_padding = convolution.output_padding_conflicts(self._windows(), self.output_padding)
        yield from starmap(self.refuse, self._group_conflicts() + of_padding)
        yield from super().conflicts()

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        self._in_channels(context)
        along, width, extra = self._windows(), self.out_channels // self.groups, self.output_padding
        return {"output": convolution.convolve_transposed(context, along, width, self.out_channels, extra)}

    def weights(self) -> Iterator[Weight]:
        return self._weights(known(self.in_channels), self._filter(self.out_channels))

    def call(self, call: Call) -> Expr:
        return code.call(call.module, [call.inputs["input"]], output_size_keyword(call, self.axes))


Conv1d, Conv2d, Conv3d = variants(_Conv)
ConvTranspose1d, ConvTranspose2d, ConvTranspose3d = variants(_ConvTranspose)
LazyConv1d = lazy(Conv1d, "in_channels")
LazyConv2d = lazy(Conv2d, "in_channels")
LazyConv3d = lazy(Conv3d, "in_channels")
LazyConvTranspose1d = lazy(ConvTranspose1d, "in_channels")
LazyConvTranspose2d = lazy(ConvTranspose2d, "in_channels")
LazyConvTranspose3d = lazy(ConvTranspose3d, "in_channels")
