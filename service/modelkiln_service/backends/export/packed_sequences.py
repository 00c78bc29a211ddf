"""Recurrent layers with `lengths`, for export. A packed sequence has sizes that depend on the data, so none is made.

The layer runs on the padded batch instead, one layer and direction at a time, with torch's usual kernel. Padding that
comes after a sequence cannot reach it, so the backward direction is a forward one over each sequence reversed in place.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_LENGTHS = "modelkiln_lengths"
_OUT_OF_RANGE = 2**62
_SATURATING = 2.0**14
"""A sigmoid of this, give or take a gate's usual input, is exactly 1. It fits in float16."""


def _pack(x: Tensor, lengths: Tensor | None, batch_first: bool, width: int) -> Tensor:
    """torch's module hands its input to its kernel as it is, so the lengths can ride on it."""
    tagged = x.view_as(x)
    setattr(tagged, _LENGTHS, lengths)
    return tagged


def _unpack(result: Any, x: Tensor, batch_first: bool) -> Any:
    return result


def _recurrent(kernel: Callable[..., Any], input: Tensor, *arguments: Any) -> Any:
    lengths = getattr(input, _LENGTHS, None)
    return kernel(input, *arguments) if lengths is None else _stack(kernel, input, lengths.long(), *arguments)


def _stack(
    kernel: Callable[..., Any],
    input: Tensor,
    lengths: Tensor,
    first: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    x = input.transpose(0, 1) if batch_first else input
    steps = torch.arange(x.size(0), device=x.device).unsqueeze(1)
    # A lookup, so that a length out of range fails. ONNX would count a negative index from the end.
    last = steps[:, 0].index_select(0, (lengths - 1).masked_fill(lengths < 1, _OUT_OF_RANGE)).unsqueeze(0)
    is_padding, mirrored = (steps > last).unsqueeze(-1), torch.where(steps > last, steps, last - steps)
    states = [first] if isinstance(first, Tensor) else list(first)
    directions = 1 + bidirectional
    count, finals = len(weights) // (layers * directions), []
    x = x.masked_fill(is_padding, 0)
    for layer in range(layers):
        x, outputs = F.dropout(x, dropout) if layer and training and dropout else x, []
        for index in range(layer * directions, (layer + 1) * directions):
            is_reversed = index % directions == 1
            given, own = _at(x, mirrored) if is_reversed else x, weights[index * count : (index + 1) * count]
            starts = [state[index : index + 1] for state in states]
            output, *cell = _forward(kernel, given, is_padding, starts, own, has_biases, training)
            finals.append([_at(output, last), *cell])
            outputs.append(_at(output, mirrored) if is_reversed else output)
        x = torch.cat(outputs, -1).masked_fill(is_padding, 0)
    return x.transpose(0, 1) if batch_first else x, *(torch.cat(each) for each in zip(*finals, strict=True))


def _at(x: Tensor, steps: Tensor) -> Tensor:
    """For each sequence of [T, B, width], the vectors at its own steps."""
    return x.gather(0, steps.unsqueeze(-1).expand(-1, -1, x.size(-1)))


def _forward(
    kernel: Callable[..., Any],
    x: Tensor,
    is_padding: Tensor,
    states: list[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    training: bool,
) -> list[Tensor]:
    """One layer's output, and for an LSTM its last cell state."""
    options = (has_biases, 1, 0.0, training, False, False)
    if len(states) == 1:
        return [kernel(x, states[0], list(weights), *options)[0]]
    # The cell state is not among the outputs, so it is held through the padding. One more input feature, which is 1
    # there, shuts the input gate and opens the forget gate.
    gates = weights[0].new_tensor([-_SATURATING, _SATURATING, 0, 0]).repeat_interleave(weights[0].size(0) // 4)
    widened = [torch.cat([weights[0], gates.unsqueeze(1)], 1), *weights[1:]]
    output, _, cell = kernel(torch.cat([x, is_padding.to(x.dtype)], -1), states, widened, *options)
    return [output, cell]


PACKING_DECOMPOSITIONS: dict[object, Callable[..., Any]] = {
    "_pack": _pack,
    "_unpack": _unpack,
    "_unpack_lstm": _unpack,
    **{kernel: partial(_recurrent, kernel) for kernel in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)},
}
