"""Expert parallelism: the `dispatch` and `combine` of a rank that holds some of the experts.

Every rank has all tokens and routes them alike. It multiplies only the rows that chose its own experts.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from modelkiln.tensor_parallel.ranks import Ranks


def with_own_experts(forward: Any, ranks: Ranks) -> Callable[..., Any]:
    """A copy of a generated `forward` that calls these two in the place of model.py's helpers."""
    helpers = {"_dispatch": partial(_dispatch, ranks), "_combine": partial(_combine, ranks)}
    return FunctionType(forward.__code__, forward.__globals__ | helpers, None, forward.__defaults__)


def _dispatch(ranks: Ranks, x: Tensor, experts: Tensor, n: int) -> tuple[Tensor, Tensor, Tensor]:
    """This rank's rows; where each of its experts' rows end; and each row's place among all the choices."""
    choices = experts.flatten()
    ends = choices.new_zeros(n).scatter_add(0, choices, torch.ones_like(choices)).cumsum(0).view(ranks.degree, -1)
    own = ranks.own_rows(ends[:, -1], choices.size(0))
    places = choices.argsort(stable=True)[own.start : own.stop].clone()
    rows = functional.embedding(places // experts.size(-1), ranks.sum_gradient(x).reshape(-1, x.size(-1)))
    return rows, (ends[ranks.rank] - own.start).int(), places


def _combine(ranks: Ranks, rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    weighted = rows * ranks.sum_gradient(weights).flatten()[places, None]
    # Each choice has its own row, since adding into a token's is not deterministic on a GPU.
    spread = weighted.new_zeros(weights.numel(), rows.size(1)).index_put_((places,), weighted)
    return ranks.sum(spread.view(*weights.shape, rows.size(1)).sum(-2)).to(rows.dtype)
