"""Pooling over windows of a given size, and unpooling."""

from collections.abc import Iterator, Mapping
from itertools import starmap

from modelkiln_service import code
from modelkiln_service.catalog.builtin import Builtin, Function, call_in_float32, variants
from modelkiln_service.catalog.component import Call, Component, InferContext, Port
from modelkiln_service.catalog.params import Flag, Integer, Margins, Real, Sizes, Steps
from modelkiln_service.catalog.windows import MaxPoolBase, output_size_keyword
from modelkiln_service.code import Expr
from modelkiln_service.diagnostics import Problem
from modelkiln_service.shapes import TensorType, checks
from modelkiln_service.shapes.rules import pooling, spread
from modelkiln_service.shapes.rules.windows import Windows, windows


class _Pool(Builtin):
    kernel_size: Steps
    stride: Steps | None = None

    def canonical(self) -> Component:
        return self.but(stride=None) if self.stride == self.kernel_size else self

    def _windows(self, padding: Margins = 0, dilation: Steps = 1) -> Windows:
        return windows(self.axes, self.kernel_size, self.stride or self.kernel_size, padding, dilation)


class _MaxPool(MaxPoolBase, _Pool):
    """The largest value of each window."""

    padding: Margins = 0
    dilation: Steps = 1
    ceil_mode: Flag = False

    def conflicts(self) -> Iterator[Problem]:
        return starmap(self.refuse, pooling.conflicts(self._windows(self.padding)))

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        along, with_indices = self._windows(self.padding, self.dilation), self.gives_indices(context)
        output = pooling.max_pool(context, along, ceil_mode=self.ceil_mode, with_indices=with_indices)
        return self.results(context, output)


class _AvgPool(_Pool):
    """The mean of each window."""

    padding: Margins = 0
    ceil_mode: Flag = False
    count_include_pad: Flag = True

    def conflicts(self) -> Iterator[Problem]:
        return starmap(self.refuse, pooling.conflicts(self._windows(self.padding)))

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        return {"output": pooling.average_pool(context, self._windows(self.padding), ceil_mode=self.ceil_mode)}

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
        pooled = pooling.average_pool(context, self._windows(), ceil_mode=self.ceil_mode, dtypes=checks.ANY)
        return {"output": pooled.with_dtype(checks.floating_result(pooled.dtype))}

    def call(self, call: Call) -> Expr:
        return call_in_float32(call) if self.axes == 3 else super().call(call)


class _MaxUnpool(Function, _Pool):
    """Puts each maximum back where it was. Wire the pool's input to `output_size` if its windows left a remainder."""

    input_ports = (Port("input"), Port("indices"), Port("output_size", optional=True, differentiable=False))

    padding: Margins = 0

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        return {"output": pooling.unpool(context, self._windows(self.padding))}

    def call(self, call: Call) -> Expr:
        # torch's module cannot be scripted, nor can its function with a bare number for a list.
        given = {"kernel_size": self.kernel_size, "stride": self.stride or self.kernel_size, "padding": self.padding}
        keywords = {name: list(spread(value, self.axes)) for name, value in given.items()}
        function = code.attribute(code.name("F"), f"max_unpool{self.axes}d")
        tensors = [call.inputs["input"], call.inputs["indices"]]
        return code.call(function, tensors, keywords | output_size_keyword(call, self.axes))


MaxPool1d, MaxPool2d, MaxPool3d = variants(_MaxPool)
(AvgPool1d,) = variants(_AvgPool, [1])
AvgPool2d, AvgPool3d = variants(_DividedAvgPool, [2, 3], name="AvgPool")
LPPool1d, LPPool2d, LPPool3d = variants(_LPPool)
MaxUnpool1d, MaxUnpool2d, MaxUnpool3d = variants(_MaxUnpool)
