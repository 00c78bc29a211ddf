"""Python layers that each format finds hard in its own way."""

import os
from pathlib import Path

import torch
from torch import nn


class Remembering(nn.Module):
    """It can be scripted, and holds a tensor that is in no state dict."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.norm = nn.BatchNorm1d(8)
        self.register_buffer("ramp", torch.arange(8.0), persistent=False)

    def forward(self, x):
        return self.norm(self.linear(x)) + self.ramp


class Unscriptable(nn.Module):
    def forward(self, x):
        return (lambda value: 2 * value)(x)


class Looping(nn.Module):
    """It cannot be scripted, and a trace would unroll its loop."""

    def forward(self, x):
        return torch.stack(list(map(lambda row: 2 * row, x)))  # noqa: C417


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Bent(nn.Module):
    def forward(self, x):
        return x.sin() if x.size(0) < 10 else x.cos()


class Untranslatable(nn.Module):
    def forward(self, x):
        return torch.special.bessel_j0(x)


class UnscriptablyBranching(Unscriptable):
    def forward(self, x):
        return super().forward(x) if x.min() >= 0 else -x


class Quantiser(nn.Module):
    """It returns a mapping, and has a submodule that is named like an attribute of scripted modules."""

    def __init__(self):
        super().__init__()
        self.code = nn.Embedding(5, 8)

    def forward(self, x):
        nearest = torch.cdist(x, self.code.weight).argmin(-1)
        return {"quantised": self.code(nearest), "nearest": nearest}


class Fickle(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        if "FICKLE" in os.environ:
            raise SystemExit(f"no licence in {Path(__file__).parent}/licence.txt")


class Choosing(nn.Module):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))


class Listing(nn.Module):
    """It reads its parameter through a second reference."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(8))
        self.factors = [self.scale]

    def forward(self, x):
        return x * self.factors[0]


class Keyworded(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleDict({"class": nn.Linear(8, 8)})

    def forward(self, x):
        return self.heads["class"](x)
