"""Pooling over windows of a given size, and unpooling."""

from collections.abc import Iterator, Mapping

from modelkiln_service import code
from modelkiln_service.catalog.builtin import Builtin, Function, call_in_float32
from modelkiln_service.catalog.component import Call, Component, InferContext, Port
from modelkiln_service.catalog.params import Flag, Integer, Margins, Real, Sizes, Steps, spread
from modelkiln_service.catalog.windows import (
    Maximum,
    output_size_keyword,
    requested_sizes,
    slide,
    unslide,
    windows,
)
from modelkiln_service.code import Expr
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.shapes import DType, Shape, TensorType, checks, format_shape
from modelkiln_service.shapes.rules.windows import Window


class _Pool(Builtin):
    kernel_size: Steps
    stride: Steps | None = None

    def canonical(self) -> Component:
        return self.but(stride=None) if self.stride == self.kernel_size else self

    def _windows(self, padding: Margins = 0, dilation: Steps = 1) -> list[Window]:
        return windows(self.axes, self.kernel_size, self.stride or self.kernel_size, padding, dilation)

    def _overpadding(self, padding: Margins) -> Iterator[Problem]:
        if any(window.padding > window.kernel // 2 for window in self._windows(padding)):
            yield self.refuse("padding", "which is more than half of its kernel_size", "use less padding")

    def _averaged(self, context: InferContext, padding: Margins, *, ceil_mode: bool) -> Shape:
        leading, _ = checks.spatial(context, self.axes)
        along = self._windows(padding)
        for window in along if self.axes == 3 else ():
            hint = "in three dimensions, torch wants the kernel to fit without the padding"
            checks.long_enough(context, window.axis, window.kernel, param="kernel_size", hint=hint)
        return leading + slide(context, along, ceil_mode=ceil_mode)


class _MaxPool(Maximum, _Pool):
    """The largest value of each window."""

    padding: Margins = 0
    dilation: Steps = 1
    ceil_mode: Flag = False

    def conflicts(self) -> Iterator[Problem]:
        return self._overpadding(self.padding)

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        checks.of_dtype(context, checks.NUMERIC if self.axes > 1 or self.gives_indices(context) else checks.FLOATING)
        checks.spatial(context, self.axes)
        along = self._windows(self.padding, self.dilation)
        sizes = slide(context, along, ceil_mode=self.ceil_mode)
        for window in along:
            if window.may_skip:
                hint = "a window would hold only padding: use less dilation"
                checks.long_enough(context, window.axis, window.dilation, param="dilation", hint=hint)
        return self.results(context, sizes)


class _AvgPool(_Pool):
    """The mean of each window."""

    padding: Margins = 0
    ceil_mode: Flag = False
    count_include_pad: Flag = True

    def conflicts(self) -> Iterator[Problem]:
        return self._overpadding(self.padding)

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        tensor = checks.of_dtype(context, checks.FLOATING | {DType.INT64})
        return {"output": tensor.with_shape(self._averaged(context, self.padding, ceil_mode=self.ceil_mode))}

    def call(self, call: Call) -> Expr:
        return call_in_float32(call) if self.axes == 3 else super().call(call)


class _DividedAvgPool(_AvgPool):
    divisor_override: Integer | None = None

    def conflicts(self) -> Iterator[Problem]:
        yield from super().conflicts()
        if self.divisor_override == 0:
            yield self.refuse("divisor_override", "and cannot divide by it", "leave it out to take the mean")


class _LPPool(_Pool):
    """The p-norm of each window."""

    kernel_size: Sizes
    norm_type: Real
    ceil_mode: Flag = False

    def conflicts(self) -> Iterator[Problem]:
        if self.norm_type == 0:
            yield self.refuse("norm_type", "and there is no such norm", "1 gives the sum, and 2 the length")

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        dtype = checks.floating_result(context.inputs["input"].dtype)
        return {"output": TensorType(self._averaged(context, 0, ceil_mode=self.ceil_mode), dtype)}

    def call(self, call: Call) -> Expr:
        return call_in_float32(call) if self.axes == 3 else super().call(call)


class _MaxUnpool(Function, _Pool):
    """Puts each maximum back where it was. Wire the pool's input to `output_size` if its windows left a remainder."""

    input_ports = (Port("input"), Port("indices"), Port("output_size", optional=True, differentiable=False))

    padding: Margins = 0

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        tensor = checks.of_dtype(context, checks.FLOATING)
        leading, _ = checks.spatial(context, self.axes)
        checks.of_dtype(context, (DType.INT64,), "indices")
        origin = checks.of_shape(context, "indices", tensor.shape, "wire the indices port of the matching pool").indexes
        along = self._windows(self.padding)
        sizes = (
            requested_sizes(context, along, may_shrink=True)
            if "output_size" in context.inputs
            else unslide(context, along)
        )
        # Indices count along the flattened input of the pool, so at any other size they are misplaced or out of range.
        if origin and (len(origin) != len(sizes) or not all(map(context.constraints.equal, origin, sizes))):
            expected, actual = format_shape(sizes), format_shape(origin)
            message = f"unpools to {expected}, and {context.producer('indices')} gives places in {actual}"
            hint = "wire the pool's input to output_size, and match the pool's kernel_size, stride and padding"
            raise Problem(Code.SHAPE_MISMATCH, message, hint, port="indices", expected=expected, actual=actual)
        return {"output": tensor.with_shape(leading + sizes)}

    def call(self, call: Call) -> Expr:
        # torch's module cannot be scripted, nor can its function with a bare number for a list.
        given = {"kernel_size": self.kernel_size, "stride": self.stride or self.kernel_size, "padding": self.padding}
        keywords = {name: list(spread(value, self.axes)) for name, value in given.items()}
        function = code.attribute(code.name("F"), f"max_unpool{self.axes}d")
        tensors = [call.inputs["input"], call.inputs["indices"]]
        return code.call(function, tensors, keywords | output_size_keyword(call, self.axes))


class MaxPool1d(_MaxPool):
    axes = 1


class MaxPool2d(_MaxPool):
    axes = 2


class MaxPool3d(_MaxPool):
    axes = 3


class AvgPool1d(_AvgPool):
    axes = 1


class AvgPool2d(_DividedAvgPool):
    axes = 2


class AvgPool3d(_DividedAvgPool):
    axes = 3


class LPPool1d(_LPPool):
    axes = 1


class LPPool2d(_LPPool):
    axes = 2


class LPPool3d(_LPPool):
    axes = 3


class MaxUnpool1d(_MaxUnpool):
    axes = 1


class MaxUnpool2d(_MaxUnpool):
    axes = 2


class MaxUnpool3d(_MaxUnpool):
    axes = 3
