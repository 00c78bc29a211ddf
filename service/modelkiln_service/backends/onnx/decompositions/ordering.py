"""Order in ONNX. It has no sorted search, running extreme or histogram, so these compare every pair."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from modelkiln_service.backends.export.decompositions import Decompositions


def _searchsorted(sequence: Tensor, input: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    dtype = torch.result_type(sequence, input)
    edges, values = (
        (sequence.unsqueeze(-2) if sequence.dim() > 1 else sequence).to(dtype),
        input.unsqueeze(-1).to(dtype),
    )
    # Negated, so that NaN goes last.
    return (
        (~(edges > values if right else edges >= values)).long().sum(-1).to(torch.int32 if out_int32 else torch.int64)
    )


def _running_extreme(is_max: bool, input: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """A value is a record if none before it is better, and each place takes the last record so far. NaN is the best."""
    x = input.transpose(dim, -1)
    x = x if x.is_floating_point() else x.long()
    places = torch.arange(x.size(-1))
    so_far, own, other = places <= places[:, None], x.unsqueeze(-1), x.unsqueeze(-2)
    is_better = ~(other <= own if is_max else other >= own) & (own == own)
    is_record = (is_better & so_far).long().sum(-1) == 0
    indices = ((is_record.unsqueeze(-2) & so_far).long() * places).amax(-1)
    return x.gather(-1, indices).transpose(dim, -1).to(input.dtype), indices.transpose(dim, -1)


def _histc(input: Tensor, bins: int, low: float, high: float) -> Tensor:
    x = input.reshape(-1, 1)
    places = ((x - low) * bins / (high - low)).floor().clamp_max(bins - 1)
    return ((places == torch.arange(bins).to(x.dtype)) & (x >= low) & (x <= high)).long().sum(0).to(x.dtype)


def _sorted(usual: Callable[..., Any], *arguments: Any, stable: bool = False, **named: Any) -> Any:
    """Torch translates no stable sort, though ONNX's TopK always is one."""
    return usual(*arguments, **named)


DECOMPOSITIONS: Decompositions = {
    **{usual: partial(_sorted, usual) for usual in (Tensor.sort, Tensor.argsort)},
    torch.searchsorted: _searchsorted,
    torch.cummax: partial(_running_extreme, True),
    torch.cummin: partial(_running_extreme, False),
    torch.histc: _histc,
}
