"""Modules that hold tensors which a cast, or training, should leave alone."""

import numpy
import torch
from torch import nn


class Rotary(nn.Module):
    def __init__(self, persistent=False):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.register_buffer("rates", 0.3 ** torch.arange(8).float(), persistent=persistent)

    def forward(self, x):
        angles = torch.arange(x.size(1)).float()[:, None] * self.rates
        return self.linear(x) * angles.cos().to(x.dtype)


class CasualRotary(Rotary):
    """Its table is in the default dtype."""

    def __init__(self):
        super().__init__()
        self.register_buffer("rates", 0.3 ** (torch.arange(8) / 1), persistent=False)


class RotaryAndOffset(Rotary):
    """Left in float32, its offset would make its result float32."""

    def __init__(self):
        super().__init__()
        self.register_buffer("offset", torch.linspace(0, 1, 8, dtype=torch.float32))

    def forward(self, x):
        return super().forward(x) + self.offset


class Router(nn.Module):
    """It runs only if its gate stays float32."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(8, 8, dtype=torch.float32)

    def forward(self, x):
        return x * self.gate(x.float()).softmax(-1).to(x.dtype)


class Phases(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("turns", torch.polar(torch.ones(4), torch.arange(4.0)), persistent=False)

    def forward(self, x):
        pairs = torch.view_as_complex(x.float().unflatten(-1, (4, 2)))
        return torch.view_as_real(pairs * self.turns).flatten(-2).to(x.dtype)


class Precise(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mix", torch.from_numpy(numpy.eye(8) / 3))

    def forward(self, x):
        return (x.double() @ self.mix).to(x.dtype)


class Wide(nn.Module):
    """It is too large to be run for real, and casts back only after a product that needs one dtype."""

    def __init__(self):
        super().__init__()
        self.up = nn.Linear(8, 1 << 23, bias=False)
        self.register_buffer("offset", torch.ones(8, dtype=torch.float32))

    def forward(self, x):
        return self.up(x + self.offset).to(x.dtype)


class HalfFrozen(nn.Module):
    def __init__(self):
        super().__init__()
        self.fixed, self.tuned = nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 2)
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        return self.tuned(self.fixed(x))
