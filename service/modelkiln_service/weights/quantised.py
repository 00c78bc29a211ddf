"""Dequantisation: FP8 or MXFP4 values and their scales as one expression, and the keys that such pairs have."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from functools import lru_cache

from modelkiln.weights.expressions import (
    FLOATS,
    BlockScaled,
    Expression,
    Float4Pairs,
    MisfitError,
    Shape,
    permute,
    reshape,
)

FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
_EXPONENTS = ("uint8", "float8_e8m0fnu")
_FP8_SCALES = ("_scale_inv", "_scale")
"""Despite its name, the first is a factor too."""
_ACTIVATION_SCALES = ("activation_scale", "input_scale")
_MXFP4_BYTES = 16
_STATE_THE_SIZE = "state their size in a key rule, such as {block_size: [128, 128]}"


def dequantise(values: Expression, scales: Expression, format: str, block_size: Shape) -> Expression:
    return _fp8(values, scales, block_size) if format == "fp8" else _mxfp4(values, scales)


def is_quantised(values: Expression, format: str) -> bool:
    return values.dtype in FLOAT8 if format == "fp8" else values.dtype == "uint8"


def usual_pairs(tensors: Mapping[str, Expression], places: Container[str]) -> Iterator[tuple[str, str, str, str]]:
    """The format, the key of the result, and those of the values and the scales, where they have the usual names."""
    for key, values in tensors.items():
        if values.dtype in FLOAT8:
            if scales := next((key + ending for ending in _FP8_SCALES if key + ending in tensors), None):
                yield "fp8", key, key, scales
        elif values.dtype == "uint8" and key.endswith("_blocks") and key not in places:
            stem = key.removesuffix("_blocks")
            if f"{stem}_scales" in tensors:
                yield "mxfp4", stem, key, f"{stem}_scales"


def dequantise_usual(values: Expression, scales: Expression, format: str, block_size: Shape) -> Expression:
    """gpt-oss packs each expert's input axis, which its module has before the output axis."""
    result = dequantise(values, scales, format, block_size)
    return permute(result, (0, 2, 1)) if format == "mxfp4" and len(result.shape) == 3 else result


def activation_scales(key: str) -> list[str]:
    """The keys beside a weight that serve only a quantised product."""
    owner, dot, name = key.rpartition(".")
    return [f"{owner}{dot}{each}" for each in _ACTIVATION_SCALES] if name == "weight" else [f"{key}_activation_scale"]


def _fp8(values: Expression, scales: Expression, block_size: Shape) -> Expression:
    if values.dtype not in FLOAT8 or scales.dtype not in (*FLOATS, *_EXPONENTS):
        raise MisfitError(f"cannot dequantise {values} with the scales {scales} as FP8")
    rank = len(values.shape)
    if len(scales.shape) != rank and (scales.size == 1 or scales.shape == values.shape[: len(scales.shape)]):
        scales = reshape(scales, (*scales.shape, *[1] * rank)[:rank])
    blocks = _blocks(values.shape, scales.shape, block_size) if len(scales.shape) == rank else [[]]
    if not all(blocks):
        raise MisfitError(f"cannot divide {values} into blocks for the scales {scales}: {_STATE_THE_SIZE}")
    if unsure := next((sizes for sizes in blocks if len(sizes) > 1), None):
        raise MisfitError(
            f"cannot tell whether the scales {scales} of {values} are for blocks of {unsure[0]} or {unsure[1]}: "
            f"{_STATE_THE_SIZE}"
        )
    return Expression("float32", values.shape, BlockScaled(values, scales, tuple(sizes[0] for sizes in blocks)))


@lru_cache(maxsize=256)
def _blocks(shape: Shape, grid: Shape, stated: Shape) -> list[list[int]]:
    """On each axis, the sizes that a block may have: the stated one, or else an equal share or a power of two."""
    found = []
    for size, count, known in zip(shape, grid, (*[0] * len(shape), *stated)[len(stated) :], strict=True):
        likely = {size // max(count, 1) or 1, *(1 << power for power in range(size.bit_length()))}
        fitting = sorted(block for block in likely if -(-size // block) == count)
        found.append([known] if known and -(-size // known) == count else fitting)
    return found


def _mxfp4(values: Expression, scales: Expression) -> Expression:
    """A block's bytes may have an axis of their own, or not."""
    *rows, blocks = scales.shape or (0,)
    packed, shape = (*rows, blocks * _MXFP4_BYTES), (*rows, blocks * 2 * _MXFP4_BYTES)
    fits = scales.shape and values.shape in (packed, (*scales.shape, _MXFP4_BYTES))
    if not fits or values.dtype != "uint8" or scales.dtype not in _EXPONENTS:
        raise MisfitError(f"cannot dequantise {values} with the scales {scales} as MXFP4")
    numbers = Expression("float32", shape, Float4Pairs(reshape(values, packed)))
    return Expression("float32", shape, BlockScaled(numbers, scales, (*[1] * len(rows), 2 * _MXFP4_BYTES)))
