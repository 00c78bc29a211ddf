"""Run by torchrun on four ranks: saves a trained model under FSDP2 and tensor parallelism, as trainers do."""

import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

folder = Path(sys.argv[1])
distributed.init_process_group("gloo")
grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
layouts = {
    "fsdp": lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (4,))),
    "hybrid": lambda model: fully_shard(model, mesh=grid),
    "tensor": lambda model: parallelize_module(model, grid["tensor"], plan),
    "both": lambda model: fully_shard(parallelize_module(model, grid["tensor"], plan), mesh=grid["data"]),
}
for name, shard in layouts.items():
    torch.manual_seed(0)
    # Five rows and one row leave some ranks with less, or with nothing.
    model = shard(nn.Sequential(nn.Linear(7, 12), nn.Linear(12, 5), nn.BatchNorm1d(5), nn.Linear(5, 1)))
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    model(torch.randn(3, 7)).square().sum().backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    state = {"app": {"model": weights, "optim": moments}, "step": 1, "notes": {"run": name}}
    dcp.save(state, checkpoint_id=folder / name)
    dcp.save(state, checkpoint_id=folder / f"{name}-apart", use_collectives=False)
    whole = {key: each.full_tensor() if isinstance(each, DTensor) else each for key, each in weights.items()}
    if distributed.get_rank() == 0:
        save_file({key: each.contiguous() for key, each in whole.items()}, folder / f"{name}.safetensors")
distributed.barrier()
distributed.destroy_process_group()
