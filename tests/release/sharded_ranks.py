"""Run by torchrun on four ranks: in each parallel layout, the gathered weights have the bytes of a given file."""

import os
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from modelkiln import Client

SEED, DTYPES = 11, ("float32", "bfloat16")
# No size divides by four ranks, and `down` has fewer rows than there are ranks.
SPEC = {
    "modelkiln": 1,
    "inputs": {"tokens": {"shape": ["B"], "dtype": "int64"}},
    "blocks": {
        "Layer": {
            "nodes": [
                {"id": "up", "type": "Linear", "params": {"out_features": 70_002}, "init": {"weight": "normal"}},
                {"id": "down", "type": "Linear", "params": {"out_features": 3}, "init": {"bias": "truncated_normal"}},
                {"id": "out", "type": "Linear", "params": {"out_features": 7}},
                {"id": "norm", "type": "LayerNorm"},
            ]
        }
    },
    "nodes": [
        {"id": "embed", "type": "Embedding", "params": {"num_embeddings": 61, "embedding_dim": 7, "padding_idx": 17}},
        {"id": "layers", "type": "Layer", "repeat": 4},
    ],
}


def fsdp(model, mesh):
    for layer in model.layers:
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh):
    styles = {"embed": ColwiseParallel(), "layers.*.up": ColwiseParallel(), "layers.*.down": RowwiseParallel()}
    parallelize_module(model, mesh, styles, src_data_rank=None)


def both(model, mesh):
    tensor_parallel(model, mesh["inner"])
    fsdp(model, mesh["outer"])


def stage(model, mesh):
    rank = mesh.get_rank()
    model.layers = model.layers[rank : rank + 1]
    model.embed = None if rank else model.embed


LAYOUTS = {
    "FSDP2": (fsdp, (4,)),
    "HSDP": (fsdp, (2, 2)),
    "tensor parallelism": (tensor_parallel, (4,)),
    "FSDP2 over tensor parallelism": (both, (2, 2)),
    "pipeline stages": (stage, (4,)),
}


def gathered(model, layout):
    state = {key: getattr(tensor, "full_tensor", tensor.detach)() for key, tensor in model.state_dict().items()}
    if layout is not stage:
        return state
    distributed.all_gather_object(states := [None] * 4, state)
    return {
        key.replace("layers.0.", f"layers.{n}."): value for n, each in enumerate(states) for key, value in each.items()
    }


def main(folder, weights_format="recipe"):
    distributed.init_process_group("gloo")
    meshes = {
        shape: init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[: len(shape)])
        for shape in [(4,), (2, 2)]
    }
    with Client() as kiln:
        for dtype in DTYPES:
            expected = load_file(Path(folder, dtype, "model.safetensors"))
            digest = kiln.compile(SPEC, ["python", weights_format], dtype=dtype, seed=SEED).manifest.digest
            for name, (layout, shape) in LAYOUTS.items():
                layout(model := kiln.load(digest, device="meta"), meshes[shape])
                actual = gathered(kiln.fill(model, digest), layout)
                assert actual.keys() == expected.keys()
                for key, tensor in actual.items():
                    assert torch.equal(tensor.flatten().view(torch.uint8), expected[key].flatten().view(torch.uint8)), (
                        name,
                        key,
                    )
                print(f"{name} in {dtype} is identical", flush=True)
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # As in examples/train_fsdp.py.
