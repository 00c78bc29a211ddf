"""Seeded tensors: each element is an initialiser's function of its random bits, as recipe.proto specifies.

Released weights must never change: tests/weights/test_golden.py guards every step here.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from modelkiln.weights.boxes import Runs
from modelkiln.weights.elements import STORAGE, Array, Filler, encode, scratch
from modelkiln.weights.initialisers import Constant, Distribution, Eye, Normal, Random, TruncatedNormal, Uniform, Values
from modelkiln.weights.keystream import random_bits, stream_key
from modelkiln.weights.quantiles import normal_quantiles

_FARTHEST_PEAK = 1e15
_KNOWN_VALUES, _CHECKSUMMED_VALUES = 8, 1024


class KnownAnswer(NamedTuple):
    """What an initialiser gives for a tensor with no name, by which two machines compare their arithmetic."""

    values: bytes
    checksum: int


class _Sampler(NamedTuple):
    """A value is `draw * scale + shift`, kept within `bounds`."""

    draw: Callable[[Array, Array], None]
    """Writes a float32 for each random int32, and may change those."""
    scale: float
    shift: float
    bounds: tuple[float, float] | None = None


def seeded_filler(initialiser: Distribution, dtype: str, seed: int, name: str) -> Filler:
    if isinstance(initialiser, Constant):
        (element,) = _encoded([initialiser.value], dtype)
        return lambda runs, out: out.fill(element)
    if isinstance(initialiser, Values):
        table = _encoded(initialiser.values, dtype)
        return lambda runs, out: np.copyto(out, table[runs.indices() % len(table)])
    if isinstance(initialiser, Eye):
        return _eye_filler(initialiser.columns, dtype)
    key, real = stream_key(seed, name), np.float64 if dtype == "float64" else np.float32

    def fill(runs: Runs, out: Array) -> None:
        # A spec may ask for values past its dtype's range. They become infinite, as in torch.
        with np.errstate(all="ignore"):
            draw, scale, shift, bounds = _sampler(initialiser)
            draw(random_bits(key, runs), drawn := scratch("drawn", len(out), np.float32))
            # The half-width dtypes are the float32 values, rounded.
            values = out if out.dtype == real else drawn
            np.multiply(drawn, real(scale), out=values, dtype=real)
            if shift:
                values += real(shift)
            if bounds:
                values.clip(real(bounds[0]), real(bounds[1]), out=values)
            if values is not out:
                encode(values, dtype, out)

    return fill


def with_zero_row(filler: Filler, row: int, shape: Sequence[int]) -> Filler:
    width = math.prod(shape[1:])

    def fill(runs: Runs, out: Array) -> None:
        filler(runs, out)
        out[runs.count_before(row * width) : runs.count_before((row + 1) * width)] = 0

    return fill


def known_answer(initialiser: Distribution, dtype: str, seed: int) -> KnownAnswer:
    """float32 is checked too, since rounding to half precision hides most errors in the last bit."""
    own, single = np.empty(_CHECKSUMMED_VALUES, STORAGE[dtype]), np.empty(_CHECKSUMMED_VALUES, STORAGE["float32"])
    for out, each in ((own, dtype), (single, "float32")):
        seeded_filler(initialiser, each, seed, "")(Runs(np.zeros(1, np.int64), len(out)), out)
    return KnownAnswer(own[:_KNOWN_VALUES].tobytes(), zlib.crc32(own.tobytes() + single.tobytes()))


def _encoded(numbers: Sequence[float], dtype: str) -> Array:
    elements = np.empty(len(numbers), STORAGE[dtype])
    encode(np.array(numbers, np.float64), dtype, elements)
    return elements


def _eye_filler(columns: int, dtype: str) -> Filler:
    (one,) = _encoded([1.0], dtype)

    def fill(runs: Runs, out: Array) -> None:
        out.fill(0)
        out[np.equal(*np.divmod(runs.indices(), columns))] = one

    return fill


def _sampler(initialiser: Random) -> _Sampler:
    match initialiser:
        case Uniform(low, high):
            return _Sampler(_signed_24_bits, (high / 2 - low / 2) / 2**23, low / 2 + high / 2)
        case Normal(mean, std):
            return _Sampler(normal_quantiles().draw, std, mean)
        case TruncatedNormal(mean, std, low, high):
            likeliest = min(max(mean, low), high)
            unit = std or math.inf
            peak = min(max((likeliest - mean) / unit, -_FARTHEST_PEAK), _FARTHEST_PEAK)
            quantiles = normal_quantiles(peak, (likeliest - low) / unit, (high - likeliest) / unit)
            return _Sampler(quantiles.draw, std, likeliest, (low, high))


def _signed_24_bits(bits: Array, out: Array) -> None:
    """As many as a float32 holds exactly, so that none is rounded up to the end of the range."""
    bits >>= 8
    np.copyto(out, bits, casting="unsafe")
