"""Torch functions that do not export well, and others that compute the same. model.py keeps the usual ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional as F

from modelkiln_service.backends import onnx_functions
from modelkiln_service.backends.onnx_resize import resize

Substitutes: TypeAlias = Mapping[object, Callable[..., Any]]
_Size: TypeAlias = int | Sequence[int]


def _max_pool1d(input: Tensor, *window: Any, return_indices: bool = False, **named: Any) -> Tensor:
    """Torch's own kernel takes the length for a constant, unless it is asked for indices too."""
    pooled: Tensor = F.max_pool1d_with_indices(input, *window, **named)[0]
    return pooled


def _windows(pooled: Tensor, axis: int, count: int) -> Tensor:
    """Which positions of an axis each of adaptive pooling's windows covers: bool[count, length]."""
    length = pooled.size(axis)
    window, position = torch.arange(count).unsqueeze(1), torch.arange(length)
    return (window * length < (position + 1) * count) & (position * count < (window + 1) * length)


def _pooled_axes(axes: int, output_size: _Size) -> list[tuple[int, int]]:
    """From the last axis back, with the size that each is to have. None leaves an axis as it is."""
    sizes = output_size if isinstance(output_size, Sequence) else [output_size] * axes
    return [(-back, size) for back, size in enumerate(reversed(sizes), 1) if size is not None]


def _adaptive_avg_pool(axes: int, input: Tensor, output_size: _Size) -> Tensor:
    """A window is a box, so its mean can be taken an axis at a time."""
    pooled = _pooled_axes(axes, output_size)
    if whole := [axis for axis, count in pooled if statically_known_true(count == 1)]:
        input = input.mean(whole, keepdim=True)
    for axis, count in pooled:
        if axis not in whole:
            windows = _windows(input, axis, count).to(input.dtype)
            input = (input.transpose(axis, -1) @ (windows / windows.sum(1, keepdim=True)).T).transpose(axis, -1)
    return input


def _adaptive_max_pool(
    axes: int, input: Tensor, output_size: _Size, return_indices: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """Likewise its maximum. The last axis goes first, so that of equal values the first is found, as in torch."""
    space = input.shape[-axes:]
    indices = torch.arange(math.prod(space)).view(space).expand_as(input)
    for axis, count in _pooled_axes(axes, output_size):
        spread = input.transpose(axis, -1).unsqueeze(-2)
        best, places = torch.where(_windows(input, axis, count), spread, -math.inf).max(-1)
        input, indices = best.transpose(axis, -1), indices.transpose(axis, -1).gather(-1, places).transpose(axis, -1)
    return (input, indices) if return_indices else input


def _rrelu(
    input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, inplace: bool = False
) -> Tensor:
    if training:
        return torch.where(input > 0, input, input * (lower + (upper - lower) * torch.rand_like(input)))
    return F.leaky_relu(input, (lower + upper) / 2)


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Torch's translation uses the running statistics even while training. ONNX has no state to update."""
    if not training:
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    channels_last, others = input.transpose(1, -1), list(range(input.dim() - 1))
    centred = channels_last - channels_last.mean(others)
    result = centred * torch.rsqrt(centred.square().mean(others) + eps)
    result = result if weight is None else result * weight
    return (result if bias is None else result + bias).transpose(1, -1)


def _with_any_scale(attend: Callable[..., Tensor], query: Tensor, *more: Any, **named: Any) -> Tensor:
    """Torch takes the scale for a constant, so one that follows from a size goes into the query."""
    if isinstance(named.get("scale"), torch.SymFloat):
        query, named["scale"] = query * named["scale"], 1.0
    return attend(query, *more, **named)


_ATTENTION = F.scaled_dot_product_attention

FOR_PT2: Substitutes = {
    F.max_pool1d: _max_pool1d,
    torch.linspace: onnx_functions.FUNCTIONS[torch.linspace],
    _ATTENTION: partial(_with_any_scale, _ATTENTION),
}
FOR_ONNX: Substitutes = {
    **FOR_PT2,
    **onnx_functions.FUNCTIONS,
    **{
        getattr(F, name.format(axes)): partial(substitute, axes)
        for axes in (1, 2, 3)
        for name, substitute in (
            ("adaptive_avg_pool{}d", _adaptive_avg_pool),
            ("adaptive_max_pool{}d", _adaptive_max_pool),
            ("adaptive_max_pool{}d_with_indices", _adaptive_max_pool),
        )
    },
    _ATTENTION: partial(_with_any_scale, onnx_functions.FUNCTIONS[_ATTENTION]),
    F.batch_norm: _batch_norm,
    F.interpolate: partial(resize, _adaptive_avg_pool),
    F.rrelu: _rrelu,
}
