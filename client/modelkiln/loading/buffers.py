"""Non-persistent buffers, which no build stores. `load` saves their initial values, since `to_empty` wipes them."""

from __future__ import annotations

import torch
from torch import nn

_KEPT = "_modelkiln_buffers"


def keep_unstored_buffers(model: nn.Module) -> None:
    stored = set(map(id, model.state_dict(keep_vars=True).values()))
    for module in model.modules():
        buffers = module.named_buffers(recurse=False, remove_duplicate=False)
        if unstored := {name: buffer for name, buffer in buffers if id(buffer) not in stored}:
            vars(module)[_KEPT] = unstored


def initial_values(module: nn.Module, name: str) -> torch.Tensor | None:
    kept: dict[str, torch.Tensor] = vars(module).get(_KEPT, {})
    return kept.get(name)


def restore(module: nn.Module, name: str) -> None:
    """Skips a buffer whose shape has changed: the module replaced it on purpose, as when a cache grows."""
    buffer, first = getattr(module, name), initial_values(module, name)
    if first is not None and buffer is not first and buffer.shape == first.shape:
        setattr(module, name, first.to(first.device if buffer.is_meta else buffer.device, buffer.dtype, copy=True))
