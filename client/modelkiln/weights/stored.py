"""Stored tensors: elements gathered from a file, and converted to the tensor's dtype."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from modelkiln.weights.boxes import Runs
from modelkiln.weights.elements import STORAGE, Array, Filler, decode, encode, scratch

Read: TypeAlias = Callable[[int, int], bytes | memoryview]
"""The bytes of a file from one offset to another."""

_WINDOW_BYTES = 1 << 20
"""Runs that start within one window are read together, with the gaps between them."""
_TINY_RUN_BYTES, _CHEAP_GAP_BYTES = 8, 4096
"""Between runs this tiny, a gap of up to this size costs less to read than to skip."""


@dataclass(frozen=True, slots=True)
class ExactRead:
    """A `Read` that can also skip the gaps between runs, and write straight into an array."""

    gather: Callable[[Sequence[int], memoryview], None]
    """Fills a buffer with equally long runs of bytes, one from each offset."""

    def __call__(self, start: int, stop: int) -> memoryview:
        self.gather([start], buffer := np.empty(stop - start, np.uint8).data)
        return buffer


def stored_filler(read: Read, offset_bytes: int, stored_dtype: str, dtype: str) -> Filler:
    storage = STORAGE[stored_dtype]

    def fill(runs: Runs, out: Array) -> None:
        if isinstance(read, ExactRead) and out.flags.c_contiguous and _is_worth_skipping(runs, storage.itemsize):
            raw = (out if stored_dtype == dtype else scratch("stored", len(out) * storage.itemsize, "u1")).view("u1")
            read.gather([offset_bytes + start * storage.itemsize for start in runs.starts.tolist()], raw.data)
            if stored_dtype != dtype:
                _convert(raw.view(storage), stored_dtype, dtype, out)
            return
        offsets = offset_bytes + runs.starts * storage.itemsize
        cuts = np.flatnonzero(np.diff(offsets // _WINDOW_BYTES)) + 1
        for first, last in pairwise([0, *cuts.tolist(), len(offsets)]):
            data = read(int(offsets[first]), int(offsets[last - 1]) + runs.length * storage.itemsize)
            elements, part = np.frombuffer(data, storage), out[first * runs.length : last * runs.length]
            if len(elements) != len(part):
                starts = runs.starts[first:last] - runs.starts[first]
                elements = sliding_window_view(elements, runs.length)[starts].ravel()
            _convert(elements, stored_dtype, dtype, part)

    return fill


def _is_worth_skipping(runs: Runs, element_bytes: int) -> bool:
    """Whether to read each run by itself. Gaps that add only a sixteenth are read, since a call costs more."""
    if len(runs.starts) == 1:
        return True
    gap = int(runs.starts[-1] - runs.starts[0]) / (len(runs.starts) - 1) - runs.length
    if runs.length * element_bytes <= _TINY_RUN_BYTES:
        return gap * element_bytes > _CHEAP_GAP_BYTES
    return gap * 16 > runs.length


def _convert(elements: Array, stored_dtype: str, dtype: str, out: Array) -> None:
    """Widening half precision is most of the work of most loads, so it is done in one pass, with no new array."""
    if stored_dtype == dtype:
        np.copyto(out, elements)
    elif (stored_dtype, dtype) == ("bfloat16", "float32"):
        np.left_shift(elements, 16, out=out.view("<u4"), dtype=np.uint32)
    elif (stored_dtype, dtype) == ("float16", "float32"):
        _float16_values().take(elements.view("<u2"), out=out, mode="wrap")
    else:
        encode(decode(elements, stored_dtype), dtype, out)


@cache
def _float16_values() -> Array:
    """By their bits. Looking one up takes half as long as NumPy's conversion."""
    with np.errstate(invalid="ignore"):
        return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(STORAGE["float32"])
