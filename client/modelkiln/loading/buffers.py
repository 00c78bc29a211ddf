"""Non-persistent buffers, which no build stores. Their initial values are kept, since `to_empty` wipes them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from modelkiln.loading.shards import is_distributed
from modelkiln.weights.unstored import KEPT_ATTRIBUTE


class Unstored(NamedTuple):
    """A buffer that is in no state dict, or a plain attribute on meta."""

    module: nn.Module
    attribute: str
    key: str
    """Its key in the build."""
    values: torch.Tensor | None = None
    """Its initial values, if they are known."""

    @property
    def held(self) -> Any:
        return getattr(self.module, self.attribute)

    def with_values(self, values: torch.Tensor | None) -> Self:
        """Takes the values if their shape fits. If not, the module replaced the tensor, as when a cache grows."""
        if values is None and isinstance(self.held, torch.Tensor) and not self.held.numel():
            values = torch.empty(self.held.shape, device="cpu")
        if values is not None and torch.is_tensor(self.held) and self.held.is_complex() and values.shape[-1:] == (2,):
            values = values if values.is_complex() else torch.view_as_complex(values.double())  # A spec has its parts.
        fits = values is not None and isinstance(self.held, torch.Tensor) and self.held.shape == values.shape
        return self._replace(values=values) if fits else self


def keep_unstored_buffers(model: nn.Module) -> None:
    """Saves the values of plugins' non-persistent buffers, for `fill`. model.py saves the spec's own."""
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


def unstored_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """The initial values that a generated model has kept, by key."""
    return {
        f"{path}.{name}".removeprefix("."): tensor
        for path, module in model.named_modules(remove_duplicate=False)
        for name, tensor in vars(module).get(KEPT_ATTRIBUTE, {}).items()
    }


def meta_attributes(module: nn.Module) -> Iterator[str]:
    """A module's plain attributes that are or hold tensors on meta, which `to_empty` does not reach."""
    for name, value in vars(module).items():
        if isinstance(value, torch.Tensor | list | tuple | dict) and value is not module._buffers:
            held = value.values() if isinstance(value, dict) else [value] if isinstance(value, torch.Tensor) else value
            if any(type(each) is torch.Tensor and each.is_meta for each in held):
                yield name


def restore(unstored: Unstored, device: torch.device) -> None:
    """`device` is for one on meta."""
    if (first := unstored.values) is not None and (held := unstored.held) is not first:
        values = first.to(device if held.is_meta else held.device, held.dtype, copy=True)
        if is_distributed(held):
            from torch.distributed.tensor import distribute_tensor

            values = distribute_tensor(values, held.device_mesh, held.placements, src_data_rank=None)
        setattr(unstored.module, unstored.attribute, values)
