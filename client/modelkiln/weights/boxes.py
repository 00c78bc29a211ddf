"""Boxes: the part of a tensor that a range on each axis selects, and where its elements are in the whole tensor."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

_MOST_RUNS = 1 << 14
"""At a time, since each costs some tens of bytes while it is made."""


class Runs(NamedTuple):
    """Equally long runs of consecutive elements of a flattened tensor, in ascending order."""

    starts: NDArray[np.int64]
    length: int

    @property
    def size(self) -> int:
        return len(self.starts) * self.length

    def indices(self) -> NDArray[np.int64]:
        """The number of each element in the tensor."""
        return (self.starts[:, None] + np.arange(self.length)).ravel()

    def count_before(self, index: int) -> int:
        """How many of the elements come before this one of the tensor."""
        return int((index - self.starts).clip(0, self.length).sum())


class Box(NamedTuple):
    """A range on each axis of a tensor, with positive steps. Its elements are numbered in row-major order."""

    tensor_shape: Sequence[int]
    ranges: tuple[range, ...]

    @classmethod
    def of(cls, tensor_shape: Sequence[int], slices: Sequence[slice] = ()) -> Self:
        """Slices are read as Python reads them, and the axes that have none are whole."""
        sliced = (range(size)[part] for size, part in zip(tensor_shape, slices, strict=False))
        return cls(tensor_shape, (*sliced, *map(range, tensor_shape[len(slices) :])))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.ranges))

    @property
    def size(self) -> int:
        return math.prod(map(len, self.ranges))

    @property
    def span(self) -> range:
        """The elements of the tensor from its first to its last. It must have some."""
        axes = list(zip(self.ranges, self._strides(), strict=True))
        return range(
            sum(axis[0] * stride for axis, stride in axes), sum(axis[-1] * stride for axis, stride in axes) + 1
        )

    def count_before(self, index: int) -> int:
        """How many of its elements come before this one of the tensor. It must have some."""
        count, inner = 0, self.size
        for axis, stride in zip(self.ranges, self._strides(), strict=True):
            position, index = divmod(index, stride)
            inner //= len(axis)
            count += bisect_left(axis, position) * inner
            if position not in axis:
                return count
        return count + min(index, 1)  # Only a scalar leaves a remainder.

    def runs(self, start: int, stop: int, most: int) -> Iterator[Runs]:
        """Where its elements from `start` to `stop` are in the tensor, at most `most` of them at a time."""
        outer, length, first = list(zip(self.ranges, self._strides(), strict=True)), 1, 0
        # An axis extends the runs if every axis within it is whole.
        while outer and outer[-1][1] == length and (outer[-1][0].step == 1 or len(outer[-1][0]) == 1):
            axis, _ = outer.pop()
            first, length = first + axis.start * length, len(axis) * length
        while start < stop:
            run, within = divmod(start, length)
            wanted = min(stop - start, most)
            count = 1 if within else min(max(wanted // length, 1), _MOST_RUNS)
            numbers, starts = np.arange(run, run + count, dtype=np.int64), np.full(count, first + within, np.int64)
            for axis, stride in reversed(outer):
                numbers, positions = np.divmod(numbers, len(axis))
                starts += (axis.start + positions * (axis.step if len(axis) > 1 else 0)) * stride
            yield (runs := Runs(starts, min(length - within, wanted)))
            start += runs.size

    def _strides(self) -> list[int]:
        return [math.prod(self.tensor_shape[axis + 1 :]) for axis in range(len(self.ranges))]
