"""Decompositions, applied during capture, of functions that ONNX lacks or that torch translates wrongly."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from modelkiln_service.backends.export.adaptive_pooling import POOLS_BY_AXIS
from modelkiln_service.backends.export.decompositions import DECOMPOSITIONS, Decompositions, is_symbolic, with_any_scale
from modelkiln_service.backends.onnx.ordering import ORDERING_DECOMPOSITIONS
from modelkiln_service.backends.onnx.recurrences import ONNX_RECURRENCES
from modelkiln_service.backends.onnx.resize import grid_sample, resize
from modelkiln_service.backends.onnx.spectra import SPECTRAL_DECOMPOSITIONS

# The series for the gamma function are exact to float32's last place this far from zero.
_SHIFT = 6
_FRACTION_TERMS = 24


def _widened(input: Tensor) -> Tensor:
    return input.to(torch.promote_types(input.dtype, torch.float32))


def _narrowed(result: Tensor, input: Tensor) -> Tensor:
    return result.to(input.dtype) if input.is_floating_point() else result


def _cumprod(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """By a running sum of logarithms, in which a zero is minus infinity, and a running count of signs."""
    dtype = dtype or (input.dtype if input.is_floating_point() else torch.int64)
    factors = _widened(input.to(dtype)) if dtype.is_floating_point else input.to(dtype).double()
    product = factors.abs().log().cumsum(dim).exp()
    product = torch.where((factors < 0).long().cumsum(dim) % 2 == 1, -product, product)
    return (product if dtype.is_floating_point else product.round()).to(dtype)


def _hypot(input: Tensor, other: Tensor) -> Tensor:
    """Scaled by the longer side, whose square could overflow."""
    dtype = torch.result_type(input, other)
    sides = input.to(dtype).abs(), other.to(dtype).abs()
    long, short = torch.maximum(*sides), torch.minimum(*sides)
    return long * (1 + torch.where(long == short, 1, short / long).square()).sqrt()


def _lgamma(input: Tensor) -> Tensor:
    """Stirling's series, with the recurrence to get away from zero, and the reflection formula below a half."""
    x = _widened(input)
    right = torch.where(x < 0.5, 1 - x, x)
    far = right + _SHIFT
    series = (1 / 12 - (1 / 360 - 1 / 1260 / far.square()) / far.square()) / far + math.log(2 * math.pi) / 2 - far
    result = series + (right - 0.5) * far.log() - sum(((right + step) / far).log() for step in range(_SHIFT))
    reflected = math.log(math.pi) - (math.pi * (x - x.round())).sin().abs().log() - result
    return _narrowed(torch.where(x < 0.5, reflected, result), input)


def _digamma(input: Tensor) -> Tensor:
    """The derivative of `_lgamma`."""
    x = _widened(input)
    right = torch.where(x < 0.5, 1 - x, x)
    far = right + _SHIFT
    series = far.log() - 0.5 / far - (1 / 12 - (1 / 120 - 1 / 252 / far.square()) / far.square()) / far.square()
    result = series - sum(1 / (right + step) for step in range(_SHIFT))
    reflected = result - math.pi / (math.pi * (x - x.round())).tan()
    reflected = torch.where(x == x.round(), torch.where(x == 0, -1 / x, math.nan), reflected)
    return _narrowed(torch.where(x < 0.5, reflected, result), input)


def _roll(input: Tensor, shifts: Any, dims: Any = None) -> Tensor:
    """Torch's translation takes only a constant shift."""
    shifts, dims = _listed(shifts), _listed(dims)
    if not any(map(is_symbolic, shifts)):
        return torch.roll(input, shifts, dims)
    rolled = input if dims else input.flatten()
    for shift, dim in zip(shifts, dims or [0], strict=True):
        length = rolled.size(dim)
        rolled = rolled.index_select(dim, _of_sizes(torch.remainder, torch.arange(length) - shift, length))
    return rolled.view_as(input)


def _repeat_interleave(input: Tensor, repeats: Any = None, dim: int | None = None, **named: Any) -> Tensor:
    """Torch's translation takes only a constant count."""
    if isinstance(repeats, int) and repeats == 0:
        return (input.flatten() if dim is None else input).narrow(dim or 0, 0, 0)
    if not is_symbolic(repeats):
        return input.repeat_interleave(repeats, dim, **named) if repeats is not None else torch.repeat_interleave(input)
    source, axis = (input.flatten(), 0) if dim is None else (input, dim)
    return source.index_select(axis, torch.arange(source.size(axis) * repeats) // repeats)


def _quantified(is_all: bool, input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """`any` and `all` by counting. Torch's translation of `any` is true of an empty axis."""
    count = (~input.bool() if is_all else input.bool()).long().sum(dim, keepdim)
    return (count == 0 if is_all else count > 0).to(torch.uint8 if input.dtype is torch.uint8 else torch.bool)


def _split(input: Tensor, split_size: Any, dim: int = 0) -> tuple[Tensor, ...]:
    """Torch's translation takes a size that varies only in a list."""
    if is_symbolic(split_size):
        length = input.size(dim)
        split_size = _sections(length, split_size, int((length + split_size - 1) // split_size))
    return torch.split(input, split_size, dim)


def _chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    length = input.size(dim)
    if not is_symbolic(length):
        return torch.chunk(input, chunks, dim)
    return torch.split(input, _sections(length, (length + chunks - 1) // chunks, chunks), dim)


def _sections(length: int, piece: int, count: int) -> list[int]:
    return [*[piece] * (count - 1), length - piece * (count - 1)]


def _rounded(usual: Callable[..., Tensor], input: Tensor, **named: Any) -> Tensor:
    """ONNX rounds only floats."""
    return usual(input, **named) if input.is_floating_point() or named else input.clone()


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "") -> Tensor:
    distances: Tensor = torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)
    return distances


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *more: Any, **named: Any
) -> Tensor:
    """Torch's translation takes four axes and no other number, and only fixed counts of heads to group."""
    if named.get("enable_gqa") and is_symbolic(query.size(-3)):
        key, value = (_repeat_interleave(each, query.size(-3) // each.size(-3), -3) for each in (key, value))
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


def _scattered(
    usual: Callable[..., Tensor], input: Tensor, dim: int, index: Tensor, *more: Any, **named: Any
) -> Tensor:
    """Torch lets the source be larger than the index, and ONNX does not."""
    corner = tuple(slice(size) for size in index.shape)

    def fitted(each: Any) -> Any:
        return each[corner] if isinstance(each, Tensor) and each.dim() else each

    return usual(input, dim, index, *map(fitted, more), **{name: fitted(each) for name, each in named.items()})


def _scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """ONNX has no mean, and torch's translation then keeps whichever value comes last."""
    if reduce != "mean":
        return _scattered(torch.scatter_reduce, input, dim, index, src, reduce, include_self=include_self)
    total = _scattered(torch.scatter_reduce, input, dim, index, src, "sum", include_self=include_self)
    count = torch.full_like(input, include_self).scatter_add(dim, index, torch.ones_like(index, dtype=input.dtype))
    return total.div(count.clamp_min(1), rounding_mode=None if input.is_floating_point() else "floor")


def _logaddexp(input: Tensor, other: Tensor) -> Tensor:
    """Torch's translation overflows. Equal infinities have no difference."""
    return torch.maximum(input, other) + F.softplus(torch.where(input == other, 0, -(input - other).abs()))


def _erfc(input: Tensor) -> Tensor:
    """`1 - erf(x)` cancels in the tail, where Laplace's continued fraction takes over."""
    x = _widened(input)
    fraction = tail = x.clamp_min(2)
    for term in range(_FRACTION_TERMS * x.element_size() // 4, 0, -1):
        fraction = tail + term / 2 / fraction
    return _narrowed(torch.where(x > 2, (-tail.square()).exp() / math.sqrt(math.pi) / fraction, 1 - x.erf()), input)


def _sinc(input: Tensor) -> Tensor:
    """Pi is too coarse in half precision."""
    return _narrowed(torch.sinc(_widened(input)), input)


def _std(input: Tensor, dim: Any = None, *more: Any, **named: Any) -> Tensor:
    """Torch squares in double precision. Here the values are scaled to about 1, by a power of two, which is exact."""
    if isinstance(dim, bool) or not input.dim():
        return torch.std(input, dim, *more, **named)
    x = _widened(input)
    largest = x.abs().amax(_listed(dim) or list(range(x.dim())), keepdim=True)
    scale = largest.clamp(1e-37, 1e37).log2().round().exp2()
    deviation = torch.std(x / scale, dim, *more, **named)
    return _narrowed(deviation * scale.view_as(deviation), input)


def _position_of(usual: Callable[..., Tensor], input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Torch's translation keeps one axis, where all are reduced and kept."""
    return usual(input).reshape([1] * input.dim()) if dim is None and keepdim else usual(input, dim, keepdim)


def _by_number(usual: Callable[..., Tensor], input: Any, *operands: Any, **named: Any) -> Tensor:
    """Torch multiplies and divides halves by a number in float32. ONNX would round it first, perhaps to 0 or inf."""
    is_half = isinstance(input, Tensor) and input.dtype is torch.float16
    if is_half and len(operands) == 1 and not isinstance(operands[0], Tensor) and "out" not in named:
        return usual(input.float(), *operands, **named).half()
    return usual(input, *operands, **named)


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


def _where(condition: Tensor, *choices: Any, **named: Any) -> Any:
    """ONNX Runtime cannot choose between bools."""
    if len(choices) == 2 and all(map(_is_bools, choices)):
        return (condition & choices[0]) | (~condition & choices[1])
    return torch.where(condition, *choices, **named)


def _masked_fill(input: Tensor, mask: Tensor, value: Any) -> Tensor:
    if _is_bools(input) and isinstance(value, int | float):
        return input | mask if value else input & ~mask
    return input.masked_fill(mask, value)


def _of_sizes(usual: Callable[..., Tensor], input: Any, *operands: Any, **named: Any) -> Tensor:
    """Torch's translation takes a constant or a tensor, and not a number that follows from a size."""
    operands = tuple(int(each) if isinstance(each, bool) and not _is_bools(input) else each for each in operands)
    if not isinstance(input, Tensor) or not any(map(is_symbolic, (*operands, *named.values()))):
        return usual(input, *operands, **named)

    def as_tensor(each: Any) -> Any:
        if each is None or isinstance(each, Tensor):
            return each
        is_float = isinstance(each, float | torch.SymFloat) and not input.is_floating_point()
        return torch.scalar_tensor(each, dtype=torch.float32 if is_float else input.dtype)

    return usual(input, *map(as_tensor, operands), **{name: as_tensor(each) for name, each in named.items()})


def _of_bools(logical: Callable[..., Tensor], usual: Callable[..., Tensor], *operands: Any, **named: Any) -> Tensor:
    """ONNX has no arithmetic on bools."""
    if len(operands) == 2 and all(map(_is_bools, operands)):
        return logical(*operands)
    return usual(*operands, **named)


def _joined(join: Callable[..., Tensor], tensors: Sequence[Tensor], *axis: int, **named: int) -> Tensor:
    """ONNX joins only tensors of one dtype."""
    dtype = reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    return join([tensor if tensor.dtype is dtype else tensor.to(dtype) for tensor in tensors], *axis, **named)


def _batched(usual: Callable[..., Tensor], rank: int, input: Tensor, *more: Any, **named: Any) -> Tensor:
    """Torch's translation wants the batch axis."""
    return usual(input, *more, **named) if input.dim() == rank else usual(input[None], *more, **named)[0]


def _cross_entropy(input: Tensor, target: Tensor, label_smoothing: float = 0.0, **named: Any) -> Tensor:
    """Torch's translation leaves out the smoothing."""
    if not label_smoothing or target.is_floating_point() or named.get("weight") is not None or input.dim() < 2:
        return F.cross_entropy(input, target, label_smoothing=label_smoothing, **named)
    scores = input.log_softmax(1)
    return F.nll_loss((1 - label_smoothing) * scores + label_smoothing * scores.mean(1, keepdim=True), target, **named)


def _is_bools(operand: object) -> bool:
    return isinstance(operand, Tensor) and operand.dtype is torch.bool


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, Sequence) else [value]


def _spellings(*names: str) -> list[Callable[..., Tensor]]:
    """As a function, and as a method."""
    return [getattr(owner, name) for name in names for owner in (torch, Tensor) if hasattr(owner, name)]


_BY_NAME: dict[str, Callable[..., Any]] = {
    "all": partial(_quantified, True),
    "any": partial(_quantified, False),
    "cdist": _cdist,
    "chunk": _chunk,
    "conv3d": _conv3d,
    "cumprod": _cumprod,
    "digamma": _digamma,
    "erfc": _erfc,
    "hypot": _hypot,
    "lgamma": _lgamma,
    "logaddexp": _logaddexp,
    "masked_fill": _masked_fill,
    "repeat_interleave": _repeat_interleave,
    "roll": _roll,
    "scatter_reduce": _scatter_reduce,
    "sinc": _sinc,
    "split": _split,
    "std": _std,
}
_MULTIPLY = ("mul", "__mul__", "__rmul__")
_DIVIDE = ("div", "true_divide", "floor_divide", "__truediv__", "__rtruediv__", "__floordiv__")
_TAKE_NUMBERS = ("remainder", "__mod__", "fmod", "pow", "__pow__", "clamp", "clip")

ONNX_DECOMPOSITIONS: Decompositions = {
    **DECOMPOSITIONS,
    **SPECTRAL_DECOMPOSITIONS,
    **ONNX_RECURRENCES,
    **ORDERING_DECOMPOSITIONS,
    **{usual: decomposition for name, decomposition in _BY_NAME.items() for usual in _spellings(name)},
    **{usual: partial(_of_bools, torch.logical_or, usual) for usual in _spellings("add", "__add__", "maximum")},
    **{usual: partial(_of_bools, torch.logical_and, usual) for usual in _spellings("minimum")},
    **{usual: partial(_of_bools, torch.logical_and, partial(_by_number, usual)) for usual in _spellings(*_MULTIPLY)},
    **{usual: partial(_by_number, usual) for usual in _spellings(*_DIVIDE)},
    **{usual: partial(_position_of, usual) for usual in _spellings("argmax", "argmin")},
    **{usual: partial(_of_sizes, usual) for usual in _spellings(*_TAKE_NUMBERS)},
    **{usual: partial(_scattered, usual) for usual in _spellings("scatter", "scatter_add")},
    **{usual: partial(_joined, usual) for usual in _spellings("cat", "concat", "stack")},
    **{usual: partial(_rounded, usual) for usual in _spellings("floor", "ceil", "round", "trunc")},
    **POOLS_BY_AXIS,
    F.batch_norm: _batch_norm,
    F.cross_entropy: _cross_entropy,
    F.dropout: _dropout,
    F.fold: partial(_batched, F.fold, 3),
    F.unfold: partial(_batched, F.unfold, 4),
    F.grid_sample: grid_sample,
    F.interpolate: resize,
    F.rrelu: _rrelu,
    F.scaled_dot_product_attention: partial(with_any_scale, _attention),
    torch.where: _where,
}
