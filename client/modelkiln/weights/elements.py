"""NumPy storage for each dtype, and conversions that round as torch's do.

NumPy has no bfloat16. It is held as uint16: the upper half of a float32.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from modelkiln.weights.boxes import Runs
from modelkiln.weights.expressions import PLAIN

Array: TypeAlias = NDArray[Any]

Filler: TypeAlias = Callable[[Runs, Array], None]
"""Writes runs of one tensor's elements into a flat array, end to end. Any thread may call it."""

STORAGE: dict[str, np.dtype[Any]] = {
    dtype: np.dtype("uint16" if dtype == "bfloat16" else dtype).newbyteorder("<") for dtype in PLAIN
}

_BFLOAT16_NAN = 0x7FC0
_SCRATCH = threading.local()


def scratch(purpose: str, size: int, dtype: DTypeLike) -> Array:
    """An array that starts as zeros, and that this thread reuses: a new one would cost more than the arithmetic."""
    held: dict[str, Array] = vars(_SCRATCH)
    if purpose not in held or len(held[purpose]) < size:
        held[purpose] = np.zeros(size, dtype)
    return held[purpose][:size]


def decode(stored: Array, dtype: str) -> Array:
    """The numbers that stored elements stand for."""
    return (stored.astype(np.uint32) << 16).view(np.float32) if dtype == "bfloat16" else stored


def encode(values: Array, dtype: str, out: Array) -> None:
    """Rounds to nearest, ties to even. What is too large for the dtype becomes infinite."""
    with np.errstate(all="ignore"):
        if dtype in ("float16", "bfloat16"):
            values = values.astype(np.float32, copy=False)
        np.copyto(out, _bfloat16_bits(values) if dtype == "bfloat16" else values, casting="unsafe")


def _bfloat16_bits(values: Array) -> Array:
    bits = values.view(np.uint32)
    rounded: Array = np.right_shift(bits, 16, out=scratch("rounded", len(bits), np.uint32))
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    if np.isnan(values.max(initial=0)):
        rounded[np.isnan(values)] = _BFLOAT16_NAN
    return rounded
