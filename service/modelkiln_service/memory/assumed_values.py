"""Replacements for what depends on a tensor's values, which fake tensors do not have."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch

from modelkiln.torch_compat import grouped_mm

_ATEN = torch.ops.aten


def _nonzero(mask: torch.Tensor) -> torch.Tensor:
    """A mask keeps everything, which takes the most memory."""
    return mask.new_empty([mask.numel(), mask.dim()], dtype=torch.int64)


def _index(tensor: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> torch.Tensor:
    by_position: list[torch.Tensor | None] = []
    for each in indices:
        by_position += _nonzero(each).unbind(1) if each is not None and each.dtype is torch.bool else [each]
    result: torch.Tensor = _ATEN.index.Tensor(tensor, by_position)
    return result


def _grouped_mm(a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
    """torch's fake kernel takes only bfloat16, though the real one takes more."""
    groups = [len(offs)] if a.dim() == b.dim() else []
    return a.new_empty([*groups, a.size(-2), b.size(-1)])


def _even_groups(ends: torch.Tensor, rows: torch.Tensor) -> list[int]:
    """All experts together take the same memory, however the rows are routed."""
    share, rest = divmod(len(rows), len(ends))
    return [share + (group < rest) for group in range(len(ends))]


OPERATORS: Mapping[object, Callable[..., torch.Tensor]] = {
    _ATEN.nonzero.default: _nonzero,
    _ATEN.index.Tensor: _index,
    grouped_mm: _grouped_mm,
}
HELPERS = {"_group_sizes": _even_groups}
"""Those of model.py."""
