"""The modules behind seeds/captures. `python -m fuzz.captured_modules` records those that have no seed yet.

A seed is never recorded again, since it is also the test that its version of the format still opens.
"""

import json
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import modelkiln

FOLDER = Path(__file__).parent / "seeds" / "captures"


class Mixer(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale
        self.qk = nn.Linear(4, 8, bias=False)

    def forward(self, x, length):
        q, k = self.qk(x).chunk(2, dim=-1)
        return x + (q @ k.mT * self.scale).softmax(-1) @ x + torch.arange(length)[:, None]


class Decoder(nn.Module):
    """A repeat with a param, a size that crosses into a block, a tie, and a bound on a size."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 4, padding_idx=0)
        self.layers = nn.ModuleList(Mixer(scale) for scale in (0.5, 0.25))
        self.head = nn.Linear(4, 9, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x, length = self.embed(ids), ids.shape[1]
        assert length <= 64
        for layer in self.layers:
            x = layer(x, length - 1 + x.shape[2] // 4)
        return {"logits": self.head(x), "last": x[:, -1]}


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv1d(2, 2, 3, padding=1), nn.BatchNorm1d(2), nn.Dropout(0.25))
        self.gain = nn.Parameter(torch.full((2, 1), 0.5), requires_grad=False)

    def forward(self, x):
        return self.body(x) * self.gain / x.shape[-1] ** 0.5


class Twins(nn.Module):
    """A shared module, both modes, buffers, a change in place, and a weight that is read from outside its layer."""

    def __init__(self):
        super().__init__()
        self.left = self.right = Tower()
        self.mix = nn.Linear(2, 2)
        self.register_buffer("ramp", torch.arange(2.0) / 4, persistent=False)

    def forward(self, a, b):
        x = (self.left(a) - self.right(b)).mean(-1)
        x[:, 0] = x[:, 0] * 2 if self.training else 1
        return self.mix(x + self.ramp), functional.linear(x, self.mix.weight.T).to(torch.float64)


class Drawn(nn.Module):
    """Initialisers with names, formulas and lists of values, and an optional input."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(2))
        for depth, layer in enumerate(self.layers, 1):
            nn.init.trunc_normal_(layer.weight, std=0.5 / depth)
            nn.init.zeros_(layer.bias)
        self.again = self.layers[0]
        self.decay = nn.Parameter(torch.rand(3).add(1).log())
        self.table = nn.Parameter(torch.randn(4, 3))
        self.table.data[1:3] = 0.5
        self.register_buffer("primes", torch.tensor([2, 3, 5, 11]))

    def forward(self, x, shift=None):
        x = x if shift is None else x + shift
        return self.layers[1](self.again(x)) * self.decay + self.table[0]


SIGNAL = {"shape": ["B", 2, "T"]}
MODULES = {
    "decoder": (Decoder, {"ids": {"shape": ["B", "T"], "dtype": "int64"}}),
    "twins": (Twins, {"a": SIGNAL, "b": SIGNAL}),
    "drawn": (Drawn, {"x": {"shape": ["B", 3]}, "shift": {"shape": [3], "optional": True}}),
    "weights_only": (Drawn, None),
}


def main():
    for name, (build, inputs) in MODULES.items():
        if not (seed := FOLDER / f"{name}.json").exists():
            content = modelkiln.capture(build, inputs).content
            seed.write_text(content.replace(json.dumps(__file__), '"captured_modules.py"') + "\n")


if __name__ == "__main__":
    main()
