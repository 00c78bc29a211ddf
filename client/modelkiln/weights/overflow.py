"""Detection of a checkpoint's finite values that become infinite in a narrower dtype, at the server or at a rank."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from modelkiln.weights.boxes import Runs
from modelkiln.weights.elements import STORAGE, Array, Filler, decode, scratch

INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F80_0000}


def watched(filler: Filler, dtype: str, wider: Filler, wider_dtype: str, on_overflow: Callable[[], object]) -> Filler:
    """`wider` gives the same elements before they are narrowed. It is asked only where `filler` gave an infinity."""

    def fill(runs: Runs, out: Array) -> None:
        filler(runs, out)
        if (infinite := _infinities(out, dtype)) is not None:
            wider(runs, before := np.empty(len(out), STORAGE[wider_dtype]))
            if np.isfinite(decode(before, wider_dtype)[infinite]).any():
                on_overflow()

    return fill


def _infinities(elements: Array, dtype: str) -> Array | None:
    """A mask of them, if there may be any. By their bits, since NumPy is slow in float16, and has no bfloat16."""
    bits = elements.view(f"<u{elements.itemsize}")
    sizes = np.bitwise_and(bits, np.iinfo(bits.dtype).max >> 1, out=scratch(f"sizes of {dtype}", len(bits), bits.dtype))
    return sizes == INFINITY_BITS[dtype] if sizes.max(initial=0) >= INFINITY_BITS[dtype] else None
