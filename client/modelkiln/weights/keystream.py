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
    firsts, skipped = np.divmod(runs.starts, _BLOCK_ELEMENTS)
    count, blocks = len(firsts), -(-(int(skipped.max()) + runs.length) // _BLOCK_ELEMENTS)
    width = blocks * _BLOCK_ELEMENTS
    mode: modes.CTR | modes.ECB
    if count == 1:
        mode, text = modes.CTR(int(firsts[0]).to_bytes(16)), scratch("zeros", width, np.int32)
    else:
        # The counters are written out, so that one call makes every run, at the cost of only the blocks it touches.
        mode, text = modes.ECB(), scratch("counters", 2 * count * blocks, ">i8")
        np.add(firsts[:, None], np.arange(blocks), out=text[1::2].reshape(count, blocks))
    bits = scratch("bits", count * width + _BLOCK_ELEMENTS, "<i4")  # The cipher wants a block to spare.
    Cipher(algorithms.AES(key), mode).encryptor().update_into(text.view(np.uint8).data, bits.view(np.uint8).data)
    if count == 1 or width == runs.length:
        return bits[skipped[0] :][: runs.size]
    gathered: Array = sliding_window_view(bits, runs.length)[np.arange(count) * width + skipped]
    return gathered.ravel()
