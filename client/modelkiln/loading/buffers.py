"""Non-persistent buffers, which no build stores. Their initial values are kept, since `to_empty` wipes them."""

from __future__ import annotations

import torch
from torch import nn

from modelkiln.weights.unstored import KEPT_ATTRIBUTE


def keep_unstored_buffers(model: nn.Module) -> None:
    """For plugins' buffers. model.py keeps the spec's own."""
    stored = set(map(id, model.state_dict(keep_vars=True).values()))
    for module in model.modules():
        buffers = module.named_buffers(recurse=False, remove_duplicate=False)
        if unstored := {name: buffer for name, buffer in buffers if id(buffer) not in stored}:
            vars(module)[KEPT_ATTRIBUTE] = unstored


def initial_values(module: nn.Module, name: str) -> torch.Tensor | None:
    # Only a scripted module is asked by `getattr`, which a wrapper would answer for what it wraps.
    kept: dict[str, torch.Tensor] = vars(module).get(KEPT_ATTRIBUTE, {})
    if isinstance(module, torch.jit.ScriptModule):
        kept = getattr(module, KEPT_ATTRIBUTE, {})
    return kept.get(name)


def restore(module: nn.Module, name: str) -> None:
    """Skips a buffer whose shape has changed: the module replaced it on purpose, as when a cache grows."""
    buffer, first = getattr(module, name), initial_values(module, name)
    if first is not None and buffer is not first and buffer.shape == first.shape:
        setattr(module, name, first.to(first.device if buffer.is_meta else buffer.device, buffer.dtype, copy=True))
