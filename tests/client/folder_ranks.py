"""Run by torchrun: a folder is filled into FSDP2's shards, trained for a step, and written as another folder."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint
from safetensors.torch import load_file
from torch import distributed
from torch.distributed.fsdp import fully_shard

from modelkiln import Client


def assert_holds(model, folder):
    stored = {key: each.float() for path in folder.glob("*.safetensors") for key, each in load_file(path).items()}
    whole = {key: each.full_tensor() for key, each in model.state_dict().items()}
    torch.testing.assert_close(whole, stored, rtol=0, atol=0)


source, scratch = map(Path, sys.argv[1:])
distributed.init_process_group("gloo")
is_first = distributed.get_rank() == 0
with Client() as kiln:
    digest = [kiln.compile(source, ["python", "recipe"]).manifest.digest if is_first else ""]
    distributed.broadcast_object_list(digest)
    model = kiln.load(digest[0], device="meta")
    for layer in model.model.layers:
        fully_shard(layer)
    kiln.fill(fully_shard(model), digest[0])
    assert_holds(model, source)

    model(torch.arange(12).reshape(2, 6)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    torch.distributed.checkpoint.save({"model": model.state_dict()}, checkpoint_id=scratch / "step")
    if is_first:
        kiln.compile(source, ["huggingface"], weights=scratch / "step", output=scratch / "tuned")
    distributed.barrier()
    assert_holds(model, scratch / "tuned")
print("agrees", flush=True)
distributed.destroy_process_group()
os._exit(0)  # As in examples/train_fsdp.py: gloo's threads can abort an interpreter that is shutting down.
