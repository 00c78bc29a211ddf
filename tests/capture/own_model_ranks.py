"""Fills transformers' Llama on 1, 2 and 4 ranks, and saves what each layout gives in the folder that is named.

Ranks are forked from here, so that transformers is imported once.
"""

import multiprocessing
import os
import socket
import sys
from functools import partial
from pathlib import Path
from runpy import run_path

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh

from modelkiln import Client

EXAMPLE = run_path(str(Path(__file__).parents[2] / "examples" / "train_own_model.py"))
TOKENS = torch.arange(24).reshape(2, 12) * 41
LAYOUTS = {1: [(1, 1)], 2: [(2, 1), (1, 2)], 4: [(4, 1), (2, 2), (1, 4)]}


def fill_each_layout(folder, digests):
    distributed.init_process_group("gloo")
    for data, tensor in LAYOUTS[distributed.get_world_size()]:
        mesh = init_device_mesh("cpu", (data, tensor), mesh_dim_names=("data", "tensor"))
        for tied, digest in enumerate(digests):
            with torch.device("meta"):
                model = EXAMPLE["build"](bool(tied))
            with Client() as kiln:
                kiln.fill(EXAMPLE["sharded"](model, mesh), digest)
            assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
            state = {key: each.full_tensor() for key, each in model.state_dict().items()}
            with torch.no_grad():
                torch.save((state, model(TOKENS).logits), folder / f"{tied}-{data}-{tensor}-{distributed.get_rank()}")


def train(*arguments):
    sys.argv[1:] = arguments
    EXAMPLE["main"]()


def launch(ranks, work):
    """As torchrun does, with a store on loopback that the ranks join."""

    def run(rank):
        place = {"RANK": rank, "WORLD_SIZE": ranks, "MASTER_ADDR": host, "MASTER_PORT": port}
        os.environ.update({name: str(value) for name, value in place.items()}, TORCHELASTIC_USE_AGENT_STORE="True")
        work()

    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    processes = [multiprocessing.get_context("fork").Process(target=run, args=(rank,)) for rank in range(ranks)]
    for each in processes:
        each.start()
    store = distributed.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
    for each in processes:
        each.join()
    del store
    assert not any(each.exitcode for each in processes)


if __name__ == "__main__":
    for count in LAYOUTS:
        launch(count, partial(fill_each_layout, Path(sys.argv[1]), sys.argv[2:]))
    launch(1, partial(train, "--steps=3"))
    launch(4, partial(train, "--steps=3", "--tensor-parallel=2"))
