"""The functions behind layers, in the cases that torch translates wrongly."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from modelkiln_service.backends.export.decompositions import Decompositions, is_symbolic, with_any_scale
from modelkiln_service.backends.onnx.decompositions.axes import repeat_interleave
from modelkiln_service.backends.onnx.decompositions.resize import grid_sample, resize
from modelkiln_service.backends.onnx.decompositions.spellings import by_name


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *more: Any, **named: Any
) -> Tensor:
    """Torch's translation takes four axes and no other number, and only fixed counts of heads to group."""
    if named.get("enable_gqa") and is_symbolic(query.size(-3)):
        key, value = (repeat_interleave(each, query.size(-3) // each.size(-3), -3) for each in (key, value))
        named["enable_gqa"] = False
    tensors = [query, key, value, *([] if attn_mask is None else [attn_mask])]
    if query.dim() == key.dim() == value.dim() == 4:
        result = F.scaled_dot_product_attention(query, key, value, attn_mask, *more, **named)
        # Its strides depend on the kernel. Translation may choose another, after which a recorded `view` would fail.
        return result.clone(memory_format=torch.contiguous_format)
    rank = max(tensor.dim() for tensor in tensors)
    padded = [tensor[(None,) * (max(rank, 4) - tensor.dim())] for tensor in tensors]
    batch = torch.broadcast_shapes(*(tensor.shape[:-3] for tensor in padded))
    query, key, value, *mask = (tensor.expand(*batch, -1, -1, -1).flatten(0, -4) for tensor in padded)
    result = F.scaled_dot_product_attention(query, key, value, mask[0] if mask else None, *more, **named)
    return result.reshape([*batch, *result.shape[1:]][-rank:])


def _conv3d(input: Tensor, weight: Tensor, bias: Tensor | None = None, *more: Any, **named: Any) -> Tensor:
    """Torch's translation makes up a bias of the wrong shape."""
    return F.conv3d(input, weight, weight.new_zeros(weight.size(0)) if bias is None else bias, *more, **named)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """ONNX cannot drop everything."""
    return input * 0 if training and p == 1 else F.dropout(input, p, training, inplace)


def _rrelu(
    input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, inplace: bool = False
) -> Tensor:
    if training:
        return torch.where(input > 0, input, input * (lower + (upper - lower) * torch.rand_like(input)))
    return F.leaky_relu(input, (lower + upper) / 2)


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Torch's translation uses the running statistics even while training. ONNX has no state to update."""
    if not training:
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    channels_last, others = input.transpose(1, -1), list(range(input.dim() - 1))
    centred = channels_last - channels_last.mean(others)
    result = centred * torch.rsqrt(centred.square().mean(others) + eps)
    result = result if weight is None else result * weight
    return (result if bias is None else result + bias).transpose(1, -1).to(input.dtype)


def _batched(usual: Callable[..., Tensor], rank: int, input: Tensor, *more: Any, **named: Any) -> Tensor:
    """Torch's translation wants the batch axis."""
    return usual(input, *more, **named) if input.dim() == rank else usual(input[None], *more, **named)[0]


def _cross_entropy(input: Tensor, target: Tensor, label_smoothing: float = 0.0, **named: Any) -> Tensor:
    """Torch's translation leaves out the smoothing."""
    if not label_smoothing or target.is_floating_point() or named.get("weight") is not None or input.dim() < 2:
        return F.cross_entropy(input, target, label_smoothing=label_smoothing, **named)
    scores = input.log_softmax(1)
    return F.nll_loss((1 - label_smoothing) * scores + label_smoothing * scores.mean(1, keepdim=True), target, **named)


DECOMPOSITIONS: Decompositions = {
    **by_name(conv3d=_conv3d),
    F.batch_norm: _batch_norm,
    F.cross_entropy: _cross_entropy,
    F.dropout: _dropout,
    F.fold: partial(_batched, F.fold, 3),
    F.unfold: partial(_batched, F.unfold, 4),
    F.grid_sample: grid_sample,
    F.interpolate: resize,
    F.rrelu: _rrelu,
    F.scaled_dot_product_attention: partial(with_any_scale, _attention),
}
