"""The exact values of a real tensor, as an initialiser: a short step where they have a pattern, or else a list."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from modelkiln.requests import dtype_name

MAX_VALUES = 100_000
"""A server's default `max_value_items`."""

Data = dict[str, Any]
_Step = tuple[str, str, Sequence[int]]
"""An expression, and its result's dtype and shape."""


def is_readable(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not (tensor.is_meta or tensor.is_complex() or tensor.is_quantized)


def patterned(tensor: torch.Tensor) -> Data | None:
    """Steps that broadcast to the tensor, if it is a constant, an `arange`, or a triangular or banded mask."""
    core, dtype = tensor.detach(), dtype_name(tensor.dtype)
    for axis in range(core.dim()) if core.numel() else ():
        first = core.narrow(axis, 0, 1)
        # The last slice is tried first, so that a weight is not read whole.
        if all(torch.equal(first.expand_as(each), each) for each in (core.narrow(axis, -1, 1), core)):
            core = first
    steps: list[_Step] = []
    if (count := core.numel()) <= 1:
        steps = [(f"init.constant({numbers(core)[0] if count else 0})", dtype, tensor.shape)]
    elif count == max(core.shape) and (start := _count_start(core.flatten())) is not None:
        steps = [(f"torch.arange({start}, {start + count}, dtype={dtype})", dtype, [count])]
        steps += [(f"torch.reshape(t0, {list(core.shape)})", dtype, core.shape)] if core.shape[-1] == 1 else []
    elif core.dim() > 1 and count == core.shape[-1] * core.shape[-2]:
        steps = _triangle(matrix := core.reshape(core.shape[-2:]), dtype) or _band(matrix, dtype)
    written = [
        {"expr": text, "results": [f"t{at}"], "types": [[kind, list(shape)]]}
        for at, (text, kind, shape) in enumerate(steps)
    ]
    return {"steps": written, "value": f"t{len(steps) - 1}"} if steps else None


def listed(tensor: torch.Tensor) -> Data | None:
    """JSON has no infinities, so those are text."""
    if tensor.numel() > MAX_VALUES:
        return None
    return {"values": [each if np.isfinite(each) else repr(each) for each in numbers(tensor)]}


def numbers(tensor: torch.Tensor) -> list[float]:
    """The tensor's elements, each with the fewest digits that round-trip."""
    flat = tensor.detach().cpu().flatten()
    if flat.dtype is torch.float64 or not flat.is_floating_point():
        return list((flat if flat.is_floating_point() else flat.long()).tolist())
    short = flat.float().numpy().astype(str).astype(np.float64)
    # The shortest spelling of the largest float32 is larger than it.
    return list(np.where(abs(short) < 1e38, short, flat.double().numpy()).tolist())


def _count_start(row: torch.Tensor) -> int | None:
    if row.dtype is torch.bool or not abs(start := row[0].item()) < 2**53 or start % 1:
        return None
    counted = torch.arange(int(start), int(start) + len(row), device=row.device)
    return int(start) if torch.equal(counted.double(), row.double()) else None


def _band(matrix: torch.Tensor, dtype: str) -> list[_Step]:
    """One value around the main diagonal and zeros elsewhere, as in a sliding window's mask."""
    value = matrix[0, 0]
    below, above = (int((edge == value).sum()) - 1 for edge in (matrix[:, 0], matrix[0]))
    if not all(torch.equal(part, value.expand_as(part).tril(above).triu(-below)) for part in (matrix[:2], matrix)):
        return []
    texts = f"init.constant({numbers(value)[0]})", f"torch.tril(t0, {above})", f"torch.triu(t1, {-below})"
    return [(text, dtype, matrix.shape) for text in texts]


def _triangle(matrix: torch.Tensor, dtype: str) -> list[_Step]:
    """One value up to a diagonal, and another above it."""
    lower, upper = matrix[-1, 0], matrix[0, -1]
    diagonal = int((matrix[0] == lower).sum()) - 1 if matrix[0, 0] == lower else -int((matrix[:, 0] != lower).sum())
    if not all(
        torch.equal(part, torch.where(torch.ones_like(part, dtype=torch.bool).tril(diagonal), lower, upper))
        for part in (matrix[:2], matrix)
    ):
        return []
    (below,), (above,), shape = numbers(lower), numbers(upper), matrix.shape
    if not (below and above):
        kept = f"torch.tril(t0, {diagonal})" if below else f"torch.triu(t0, {diagonal + 1})"
        return [(f"init.constant({below or above})", dtype, shape), (kept, dtype, shape)]
    return [
        ("init.constant(1)", "bool", shape),
        (f"torch.tril(t0, {diagonal})", "bool", shape),
        (f"init.constant({above})", dtype, shape),
        (f"Tensor.masked_fill(t2, t1, {below})", dtype, shape),
    ]
