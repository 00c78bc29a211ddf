"""A tensor's random bits: an int32 for each element, from AES-128 in counter mode, keyed by the seed and the name.

So any part of any tensor can be made on any thread, and changing one layer leaves all others alone. AES is here
because a standard fixes its output for good, and because CPUs run it four times as fast as NumPy's quickest generator.
Nothing about the weights is secret.
"""

from __future__ import annotations

import hashlib

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.lib.stride_tricks import sliding_window_view

from modelkiln.weights.boxes import Runs
from modelkiln.weights.elements import Array, scratch

_BLOCK_ELEMENTS = 4


def stream_key(seed: int, name: str) -> bytes:
    return hashlib.sha256(seed.to_bytes(8, "little") + name.encode()).digest()[:16]


def random_bits(key: bytes, runs: Runs) -> Array:
    """The caller may change them, and must be done with them before this thread calls again."""
    if len(runs.starts) == 1:
        first, skip = divmod(int(runs.starts[0]), _BLOCK_ELEMENTS)
        return _encrypt(key, modes.CTR(first.to_bytes(16)), scratch("zeros", skip + runs.length, np.int32))[skip:]
    # The counters are written out, so that one call makes every run, at the cost of only the blocks that it touches.
    firsts, skips = np.divmod(runs.starts, _BLOCK_ELEMENTS)
    blocks = -(-(int(skips.max()) + runs.length) // _BLOCK_ELEMENTS)
    counters = scratch("counters", 2 * len(firsts) * blocks, ">i8")
    np.add(firsts[:, None], np.arange(blocks), out=counters[1::2].reshape(-1, blocks))
    bits, width = _encrypt(key, modes.ECB(), counters), blocks * _BLOCK_ELEMENTS
    if width == runs.length:
        return bits
    gathered: Array = sliding_window_view(bits, runs.length)[np.arange(0, len(bits), width) + skips]
    return gathered.ravel()


def _encrypt(key: bytes, mode: modes.CTR | modes.ECB, text: Array) -> Array:
    bits = scratch("bits", text.nbytes // 4 + _BLOCK_ELEMENTS, "<i4")  # The cipher wants a block to spare.
    Cipher(algorithms.AES(key), mode).encryptor().update_into(text.view(np.uint8).data, bits.view(np.uint8).data)
    return bits[:-_BLOCK_ELEMENTS]
