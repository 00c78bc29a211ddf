"""From runs back to boxes, for the sources that map a box of their result to boxes of their operands."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import DTypeLike

from modelkiln.weights.boxes import Box, Runs
from modelkiln.weights.elements import Array, Filler


def box_views(runs: Runs, shape: Sequence[int], out: Array) -> Iterator[tuple[list[range], Array]]:
    """Boxes that hold exactly the runs' elements, each with its view of `out`.

    Runs at equal distances along an axis share a box. After a reshape that cuts across axes, each may need its own.
    """
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    rows, length, number = out.reshape(-1, runs.length), runs.length, 0
    distances = np.diff(runs.starts)
    ends = [*(np.flatnonzero(np.diff(distances)) + 1).tolist(), len(distances)]
    while number < len(rows):
        first, axis, positions = int(runs.starts[number]), 0, range(1)
        if number < len(distances):
            distance = int(distances[number])
            axis, stride = next(each for each in enumerate(strides) if each[1] <= distance)
            if distance % stride == 0 and first % stride + length <= stride:
                count = ends[bisect_left(ends, number + 1)] - number + 1
                positions = range(first // stride % shape[axis], shape[axis], distance // stride)[:count]
        rest = rows[number : number + len(positions)]
        for ranges in span_boxes(shape, first, first + length):
            size = math.prod(map(len, ranges))
            if len(positions) > 1:
                ranges[axis] = positions
            yield ranges, rest[:, :size].reshape([len(each) for each in ranges])
            rest = rest[:, size:]
        number += len(positions)


def span_boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[list[range]]:
    """The fewest boxes that hold the elements from `start` to `stop`, in order."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while start < stop:
        ranges, size = [], 0
        for extent, stride in zip(shape, strides, strict=True):
            position = start // stride % extent
            if size:
                ranges.append(range(extent))
                continue
            count = 0 if start % stride else min((stop - start) // stride, extent - position)
            ranges.append(range(position, position + max(count, 1)))
            size = count * stride
        yield ranges
        start += size or 1  # A scalar has no axis to count it.


def span_slices(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[slice, ...]]:
    """`span_boxes`, as indices of an array."""
    return (tuple(slice(each.start, each.stop) for each in box) for box in span_boxes(shape, start, stop))


def fill_box(filler: Filler, shape: Sequence[int], ranges: Sequence[range], view: Array) -> None:
    """Writes a box of the filler's tensor into an array of the box's shape, which need not be contiguous."""
    dense = view if view.flags.c_contiguous else np.empty(view.shape, view.dtype)
    fill_span(filler, Box(shape, tuple(ranges)), 0, dense.reshape(-1))
    if dense is not view:
        np.copyto(view, dense)


def gathered(filler: Filler, shape: Sequence[int], positions: Sequence[Array], dtype: DTypeLike) -> Array:
    """The elements of the filler's tensor at these positions on each axis, which ascend."""
    out = np.empty([len(each) for each in positions], dtype)
    starts, length, stride = np.zeros(1, np.int64), 1, 1
    for extent, each in zip(reversed(shape), reversed(positions), strict=True):
        if length == stride and each[-1] - each[0] < len(each):
            starts, length = starts + each[0] * stride, length * len(each)
        else:
            starts = np.add.outer(each * stride, starts).ravel()
        stride *= extent
    filler(Runs(starts, length), out.reshape(-1))
    return out


def fill_span(filler: Filler, box: Box, start: int, out: Array) -> None:
    """Fills a flat array with the box's elements from `start`, in as few calls as it can."""
    for runs in box.runs(start, start + len(out), len(out)):
        filler(runs, out[: runs.size])
        out = out[runs.size :]
