"""Trains tiny_gpt with three feed-forwards and two norms, and prints how the loss of each falls.

Run it with `python examples/ablation.py`. Each run is the same preset with two slots overridden. The third feed-forward
is not built in: it is in libraries/relu2.yaml. With one seed, the layers that runs share start out equal.
"""

import itertools
from pathlib import Path

import torch
import torch.nn.functional as F

from modelkiln import Client

FEED_FORWARDS = ["swiglu", "gelu_mlp", "relu2"]
NORMS = ["rmsnorm", "layernorm"]
LIBRARY = Path(__file__).parent / "libraries" / "relu2.yaml"
TEXT = torch.tensor(list(Path(__file__).read_bytes()))


def train(model, steps):
    """The loss at each step, as the model learns to predict the bytes of this file."""
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
    generator = torch.Generator().manual_seed(0)
    windows = TEXT.unfold(0, 33, 1)
    losses = []
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), (8,), generator=generator)]
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def ablate(kiln, steps=100):
    losses = {}
    for ffn, norm in itertools.product(FEED_FORWARDS, NORMS):
        model = kiln.load("tiny_gpt", seed=0, overrides={"ffn": ffn, "norm": norm}, libraries=[LIBRARY])
        losses[ffn, norm] = run = train(model, steps)
        print(f"{ffn:10} {norm:10} loss {run[0]:.2f} -> {run[-1]:.2f}")
    return losses


if __name__ == "__main__":
    with Client() as kiln:
        ablate(kiln)
