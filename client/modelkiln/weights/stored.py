"""Stored tensors: elements gathered from a file, and converted to the tensor's dtype."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from modelkiln.weights.boxes import Runs
from modelkiln.weights.elements import STORAGE, Array, Filler, decode, encode

Read: TypeAlias = Callable[[int, int], bytes | memoryview]
"""The bytes of a file from one offset to another."""

_WINDOW_BYTES = 1 << 20
"""Runs that start within one window are read together, with the gaps between them."""


def stored_filler(read: Read, offset_bytes: int, stored_dtype: str, dtype: str) -> Filler:
    storage = STORAGE[stored_dtype]

    def fill(runs: Runs, out: Array) -> None:
        offsets = offset_bytes + runs.starts * storage.itemsize
        cuts = np.flatnonzero(np.diff(offsets // _WINDOW_BYTES)) + 1
        for first, last in pairwise([0, *cuts.tolist(), len(offsets)]):
            data = read(int(offsets[first]), int(offsets[last - 1]) + runs.length * storage.itemsize)
            elements, part = np.frombuffer(data, storage), out[first * runs.length : last * runs.length]
            if len(elements) != len(part):
                starts = runs.starts[first:last] - runs.starts[first]
                elements = sliding_window_view(elements, runs.length)[starts].ravel()
            if stored_dtype == dtype:
                np.copyto(part, elements)
            else:
                encode(decode(elements, stored_dtype), dtype, part)

    return fill
