"""A module's submodules and tensors, by every path and key that each has."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from modelkiln.capturing.torch_layers import NamedLayer, torch_layer
from modelkiln.capturing.wrappers import adds_no_key
from modelkiln.errors import InvalidRequestError
from modelkiln.torch_compat import CHECKPOINTED_MODULE, EXTRA_STATE


@dataclass(eq=False, slots=True)
class HeldTensor:
    tensor: torch.Tensor
    kind: str
    """"parameter", "buffer", or "constant" for a tensor that is a plain attribute or is in no module."""
    keys: list[str] = field(default_factory=list)
    persistent: bool = False
    is_in_parts: bool = False
    """Whether the spec holds it as `view_as_real` gives it: it is complex, needed, and not saved."""
    other_keys: list[str] = field(default_factory=list)
    """Where else a tensor that is not saved is held."""


class ModuleTree:
    def __init__(self, root: nn.Module) -> None:
        while adds_no_key(root):
            root = next(root.children())
        self.root = root
        self.paths: dict[nn.Module, list[str]] = {}
        self.tensors: dict[int, HeldTensor] = {}
        """By `id`."""
        self.layers: dict[nn.Module, NamedLayer] = {}
        """The modules that the server may have a layer for."""
        if lazy := [name for name, each in (*root.named_parameters(), *root.named_buffers()) if is_lazy(each)]:
            raise InvalidRequestError(f"{lazy[0]} is in a lazy layer, and has no shape yet: call the module once first")
        saved = set(root.state_dict(keep_vars=True))
        for path, module in root.named_modules(remove_duplicate=False):
            if adds_no_key(module):
                continue
            path = ".".join(part for part in path.split(".") if part != CHECKPOINTED_MODULE)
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

    def find_layers(self) -> None:
        self.layers = {module: layer for module in self.paths if (layer := torch_layer(module))}

    def _add(self, tensor: torch.Tensor, kind: str, key: str, is_saved: bool) -> None:
        """A tensor that is saved has only the keys that it is saved under, and any other has one."""
        held = self.tensors.get(id(tensor))
        if held is None or (is_saved and not held.persistent):
            self.tensors[id(tensor)] = HeldTensor(tensor, kind, [key], is_saved)
        else:
            (held.keys if is_saved else held.other_keys).append(key)

    def follow_state_dict(self) -> None:
        """Saved tensors get the state dict's keys, which a hook may change, and others all theirs."""
        for held in self.tensors.values():
            held.keys, held.persistent = [] if held.persistent else [*held.keys, *held.other_keys], False
        for key, tensor in self.root.state_dict(keep_vars=True).items():
            if isinstance(tensor, torch.Tensor) and not key.endswith(EXTRA_STATE):
                held = self.tensors.setdefault(id(tensor), HeldTensor(tensor, "buffer"))
                held.keys, held.persistent = [*held.keys, key] if held.persistent else [key], True
        self.tensors = {key: held for key, held in self.tensors.items() if held.keys}
        for held in self.tensors.values():
            held.is_in_parts = held.tensor.is_complex() and not held.persistent

    def unlike_its_state_dict(self) -> str:
        """After `follow_state_dict`: a key that a hook drops, or whose tensor it replaces, if there is one."""
        own = set(map(id, (*self.root.parameters(), *self.root.buffers())))
        unlike = (
            held.keys[0]
            for key, held in self.tensors.items()
            if (key not in own if held.persistent else held.kind == "parameter")
        )
        return next(unlike, "")

    def owner(self, key: str) -> nn.Module | None:
        return next((module for module, paths in self.paths.items() if key.rpartition(".")[0] in paths), None)

    def held(self, tensor: torch.Tensor) -> HeldTensor:
        return self.tensors.setdefault(id(tensor), HeldTensor(tensor, "constant"))

    def describe(self, module: nn.Module | None) -> str:
        path = self.paths[module][0] if module in self.paths else ""
        return f"module {path} ({type(module).__name__})" if path else type(self.root).__name__
