"""Trains transformers' own Llama class under FSDP2 and tensor parallelism, with no seed checkpoint.

export MODELKILN_SERVER=kiln.ml.svc:50051
torchrun --nproc-per-node 4 examples/train_own_model.py --tensor-parallel 2
"""

import argparse
import os

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

import modelkiln

TENSOR_PARALLEL_PLAN = {
    **{f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"},
    **{f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")},
    **{name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")},
}


def build(tied: bool = False) -> nn.Module:
    config = LlamaConfig(
        vocab_size=1001,
        hidden_size=64,
        intermediate_size=176,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=4,
        pad_token_id=1000,
        tie_word_embeddings=tied,
    )
    return LlamaForCausalLM(config)


def sharded(model: nn.Module, mesh: DeviceMesh) -> nn.Module:
    """`mesh` has an axis for data, and one for tensors."""
    for layer in model.model.layers:
        if mesh["tensor"].size() > 1:
            parallelize_module(layer, mesh["tensor"], TENSOR_PARALLEL_PLAN)
        fully_shard(layer, mesh=mesh["data"])
    return fully_shard(model, mesh=mesh["data"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tensor-parallel", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()

    device_type = "cuda" if torch.cuda.is_available() else "cpu"
    if device_type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if device_type == "cuda" else "gloo")
    layout = distributed.get_world_size() // arguments.tensor_parallel, arguments.tensor_parallel
    mesh = init_device_mesh(device_type, layout, mesh_dim_names=("data", "tensor"))

    with modelkiln.Client() as kiln:
        digest = [""]
        if distributed.get_rank() == 0:
            weights = modelkiln.capture(build)
            digest = [kiln.compile(weights, ["python", "recipe"], seed=arguments.seed).manifest.digest]
        distributed.broadcast_object_list(digest)

        with torch.device("meta"):
            model = build()
        kiln.fill(sharded(model, mesh), digest[0])

    # With tensor parallelism the weights are on two meshes, which one fused update cannot span.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=False)
    for step in range(arguments.steps):
        starts = torch.randint(64, (8, 1), generator=torch.Generator().manual_seed(step))
        tokens = ((starts + torch.arange(32)) % 64).chunk(layout[0])[mesh["data"].get_local_rank()].to(device_type)
        loss = model(tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        mean_loss = loss.detach() / distributed.get_world_size()
        distributed.all_reduce(mean_loss)
        if distributed.get_rank() == 0:
            print(f"step {step} loss {mean_loss.item():.6f}", flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
    os._exit(0)  # As in train_fsdp.py: gloo's threads can abort an interpreter that is shutting down.
