"""Deterministic weight initialisation: values depend only on the seed, a tensor's name and its initialiser.

Element `i` of a tensor is made from the `i`-th little-endian int32 of an AES-128-CTR keystream, whose key is a hash
of the seed and the tensor's name. So any part of any tensor can be made on any thread, and changing one layer leaves
all others alone. AES is here because a standard fixes its output for good, and because CPUs run it four times as fast
as NumPy's quickest generator. Nothing about the weights is secret.

Released weights must never change: tests/weights/test_golden.py guards every step here.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from modelkiln_service.catalog.initialisers import Constant, Normal, TruncatedNormal, Uniform
from modelkiln_service.plan.model import Tensor
from modelkiln_service.shapes import DType
from modelkiln_service.weights.elements import CHUNK_ELEMENTS, STORAGE, Array, Filler, encode
from modelkiln_service.weights.quantiles import normal_quantiles

_ZEROS = memoryview(bytes(4 * CHUNK_ELEMENTS))
_ELEMENTS_A_COUNT = 4
_FARTHEST_PEAK = 1e15


class _Sampler(NamedTuple):
    """A value is `draw(bits) * scale + shift`, kept within `bounds`."""

    draw: Callable[[Array], Array]
    scale: float
    shift: float
    bounds: tuple[float, float] | None = None


def stream_key(seed: int, name: str) -> bytes:
    return hashlib.sha256(seed.to_bytes(8, "little") + name.encode()).digest()[:16]


def constant(initialiser: Constant, dtype: DType) -> Filler:
    element = np.empty(1, STORAGE[dtype])
    encode(np.array([initialiser.value], np.float64), dtype, element)
    return lambda start, out: out.fill(element[0])


def random(initialiser: Uniform | Normal | TruncatedNormal, tensor: Tensor, seed: int) -> Filler:
    draw, scale, shift, bounds = _sampler(initialiser)
    aes = algorithms.AES(stream_key(seed, tensor.name))

    def fill(start: int, out: Array) -> None:
        keystream = Cipher(aes, modes.CTR((start // _ELEMENTS_A_COUNT).to_bytes(16))).encryptor()
        bits = np.empty(len(out) + _ELEMENTS_A_COUNT, "<i4")  # The cipher wants room to spare.
        keystream.update_into(_ZEROS[: 4 * len(out)], bits.view(np.uint8).data)
        drawn = draw(bits[: len(out)])
        # The half-width dtypes are the float32 values, rounded.
        values = out if tensor.dtype in (DType.FLOAT32, DType.FLOAT64) else drawn
        np.multiply(drawn, scale, out=values, dtype=values.dtype)
        if shift:
            values += shift
        if bounds:
            values.clip(*bounds, out=values)
        if values is not out:
            encode(values, tensor.dtype, out)

    return fill


def with_zero_row(filler: Filler, row: int, shape: tuple[int, ...]) -> Filler:
    width = math.prod(shape[1:])
    first = row % shape[0] * width

    def fill(start: int, out: Array) -> None:
        filler(start, out)
        out[max(first - start, 0) : max(first + width - start, 0)] = 0

    return fill


def _sampler(initialiser: Uniform | Normal | TruncatedNormal) -> _Sampler:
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


def _signed_24_bits(bits: Array) -> Array:
    """As many as a float32 holds exactly, so that none is rounded up to the end of the range."""
    bits >>= 8
    return bits.astype(np.float32)
