"""Prefaulting of new tensors on Linux. Faulting them in a page at a time costs several times as much as filling them.

Huge pages are usually far cheaper still. They are far dearer where the kernel must compact memory to find them, or a
hypervisor has taken them back, so they are given up once they prove slow. A kernel that refuses advice loses only time.
"""

from __future__ import annotations

import ctypes
import mmap
import sys
import time
from collections.abc import Iterable
from functools import cache

from modelkiln.weights.elements import Array

_HUGEPAGE, _NOHUGEPAGE, _POPULATE_WRITE = 14, 15, 23
_LEAST_BYTES, _LEAST_HUGE_BYTES = 64 << 10, 4 << 20
_SMALL_PAGE_SECONDS_PER_BYTE = 0.4e-9
"""About what it takes to fault in pages of 4 KiB."""
_PATIENCE_SECONDS = 0.02


class Prefaulter:
    def __init__(self, memories: Iterable[Array]) -> None:
        self._huge = [each for each in memories if each.nbytes >= _LEAST_HUGE_BYTES]
        self._lost_seconds = 0.0
        """Beyond what small pages would have taken, since huge ones were last ahead."""
        for each in self._huge:
            _advise(each, _HUGEPAGE)

    def prefault(self, part: Array) -> None:
        """Leaves its values as they are. Any thread may call it."""
        if part.nbytes < _LEAST_BYTES:
            return
        started = time.thread_time()
        _advise(part, _POPULATE_WRITE)
        excess = time.thread_time() - started - part.nbytes * _SMALL_PAGE_SECONDS_PER_BYTE
        self._lost_seconds = max(self._lost_seconds + excess, 0)
        if self._lost_seconds > _PATIENCE_SECONDS:
            huge, self._huge = self._huge, []
            for each in huge:
                _advise(each, _NOHUGEPAGE)


def _advise(memory: Array, advice: int) -> None:
    if sys.platform == "linux":
        before = (address := memory.ctypes.data) % mmap.PAGESIZE
        _libc().madvise(ctypes.c_void_p(address - before), ctypes.c_size_t(before + memory.nbytes), advice)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
