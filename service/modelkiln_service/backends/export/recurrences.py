"""The chunked recurrences' helpers for a length that is not fixed: their loop becomes torch's scan operator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from modelkiln.torch_compat import scan_operator


def _in_chunks(x: Tensor, chunk_size: int) -> Tensor:
    """By indexing, since torch cannot tell that the padded length is the product of these two sizes."""
    length = x.size(1)
    chunks, steps = (length + chunk_size - 1) // chunk_size, torch.sym_min(length, chunk_size)
    if isinstance(chunks, torch.SymInt):
        # If the example inputs made one chunk, torch's reshapes and AOTInductor would hold for one chunk alone.
        chunks = torch.sym_max(chunks, 2)
    places = chunk_size * torch.arange(chunks, device=x.device)[:, None] + torch.arange(steps, device=x.device)
    padded = F.pad(x, [0, 0] * (x.dim() - 2) + [0, 1])
    return padded[:, places.clamp_max(length)].movedim([1, 2], [0, -1])


def _chunk_step(state: Tensor, *operands: Tensor | torch.SymInt) -> list[Tensor]:
    """It has no reshapes: their backward needs sizes, and torch's scan can save only tensors."""
    q, k, v, weights, from_start, to_end, *solver = (each for each in operands if isinstance(each, Tensor))
    if solver:
        v = (v - state.bmm(k) * from_start).bmm(*solver)
    output = v.bmm(weights) + state.bmm(q) * from_start
    return [(v * to_end).bmm(k.mT) + state * from_start[..., -1:], output]


def _scan_chunks(state: Tensor, terms: list[Tensor], length: int) -> tuple[Tensor, Tensor]:
    batch, groups, shared = state.shape[:3]
    keys = [each.unsqueeze(3).expand(-1, -1, -1, shared, -1, -1) for each in terms[:2]]
    by_head = [term.flatten(1, 3).contiguous() for term in (*keys, *terms[2:])]
    # AOTInductor sizes the outputs by these operands.
    sizes = tuple(size for size in (batch, length) if isinstance(size, torch.SymInt))
    # The operator itself, since torch's `scan` function would start Dynamo to trace the step.
    last, outputs = scan_operator(_chunk_step, [state.flatten(0, 2).contiguous()], by_head, sizes)
    places, steps = torch.arange(length, device=state.device), outputs.size(-1)
    outputs = outputs.unflatten(1, (batch, groups * shared)).movedim([0, -1], [1, 2])
    return outputs[:, places // steps, places % steps], last.view_as(state)


RECURRENCES: dict[object, Callable[..., Any]] = {
    "_in_chunks": _in_chunks,
    "_scan_chunks": _scan_chunks,
}
