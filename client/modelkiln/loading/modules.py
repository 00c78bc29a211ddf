"""Making a module without making its weights, and later giving it memory for them, with its ties kept."""

from __future__ import annotations

import importlib
from collections import defaultdict
from collections.abc import Callable, Container
from contextlib import suppress

import torch
from torch import nn

from modelkiln.errors import LoadError
from modelkiln.loading.buffers import keep_unstored_buffers
from modelkiln.loading.places import mark
from modelkiln.loading.source import import_source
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
    if not manifest.plugins:
        with torch.device("meta"):
            return mark(_in_stored_dtypes(kind(), manifest), manifest)
    # A plugin may compute buffers that are not stored, which only a real constructor gives values to.
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        model = mark(_in_stored_dtypes(kind(), manifest), manifest)
    keep_unstored_buffers(model)
    if not on_meta:
        return model
    stored = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    _convert(model, lambda tensor: tensor.to("meta") if id(tensor) in stored else tensor)
    return model


def materialize(model: nn.Module, device: Device, staying_on_meta: Container[int]) -> None:
    """Moves a module to `device`. What was on meta gets memory that holds nothing yet, unless its id is to stay."""

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta:
            return tensor.to(device)
        return tensor if id(tensor) in staying_on_meta else torch.empty_like(tensor, device=device)

    _convert(model, moved)


def _in_stored_dtypes(model: nn.Module, manifest: Manifest) -> nn.Module:
    """Constructors follow `torch.set_default_dtype`, and filling would then round the weights without a word."""
    if torch.get_default_dtype() is not torch.float32:
        state = model.state_dict(keep_vars=True)
        dtypes = {id(state[each.name]): getattr(torch, each.dtype) for each in manifest.tensors if each.name in state}
        _convert(model, lambda tensor: tensor.to(dtypes.get(id(tensor), tensor.dtype)))
    return model


def _convert(model: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """`Module.to_empty` would do, but that it unties shared tensors and wipes those that have values."""
    places = defaultdict(list)
    for module in model.modules():
        members = module.named_parameters, module.named_buffers
        for name, tensor in [each for named in members for each in named(recurse=False, remove_duplicate=False)]:
            places[id(tensor)].append((module, name))
    # Through `_apply`, since recurrent layers and FSDP2 override it to refresh what they hold.
    model._apply(lambda tensor: _in_place_of(tensor, convert(tensor)))
    for (owner, owned), *others in places.values():
        for module, name in others:
            setattr(module, name, getattr(owner, owned))


def _in_place_of(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """torch makes another object of a tensor that enters or leaves meta, and a plugin may still hold the first."""
    if old.is_meta != new.is_meta and type(old) in (torch.Tensor, nn.Parameter):
        with suppress(RuntimeError):  # One that has views or weak references cannot be swapped, and is replaced.
            torch.utils.swap_tensors(old, nn.Parameter(new, old.requires_grad) if type(old) is nn.Parameter else new)
            return old
    return new
