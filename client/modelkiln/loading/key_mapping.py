"""The mapping from submodules to a build's state-dict keys, through any wrapping, moving or renumbering."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from enum import Enum, auto
from typing import NamedTuple

from torch import nn

from modelkiln import torch_compat
from modelkiln.loading import adapters
from modelkiln.manifest import Manifest
from modelkiln.module_keys import KEY_ATTRIBUTE, keys_digest

_LISTS = ("ModuleList", "ParameterList", "Sequential")


class PeftRole(Enum):
    BASE = auto()
    ADAPTER = auto()
    COPIES = auto()
    """peft's table of trainable copies of a base module, by adapter."""
    COPY = auto()


class ModuleLocation(NamedTuple):
    module: nn.Module
    key: str = ""
    """Its key in the build."""
    role: PeftRole = PeftRole.BASE
    cut_list: str | None = None
    """The path of a list that may have been renumbered, if `key` depends on a position in one."""
    root: str = ""
    """The path of the model that it is part of, since one module may hold several."""
    under_ddp: bool = False
    under_fsdp: bool = False


def record_keys(model: nn.Module, manifest: Manifest) -> nn.Module:
    digest = keys_digest(key for tensor in manifest.tensors for key in (tensor.name, *tensor.aliases))
    for key, module in model.named_modules():
        vars(module)[KEY_ATTRIBUTE] = f"{digest}:{key}"
    return model


def locate_modules(model: nn.Module, keys: Collection[str]) -> dict[str, ModuleLocation]:
    """Each submodule's location, by its path in the state dict. `keys` are the build's."""
    modules = dict(model.named_modules(remove_duplicate=False))
    children: dict[str, dict[str, nn.Module]] = defaultdict(dict)
    for path, module in modules.items():
        if path:
            parent, _, name = path.rpartition(".")
            children[parent][name] = module
    build = _BuildKeys(keys)
    locations = {"": build.with_recorded_key(ModuleLocation(model), "")}
    for path in modules:
        outer, named = locations[path], children[path]
        if build.may_be_renumbered(outer, named):
            outer = locations[path] = outer._replace(cut_list=path)
        is_peft = bool(named) and adapters.is_peft(outer.module)
        for name, module in named.items():
            inner, implied = join(path, name), _child_location(outer, name, is_peft=is_peft)
            locations[inner] = build.with_recorded_key(implied._replace(module=module), inner)
    omitted = torch_compat.CHECKPOINTED_MODULE
    return {".".join(part for part in path.split(".") if part != omitted): each for path, each in locations.items()}


def is_a(module: nn.Module, *class_names: str) -> bool:
    """`isinstance` by class name, which avoids importing torch.distributed and works on scripted modules."""
    names = {kind.__name__ for kind in type(module).__mro__}
    return not names.isdisjoint(class_names) or ("ScriptModule" in names and module.original_name in class_names)


def join(outer: str, inner: str) -> str:
    return f"{outer}.{inner}" if outer and inner else outer or inner


def _child_location(outer: ModuleLocation, name: str, *, is_peft: bool) -> ModuleLocation:
    """The location of a child, as its name implies."""
    if outer.role is PeftRole.COPIES:
        return outer._replace(role=PeftRole.COPY)
    if is_peft and outer.role is not PeftRole.ADAPTER and name not in adapters.WRAPPED:
        return outer._replace(role=PeftRole.COPIES if name in adapters.COPIES else PeftRole.ADAPTER)
    if name == "module" and is_a(outer.module, "DistributedDataParallel", "DataParallel"):
        return outer._replace(under_ddp=is_a(outer.module, "DistributedDataParallel"))
    is_wrapped = is_peft or name in (torch_compat.COMPILED_MODULE, torch_compat.CHECKPOINTED_MODULE)
    return outer if is_wrapped else outer._replace(key=join(outer.key, name))


def _length(items: nn.Module) -> int:
    try:
        return len(items)  # type: ignore[arg-type]
    except NotImplementedError:  # A list that was loaded from a TorchScript file.
        members = (*items.named_modules(remove_duplicate=False), *items.named_parameters(remove_duplicate=False))
        return len({key.partition(".")[0] for key, _ in members if key})


class _BuildKeys:
    def __init__(self, keys: Collection[str]) -> None:
        self._digest = keys_digest(keys)
        self._numbered: dict[str, set[int]] = defaultdict(set)
        """By key, the positions in a list at which it has tensors."""
        for parts in (key.split(".") for key in keys):
            for depth, part in enumerate(parts):
                if part.isdecimal():
                    self._numbered[".".join(parts[:depth])].add(int(part))

    def with_recorded_key(self, location: ModuleLocation, path: str) -> ModuleLocation:
        """A recorded key takes precedence over the one that the path implies."""
        if is_a(location.module, "FSDPModule"):
            location = location._replace(under_fsdp=True)
        if (key := self._recorded_key(location.module)) is None:
            return location
        return location._replace(key=key, cut_list=None, root=location.root if key else path)

    def may_be_renumbered(self, location: ModuleLocation, children: Mapping[str, nn.Module]) -> bool:
        """Whether it is a list that counts from 0 and yet lacks some of the build's layers, or has moved some."""
        positions = self._numbered.get(location.key)
        if not positions or not is_a(location.module, *_LISTS):
            return False
        if any(self._recorded_key(child) not in (None, join(location.key, name)) for name, child in children.items()):
            return True
        length = _length(location.module)
        if any(name.isdecimal() and int(name) >= length for name in children):
            return False  # A slice of a Sequential keeps its numbers.
        # A Sequential's activations can make up the length.
        occupants = [children.get(str(position)) for position in positions if is_a(location.module, "Sequential")]
        return length <= max(positions) or any(
            child is not None and not is_a(child, "Identity") and not child.state_dict() for child in occupants
        )

    def _recorded_key(self, module: nn.Module) -> str | None:
        digest, _, key = getattr(module, KEY_ATTRIBUTE, "").partition(":")
        return key if digest == self._digest else None
