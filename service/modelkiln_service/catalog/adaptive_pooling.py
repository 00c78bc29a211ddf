"""Pooling to an output size that is given, whatever the input's."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from modelkiln_service import code
from modelkiln_service.catalog.builtin import Builtin, variants
from modelkiln_service.catalog.component import Call, InferContext
from modelkiln_service.catalog.params import MAX_WINDOW, Sizes, integer, number, per_axis
from modelkiln_service.catalog.windows import MaxPoolBase
from modelkiln_service.code import Expr
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.shapes import DType, Shape, TensorType, checks
from modelkiln_service.shapes.rules import pooling, resizing, spread


def _size_or_null(value: Any) -> int | None:
    return None if value is None else integer(1, MAX_WINDOW)(value)


class _Adaptive(Builtin):
    output_size: Annotated[int | tuple[int | None, ...], per_axis(_size_or_null)]

    def conflicts(self) -> Iterator[Problem]:
        if self.axes == 1 and self._keeps_an_axis:
            yield self.refuse("output_size", "which leaves nothing to pool", "give a size")

    @property
    def _wanted_sizes(self) -> tuple[int | None, ...]:
        return self.output_size if isinstance(self.output_size, tuple) else (self.output_size,) * self.axes

    @property
    def _keeps_an_axis(self) -> bool:
        """torch's module cannot be scripted then, so its function is called with the size at hand."""
        return None in self._wanted_sizes

    def constructor(self, dtype: DType) -> Expr | None:
        return None if self._keeps_an_axis else super().constructor(dtype)

    def _call(self, call: Call, function: str) -> Expr:
        if not self._keeps_an_axis:
            return super().call(call)
        tensor = call.inputs["input"]
        sizes = [
            wanted or code.expr("x.size(axis)", x=tensor, axis=axis)
            for axis, wanted in enumerate(self._wanted_sizes, -self.axes)
        ]
        return code.call(code.attribute(code.name("F"), function), [tensor, sizes])


class _AdaptiveAvgPool(_Adaptive):
    """Means over windows that are sized to give `output_size`. A null entry keeps that axis as it is."""

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        return {"output": pooling.adaptive_average_pool(context, self._wanted_sizes)}

    def call(self, call: Call) -> Expr:
        if call.types["input"].rank == self.axes:
            # Scripted, torch's module wants a leading axis.
            return code.expr("module(x.unsqueeze(0)).squeeze(0)", module=call.module, x=call.inputs["input"])
        return self._call(call, f"adaptive_avg_pool{self.axes}d")


class _AdaptiveMaxPool(MaxPoolBase, _Adaptive):
    """Maxima over windows that are sized to give `output_size`. A null entry keeps that axis as it is."""

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        return self.results(context, pooling.adaptive_max_pool(context, self._wanted_sizes))

    def call(self, call: Call) -> Expr:
        return self._call(call, f"adaptive_max_pool{self.axes}d{'_with_indices' if self.return_indices else ''}")


class _FractionalMaxPool(MaxPoolBase):
    """Maxima over windows at random steps, in training and evaluation alike."""

    is_random = True

    kernel_size: Sizes
    output_size: Sizes | None = None
    output_ratio: Annotated[float | tuple[float, ...], per_axis(number(0, 1))] | None = None

    def conflicts(self) -> Iterator[Problem]:
        if self.output_size is None and self.output_ratio is None:
            yield Problem(Code.MISSING_PARAM, "needs output_size or output_ratio", "add one of them to its params")
        elif self.output_size is not None and self.output_ratio is not None:
            yield self.refuse("output_ratio", "and an output_size too", "keep one of them")

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        tensor = checks.of_dtype(context, checks.FLOATING)
        leading, _ = checks.spatial(context, self.axes)
        sizes: Shape
        if self.output_ratio is not None:
            sizes = resizing.scaled(context, spread(self.output_ratio, self.axes), "output_ratio")
        else:
            sizes = spread(self.output_size or (), self.axes)
        # torch's kernel for three axes wants one place more than it uses.
        spare = self.axes == 3
        for axis, size, kernel in zip(range(-self.axes, 0), sizes, spread(self.kernel_size, self.axes), strict=True):
            hint = "use a smaller kernel or a smaller output"
            checks.long_enough(context, axis, size + kernel - 1 + spare, param="kernel_size", hint=hint)
        return self.results(context, tensor.with_shape(leading + sizes))

    def format_obstacle(self, format_name: str, inputs: Mapping[str, TensorType]) -> str | None:
        return "has no counterpart in ONNX" if format_name == "onnx" else None


AdaptiveAvgPool1d, AdaptiveAvgPool2d, AdaptiveAvgPool3d = variants(_AdaptiveAvgPool)
AdaptiveMaxPool1d, AdaptiveMaxPool2d, AdaptiveMaxPool3d = variants(_AdaptiveMaxPool)
FractionalMaxPool2d, FractionalMaxPool3d = variants(_FractionalMaxPool, [2, 3])
