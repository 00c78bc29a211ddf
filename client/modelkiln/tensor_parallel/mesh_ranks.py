"""The real ranks of a device mesh."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from modelkiln.tensor_parallel.ranks import Ranks


class MeshRanks(Ranks):
    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__(mesh.get_local_rank(), mesh.size())
        self.mesh = mesh

    def local(self, parameter: Tensor) -> Tensor:
        return parameter.to_local() if isinstance(parameter, DTensor) else parameter

    def own_rows(self, ends: Tensor, rows: int) -> range:
        bounds = [0, *ends.tolist()]
        return range(bounds[self.rank], bounds[self.rank + 1])

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def share_generator(self, module: nn.Module, inputs: Any) -> None:
        """A forward pre-hook. Whole values stay equal only if all ranks drop the same elements of them."""
        device = self.mesh.device_type
        generators = torch if device == "cpu" else torch.get_device_module(device)
        state = generators.get_rng_state().to(device)
        distributed.broadcast(state, group=self.mesh.get_group(), group_src=0)
        if self.rank:
            generators.set_rng_state(state.cpu())

    def _all_reduce(self, x: Tensor) -> None:
        distributed.all_reduce(x, group=self.mesh.get_group())

    def _all_gather(self, result: list[Tensor], x: Tensor) -> None:
        distributed.all_gather(result, x, group=self.mesh.get_group())

    def _all_to_all(self, result: Tensor, x: Tensor, received: list[int], sent: list[int]) -> None:
        distributed.all_to_all_single(result, x, received, sent, group=self.mesh.get_group())
