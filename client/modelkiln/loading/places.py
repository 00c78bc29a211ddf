"""Where in a build each submodule belongs, however it has been wrapped, moved or renumbered since it was made."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from typing import NamedTuple

from torch import nn

from modelkiln import torch_compat
from modelkiln.loading import adapters
from modelkiln.manifest import Manifest
from modelkiln.marks import MARK, layout_of

_LISTS = ("ModuleList", "ParameterList", "Sequential")


class Role(Enum):
    BASE = auto()
    ADAPTER = auto()
    COPIES = auto()
    """peft's table of trainable copies of a base module, by adapter."""
    COPY = auto()


class Place(NamedTuple):
    module: nn.Module
    key: str = ""
    """Its key in the build."""
    role: Role = Role.BASE
    cut_list: str | None = None
    """The path of a list that may have been renumbered, if `key` rests on a position in one."""
    root: str = ""
    """The path of the model that it is part of, since one module may hold several."""
    under_ddp: bool = False
    under_fsdp: bool = False


def mark(model: nn.Module, manifest: Manifest) -> nn.Module:
    layout = layout_of(key for tensor in manifest.tensors for key in (tensor.name, *tensor.aliases))
    for key, module in model.named_modules():
        vars(module)[MARK] = f"{layout}:{key}"
    return model


def places_in(model: nn.Module, keys: Iterable[str]) -> dict[str, Place]:
    """By path, as the state dict spells it. `keys` are the build's."""
    modules = dict(model.named_modules(remove_duplicate=False))
    children: dict[str, dict[str, nn.Module]] = defaultdict(dict)
    for path, module in modules.items():
        if path:
            parent, _, name = path.rpartition(".")
            children[parent][name] = module
    build = _Build(keys)
    places = {"": build.settled(Place(model), "")}
    for path in modules:
        outer, named = places[path], children[path]
        if build.may_be_renumbered(outer, named):
            outer = places[path] = outer._replace(cut_list=path)
        is_peft = bool(named) and adapters.is_peft(outer.module)
        for name, module in named.items():
            inner = join(path, name)
            places[inner] = build.settled(_within(outer, name, is_peft=is_peft)._replace(module=module), inner)
    unspelt = torch_compat.CHECKPOINTED_MODULE
    return {".".join(part for part in path.split(".") if part != unspelt): place for path, place in places.items()}


def is_a(module: nn.Module, *class_names: str) -> bool:
    """By name, which needs no import of torch.distributed, and sees what a scripted module was."""
    names = {kind.__name__ for kind in type(module).__mro__}
    return not names.isdisjoint(class_names) or ("ScriptModule" in names and module.original_name in class_names)


def join(outer: str, inner: str) -> str:
    return f"{outer}.{inner}" if outer and inner else outer or inner


def _within(outer: Place, name: str, *, is_peft: bool) -> Place:
    """The place of a child, going by its name."""
    if outer.role is Role.COPIES:
        return outer._replace(role=Role.COPY)
    if is_peft and outer.role is not Role.ADAPTER and name not in adapters.WRAPPED:
        return outer._replace(role=Role.COPIES if name in adapters.COPIES else Role.ADAPTER)
    if name == "module" and is_a(outer.module, "DistributedDataParallel", "DataParallel"):
        return outer._replace(under_ddp=is_a(outer.module, "DistributedDataParallel"))
    is_wrapped = is_peft or name in (torch_compat.COMPILED_MODULE, torch_compat.CHECKPOINTED_MODULE)
    return outer if is_wrapped else outer._replace(key=join(outer.key, name))


class _Build:
    def __init__(self, keys: Iterable[str]) -> None:
        keys = list(keys)
        self._layout = layout_of(keys)
        self._numbered: dict[str, set[int]] = defaultdict(set)
        """By key, the positions in a list at which it has tensors."""
        for parts in (key.split(".") for key in keys):
            for depth, part in enumerate(parts):
                if part.isdecimal():
                    self._numbered[".".join(parts[:depth])].add(int(part))

    def settled(self, place: Place, path: str) -> Place:
        """A mark overrules a name."""
        if is_a(place.module, "FSDPModule"):
            place = place._replace(under_fsdp=True)
        if (key := self._marked_key(place.module)) is None:
            return place
        return place._replace(key=key, cut_list=None, root=place.root if key else path)

    def may_be_renumbered(self, place: Place, children: Mapping[str, nn.Module]) -> bool:
        """Whether it is a list that counts from 0 and yet lacks some of the build's layers, or has moved some."""
        positions = self._numbered.get(place.key)
        if not positions or not is_a(place.module, *_LISTS):
            return False
        if any(self._marked_key(child) not in (None, join(place.key, name)) for name, child in children.items()):
            return True
        length = len(place.module)  # type: ignore[arg-type]
        if any(name.isdecimal() and int(name) >= length for name in children):
            return False  # A slice of a Sequential keeps its numbers.
        # A Sequential's activations can make up the length.
        stand_ins = [children.get(str(position)) for position in positions if is_a(place.module, "Sequential")]
        return length <= max(positions) or any(
            child is not None and not is_a(child, "Identity") and not child.state_dict() for child in stand_ins
        )

    def _marked_key(self, module: nn.Module) -> str | None:
        layout, _, key = getattr(module, MARK, "").partition(":")
        return key if layout == self._layout else None
