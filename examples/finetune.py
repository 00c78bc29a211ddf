"""Fine-tunes a Hugging Face language model on a text file under FSDP2, and hands it back as a Hugging Face folder.

pip install tokenizers
torchrun --nproc-per-node 2 examples/finetune.py SmolLM2 README.md -o tuned
"""

import argparse
import os
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional

from modelkiln import Client


def read_rows(text: Path, folder: Path, length: int) -> torch.Tensor:
    """The text's tokens, in rows that hold `length` inputs and one more target."""
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text.read_text(encoding="utf-8")).ids
    if len(tokens) <= length:
        raise SystemExit(f"{text} has {len(tokens)} tokens, and --length {length} needs more")
    return torch.tensor(tokens).unfold(0, length + 1, length)


def load_shard(kiln: Client, folder: Path, device: torch.device) -> nn.Module:
    """The server reads only the files' headers, and this rank reads only its own rows of each weight."""
    manifest = kiln.compile(folder, ["python", "recipe"]).manifest
    model = kiln.load(manifest, device="meta")
    mesh = init_device_mesh(device.type, (distributed.get_world_size(),))
    layers = [layer for module in model.modules() if isinstance(module, nn.ModuleList) for layer in module]
    for module in [*reversed(layers), model]:  # From the inside out.
        fully_shard(module, mesh=mesh)
    return kiln.fill(model, manifest)


def train(model: nn.Module, rows: torch.Tensor, steps: int, batch: int, rate: float) -> None:
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    for step in range(steps):
        tokens = rows[((step * ranks + rank) * batch + torch.arange(batch)) % len(rows)]
        loss = functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step} loss {loss.item():.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="a causal language model, at the same path for every rank")
    parser.add_argument("text", type=Path)
    parser.add_argument("-o", "--output", type=Path, default=Path("tuned"))
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--batch", type=int, default=2, help="rows for each rank: B in an estimate")
    parser.add_argument("--length", type=int, default=64, help="tokens in a row: T in an estimate")
    parser.add_argument("--rate", type=float, default=2e-5)
    arguments = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rows = read_rows(arguments.text, arguments.folder, arguments.length).to(device)

    with Client() as kiln:
        model = load_shard(kiln, arguments.folder, device)
        train(model, rows, arguments.steps, arguments.batch, arguments.rate)
        # For a model that one host cannot hold, save with torch.distributed.checkpoint and give that folder as weights.
        weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        if distributed.get_rank() == 0:
            kiln.compile(arguments.folder, ["huggingface"], weights=weights, output=arguments.output)
            print(f"wrote {arguments.output}", flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
    os._exit(0)  # With gloo, Python's own shutdown can abort a rank: see docs/clusters.md.
