"""`Client.fill` and `Client.read_tensors`: a build's weights, or this rank's share of them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache

import torch
from torch import nn

from modelkiln.collector import collector_paused
from modelkiln.errors import InvalidRequestError, NotFoundError
from modelkiln.loading import buffers
from modelkiln.loading.destinations import Destination, dtype_of
from modelkiln.loading.fill_plan import FillPlan, FillTarget, plan_fill, raise_if_any
from modelkiln.loading.memory import check_fits
from modelkiln.loading.modules import Device, materialize
from modelkiln.loading.shards import ShardFinder, is_distributed, local_tensor
from modelkiln.loading.sources import WeightSources
from modelkiln.loading.tied_weights import broken_ties, retie, tie_mismatches
from modelkiln.manifest import Manifest, StoredTensor
from modelkiln.transport.blobs import Blobs
from modelkiln.weights.boxes import Box

log = logging.getLogger("modelkiln")

UnstoredValues = Callable[[], Mapping[str, torch.Tensor]]
"""Gives the build's non-persistent buffers by key. It is called only for a module that has not kept its own."""


@torch.no_grad()
def fill(
    model: nn.Module, sources: WeightSources, blobs: Blobs, device: Device | None, unstored: UnstoredValues = dict
) -> None:
    sources.write(_prepare(model, sources, device, unstored), blobs)


@collector_paused()
def _prepare(
    model: nn.Module, sources: WeightSources, device: Device | None, unstored: UnstoredValues
) -> list[Destination]:
    """Gives the module's tensors their memory. A module that does not fit is refused before anything in it changes."""
    if device is not None and torch.device(device).type == "meta":
        raise InvalidRequestError("the device meta cannot hold weights; give fill a real device, or none")
    plan = plan_fill(model, _by_key(sources.manifest), shards := ShardFinder())
    _find_unstored_values(plan, cache(unstored))
    raise_if_any([*tie_mismatches(plan.targets), *_uninitialised_buffers(plan)])
    sources.open_files(target.stored.name for target in plan.targets)
    tensors = [target.tensor for target in plan.targets]
    ties = [tie for tie in broken_ties(plan.targets) if tie.can_be_retied]
    if device is None and any(tensor.is_meta for tensor in tensors):
        device = _default_device(tensors)
    if device is not None:
        dropped = {id(tie.alias.tensor) for tie in ties}
        kept = {id(tensor): tensor for tensor in tensors if id(tensor) not in dropped}
        _check_fits(kept.values(), torch.device(device))
    for warning in _warnings(plan):
        log.warning("%s", warning)

    retie(model, ties)
    may_be_wiped = _may_have_been_emptied(plan)
    home = torch.device(_default_device(tensors) if device is None else device)
    for each in (*plan.unstored.values(), *plan.attributes.values()):
        if each.values is not None and (may_be_wiped or each.held.is_meta):
            buffers.restore(each, home)
    if device is not None:
        materialize(model, device, staying_on_meta=set(map(id, plan.adapters.values())))

    state = model.state_dict(keep_vars=True)
    distinct = {id(state[each.name]): each._replace(tensor=state[each.name]) for each in plan.targets}
    return [each for target in distinct.values() for each in _destinations(target, shards)]


def read_tensors(sources: WeightSources, wanted: Mapping[str, object], blobs: Blobs) -> dict[str, torch.Tensor]:
    by_key = _by_key(sources.manifest)
    if absent := [key for key in wanted if key not in by_key]:
        raise NotFoundError(f"this build has no tensor named {absent[0]}")
    boxes = {key: (by_key[key], _box(key, by_key[key], index)) for key, index in wanted.items()}
    size_bytes = sum(box.size * dtype_of(stored).itemsize for stored, box in boxes.values())
    check_fits(size_bytes, torch.device("cpu"), "read fewer tensors at a time, or slices of them")
    destinations = {
        key: Destination(stored, box, torch.empty(box.shape, dtype=dtype_of(stored), device="cpu"))
        for key, (stored, box) in boxes.items()
    }
    sources.write(destinations.values(), blobs)
    return {key: each.tensor for key, each in destinations.items()}


def _box(key: str, stored: StoredTensor, index: object) -> Box:
    slices = () if index is None else index if isinstance(index, tuple) else (index,)
    if len(slices) <= len(stored.shape) and all(isinstance(each, slice) for each in slices):
        with suppress(TypeError, ValueError):
            box = Box.of(stored.shape, slices)
            if all(axis.step > 0 for axis in box.ranges):
                return box
    raise InvalidRequestError(
        f"{index!r} is not a box of {key}, whose shape is {stored.shape}\n"
        "  hint: give a slice of its rows, or a tuple of slices for its leading axes; steps must be positive"
    )


def _destinations(target: FillTarget, shards: ShardFinder) -> list[Destination]:
    stored, local = target.stored, local_tensor(target.tensor)
    torch.autograd.graph.increment_version(local)  # Autograd would not see writes to its memory.
    return [
        Destination(stored, Box.of(stored.shape, each.whole), local[each.local])
        for each in shards.slices(target.tensor, local)
    ]


def _check_fits(tensors: Iterable[torch.Tensor], device: torch.device) -> None:
    size_bytes = sum(local.nbytes for local in map(local_tensor, tensors) if local.device.type != device.type)
    check_fits(size_bytes, device)


def _find_unstored_values(plan: FillPlan, of_build: UnstoredValues) -> None:
    """For a module of the user's own, which lost them by being built on meta, or may have by `to_empty`."""
    may_be_wiped = _may_have_been_emptied(plan)
    for found in (plan.unstored, plan.attributes):
        for name, each in found.items():
            is_lost = found is plan.attributes or may_be_wiped or each.held.is_meta
            if is_lost and buffers.initial_values(each.module, each.attribute) is None:
                found[name] = each.with_values(of_build().get(each.key))


def _uninitialised_buffers(plan: FillPlan) -> Iterator[str]:
    for name, each in plan.unstored.items():
        if each.held.is_meta and each.values is None:
            yield f'{name} is on meta, and no build stores it: give it values first, as load(device="meta") does'


def _may_have_been_emptied(plan: FillPlan) -> bool:
    return not (plan.targets and all(target.tensor.is_meta for target in plan.targets))


def _warnings(plan: FillPlan) -> Iterator[str]:
    """Warnings about what a filled module may still lack."""
    if on_meta := [name for name, tensor in plan.adapters.items() if tensor.is_meta]:
        yield f"fill leaves adapters alone, and these are still on meta: {_some(on_meta)}; initialise or load them"
    if plan.trained_copies:
        yield f"fill leaves peft's copies alone where they differ from their base: {_some(plan.trained_copies)}"
    if stranded := [name for name, each in plan.attributes.items() if each.values is None]:
        yield f"no build stores the attribute {_some(stranded)}, still on meta; give it values before the module runs"
    unknown = [
        name
        for name, each in plan.unstored.items()
        if each.values is None and buffers.initial_values(each.module, each.attribute) is None
    ]
    if unknown and _may_have_been_emptied(plan):
        yield f"no build stores {_some(unknown)}; if to_empty wiped them, give them their values again"
    for tie in broken_ties(plan.targets):
        if not tie.can_be_retied:
            yield (
                f"{tie.alias.name} is {tie.owner.name} in the build; here they differ in placement, device, dtype or "
                "requires_grad, so they get the same values and stay apart"
            )


def _some(names: Collection[str]) -> str:
    return next(iter(names)) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _default_device(tensors: Iterable[torch.Tensor]) -> torch.device:
    """That of the mesh for a sharded module, or wherever the module's real tensors are."""
    device = torch.device("cpu")
    for tensor in tensors:
        if is_distributed(tensor):
            return torch.device(tensor.device_mesh.device_type)
        device = device if tensor.is_meta else tensor.device
    return device


def _by_key(manifest: Manifest) -> dict[str, StoredTensor]:
    return {key: tensor for tensor in manifest.tensors for key in (tensor.name, *tensor.aliases)}
