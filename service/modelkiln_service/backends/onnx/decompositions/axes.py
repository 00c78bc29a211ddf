"""Functions that cut, move, scatter or reduce along an axis, in the cases that torch translates wrongly."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from modelkiln_service.backends.export.decompositions import Decompositions, is_symbolic
from modelkiln_service.backends.onnx.decompositions.operands import of_sizes
from modelkiln_service.backends.onnx.decompositions.spellings import by_name, listed, spellings


def _roll(input: Tensor, shifts: Any, dims: Any = None) -> Tensor:
    """Torch's translation takes only a constant shift."""
    shifts, dims = listed(shifts), listed(dims)
    if not any(map(is_symbolic, shifts)):
        return torch.roll(input, shifts, dims)
    rolled = input if dims else input.flatten()
    for shift, dim in zip(shifts, dims or [0], strict=True):
        length = rolled.size(dim)
        rolled = rolled.index_select(dim, of_sizes(torch.remainder, torch.arange(length) - shift, length))
    return rolled.view_as(input)


def repeat_interleave(input: Tensor, repeats: Any = None, dim: int | None = None, **named: Any) -> Tensor:
    """Torch's translation takes only a constant count."""
    if isinstance(repeats, int) and repeats == 0:
        return (input.flatten() if dim is None else input).narrow(dim or 0, 0, 0)
    if not is_symbolic(repeats):
        return input.repeat_interleave(repeats, dim, **named) if repeats is not None else torch.repeat_interleave(input)
    source, axis = (input.flatten(), 0) if dim is None else (input, dim)
    return source.index_select(axis, torch.arange(source.size(axis) * repeats) // repeats)


def _split(input: Tensor, split_size: Any, dim: int = 0) -> tuple[Tensor, ...]:
    """Torch's translation takes a size that varies only in a list."""
    if is_symbolic(split_size):
        length = input.size(dim)
        split_size = _sections(length, split_size, int((length + split_size - 1) // split_size))
    return torch.split(input, split_size, dim)


def _chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    length = input.size(dim)
    if not is_symbolic(length):
        return torch.chunk(input, chunks, dim)
    return torch.split(input, _sections(length, (length + chunks - 1) // chunks, chunks), dim)


def _sections(length: int, piece: int, count: int) -> list[int]:
    return [*[piece] * (count - 1), length - piece * (count - 1)]


def _scattered(
    usual: Callable[..., Tensor], input: Tensor, dim: int, index: Tensor, *more: Any, **named: Any
) -> Tensor:
    """Torch lets the source be larger than the index, and ONNX does not."""
    corner = tuple(slice(size) for size in index.shape)

    def fitted(each: Any) -> Any:
        return each[corner] if isinstance(each, Tensor) and each.dim() else each

    return usual(input, dim, index, *map(fitted, more), **{name: fitted(each) for name, each in named.items()})


def _scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """ONNX has no mean, and torch's translation then keeps whichever value comes last."""
    if reduce != "mean":
        return _scattered(torch.scatter_reduce, input, dim, index, src, reduce, include_self=include_self)
    total = _scattered(torch.scatter_reduce, input, dim, index, src, "sum", include_self=include_self)
    count = torch.full_like(input, include_self).scatter_add(dim, index, torch.ones_like(index, dtype=input.dtype))
    return total.div(count.clamp_min(1), rounding_mode=None if input.is_floating_point() else "floor")


def _quantified(is_all: bool, input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """`any` and `all` by counting. Torch's translation of `any` is true of an empty axis."""
    count = (~input.bool() if is_all else input.bool()).long().sum(dim, keepdim)
    return (count == 0 if is_all else count > 0).to(torch.uint8 if input.dtype is torch.uint8 else torch.bool)


def _position_of(usual: Callable[..., Tensor], input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Torch's translation keeps one axis, where all are reduced and kept."""
    return usual(input).reshape([1] * input.dim()) if dim is None and keepdim else usual(input, dim, keepdim)


DECOMPOSITIONS: Decompositions = {
    **by_name(
        chunk=_chunk, repeat_interleave=repeat_interleave, roll=_roll, scatter_reduce=_scatter_reduce, split=_split
    ),
    **by_name(all=partial(_quantified, True), any=partial(_quantified, False)),
    **{usual: partial(_position_of, usual) for usual in spellings("argmax", "argmin")},
    **{usual: partial(_scattered, usual) for usual in spellings("scatter", "scatter_add")},
}
