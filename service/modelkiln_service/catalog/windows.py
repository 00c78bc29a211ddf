"""The checks on sliding windows that the layers of convolution, pooling and their inverses share."""

from collections.abc import Mapping
from typing import TypeAlias

from modelkiln_service import code
from modelkiln_service.catalog.builtin import Builtin
from modelkiln_service.catalog.component import Call, InferContext
from modelkiln_service.catalog.params import Flag, spread
from modelkiln_service.code import Expr
from modelkiln_service.shapes import DType, Shape, TensorType, checks, format_shape
from modelkiln_service.shapes.rules.windows import Window

PerAxis: TypeAlias = int | tuple[int, ...]


def windows(axes: int, kernel: PerAxis, stride: PerAxis, padding: PerAxis = 0, dilation: PerAxis = 1) -> list[Window]:
    columns = (spread(value, axes) for value in (kernel, stride, padding, dilation))
    return [Window(*row) for row in zip(range(-axes, 0), *columns, strict=True)]


def slide(context: InferContext, along: list[Window], *, ceil_mode: bool = False) -> Shape:
    """How many windows fit on each of the input's spatial axes. There must be one at least."""
    hint = "use a smaller kernel, more padding or a larger input"
    for window in along:
        checks.long_enough(context, window.axis, -window.overhang(ceil_mode=ceil_mode), param="kernel_size", hint=hint)
    return tuple(window.positions(context.inputs["input"].shape[window.axis], ceil_mode=ceil_mode) for window in along)


def unslide(context: InferContext, along: list[Window], extra: PerAxis = 0) -> Shape:
    """The sizes that the input's windows came from, each with `extra` added."""
    hint = "use less padding or a larger input"
    sizes = []
    for window, more in zip(along, spread(extra, len(along)), strict=True):
        least = 1 - (more - window.overhang() - 1) // window.stride
        checks.long_enough(context, window.axis, least, param="padding", hint=hint)
        sizes.append(window.covered(context.inputs["input"].shape[window.axis]) + more)
    return tuple(sizes)


def requested_sizes(context: InferContext, along: list[Window], *, may_shrink: bool) -> Shape:
    """The spatial sizes of what is wired to `output_size`. Each must be less than a stride from the natural one."""
    checks.present(context, "output_size", "wire a tensor that is always there")
    sizes = checks.of_rank(context, f"..., {checks.spatial_form(len(along))}", port="output_size").shape[-len(along) :]
    for window, size in zip(along, sizes, strict=True):
        natural = window.covered(context.inputs["input"].shape[window.axis])
        low, high = natural - (window.stride - 1) * may_shrink, natural + window.stride - 1
        if not (context.constraints.at_least(size, low) and context.constraints.at_least(high, size)):
            wants, actual = f"{low} to {high}", format_shape(context.inputs["output_size"].shape)
            hint = "wire the tensor that was downsampled, and match its kernel, stride and padding"
            place = f"a size from {wants} on axis {window.axis}"
            raise context.mismatch("output_size", place, expected=wants, actual=actual, hint=hint)
    return sizes


def output_size_keyword(call: Call, axes: int) -> dict[str, Expr]:
    if "output_size" not in call.inputs:
        return {}
    return {"output_size": code.expr("x.shape[start:]", x=call.inputs["output_size"], start=-axes)}


class Maximum(Builtin):
    """A pool that can say where each maximum was. Reading `indices` turns `return_indices` on."""

    output_ports = ("output", "indices")

    return_indices: Flag = False

    def gives_indices(self, context: InferContext) -> bool:
        return self.return_indices or "indices" in context.wanted

    def results(self, context: InferContext, sizes: Shape) -> Mapping[str, TensorType]:
        tensor = context.inputs["input"]
        output = tensor.with_shape(tensor.shape[: -self.axes] + sizes)
        if not self.gives_indices(context):
            return {"output": output}
        context.filled["return_indices"] = True
        return {"output": output, "indices": TensorType(output.shape, DType.INT64, indexes=tensor.shape[-self.axes :])}
