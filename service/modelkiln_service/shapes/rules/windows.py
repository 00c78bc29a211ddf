"""The arithmetic of a window that slides along an axis."""

from typing import NamedTuple

from modelkiln_service.shapes.sizes import Size


class Window(NamedTuple):
    axis: int
    """Counted from the end."""
    kernel: int
    stride: int
    padding: int
    dilation: int

    @property
    def span(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    def overhang(self, *, ceil_mode: bool = False) -> int:
        """Added to a size, it gives the last place where a window may start, counted from the padding's edge."""
        overhang = 2 * self.padding - self.span
        # A last window that is cut short must still start inside the input.
        return min(overhang + self.stride - 1, self.padding - 1) if ceil_mode else overhang

    def positions(self, size: Size, *, ceil_mode: bool = False) -> Size:
        return (size + self.overhang(ceil_mode=ceil_mode)) // self.stride + 1

    def covered(self, count: Size) -> Size:
        """The smallest size that holds this many windows."""
        return (count - 1) * self.stride - self.overhang()

    @property
    def may_skip(self) -> bool:
        """Whether it steps over an input shorter than its dilation. A max pool's gradient then writes out of bounds."""
        return self.padding > 0 and self.dilation > 1
