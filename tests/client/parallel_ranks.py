"""Run by torchrun: shards that are columns, strided, uneven or empty, and a module under DDP."""

import os

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from modelkiln import Client
from modelkiln.torch_compat import StridedShard

SPEC = {
    "modelkiln": 1,
    "inputs": {"x": {"shape": ["B", 8]}},
    "nodes": [
        {"id": id, "type": "Linear", "params": {"out_features": width}}
        for id, width in {"up": 6, "down": 5, "head": 1}.items()
    ],
}

distributed.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,))
with Client() as kiln:
    manifest = kiln.compile(SPEC, ["python", "safetensors"]).manifest
    whole, x = kiln.load(manifest), torch.linspace(-1, 1, 24).reshape(3, 8)

    split = kiln.load(manifest, device="meta")
    parallelize_module(split, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    torch.testing.assert_close(kiln.fill(split, manifest)(x), whole(x))

    sharded = fully_shard(kiln.load(manifest, device="meta"), mesh=mesh)
    torch.testing.assert_close(kiln.fill(sharded, manifest)(x), whole(x))

    strided = kiln.load(manifest, device="meta")
    for axis, layer in enumerate([strided.up, strided.down]):
        shard = distribute_tensor(layer.weight, mesh, [StridedShard(axis, split_factor=2)], src_data_rank=None)
        layer.weight = torch.nn.Parameter(shard)
    kiln.fill(strided, manifest)
    assert torch.equal(strided.up.weight.full_tensor(), whole.up.weight)
    assert torch.equal(strided.down.weight.full_tensor(), whole.down.weight)

    # A forward pass leaves FSDP2's root holding whole weights, which must not outlive the fill.
    used = fully_shard(kiln.load(SPEC, seed=1), mesh=mesh)
    used(x)
    torch.testing.assert_close(kiln.fill(used, manifest)(x), whole(x))

    replicated = kiln.fill(torch.nn.parallel.DistributedDataParallel(kiln.load(SPEC, seed=1)), manifest)
    replicated(x * distributed.get_rank()).sum().backward()
    whole(torch.cat([x * 0, x])).sum().div(2).backward()
    torch.testing.assert_close(replicated.module.up.weight.grad, whole.up.weight.grad)
print("agrees", flush=True)
distributed.destroy_process_group()
os._exit(0)  # As in examples/train_fsdp.py: gloo's threads can abort an interpreter that is shutting down.
