"""The float32 value of each code of the 8-bit and 4-bit floating-point formats."""

from __future__ import annotations

import numpy as np

from modelkiln.weights.elements import Array


def _values(exponent_bits: int, mantissa_bits: int) -> Array:
    """With a sign and subnormals, and no code set aside for infinity or NaN."""
    exponents, mantissas = np.divmod(np.arange(1 << (exponent_bits + mantissa_bits)), 1 << mantissa_bits)
    bias = (1 << (exponent_bits - 1)) - 1
    positive = np.ldexp((exponents > 0) + mantissas / (1 << mantissa_bits), np.maximum(exponents, 1) - bias)
    return np.concatenate([positive, -positive]).astype(np.float32)


_E4M3, _E5M2, _E2M1 = _values(4, 3), _values(5, 2), _values(2, 1)
_E4M3[[0x7F, 0xFF]] = np.nan
_E5M2[0x7C:0x80], _E5M2[0xFC:] = [np.inf, *[np.nan] * 3], [-np.inf, *[np.nan] * 3]
_POWERS = np.ldexp(1.0, np.arange(255) - 127)

FLOAT8_VALUES = {
    "float8_e4m3fn": _E4M3,
    "float8_e5m2": _E5M2,
    "float8_e8m0fnu": np.append(_POWERS, np.nan).astype(np.float32),
}
EXPONENT_VALUES = np.append(_POWERS, np.inf).astype(np.float32)
"""Of a scale that is stored as uint8."""
FLOAT4_PAIRS = np.stack([np.tile(_E2M1, 16), np.repeat(_E2M1, 16)], axis=1).view(np.uint64).ravel()
"""The two float32 values of each byte as one item, so that one look-up gives both."""
