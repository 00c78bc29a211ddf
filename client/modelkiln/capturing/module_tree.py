"""A module's submodules and tensors, by every path and key that each has."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from modelkiln.torch_compat import EXTRA_STATE, has_hooks

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_MAY_BE_OVERRIDDEN = frozenset(["__init__", "__repr__", "extra_repr", "reset_parameters", "init_weights"])
_FOLLOW_THE_MODE = ("p", "dropout", "momentum", "lower")
_LONGEST_ATTRIBUTE = 64


@dataclass(eq=False, slots=True)
class HeldTensor:
    tensor: torch.Tensor
    kind: str
    """"parameter", "buffer", or "constant" for a tensor that is a plain attribute or is in no module."""
    keys: list[str] = field(default_factory=list)
    persistent: bool = False


class ModuleTree:
    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.paths: dict[nn.Module, list[str]] = {}
        self.tensors: dict[int, HeldTensor] = {}
        """By `id`."""
        self.state_keys = list(root.state_dict(keep_vars=True))
        saved = set(self.state_keys)
        for path, module in root.named_modules(remove_duplicate=False):
            self.paths.setdefault(module, []).append(path)
            prefix = f"{path}." if path else ""
            kinds = {
                "parameter": module.named_parameters(recurse=False, remove_duplicate=False),
                "buffer": module.named_buffers(recurse=False, remove_duplicate=False),
                "constant": ((name, each) for name, each in vars(module).items() if isinstance(each, torch.Tensor)),
            }
            for kind, tensors in kinds.items():
                for name, tensor in tensors:
                    self._add(tensor, kind, prefix + name, prefix + name in saved)
        weights = [held.tensor for held in self.tensors.values() if held.kind == "parameter"]
        counts = {each.dtype: 0 for each in weights if each.is_floating_point()}
        for each in weights:
            counts[each.dtype] = counts.get(each.dtype, 0) + each.numel() * each.is_floating_point()
        self.dtype = max(counts, key=counts.__getitem__) if any(counts.values()) else torch.float32
        """That of most of its weights."""

    def _add(self, tensor: torch.Tensor, kind: str, key: str, is_saved: bool) -> None:
        """A tensor that is saved has only the keys that it is saved under, and any other has one."""
        held = self.tensors.get(id(tensor))
        if held is None or (is_saved and not held.persistent):
            self.tensors[id(tensor)] = HeldTensor(tensor, kind, [key], is_saved)
        elif is_saved:
            held.keys.append(key)

    def follow_state_dict(self) -> None:
        """Gives saved tensors the keys that the state dict has for them, which a hook may have renamed."""
        for held in self.tensors.values():
            held.keys, held.persistent = [] if held.persistent else held.keys, False
        for key, tensor in self.root.state_dict(keep_vars=True).items():
            if isinstance(tensor, torch.Tensor) and not key.endswith(EXTRA_STATE):
                held = self.tensors.setdefault(id(tensor), HeldTensor(tensor, "buffer"))
                held.keys, held.persistent = [*held.keys, key] if held.persistent else [key], True
        self.tensors = {key: held for key, held in self.tensors.items() if held.keys}

    def held(self, tensor: torch.Tensor) -> HeldTensor:
        return self.tensors.setdefault(id(tensor), HeldTensor(tensor, "constant"))

    def describe(self, module: nn.Module | None) -> str:
        path = self.paths[module][0] if module in self.paths else ""
        return f"module {path} ({type(module).__name__})" if path else type(self.root).__name__


def torch_layer(module: nn.Module) -> str | None:
    """The name of the torch.nn class that a module is, or subclasses with no change to what it computes."""
    if isinstance(module, _CONTAINERS) or has_hooks(module) or "forward" in vars(module):
        return None
    for kind in type(module).__mro__:
        if getattr(nn, kind.__name__, None) is kind:
            return None if kind is nn.Module else kind.__name__
        members = {name for name, each in vars(kind).items() if inspect.isroutine(each) or isinstance(each, property)}
        if not members <= _MAY_BE_OVERRIDDEN:
            return None
    return None


def depends_on_mode(layer: nn.Module) -> bool:
    return any(name in vars(layer) for name in _FOLLOW_THE_MODE)


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """Those that are numbers, flags, short strings and short lists of numbers: a layer's params are among them."""
    public = {name: each for name, each in vars(module).items() if not name.startswith("_") and name != "training"}
    return {name: list(each) if isinstance(each, tuple) else each for name, each in public.items() if _is_plain(each)}


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, torch.Size):
        return len(value) <= 8 and all(type(item) in (int, float, type(None)) and _is_plain(item) for item in value)
    if type(value) is str:
        return len(value) <= _LONGEST_ATTRIBUTE
    return value is None or (type(value) in (bool, int, float) and abs(value) < 2**63)
