"""The plan for `fill`: the stored tensor for each tensor of a module, or every reason why it cannot be filled."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import nn

from modelkiln.errors import LoadError
from modelkiln.loading import adapters, buffers
from modelkiln.loading.buffers import Unstored
from modelkiln.loading.destinations import dtype_of
from modelkiln.loading.key_mapping import ModuleLocation, PeftRole, is_a, join, locate_modules
from modelkiln.loading.shards import ShardFinder, UnknownSharding, check_fsdp_order, local_tensor
from modelkiln.manifest import StoredTensor
from modelkiln.torch_compat import EXTRA_STATE

_MISMATCHES_SHOWN = 20


class FillTarget(NamedTuple):
    name: str
    """Its key in the module's state dict."""
    key: str
    """Its key in the build."""
    stored: StoredTensor
    tensor: torch.Tensor
    location: ModuleLocation


class FillPlan(NamedTuple):
    targets: list[FillTarget]
    adapters: dict[str, torch.Tensor]
    """peft's own tensors, by name."""
    trained_copies: dict[str, torch.Tensor]
    """peft's copies of base tensors that have come to differ from them, and so belong to an adapter."""
    unstored: dict[str, Unstored]
    """The buffers that are in no state dict, by name."""
    attributes: dict[str, Unstored]
    """The plain attributes that are on meta, by name."""


def plan_fill(model: nn.Module, stored: Mapping[str, StoredTensor], shards: ShardFinder) -> FillPlan:
    """Changes nothing. Raises `LoadError` unless every target can be given exactly its values."""
    locations = locate_modules(model, stored)
    # Before the state dict is asked for, which FSDP1 would answer with a collective.
    wrapped = ((path, reason) for path, each in locations.items() for reason in _wrapper_problems(each, stored))
    raise_if_any([f"{path or 'it'} {reason}" for path, reason in wrapped])
    plan, mismatches = FillPlan([], {}, {}, {}, {}), []
    state = model.state_dict(keep_vars=True)
    for name, tensor in state.items():
        path = name.rpartition(".")[0]
        while path not in locations:  # A hook of the state dict has renamed it.
            path = path.rpartition(".")[0]
        location, attribute = locations[path], name.removeprefix(path).removeprefix(".")
        key = join(location.key, attribute)
        if location.role is PeftRole.ADAPTER or (key not in stored and adapters.is_peft(location.module)):
            plan.adapters[name] = tensor
        elif key not in stored and buffers.initial_values(location.module, attribute) is not None:
            plan.unstored[name] = _unstored(location, attribute)  # TorchScript has every buffer in its state dict.
        elif key not in stored and attribute == EXTRA_STATE:
            continue
        elif location.cut_list is not None:
            mismatches.append(_renumbered(location.cut_list))
        elif key not in stored:
            mismatches.append(_absent(name))
        else:
            plan.targets.append(target := FillTarget(name, key, stored[key], tensor, location))
            mismatches += [f"{name} {reason}" for reason in _mismatches(target, attribute, shards)]
    _set_trained_copies_apart(plan)
    filled = {id(target.tensor) for target in plan.targets}
    for name in [name for name, tensor in plan.adapters.items() if id(tensor) in filled]:
        del plan.adapters[name]  # Prompt tuning holds the model's own embedding.
    in_state = set(map(id, state.values()))
    for path, location in locations.items():
        for attribute, buffer in location.module.named_buffers(recurse=False, remove_duplicate=False):
            if id(buffer) not in in_state and location.role is not PeftRole.ADAPTER:
                plan.unstored[join(path, attribute)] = _unstored(location, attribute)
        for attribute in buffers.meta_attributes(location.module) if location.role is PeftRole.BASE else ():
            plan.attributes[join(path, attribute)] = _unstored(location, attribute)
    raise_if_any(mismatches)
    return plan


def _unstored(location: ModuleLocation, attribute: str) -> Unstored:
    # In a list that may have been renumbered, its key could be another layer's.
    key = join(location.key, attribute) if location.cut_list is None else ""
    return Unstored(location.module, attribute, key).with_values(buffers.initial_values(location.module, attribute))


def raise_if_any(mismatches: list[str]) -> None:
    if mismatches := list(dict.fromkeys(mismatches)):
        more = [f"and {len(mismatches) - _MISMATCHES_SHOWN} more"] if len(mismatches) > _MISMATCHES_SHOWN else []
        raise LoadError("\n  ".join(["the module does not fit the manifest", *mismatches[:_MISMATCHES_SHOWN], *more]))


def _wrapper_problems(location: ModuleLocation, stored: Mapping[str, StoredTensor]) -> Iterator[str]:
    """Wrappers that keep a module's weights somewhere else than in its parameters."""
    module = location.module
    if is_a(module, "FullyShardedDataParallel"):
        yield "is wrapped by FSDP1, which flattens weights: fill it before wrapping it, or shard it with fully_shard"
    elif getattr(vars(module).get("_hf_hook"), "offload", False):
        yield "is offloaded by accelerate, which would put its old weights back: fill it before offloading it"
    elif location.role is PeftRole.BASE:
        yield from adapters.base_weight_changes(module)
        for attribute, value in vars(module).items():
            is_weight = isinstance(value, torch.Tensor) and join(location.key, attribute) in stored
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


def _mismatches(target: FillTarget, attribute: str, shards: ShardFinder) -> Iterator[str]:
    tensor, stored = target.tensor, target.stored
    if not isinstance(tensor, torch.Tensor) or nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
        yield "is not a dense tensor of known shape"
        return
    if list(tensor.shape) != stored.shape:
        yield f"has the shape {list(tensor.shape)}, and {stored.shape} in the build"
    if not _can_hold(tensor.dtype, dtype_of(stored)):
        yield f"is {str(tensor.dtype).removeprefix('torch.')}, which cannot hold the build's {stored.dtype}"
    local, live = local_tensor(tensor), getattr(target.location.module, attribute, tensor)
    if local.numel() and any(size > 1 and not stride for size, stride in zip(local.shape, local.stride(), strict=True)):
        yield "is an expanded view, whose elements share their memory"
    if type(local) is torch.Tensor and local.numel() and not local.is_meta and not local.untyped_storage().nbytes():
        yield "has had its storage freed, as by offloading"
    if live is not tensor and isinstance(live, nn.Parameter) and local_tensor(live).data_ptr() != local.data_ptr():
        yield "is only a copy in the state dict, so the module would never see its values"
    try:
        shards.slices(tensor, local)
        if target.location.under_fsdp:
            check_fsdp_order(tensor)
    except UnknownSharding as reason:
        yield str(reason)


def _can_hold(dtype: torch.dtype, stored: torch.dtype) -> bool:
    """A module that was cast to another floating dtype asks for rounded weights."""
    if dtype.is_floating_point:
        return not stored.is_complex
    return torch.promote_types(dtype, stored) == dtype


def _set_trained_copies_apart(plan: FillPlan) -> None:
    """peft's copy of a tensor is filled along with its base, unless their values have diverged."""
    bases = {target.key: target.tensor for target in plan.targets if target.location.role is PeftRole.BASE}
    for target in plan.targets:
        if target.location.role is PeftRole.COPY and not _is_copy_of(target.tensor, bases.get(target.key)):
            plan.trained_copies[target.name] = target.tensor
    plan.targets[:] = [target for target in plan.targets if target.name not in plan.trained_copies]


def _is_copy_of(copy: torch.Tensor, base: torch.Tensor | None) -> bool:
    if copy.is_meta or copy is base:
        return True
    local = local_tensor(copy)
    return base is not None and not base.is_meta and torch.equal(local, local_tensor(base).to(local))
