"""Adaptive pooling, an axis at a time. ONNX has no such operator, and most of torch's take only a constant size."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional as F


def _windows(pooled: Tensor, axis: int, count: int) -> Tensor:
    """Which positions of an axis each of adaptive pooling's windows covers: bool[count, length]."""
    length = pooled.size(axis)
    window = torch.arange(count, device=pooled.device).unsqueeze(1)
    position = torch.arange(length, device=pooled.device)
    return (window * length < (position + 1) * count) & (position * count < (window + 1) * length)


def _pooled_axes(input: Tensor, axes: int, output_size: int | Sequence[int]) -> list[tuple[int, int]]:
    """From the last axis back, with the size that each is to have. An axis that keeps its size is left out."""
    sizes = output_size if isinstance(output_size, Sequence) else [output_size] * axes
    given = [(-back, size) for back, size in enumerate(reversed(sizes), 1) if size is not None]
    return [(axis, size) for axis, size in given if not statically_known_true(size == input.size(axis))]


def adaptive_avg_pool(axes: int, input: Tensor, output_size: int | Sequence[int]) -> Tensor:
    """A window is a box, so its mean can be taken an axis at a time."""
    pooled = _pooled_axes(input, axes, output_size)
    if whole := [axis for axis, count in pooled if statically_known_true(count == 1)]:
        input = input.mean(whole, keepdim=True)
    for axis, count in pooled:
        if axis not in whole:
            windows = _windows(input, axis, count).to(input.dtype)
            input = (input.transpose(axis, -1) @ (windows / windows.sum(1, keepdim=True)).T).transpose(axis, -1)
    return input


def _adaptive_max_pool(axes: int, input: Tensor, output_size: int | Sequence[int], return_indices: bool = False) -> Any:
    results = _with_indices(axes, input, output_size)
    return results if return_indices else results[0]


def _with_indices(
    axes: int, input: Tensor, output_size: int | Sequence[int], return_indices: bool = True
) -> tuple[Tensor, Tensor]:
    """An axis at a time too. The last axis goes first, so that of equal values the first is found, as in torch."""
    space = input.shape[-axes:]
    indices = torch.arange(math.prod(space), device=input.device).view(space).expand_as(input)
    for axis, count in _pooled_axes(input, axes, output_size):
        spread = input.transpose(axis, -1).unsqueeze(-2)
        best, places = torch.where(_windows(input, axis, count), spread, -math.inf).max(-1)
        input, indices = best.transpose(axis, -1), indices.transpose(axis, -1).gather(-1, places).transpose(axis, -1)
    return input, indices  # Whatever `return_indices` is, as torch's function of this name does.


def _to_any_size(
    usual: Callable[..., Any], by_axis: Callable[..., Any], input: Tensor, output_size: Any, *more: Any, **named: Any
) -> Any:
    sizes = output_size if isinstance(output_size, Sequence) else [output_size]
    pool = by_axis if any(isinstance(size, torch.SymInt) for size in sizes) else usual
    return pool(input, output_size, *more, **named)


_BY_NAME: dict[str, Callable[..., Any]] = {
    "adaptive_avg_pool{}d": adaptive_avg_pool,
    "adaptive_max_pool{}d": _adaptive_max_pool,
    "adaptive_max_pool{}d_with_indices": _with_indices,
}
POOLS_BY_AXIS: dict[Any, Callable[..., Any]] = {
    getattr(F, name.format(axes)): partial(pool, axes) for name, pool in _BY_NAME.items() for axes in (1, 2, 3)
}
POOLING_DECOMPOSITIONS: dict[object, Callable[..., Any]] = {
    usual: partial(_to_any_size, usual, by_axis)
    for usual, by_axis in POOLS_BY_AXIS.items()
    if usual not in (F.adaptive_avg_pool2d, F.adaptive_avg_pool3d)
}
