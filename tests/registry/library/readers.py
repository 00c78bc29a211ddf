"""Modules to which the values of their inputs matter."""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn


class PackedLSTM(nn.Module):
    def __init__(self, pads_fully=True, words=1):
        super().__init__()
        self.lstm, self.pads_fully = nn.LSTM(8, 6, batch_first=True), pads_fully
        self.words = nn.Parameter(torch.zeros(words, 8))

    def forward(self, x: torch.Tensor, lengths: torch.Tensor):
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        total = x.size(1) if self.pads_fully else None
        return rnn.pad_packed_sequence(self.lstm(packed)[0], batch_first=True, total_length=total)[0]


def _last_step(x, lengths):
    return torch.stack([row[:length].amax(0) for row, length in zip(x, lengths.tolist(), strict=True)])


def _shuffled(x, order):
    if not order.sort().values.equal(torch.arange(len(order))):
        raise ValueError("not a permutation")
    return x[order]


def _unpadded(x, lengths):
    if lengths.max() != x.size(1):
        raise ValueError("padded too far")
    return x


def _smoothed(x, lengths):
    return functional.avg_pool1d(_last_step(x, lengths)[..., None] + x.mT, 5, 1)


READINGS = {
    "last_step": _last_step,
    "shuffled": _shuffled,
    "unpadded": _unpadded,
    "smoothed": _smoothed,
    "bagged": lambda x, offsets: functional.embedding_bag(torch.arange(len(x)), x[:, 0], offsets),
    "likelihood": lambda x, _: functional.binary_cross_entropy(x, x, reduction="none"),
    "trimmed": lambda x, lengths: x[:, : int(lengths.numpy().max())],
    "summed_by_group": lambda x, groups: x.new_zeros(groups.numpy().max() + 1, *x.shape[1:]).index_add(0, groups, x),
}


class Reads(nn.Module):
    def __init__(self, what):
        super().__init__()
        self.what = what

    def forward(self, x, lengths):
        return READINGS[self.what](x, lengths)


class Overwriting(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        return super().forward(x).sigmoid().mul_(2)


POSITIONS = {
    "counted": lambda table, length: table(torch.arange(length)[None]),
    "shifted": lambda table, length: table.weight[torch.arange(length) + 2],
    "strided": lambda table, length: table.weight.index_select(0, torch.arange(0, 2 * length, 2)),
    "wrapped": lambda table, length: table(torch.arange(length) % 50),
    "clamped": lambda table, length: table(torch.arange(length).clamp_(max=49)),
}


class Positioned(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.table, self.how = nn.Embedding(50, 8), how

    def forward(self, x):
        return x + POSITIONS[self.how](self.table, x.size(1))
