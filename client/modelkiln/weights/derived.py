"""Fillers of source expressions. Each maps the elements that it is asked for to its operands', and reads only those.

The wanted dtype is passed down through the sources that only move elements, so a stored element is converted once,
straight into its place.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import TypeAlias

import numpy as np

from modelkiln.weights import expressions as ops
from modelkiln.weights.bands import BandedFiller
from modelkiln.weights.box_views import box_views, fill_box, gathered, span_boxes
from modelkiln.weights.boxes import Box, Runs
from modelkiln.weights.elements import STORAGE, Array, Filler, decode, encode
from modelkiln.weights.expressions import Expression, Shape, Stored
from modelkiln.weights.minifloats import EXPONENT_VALUES, FLOAT4_PAIRS, FLOAT8_VALUES

LeafFiller: TypeAlias = Callable[[Stored, str], Filler]
"""The filler of stored elements, in a dtype."""

_TILE_ELEMENTS = 1 << 17
"""Few enough to be transposed or converted within the CPU's cache."""
_BAND_ELEMENTS = 1 << 24
"""Fewer for a deep expression, each of whose steps may hold a copy."""
_LOCAL_ELEMENTS = 1 << 20
"""A permutation that moves elements no further than this needs no bands."""


def expression_filler(expression: Expression, dtype: str, leaf: LeafFiller, box: Box | None = None) -> Filler:
    """A filler for an expression. Given a `box`, it may read ahead, and must be asked only for that box."""
    filler = _filler(expression, dtype, leaf)
    if box is None or box.size <= _TILE_ELEMENTS or not any(map(_moves_far, ops.walk(expression))):
        return filler
    return BandedFiller(filler, dtype, box, _BAND_ELEMENTS // max(_depth(expression) - 3, 1))


def converted(filler: Filler, dtype: str, wanted: str) -> Filler:
    def fill(runs: Runs, out: Array) -> None:
        filler(runs, elements := np.empty(len(out), STORAGE[dtype]))
        for start in range(0, len(out), _TILE_ELEMENTS):
            tile = slice(start, start + _TILE_ELEMENTS)
            encode(decode(elements[tile], dtype), wanted, out[tile])

    return filler if dtype == wanted else fill


def shifted(filler: Filler, offset: int) -> Filler:
    """For the elements from `offset` on."""
    return lambda runs, out: filler(Runs(runs.starts + offset, runs.length), out)


def _filler(expression: Expression, dtype: str, leaf: LeafFiller) -> Filler:
    match source := expression.source:
        case Stored() if source.dtype in FLOAT8_VALUES:
            codes = leaf(source._replace(dtype="uint8"), "uint8")
            return converted(_looked_up(codes, FLOAT8_VALUES[source.dtype]), "float32", dtype)
        case Stored():
            return leaf(source, dtype)
        case ops.Slice(operand):
            return _sliced(_filler(operand, dtype, leaf), source)
        case ops.Concatenation(operands, axis):
            return _joined([_filler(each, dtype, leaf) for each in operands], [each.shape for each in operands], axis)
        case ops.Permutation(operand, axes):
            return _permuted(_filler(operand, dtype, leaf), operand.shape, axes)
        case ops.Conversion(operand):
            made = _filler(operand, expression.dtype, leaf)
        case ops.Arithmetic(operand, operator, value):
            made = _calculated(_filler(operand, expression.dtype, leaf), getattr(np, operator), value)
        case ops.Float4Pairs(operand):
            made = _unpacked(_filler(operand, "uint8", leaf))
        case ops.BlockScaled(values, scales):
            if scales.dtype == "uint8":
                factors = _looked_up(_filler(scales, "uint8", leaf), EXPONENT_VALUES)
            else:
                factors = _filler(scales, "float32", leaf)
            made = _scaled(_filler(values, "float32", leaf), factors, source)
    return converted(made, expression.dtype, dtype)


def _depth(expression: Expression) -> int:
    return 1 + max(map(_depth, expression.operands), default=0)


def _moves_far(expression: Expression) -> bool:
    if not isinstance(source := expression.source, ops.Permutation):
        return False
    first = next((axis for axis, moved in enumerate(source.axes) if axis != moved), len(source.axes))
    return math.prod(source.operand.shape[first:]) > _LOCAL_ELEMENTS


def _sliced(filler: Filler, source: ops.Slice) -> Filler:
    whole, axis = source.operand.shape, source.axis
    shape = _resized(whole, axis, source.stop - source.start)

    def fill(runs: Runs, out: Array) -> None:
        for ranges, view in box_views(runs, shape, out):
            ranges[axis] = _moved(ranges[axis], source.start)
            fill_box(filler, whole, ranges, view)

    return fill


def _joined(fillers: Sequence[Filler], shapes: Sequence[Shape], axis: int) -> Filler:
    bounds = [0, *accumulate(each[axis] for each in shapes)]
    shape, inner = _resized(shapes[0], axis, bounds[-1]), math.prod(shapes[0][axis + 1 :])

    def fill(runs: Runs, out: Array) -> None:
        first, last = int(runs.starts[0]) // inner, (int(runs.starts[-1]) + runs.length - 1) // inner
        row, position = divmod(first, bounds[-1])
        number = bisect_right(bounds, position) - 1
        # Most calls lie within one row of one operand, and need no boxes.
        if position + last - first < bounds[number + 1]:
            offset = (row * (shapes[number][axis] - bounds[-1]) - bounds[number]) * inner
            fillers[number](Runs(runs.starts + offset, runs.length), out)
            return
        for ranges, view in box_views(runs, shape, out):
            positions = ranges[axis]
            for number in range(bisect_right(bounds, positions[0]) - 1, bisect_right(bounds, positions[-1])):
                part = slice(bisect_left(positions, bounds[number]), bisect_left(positions, bounds[number + 1]))
                if positions[part]:
                    ranges[axis] = _moved(positions[part], -bounds[number])
                    fill_box(fillers[number], shapes[number], ranges, view[(*[slice(None)] * axis, part)])

    return fill


def _permuted(filler: Filler, source_shape: Shape, axes: Shape) -> Filler:
    shape, inverse = [source_shape[axis] for axis in axes], [axes.index(axis) for axis in range(len(axes))]

    def fill(runs: Runs, out: Array) -> None:
        for ranges, view in box_views(runs, shape, out):
            source_ranges, target = [ranges[axis] for axis in inverse], view.transpose(inverse)
            width = target.shape[-1]
            step = _TILE_ELEMENTS // width * width or _TILE_ELEMENTS
            for start in range(0, target.size, step):
                for tile in span_boxes(target.shape, start, min(start + step, target.size)):
                    slices = tuple(slice(each.start, each.stop) for each in tile)
                    parts = [whole[part] for whole, part in zip(source_ranges, slices, strict=True)]
                    fill_box(filler, source_shape, parts, target[slices])

    return fill


def _calculated(filler: Filler, operator: np.ufunc, value: float) -> Filler:
    def fill(runs: Runs, out: Array) -> None:
        filler(runs, out)
        with np.errstate(all="ignore"):
            operator(out, out.dtype.type(value), out=out)

    return fill


def _looked_up(filler: Filler, table: Array) -> Filler:
    def fill(runs: Runs, out: Array) -> None:
        filler(runs, codes := np.empty(len(out), np.uint8))
        table.take(codes, out=out, mode="wrap")  # Any mode but the default writes with no buffer.

    return fill


def _unpacked(filler: Filler) -> Filler:
    def pairs(runs: Runs) -> Array:
        filler(runs, codes := np.empty(runs.size, np.uint8))
        return FLOAT4_PAIRS.take(codes, mode="wrap").view(np.float32)

    def fill(runs: Runs, out: Array) -> None:
        if runs.length % 2 or (runs.starts % 2).any():
            indices = runs.indices()
            wanted, numbers = np.unique(indices // 2, return_inverse=True)
            pairs(Runs(wanted, 1)).take(2 * numbers + indices % 2, out=out)
        else:
            np.copyto(out, pairs(Runs(runs.starts // 2, runs.length // 2)))

    return fill


def _scaled(values: Filler, scales: Filler, source: ops.BlockScaled) -> Filler:
    def fill(runs: Runs, out: Array) -> None:
        values(runs, out)
        for ranges, view in box_views(runs, source.values.shape, out):
            blocks = [_blocks(positions, size) for positions, size in zip(ranges, source.block, strict=True)]
            factors = gathered(scales, source.scales.shape, [numbers for numbers, _ in blocks], np.float32)
            for axis, (_, counts) in reversed(list(enumerate(blocks))):
                if 1 < len(counts) < view.shape[axis]:
                    factors = factors.repeat(counts, axis)
            with np.errstate(all="ignore"):
                view *= factors

    return fill


@lru_cache(maxsize=16)
def _blocks(positions: range, size: int) -> tuple[Array, Array]:
    """The blocks that these positions are in, and how many are in each."""
    return np.unique(np.arange(positions.start, positions.stop, positions.step) // size, return_counts=True)


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _moved(positions: range, offset: int) -> range:
    return range(positions.start + offset, positions.stop + offset, positions.step)
