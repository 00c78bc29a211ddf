"""Decompositions of functions that make coordinates from a size, which torch's own would take for a constant."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor


def _centred(count: int, gaps: int, dtype: torch.dtype, device: torch.device | None) -> Tensor:
    """`count` places either side of zero, `2 / gaps` apart."""
    offsets = 2 * torch.arange(count, device=device) - (count - 1)
    return offsets.to(dtype) / torch.scalar_tensor(gaps, dtype=torch.int64, device=device).clamp_min(1).to(dtype)


def _affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
    sizes, dtype = size[2:], torch.promote_types(theta.dtype, torch.float32)
    *slopes, grid = theta.to(dtype)[(slice(None), *[None] * len(sizes))].unbind(-1)
    for back, (slope, count) in enumerate(zip(slopes, reversed(sizes), strict=True), 1):
        places = _centred(count, count - 1 if align_corners else count, dtype, theta.device)
        grid = grid + slope * places[(slice(None), *[None] * back)]
    return grid.to(theta.dtype)


def _cosine_window(
    usual: Callable[..., Tensor], mean: float, length: int, periodic: bool = True, *more: Any, **named: Any
) -> Tensor:
    """Torch's translations into ONNX also ignore `periodic`."""
    if more or not named.keys() <= {"dtype", "device"}:
        return usual(length, periodic, *more, **named)
    dtype, count = named.get("dtype") or torch.float32, length + periodic
    places = _centred(count, count - 1, torch.promote_types(dtype, torch.float32), named.get("device"))[:length]
    is_single = torch.scalar_tensor(length, dtype=torch.int64, device=places.device) == 1
    return (mean + (1 - mean) * torch.cos(math.pi * places)).masked_fill(is_single, 1).to(dtype)


COORDINATE_DECOMPOSITIONS: dict[object, Callable[..., Any]] = {
    "_affine_grid": _affine_grid,
    torch.hann_window: partial(_cosine_window, torch.hann_window, 0.5),
    torch.hamming_window: partial(_cosine_window, torch.hamming_window, 0.54),
}
