"""Bands: large parts of a box, each made once and shared by the threads that fill it.

A few rows of a transposed tensor are a few elements from every row of its file. Made a step at a time, each step
would read the file from end to end.
"""

from __future__ import annotations

import math
from threading import Lock

import numpy as np

from modelkiln.weights.box_views import fill_span
from modelkiln.weights.boxes import Box, Runs
from modelkiln.weights.elements import STORAGE, Array, Filler

_BANDS_AHEAD = 2
"""A thread whose band is being made by another makes one of the next, rather than wait."""


class _Band:
    def __init__(self, start: int, size: int) -> None:
        self.start, self.size = start, size
        self.lock = Lock()
        self.elements: Array | None = None
        self.unread = size


class BandedFiller:
    """Takes consecutive elements of its box, at about the same place in every thread. A band is freed once read."""

    def __init__(self, filler: Filler, dtype: str, box: Box, band_size: int) -> None:
        self._filler, self._dtype, self._box = filler, dtype, box
        slabs = (math.prod(box.shape[axis:]) for axis in range(len(box.shape) + 1))
        slab = next(size for size in slabs if size <= band_size)
        self._size = band_size // slab * slab
        self._bands: dict[int, _Band] = {}

    def __call__(self, runs: Runs, out: Array) -> None:
        start = self._box.count_before(int(runs.starts[0]))
        while len(out):
            number, within = divmod(start, self._size)
            part, out = out[: self._size - within], out[self._size - within :]
            if (elements := self._take(number, len(part))) is None:
                fill_span(self._filler, self._box, start, part)
            else:
                np.copyto(part, elements[within : within + len(part)])
            start += len(part)

    def _take(self, number: int, count: int) -> Array | None:
        """The band's elements, or None if they have all been read once already."""
        band = self._band(number)
        if band.elements is None and band.lock.locked():
            self._make_one_ahead(number)
        with band.lock:
            self._make(band)
            elements, band.unread = band.elements, band.unread - count
            if band.unread <= 0:
                band.elements = None
        return elements

    def _make_one_ahead(self, number: int) -> None:
        later = range(number + 1, -(-self._box.size // self._size))[:_BANDS_AHEAD]
        for band in map(self._band, later):
            if band.elements is None and band.lock.acquire(blocking=False):
                try:
                    self._make(band)
                finally:
                    band.lock.release()
                return

    def _make(self, band: _Band) -> None:
        if band.elements is None and band.unread > 0:
            fill_span(self._filler, self._box, band.start, elements := np.empty(band.size, STORAGE[self._dtype]))
            band.elements = elements

    def _band(self, number: int) -> _Band:
        start = number * self._size
        return self._bands.setdefault(number, _Band(start, min(self._size, self._box.size - start)))
