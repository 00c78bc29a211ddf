"""DTensor sharding: which slices of a whole tensor this rank holds, and where they are in its local tensor."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import accumulate, product
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

import torch

from modelkiln import torch_compat

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor

_Cut = tuple[tuple[int, int] | None, int, int]
"""How one axis of a mesh shards a tensor, with this rank's position on that axis, and its size."""

# Reducing equal values by one of these gives that value.
_IDEMPOTENT = ("avg", "max", "min")


class UnknownSharding(Exception):
    """A tensor's shards cannot be worked out. The text follows the tensor's name in a message."""


class ShardSlice(NamedTuple):
    """A slice for each axis of the whole tensor, and the slices of the local tensor that hold those elements."""

    whole: tuple[slice, ...]
    local: tuple[slice, ...]


def is_distributed(tensor: torch.Tensor) -> TypeGuard[DTensor]:
    return hasattr(tensor, "device_mesh")  # Importing DTensor would cost a plain `load` about a second.


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.to_local() if is_distributed(tensor) else tensor).detach()


class ShardFinder:
    """Finds this rank's slices of one module's tensors. It memoises, since most share a mesh and a few shapes."""

    def __init__(self) -> None:
        self._coordinates = cache(_coordinates)
        self._slices = cache(_slices)

    def slices(self, tensor: torch.Tensor, local: torch.Tensor) -> list[ShardSlice]:
        """The slices that tile the local tensor. A rank with an empty shard, or outside the mesh, has none."""
        if not is_distributed(tensor):
            return self._slices(tensor.shape, ())[1]
        mesh = tensor.device_mesh
        if (not local.numel() and mesh.get_coordinate() is None) or (coordinates := self._coordinates(mesh)) is None:
            return []
        cuts = tuple(zip(map(_sharding, tensor.placements), coordinates, mesh.shape, strict=True))
        shape, slices = self._slices(tensor.shape, cuts)
        if list(local.shape) != shape and (local.numel() or all(shape)):
            raise UnknownSharding(f"has a shard of shape {list(local.shape)}, where its placements give {shape}")
        return slices


def _coordinates(mesh: DeviceMesh) -> list[int] | None:
    """The mesh's own may be stale: torch's caches hand out the equal mesh of an earlier process group."""
    return next(iter((mesh.mesh == mesh.get_rank()).nonzero().tolist()), None)


def _slices(shape: torch.Size, cuts: tuple[_Cut, ...]) -> tuple[list[int], list[ShardSlice]]:
    """The local tensor's shape, and its slices."""
    axes = [[range(size)] for size in shape]
    for sharding, rank, ranks in cuts:
        if sharding:
            axis, groups = sharding
            pieces = (_chunk(axes[axis], group, groups) for group in range(groups))
            axes[axis] = [run for piece in pieces for run in _chunk(piece, rank, ranks)]
    boxes = product(*(list(_placed(runs)) for runs in axes))
    slices = [ShardSlice(tuple(whole for whole, _ in box), tuple(local for _, local in box)) for box in boxes]
    return [sum(map(len, runs)) for runs in axes], slices


def check_fsdp_order(tensor: torch.Tensor) -> None:
    """FSDP2 shards a strided shard again, but records placements that say it went first and so name other elements."""
    if not is_distributed(tensor) or len(tensor.placements) == 1:
        return
    shardings = [each for each in map(_sharding, tensor.placements) if each]
    for axis, groups in dict(shardings).items():
        if groups > 1 and sum(other == axis for other, _ in shardings) > 1:
            raise UnknownSharding(f"is a strided shard that FSDP2 cut on the same axis, {axis}: let FSDP2 cut another")


def _sharding(placement: object) -> tuple[int, int] | None:
    """The axis that a placement cuts, and the number of groups along it that are each split among the ranks."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    if type(placement) is Shard:
        return placement.dim, 1
    if type(placement) is torch_compat.StridedShard:
        return placement.dim, int(placement.split_factor)
    if type(placement) is Replicate or (type(placement) is Partial and placement.reduce_op in _IDEMPOTENT):
        return None
    raise UnknownSharding(f"has the placement {placement!r}, which does not say what values a rank holds")


def _chunk(runs: list[range], index: int, count: int) -> list[range]:
    """One of the pieces into which `torch.chunk` cuts these indices. The last pieces may be short, or empty."""
    size = -(-sum(map(len, runs)) // count)
    start, stop = index * size, (index + 1) * size
    starts = accumulate(map(len, runs), initial=0)
    return [
        part for run, at in zip(runs, starts, strict=False) if (part := run[max(start - at, 0) : max(stop - at, 0)])
    ]


def _placed(runs: list[range]) -> Iterator[tuple[slice, slice]]:
    at = 0
    for run in filter(None, runs):
        yield slice(run.start, run.stop), slice(at, at := at + len(run))
