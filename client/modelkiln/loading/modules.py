"""Module construction on the meta device, and materialisation that keeps tied weights tied."""

from __future__ import annotations

import importlib
from collections import defaultdict
from collections.abc import Callable, Container
from contextlib import nullcontext

import torch
from torch import nn

from modelkiln.collector import collector_paused
from modelkiln.errors import LoadError
from modelkiln.loading.buffers import keep_unstored_buffers
from modelkiln.loading.key_mapping import record_keys
from modelkiln.loading.meta_build import build_on_meta
from modelkiln.loading.source import import_source
from modelkiln.loading.swapping import swap_data, tensor_attributes
from modelkiln.manifest import Manifest
from modelkiln.torch_compat import jit_script_exported

Device = torch.device | str | int


def construct(source: bytes, manifest: Manifest, *, on_meta: bool) -> nn.Module:
    """A module whose weights are yet to be filled."""
    for plugin in manifest.plugins:
        try:
            with jit_script_exported():
                importlib.import_module(plugin.module)
        except ImportError as error:
            raise LoadError(
                f"this model uses the plugin {plugin.library} ({plugin.version}), and its module {plugin.module} "
                f"cannot be imported here: {error}\n  hint: install it at the client as it is at the server"
            ) from error
    kind: Callable[[], nn.Module] = import_source(source).Model
    # A plugin's garbage may hold large tensors.
    with nullcontext() if manifest.plugins else collector_paused():
        model = build_on_meta(
            lambda: _in_stored_dtypes(kind(), manifest), plugins_too=on_meta and bool(manifest.plugins)
        )
        if manifest.plugins:
            keep_unstored_buffers(model)
        return record_keys(model, manifest)


def materialize(model: nn.Module, device: Device, staying_on_meta: Container[int]) -> None:
    """Moves a module to `device`. Meta tensors get uninitialised memory, except those whose ids are listed."""

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta:
            return tensor.to(device)
        return tensor if id(tensor) in staying_on_meta else _empty_like(tensor, device)

    _convert(model, moved)


def _empty_like(tensor: torch.Tensor, device: Device) -> torch.Tensor:
    """For a meta tensor, torch's own works out strides in Python, and imports SymPy to do so."""
    if not tensor.is_contiguous():
        return torch.empty_like(tensor, device=device)
    if type(tensor) in (torch.Tensor, nn.Parameter):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    return torch.empty_like(tensor, device=device, memory_format=torch.contiguous_format)


def _in_stored_dtypes(model: nn.Module, manifest: Manifest) -> nn.Module:
    """Constructors follow `torch.set_default_dtype`, and filling would then silently round the weights."""
    if torch.get_default_dtype() is not torch.float32:
        state = model.state_dict(keep_vars=True)
        dtypes = {id(state[each.name]): getattr(torch, each.dtype) for each in manifest.tensors if each.name in state}
        _convert(model, lambda tensor: tensor.to(dtypes.get(id(tensor), tensor.dtype)))
    return model


def _convert(model: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Unlike `Module.to_empty`, this keeps tied tensors tied and existing values intact."""
    owners = defaultdict(list)
    for module, name, tensor in tensor_attributes(model):
        owners[id(tensor)].append((module, name))
    # Through `_apply`, since recurrent layers and FSDP2 override it to refresh what they hold.
    model._apply(lambda tensor: _in_place_of(tensor, convert(tensor)))
    for (owner, owned), *others in owners.values():
        for module, name in others:
            setattr(module, name, getattr(owner, owned))


def _in_place_of(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Keeps a tensor's identity as it enters or leaves meta, since a plugin may hold a reference to it."""
    return old if old.is_meta != new.is_meta and swap_data(old, new) else new
