"""`Client.fill` and `Client.read_tensors`: a build's weights, or this rank's share of them."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping

import torch
from torch import nn

from modelkiln.errors import InvalidRequestError, LoadError, NotFoundError
from modelkiln.loading import buffers
from modelkiln.loading.fill_plan import FillPlan, FillTarget, plan_fill, raise_if_any
from modelkiln.loading.modules import Device, materialize
from modelkiln.loading.shards import is_distributed, local_tensor, shard_slices
from modelkiln.loading.tensor_reader import TensorSlice, dtype_of, read_slices
from modelkiln.loading.tied_weights import broken_ties, retie, tie_mismatches
from modelkiln.manifest import FileInfo, Manifest, StoredTensor
from modelkiln.transport.blobs import Blobs

log = logging.getLogger("modelkiln")


def fill(model: nn.Module, manifest: Manifest, blobs: Blobs, device: Device | None) -> None:
    """A module that does not fit is refused before anything in it changes."""
    if device is not None and torch.device(device).type == "meta":
        raise InvalidRequestError("the device meta cannot hold weights; give fill a real device, or none")
    file = _weights_file(manifest)
    plan = plan_fill(model, _by_key(manifest))
    raise_if_any([*tie_mismatches(plan.targets), *_uninitialised_buffers(plan)])
    for warning in _warnings(plan):
        log.warning("%s", warning)

    tensors = [target.tensor for target in plan.targets]
    retie(model, [tie for tie in broken_ties(plan.targets) if tie.can_be_retied])
    may_be_wiped = _may_have_been_emptied(plan)
    for module, name in plan.unstored.values():
        if may_be_wiped or getattr(module, name).is_meta:
            buffers.restore(module, name)
    if device is not None or any(tensor.is_meta for tensor in tensors):
        adapters = set(map(id, plan.adapters.values()))
        materialize(model, _default_device(tensors) if device is None else device, staying_on_meta=adapters)

    state = model.state_dict(keep_vars=True)
    distinct = {id(state[each.name]): each._replace(tensor=state[each.name]) for each in plan.targets}
    with torch.no_grad():
        read_slices([part for target in distinct.values() for part in _parts(target)], manifest, file, blobs)


def read_rows(manifest: Manifest, wanted: Mapping[str, slice | None], blobs: Blobs) -> dict[str, torch.Tensor]:
    by_key = _by_key(manifest)
    parts = {}
    for key, rows in wanted.items():
        if (stored := by_key.get(key)) is None:
            raise NotFoundError(f"this build has no tensor named {key}")
        runs = [range(size) for size in stored.shape]
        if rows is not None:
            if not runs or rows.step not in (None, 1):
                raise InvalidRequestError(f"{rows} is not a run of rows of {key}, whose shape is {stored.shape}")
            runs[0] = runs[0][rows]
        destination = torch.empty(list(map(len, runs)), dtype=dtype_of(stored), device="cpu")
        parts[key] = TensorSlice(stored, tuple(slice(run.start, run.stop) for run in runs), destination)
    read_slices(parts.values(), manifest, _weights_file(manifest), blobs)
    return {key: part.destination for key, part in parts.items()}


def _parts(target: FillTarget) -> list[TensorSlice]:
    local = local_tensor(target.tensor)
    return [TensorSlice(target.stored, box.whole, local[box.local]) for box in shard_slices(target.tensor)]


def _uninitialised_buffers(plan: FillPlan) -> Iterator[str]:
    for name, (module, attribute) in plan.unstored.items():
        if getattr(module, attribute).is_meta and buffers.initial_values(module, attribute) is None:
            yield f'{name} is on meta, and no build stores it: give it values first, as load(device="meta") does'


def _may_have_been_emptied(plan: FillPlan) -> bool:
    return not (plan.targets and all(target.tensor.is_meta for target in plan.targets))


def _warnings(plan: FillPlan) -> Iterator[str]:
    """Warnings about what a filled module may still lack."""
    if on_meta := [name for name, tensor in plan.adapters.items() if tensor.is_meta]:
        yield f"fill leaves adapters alone, and these are still on meta: {_some(on_meta)}; initialise or load them"
    if plan.trained_copies:
        yield f"fill leaves peft's copies alone where they differ from their base: {_some(plan.trained_copies)}"
    unknown = [name for name, location in plan.unstored.items() if buffers.initial_values(*location) is None]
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


def _weights_file(manifest: Manifest) -> FileInfo:
    if (file := manifest.file("safetensors")) is None:
        raise LoadError('this build has no weights to read; compile it with the format "safetensors"')
    return file


def _by_key(manifest: Manifest) -> dict[str, StoredTensor]:
    return {key: tensor for tensor in manifest.tensors for key in (tensor.name, *tensor.aliases)}
