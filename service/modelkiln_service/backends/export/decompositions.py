"""Decompositions of torch functions that would not export with dynamic sizes. model.py keeps the usual functions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional as F

from modelkiln_service.backends.export.adaptive_pooling import POOLING_DECOMPOSITIONS
from modelkiln_service.backends.export.coordinates import COORDINATE_DECOMPOSITIONS
from modelkiln_service.backends.export.packed_sequences import PACKING_DECOMPOSITIONS
from modelkiln_service.backends.export.recurrences import RECURRENCES
from modelkiln_service.backends.source.requirements import CHECK_SIZES

Decompositions: TypeAlias = Mapping[object, Callable[..., Any]]
"""From a torch function, or the name of a helper in model.py, to one that computes the same by other operations."""


def is_symbolic(number: object) -> bool:
    return isinstance(number, torch.SymInt | torch.SymFloat)


def _max_pool1d(input: Tensor, *window: Any, return_indices: bool = False, **named: Any) -> Tensor:
    """Torch's own kernel takes the length for a constant, unless it is asked for indices too."""
    pooled: Tensor = F.max_pool1d_with_indices(input, *window, **named)[0]
    return pooled


def _linspace(start: Any, end: Any, steps: Any, **named: Any) -> Tensor:
    """Torch's own takes only constants."""
    if not any(map(is_symbolic, (start, end, steps))):
        return torch.linspace(start, end, steps, **named)
    dtype = named.get("dtype") or torch.float32
    precise = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.float64
    first, last, gaps = (torch.scalar_tensor(each, dtype=precise) for each in (start, end, steps - 1))
    step, places = ((last - first) / gaps.clamp_min(1)).double(), torch.arange(steps).double()
    # As torch does it: from the nearer end, with one rounding for the product and the sum.
    is_early = (places == 0) | (2 * places < gaps.double())
    values = torch.where(is_early, first.double() + step * places, last.double() - step * (gaps.double() - places))
    return values.to(named.get("device")).to(dtype)


def with_any_scale(attend: Callable[..., Tensor], query: Tensor, *more: Any, **named: Any) -> Tensor:
    """Torch takes the scale for a constant, so one that follows from a size goes into the query."""
    if isinstance(named.get("scale"), torch.SymFloat):
        query, named["scale"] = query * named["scale"], 1.0
    return attend(query, *more, **named)


DECOMPOSITIONS: Decompositions = {
    **COORDINATE_DECOMPOSITIONS,
    **POOLING_DECOMPOSITIONS,
    **PACKING_DECOMPOSITIONS,
    **RECURRENCES,
    CHECK_SIZES: lambda *inputs: None,  # A trace would keep one side of an `or`. The file gets guards in its place.
    F.max_pool1d: _max_pool1d,
    torch.linspace: _linspace,
    F.scaled_dot_product_attention: partial(with_any_scale, F.scaled_dot_product_attention),
}
