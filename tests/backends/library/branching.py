"""Python layers whose code depends on a size."""

import math

import torch
from torch import nn


class PastAHundred(nn.Module):
    """The sides differ only on large values, which no sample at the boundary need show."""

    def forward(self, x):
        return x.clamp(max=1e9) if x.size(1) > 100 else x + 0


class AfterCdist(nn.Module):
    """torch's own assumption of at most 25 rows would settle the later test."""

    def forward(self, x):
        x = torch.cdist(x, x[:, :1] + 1).expand_as(x)
        return -x if x.size(1) > 100 else x


class ByFloats(nn.Module):
    def forward(self, x):
        return -x if math.ceil(x.size(1) / 3) > 33.5 else x + 0


class ByArea(nn.Module):
    def forward(self, x):
        return -x if x.size(0) * x.size(1) > 100 else x + 0


class ByRemainder(nn.Module):
    def forward(self, x):
        return -x if x.size(1) % 101 == 0 else x + 0


class FarOut(nn.Module):
    def forward(self, x):
        return -x if x.size(1) > 10**9 else x + 0


class ShortcutForOne(nn.Module):
    def forward(self, x):
        return x + 0 if x.size(1) == 1 else x.cumsum(1)


class UnclampedForOne(nn.Module):
    def forward(self, x):
        return x + 0 if x.size(1) == 1 else x.clamp(max=8)


class AtOneFloat(nn.Module):
    def forward(self, x):
        return -x if x.size(1) / 2 == 150 else x + 0
