"""NumPy storage for each dtype, and conversions that round as torch's do.

NumPy has no bfloat16. It is held as uint16: the upper half of a float32.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from modelkiln_service.shapes import DType

Array: TypeAlias = NDArray[Any]

CHUNK_ELEMENTS = 1 << 18
"""A tensor is made this much at a time. The values do not depend on this number, if it is a multiple of four."""

Filler: TypeAlias = Callable[[int, Array], None]
"""Writes one chunk of a flattened tensor, given the index of its first element. Any thread may call it."""

STORAGE: dict[DType, np.dtype[Any]] = {
    dtype: np.dtype("uint16" if dtype is DType.BFLOAT16 else dtype.value).newbyteorder("<") for dtype in DType
}

_BFLOAT16_NAN = 0x7FC0


def decode(stored: Array, dtype: DType) -> Array:
    """The numbers that stored elements stand for."""
    return (stored.astype(np.uint32) << 16).view(np.float32) if dtype is DType.BFLOAT16 else stored


def encode(values: Array, dtype: DType, out: Array) -> None:
    """Rounds to nearest, ties to even. What is too large for the dtype becomes infinite."""
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype in (DType.FLOAT16, DType.BFLOAT16):
            values = values.astype(np.float32, copy=False)
        np.copyto(out, _bfloat16_bits(values) if dtype is DType.BFLOAT16 else values, casting="unsafe")


def _bfloat16_bits(values: Array) -> Array:
    bits = values.view(np.uint32)
    rounded: Array = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    rounded[np.isnan(values)] = _BFLOAT16_NAN
    return rounded
