"""Which stored tensor each tensor of a module is to hold, and every reason why the module cannot be filled."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import nn

from modelkiln.errors import LoadError
from modelkiln.loading import adapters
from modelkiln.loading.places import Place, Role, is_a, join, places_in
from modelkiln.loading.scatter import dtype_of
from modelkiln.loading.shards import UnknownLayout, boxes_of, check_fsdp_order, local_tensor
from modelkiln.manifest import StoredTensor

_MISFITS_SHOWN = 20


class Target(NamedTuple):
    name: str
    """Its key in the module's state dict."""
    key: str
    """Its key in the build."""
    stored: StoredTensor
    tensor: torch.Tensor
    place: Place


class Survey(NamedTuple):
    targets: list[Target]
    adapters: dict[str, torch.Tensor]
    """peft's own tensors, by name."""
    trained_copies: dict[str, torch.Tensor]
    """peft's copies of base tensors that have come to differ from them, and so belong to an adapter."""
    unstored: dict[str, tuple[nn.Module, str]]
    """The buffers that are in no state dict, by name, each as its holder and attribute."""


def survey(model: nn.Module, stored: Mapping[str, StoredTensor]) -> Survey:
    """Changes nothing. Raises `LoadError` unless every target can be given exactly its values."""
    places = places_in(model, stored)
    # Before the state dict is asked for, which FSDP1 would answer with a collective.
    refuse([f"{path or 'it'} {reason}" for path, place in places.items() for reason in _obstacles(place, stored)])
    found, misfits = Survey([], {}, {}, {}), []
    state = model.state_dict(keep_vars=True)
    for name, tensor in state.items():
        path = name.rpartition(".")[0]
        while path not in places:  # A hook of the state dict has renamed it.
            path = path.rpartition(".")[0]
        place, attribute = places[path], name.removeprefix(path).removeprefix(".")
        key = join(place.key, attribute)
        if place.role is Role.ADAPTER or (key not in stored and adapters.is_peft(place.module)):
            found.adapters[name] = tensor
        elif place.cut_list is not None:
            misfits.append(_renumbered(place.cut_list))
        elif key not in stored:
            misfits.append(_absent(name))
        else:
            found.targets.append(target := Target(name, key, stored[key], tensor, place))
            misfits += [f"{name} {reason}" for reason in _misfits(target, attribute)]
    _set_trained_copies_apart(found)
    filled = {id(target.tensor) for target in found.targets}
    for name in [name for name, tensor in found.adapters.items() if id(tensor) in filled]:
        del found.adapters[name]  # Prompt tuning holds the model's own embedding.
    in_state = set(map(id, state.values()))
    for path, place in places.items():
        for attribute, buffer in place.module.named_buffers(recurse=False, remove_duplicate=False):
            if id(buffer) not in in_state and place.role is not Role.ADAPTER:
                found.unstored[join(path, attribute)] = place.module, attribute
    refuse(misfits)
    return found


def refuse(misfits: list[str]) -> None:
    if misfits := list(dict.fromkeys(misfits)):
        more = [f"and {len(misfits) - _MISFITS_SHOWN} more"] if len(misfits) > _MISFITS_SHOWN else []
        raise LoadError("\n  ".join(["the module does not fit the manifest", *misfits[:_MISFITS_SHOWN], *more]))


def _obstacles(place: Place, stored: Mapping[str, StoredTensor]) -> Iterator[str]:
    """Wrappers that keep a module's weights somewhere else than in its parameters."""
    module = place.module
    if is_a(module, "FullyShardedDataParallel"):
        yield "is wrapped by FSDP1, which flattens weights: fill it before wrapping it, or shard it with fully_shard"
    elif getattr(vars(module).get("_hf_hook"), "offload", False):
        yield "is offloaded by accelerate, which would put its old weights back: fill it before offloading it"
    elif place.role is Role.BASE:
        yield from adapters.entanglements(module)
        for attribute, value in vars(module).items():
            is_weight = isinstance(value, torch.Tensor) and join(place.key, attribute) in stored
            if is_weight and attribute not in module.state_dict():
                yield f"computes its {attribute} from other tensors: fill it before pruning, normalising or wrapping it"


def _renumbered(path: str) -> str:
    return (
        f"{path or 'it'} may have been renumbered, and its layers do not say which of the build's they are: "
        'start from load(device="meta"), or put nn.Identity() in the place of each layer that is left out'
    )


def _absent(name: str) -> str:
    hint = ": fill the module before registering a parametrization" if "parametrizations" in name.split(".") else ""
    return f"{name} is not in the build{hint}"


def _misfits(target: Target, attribute: str) -> Iterator[str]:
    tensor, stored = target.tensor, target.stored
    if not isinstance(tensor, torch.Tensor) or nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
        yield "is not a dense tensor of known shape"
        return
    if list(tensor.shape) != stored.shape:
        yield f"has the shape {list(tensor.shape)}, and {stored.shape} in the build"
    if not _can_hold(tensor.dtype, dtype_of(stored)):
        yield f"is {str(tensor.dtype).removeprefix('torch.')}, which cannot hold the build's {stored.dtype}"
    local, live = local_tensor(tensor), getattr(target.place.module, attribute, tensor)
    if local.numel() and any(size > 1 and not stride for size, stride in zip(local.shape, local.stride(), strict=True)):
        yield "is an expanded view, whose elements share their memory"
    if live is not tensor and isinstance(live, nn.Parameter) and local_tensor(live).data_ptr() != local.data_ptr():
        yield "is only a copy in the state dict, so the module would never see its values"
    try:
        boxes_of(tensor)
        if target.place.under_fsdp:
            check_fsdp_order(tensor)
    except UnknownLayout as reason:
        yield str(reason)


def _can_hold(dtype: torch.dtype, stored: torch.dtype) -> bool:
    """A module that was cast to another floating dtype asks for rounded weights."""
    if dtype.is_floating_point:
        return not stored.is_complex
    return torch.promote_types(dtype, stored) == dtype


def _set_trained_copies_apart(found: Survey) -> None:
    """A copy follows its base for as long as it has no values of its own."""
    bases = {target.key: target.tensor for target in found.targets if target.place.role is Role.BASE}
    for target in found.targets:
        if target.place.role is Role.COPY and not _is_copy_of(target.tensor, bases.get(target.key)):
            found.trained_copies[target.name] = target.tensor
    found.targets[:] = [target for target in found.targets if target.name not in found.trained_copies]


def _is_copy_of(copy: torch.Tensor, base: torch.Tensor | None) -> bool:
    if copy.is_meta or copy is base:
        return True
    return (
        base is not None and not base.is_meta and torch.equal(local := local_tensor(copy), local_tensor(base).to(local))
    )
