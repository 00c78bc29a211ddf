"""Mathematical functions that ONNX lacks, or whose translation by torch overflows or loses precision."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from modelkiln_service.backends.export.decompositions import Decompositions
from modelkiln_service.backends.onnx.decompositions.spellings import by_name, listed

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
    largest = x.abs().amax(listed(dim) or list(range(x.dim())), keepdim=True)
    scale = largest.clamp(1e-37, 1e37).log2().round().exp2()
    deviation = torch.std(x / scale, dim, *more, **named)
    return _narrowed(deviation * scale.view_as(deviation), input)


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "") -> Tensor:
    distances: Tensor = torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)
    return distances


DECOMPOSITIONS: Decompositions = by_name(
    cdist=_cdist,
    cumprod=_cumprod,
    digamma=_digamma,
    erfc=_erfc,
    hypot=_hypot,
    lgamma=_lgamma,
    logaddexp=_logaddexp,
    sinc=_sinc,
    std=_std,
)
