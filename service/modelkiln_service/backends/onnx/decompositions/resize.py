"""Decompositions of `interpolate` and `grid_sample`. ONNX's Resize rounds some indices otherwise than torch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from modelkiln_service.backends.export.adaptive_pooling import adaptive_avg_pool

_FAR_OUTSIDE = 16.0
"""A coordinate at which even a bicubic window misses an image of one pixel."""
_SMALL_IMAGE = 128
"""Up to this height plus width, torch resizes with a kernel that ignores a factor which changes nothing, or doubles."""


def resize(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize is kept where it is exact, since runtimes have fast kernels for it."""
    lengths, factors = input.shape[2:], _per_axis(scale_factor, input)
    if size is None and mode == "nearest" and all(factor in (1, 2, 4, 8, 16, 32) for factor in factors):
        return F.interpolate(input, None, factors, mode)
    sizes = _per_axis(size, input) if size is not None else list(map(_scaled, lengths, factors))
    if size is not None or recompute_scale_factor:
        factors = [None] * len(sizes)
    if mode == "area":
        return adaptive_avg_pool(len(sizes), input, sizes)
    if mode.startswith("nearest"):
        return _nearest(input, sizes, factors, 0.5 if mode == "nearest-exact" else 0)
    if antialias:
        return _separably(_filtered, input, sizes, factors, mode == "bicubic", bool(align_corners))
    if align_corners or all(factor is None or factor == int(factor) for factor in factors):
        return F.interpolate(input, sizes, None, mode, align_corners)
    return _separably(_sampled, input, sizes, factors, mode == "bicubic", False)


def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    """ONNX Runtime misplaces a coordinate that overflows its integers. Unless it is reflected, a nearer one will do."""
    near = grid if padding_mode == "reflection" else grid.clamp(-_FAR_OUTSIDE, _FAR_OUTSIDE)
    return F.grid_sample(input, near, mode, padding_mode, bool(align_corners))


def _per_axis(value: Any, input: Tensor) -> list[Any]:
    return list(value) if isinstance(value, Sequence) else [value] * (input.dim() - 2)


def _scaled(length: Any, factor: float) -> Any:
    """In double precision, as torch has it. ONNX's arithmetic on sizes would be in single."""
    numerator, denominator = float(factor).as_integer_ratio()
    if denominator <= 1024:
        return length * numerator // denominator
    if isinstance(length, int):
        return math.floor(length * factor)
    return length * round(factor * 2**32 + 0.5) // 2**32


def _number(size: Any) -> Tensor:
    return torch.scalar_tensor(size, dtype=torch.int64)


def _step(length: Any, size: Any, factor: float | None, dtype: torch.dtype) -> Tensor:
    """How far apart in the input two neighbours of the output are."""
    if factor is not None:
        return torch.tensor(1 / factor, dtype=dtype)
    return _number(length).to(dtype) / _number(size).to(dtype)


def _nearest(input: Tensor, sizes: list[Any], factors: list[Any], offset: float) -> Tensor:
    for axis, (size, factor) in enumerate(zip(sizes, factors, strict=True), 2):
        length, places = input.size(axis), torch.arange(size)
        index = ((places.float() + offset) * _step(length, size, factor, torch.float32)).floor().long()
        if factor is not None and len(sizes) == 2 and not offset:
            is_small = _number(sum(sizes)) <= _SMALL_IMAGE
            for times in (1, 2):
                index = torch.where(is_small & (_number(size - times * length) == 0), places // times, index)
        input = input.index_select(axis, torch.minimum(index, _number(length - 1)))
    return input


def _separably(
    along: Callable[..., Tensor], input: Tensor, sizes: list[Any], factors: list[Any], is_cubic: bool, is_aligned: bool
) -> Tensor:
    result = input.to(torch.promote_types(input.dtype, torch.float32))
    for axis, (size, factor) in enumerate(zip(sizes, factors, strict=True), 2):
        length = input.size(axis)
        step = _step(length, size, factor, result.dtype)
        if is_aligned:
            step = _step(length - 1, torch.sym_max(size - 1, 1), None, result.dtype) * (_number(size) > 1)
        result = along(result.transpose(axis, -1), size, step, is_cubic).transpose(axis, -1)
    return (result if input.is_floating_point() else result.round().clamp(0, 255)).to(input.dtype)


def _cubic(distance: Tensor, slope: float) -> Tensor:
    """Keys' kernel, for distances that are not negative."""
    near = ((slope + 2) * distance - (slope + 3)) * distance.square() + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * slope
    return torch.where(distance < 1, near, torch.where(distance < 2, far, 0))


def _sampled(rows: Tensor, size: Any, step: Tensor, is_cubic: bool) -> Tensor:
    """From the two or four elements around each place."""
    length, counted = rows.size(-1), torch.arange(size).to(rows.dtype)
    places = (counted + 0.5) * step - 0.5
    if not is_cubic:
        places = torch.where(_number(size - length) == 0, counted, places.clamp_min(0))
    taps = places.floor().unsqueeze(-1) + torch.tensor([-1, 0, 1, 2] if is_cubic else [0, 1])
    distance = (taps - places.unsqueeze(-1)).abs()
    index = torch.minimum(taps.long().clamp_min(0), _number(length - 1))
    return (rows[..., index] * (_cubic(distance, -0.75) if is_cubic else 1 - distance)).sum(-1)


def _filtered(rows: Tensor, size: Any, step: Tensor, is_cubic: bool) -> Tensor:
    """With antialiasing: from every element, by a kernel that widens as the image shrinks."""
    length = rows.size(-1)
    sources, counted = torch.arange(length).to(rows.dtype).unsqueeze(-1), torch.arange(size).to(rows.dtype)
    distance = (sources + 0.5 - (counted + 0.5) * step).abs() / step.clamp_min(1)
    weights = _cubic(distance, -0.5) if is_cubic else (1 - distance).clamp_min(0)
    return rows @ torch.where(
        _number(size - length) == 0, (sources == counted).to(rows.dtype), weights / weights.sum(0)
    )
