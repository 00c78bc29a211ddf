"""Swaps a tensor's data into or out of meta while it stays the same object, since a plugin may hold it elsewhere."""

from __future__ import annotations

import ctypes
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator

import torch
from torch import nn

SMALL_BYTES = 1 << 20
_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def tensor_attributes(model: nn.Module) -> Iterator[tuple[nn.Module, str, torch.Tensor]]:
    """Every parameter and buffer, once for each attribute that holds it."""
    for module in model.modules():
        for members in (module.named_parameters, module.named_buffers):
            yield from [(module, *member) for member in members(recurse=False, remove_duplicate=False)]


def stored_tensors(module: nn.Module) -> list[torch.Tensor]:
    """The distinct dense tensors of its state dict."""
    state = module.state_dict(keep_vars=True).values()
    dense = (each for each in state if isinstance(each, torch.Tensor) and each.layout == torch.strided)
    return list({id(each): each for each in dense if not nn.parameter.is_lazy(each)}.values())


def release(module: nn.Module, is_chosen: Callable[[torch.Tensor], bool]) -> None:
    """Gives stored tensors new storage on meta, except those whose storage another tensor would go on using."""
    stored = stored_tensors(module)
    users = Counter(id(each.untyped_storage()) for each in stored)
    chosen = {id(each) for each in stored if is_chosen(each) and users[id(each.untyped_storage())] == 1}

    def released(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in chosen:
            release_tensor(tensor)
        return tensor

    module._apply(released)  # Recurrent layers override it, to drop their weak references meanwhile.


def release_large(module: nn.Module) -> None:
    """Releases its large stored tensors, except a buffer that something else holds, such as a cache or a constant."""
    release(module, lambda tensor: isinstance(tensor, nn.Parameter) and is_large(tensor))
    chosen = {id(each) for each in stored_tensors(module) if type(each) is torch.Tensor and is_large(each)}
    for owner, name in [(owner, name) for owner, name, each in tensor_attributes(module) if id(each) in chosen]:
        original, alias = weakref.ref(getattr(owner, name)), getattr(owner, name).data
        vars(alias).update(vars(original()))
        setattr(owner, name, alias)
        if (held := original()) is None:
            release_tensor(alias)
        else:
            setattr(owner, name, held)


def is_large(tensor: torch.Tensor) -> bool:
    """Whether it holds enough memory to be worth releasing early."""
    return not tensor.is_meta and tensor.nbytes > SMALL_BYTES


def release_tensor(tensor: torch.Tensor) -> None:
    """Gives it new storage on meta, unless another tensor would go on using its own."""
    storage, layout = weakref.ref(tensor.untyped_storage()), (tensor.shape, tensor.stride())
    was_large = is_large(tensor)
    offset, blank = tensor.storage_offset(), torch.empty_strided(*layout, dtype=tensor.dtype, device="meta")
    if swap_data(tensor, blank) and (shared := storage()) is not None:
        swap_data(tensor, torch.empty(0, dtype=tensor.dtype, device=shared.device).set_(shared, offset, *layout))
    elif was_large and _MALLOC_TRIM:
        _MALLOC_TRIM(0)  # glibc would keep the block, and seldom reuses an aligned one.


def swap_data(tensor: torch.Tensor, data: torch.Tensor) -> bool:
    """False for a tensor that has views or weak references, or whose class may keep its data elsewhere."""
    kind = type(tensor)
    if not (kind is torch.Tensor or issubclass(kind, nn.Parameter)) or nn.parameter.is_lazy(tensor):
        return False
    twin = data.detach() if kind is torch.Tensor else nn.Parameter(data.detach(), requires_grad=False)
    twin.requires_grad_(tensor.requires_grad).__class__ = kind
    vars(twin).update(vars(tensor))
    try:
        torch.utils.swap_tensors(tensor, twin)
    except RuntimeError:
        return False
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(tensor, name):
            setattr(tensor, name, hooks)  # The Python object has kept them, and autograd has not.
    return True
