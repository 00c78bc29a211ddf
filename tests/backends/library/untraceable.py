"""Python layers that script into a wrong file, or that a trace holds only in part."""

import math

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations


class WeightNormed(nn.Sequential):
    def __init__(self):
        super().__init__(parametrizations.weight_norm(nn.Linear(4, 4)))


class SpectralNormed(nn.Sequential):
    def __init__(self):
        super().__init__(parametrizations.spectral_norm(nn.Linear(4, 4)))


class Hooked(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4))
        self[0].register_forward_hook(lambda module, inputs, output: output + 1)


class TwoFaced(nn.Module):
    def forward(self, x):
        return x if torch.jit.is_scripting() else -x


class UnusedInTraining(nn.Module):
    @torch.jit.unused
    def jitter(self, x):
        return x + 1

    def forward(self, x):
        return self.jitter(x) if self.training else x


class Encoder(nn.TransformerEncoder):
    def __init__(self):
        super().__init__(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)


class Traced(nn.Module):
    """A subclass cannot be scripted, since its `forward` takes any number of arguments."""

    def forward(self, x, *rest):
        return self.compute(x)


class Far(Traced):
    def compute(self, x):
        return -x if x.size(1) > 5000 else x.sin()


class Near(Traced):
    def compute(self, x):
        return -x if x.size(1) > 100 else x.sin()


class Picky(Traced):
    def compute(self, x):
        return -x if x.size(1) == 77 else x.sin()


class Counting(Traced):
    def compute(self, x):
        return -x if len(x) > 100 else x.sin()


class Padding(Traced):
    def compute(self, x):
        return x.flip(1) if x.size(1) % 2 else x.sin()


class Shortcut(Traced):
    def compute(self, x):
        assert x.size(2) == 4
        return x.cumsum(1) if x.size(1) > 1 else x


class Rescaling(Traced):
    def compute(self, x):
        return x / 1000 if x.abs().max() > 100 else x


class Scaled(Traced):
    def compute(self, x):
        return x / math.sqrt(x.size(1))


class InitialisedByData(Traced):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def compute(self, x):
        is_first = bool(self.calls == 0)
        self.calls.add_(1)
        return x if is_first else -x


class Reading(Traced):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(()))

    def compute(self, x):
        return x * self.gain.tolist()


class Stopping(Traced):
    def compute(self, x):
        with torch.no_grad():
            gate = functional.softplus(x)
        return x * gate
