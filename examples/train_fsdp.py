"""Trains a language model under FSDP2. The server writes a recipe, and each rank makes its own shards.

export MODELKILN_SERVER=kiln.ml.svc:50051
torchrun --nproc-per-node 2 examples/train_fsdp.py llama --set depth=2 --set vocab=1024
torchrun --nproc-per-node 4 examples/train_fsdp.py tiny_gpt --tp 2
"""

import argparse
import os

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn import functional

from modelkiln import Client, tensor_parallel_plan


def load_sharded(spec: str, overrides: dict[str, int], seed: int, mesh: DeviceMesh) -> nn.Module:
    with Client() as kiln:
        # The digest pins every rank to rank 0's build, even if the servers are being upgraded meanwhile.
        digest = [""]
        if distributed.get_rank() == 0:
            digest = [kiln.compile(spec, ["python", "recipe"], seed=seed, overrides=overrides).manifest.digest]
        distributed.broadcast_object_list(digest)

        model = kiln.load(digest[0], device="meta")
        if mesh["tp"].size() > 1:
            parallelize_module(model, mesh["tp"], tensor_parallel_plan(model))
        for layers in [module for module in model.modules() if isinstance(module, nn.ModuleList)]:
            for layer in layers:
                fully_shard(layer, mesh=mesh["dp"])
        fully_shard(model, mesh=mesh["dp"])
        return kiln.fill(model, digest[0])


def batch(step: int, rows: int) -> torch.Tensor:
    """Stands in for a data set: each row counts upwards from somewhere, modulo 64."""
    starts = torch.randint(64, (rows, 1), generator=torch.Generator().manual_seed(step))
    return (starts + torch.arange(33)) % 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("spec", nargs="?", default="llama", help="a model from int64 [B, T] to logits [B, T, V]")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=INT")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rows-per-rank", type=int, default=4)
    parser.add_argument("--tp", type=int, default=1, help="how many ranks split each layer, and share their rows")
    arguments = parser.parse_args()
    overrides = {key: int(value) for key, value in (pair.split("=") for pair in arguments.set)}

    device_type = "cuda" if torch.cuda.is_available() else "cpu"
    if device_type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if device_type == "cuda" else "gloo")
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    if arguments.tp < 1 or ranks % arguments.tp:
        parser.error(f"--tp must divide the number of ranks, which is {ranks}")
    mesh = init_device_mesh(device_type, (ranks // arguments.tp, arguments.tp), mesh_dim_names=("dp", "tp"))
    groups, group = mesh["dp"].size(), mesh["dp"].get_local_rank()

    model = load_sharded(arguments.spec, overrides, arguments.seed, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step in range(arguments.steps):
        tokens = batch(step, groups * arguments.rows_per_rank).chunk(groups)[group].to(device_type)
        loss = functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        mean_loss = loss.detach() / ranks
        distributed.all_reduce(mean_loss)
        if rank == 0:
            print(f"step {step} loss {mean_loss.item():.6f}", flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
    # DTensor's caches keep gloo's threads alive, and one that frees a tensor while Python shuts down aborts the rank.
    # This skips the shutdown, and with it exit handlers and flushing: close your files first.
    os._exit(0)
