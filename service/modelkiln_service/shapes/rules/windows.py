"""Sliding windows: the size arithmetic and the checks that convolution, pooling and their inverses share."""

from functools import lru_cache
from typing import NamedTuple, TypeAlias

from modelkiln_service.shapes import checks
from modelkiln_service.shapes.checker import Checker
from modelkiln_service.shapes.rules import spread
from modelkiln_service.shapes.sizes import Size, minimum
from modelkiln_service.shapes.tensors import Shape, format_shape

PerAxis: TypeAlias = int | tuple[int, ...]


class Window(NamedTuple):
    """A window along one axis."""

    axis: int
    """Counted from the end."""
    kernel: Size
    """Symbolic only where a formula computes a convolution's weight."""
    stride: int
    padding: int
    dilation: int

    @property
    def span(self) -> Size:
        return self.dilation * (self.kernel - 1) + 1

    def overhang(self, *, ceil_mode: bool = False) -> Size:
        """Added to a size, it gives the last place where a window may start, counted from the padding's edge."""
        overhang = 2 * self.padding - self.span
        # A last window that is cut short must still start inside the input.
        return minimum(overhang + self.stride - 1, self.padding - 1) if ceil_mode else overhang

    def covered(self, count: Size) -> Size:
        """The smallest size that holds this many windows."""
        return (count - 1) * self.stride - self.overhang()


Windows: TypeAlias = tuple[Window, ...]


@lru_cache(maxsize=256)
def windows(axes: int, kernel: int | Shape, stride: PerAxis, padding: PerAxis = 0, dilation: PerAxis = 1) -> Windows:
    kernels = (kernel,) * axes if isinstance(kernel, int) else kernel
    columns = (spread(value, axes) for value in (stride, padding, dilation))
    return tuple(Window(*row) for row in zip(range(-axes, 0), kernels, *columns, strict=True))


def slide(checker: Checker, along: Windows, *, ceil_mode: bool = False) -> Shape:
    """How many windows fit on each of the input's spatial axes. There must be one at least."""
    hint = "use a smaller kernel, more padding or a larger input"
    shape, counts = checker.inputs["input"].shape, []
    for window in along:
        overhang = window.overhang(ceil_mode=ceil_mode)
        checks.long_enough(checker, window.axis, -overhang, param="kernel_size", hint=hint)
        counts.append((shape[window.axis] + overhang) // window.stride + 1)
    return tuple(counts)


def unslide(checker: Checker, along: Windows, extra: PerAxis = 0, *, may_shrink: bool = False) -> Shape:
    """The inverse of `slide`: the sizes of what is wired to `output_size`, or else the smallest ones plus `extra`."""
    if "output_size" in checker.inputs:
        return _requested_sizes(checker, along, may_shrink)
    sizes = []
    for window, more in zip(along, spread(extra, len(along)), strict=True):
        least = 1 - (more - window.overhang() - 1) // window.stride
        checks.long_enough(checker, window.axis, least, param="padding", hint="use less padding or a larger input")
        sizes.append(window.covered(checker.inputs["input"].shape[window.axis]) + more)
    return tuple(sizes)


def _requested_sizes(checker: Checker, along: Windows, may_shrink: bool) -> Shape:
    """Each must be less than a stride from the natural size."""
    checks.present(checker, "output_size", "wire a tensor that is always there")
    shape = checks.of_rank(checker, f"..., {checks.spatial_form(len(along))}", port="output_size").shape
    for window in along:
        size, natural = shape[window.axis], window.covered(checker.inputs["input"].shape[window.axis])
        low, high = natural - (window.stride - 1) * may_shrink, natural + window.stride - 1
        if not (checker.constraints.at_least(size, low) and checker.constraints.at_least(high, size)):
            wants = f"{low} to {high}"
            hint = "wire the tensor that was downsampled, and match its kernel, stride and padding"
            place = f"a size from {wants} on axis {window.axis}"
            raise checker.mismatch("output_size", place, expected=wants, actual=format_shape(shape), hint=hint)
    return shape[-len(along) :]
