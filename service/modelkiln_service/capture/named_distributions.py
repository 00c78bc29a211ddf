"""The distributions that an initialiser's steps can name, and what scaling, `erfinv` and `clamp` make of them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import TypeAlias

from modelkiln_service.catalog.initialisers import Constant, Eye, Normal, TruncatedNormal, Uniform

_NEGLIGIBLE_DEVIATIONS = 6
"""Clamping a normal so far out changes one element in 500 million."""


@dataclass(frozen=True, slots=True)
class Orthogonal:
    gain: float


@dataclass(frozen=True, slots=True)
class Unset:
    """Memory that was never written."""


Named: TypeAlias = Constant | Uniform | Normal | TruncatedNormal | Eye | Orthogonal | Unset


def affine(named: Named, scale: float, shift: float) -> Named | None:
    match named:
        case Constant(value):
            return named if (scale, shift) == (1, 0) else Constant(value * scale + shift)
        case Normal(mean, std) | TruncatedNormal(mean, std) if not std * scale:
            return Constant(mean * scale + shift)
        case Normal(mean, std):
            return Normal(mean * scale + shift, std * abs(scale))
        case Uniform(low, high):
            low, high = sorted((low * scale + shift, high * scale + shift))
            return Uniform(low, high) if low < high else Constant(low)
        case TruncatedNormal(mean, std, low, high):
            low, high = sorted((low * scale + shift, high * scale + shift))
            return TruncatedNormal(mean * scale + shift, std * abs(scale), low, high)
        case Orthogonal(gain) if not shift:
            return Orthogonal(gain * abs(scale)) if gain * scale else Constant(0)
    return None


def inverse_erf(uniform: Uniform) -> TruncatedNormal | None:
    """A normal by its inverse CDF, as timm draws a truncated one."""
    if not -1 <= uniform.low < uniform.high <= 1:
        return None
    normal = NormalDist(0, math.sqrt(0.5))
    shares = ((end + 1) / 2 for end in (uniform.low, uniform.high))
    low, high = (normal.inv_cdf(share) if 0 < share < 1 else math.copysign(math.inf, share - 0.5) for share in shares)
    return TruncatedNormal(0, normal.stdev, low, high)


def clamped(named: Normal | TruncatedNormal, low: float, high: float) -> TruncatedNormal | None:
    """A clamp is a truncation only if it moves next to nothing."""
    own = (named.low, named.high) if isinstance(named, TruncatedNormal) else (-math.inf, math.inf)
    ends = []
    for sign, old, new in zip((-1, 1), own, (low, high), strict=True):
        inside = sign * (old - new) / named.std
        if inside > 1e-6 and sign * (new - named.mean) < _NEGLIGIBLE_DEVIATIONS * named.std:
            return None
        ends.append(new if inside > -1e-6 else old)
    return TruncatedNormal(named.mean, named.std, *ends)
