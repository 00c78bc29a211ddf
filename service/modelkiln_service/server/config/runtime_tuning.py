"""Tuning of Python's garbage collector and GIL, glibc's malloc and the limit on open files."""

import ctypes
import gc
import resource
import sys
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def tune_garbage_collector() -> None:
    """A large spec is millions of objects that are all still in use, which the collector would scan over and over."""
    gc.set_threshold(50_000, 10, 10)


def tune_front_process() -> None:
    # The event loop waits this long for the GIL, after each system call, while a small spec is analysed.
    sys.setswitchinterval(0.0002)
    # Each rank takes a socket and a file, and the usual soft limit is 1,024.
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS gives a hard limit that it does not allow.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))


def tune_allocator(largest_block_bytes: int = 4 << 20) -> None:
    """glibc hands each freed megabyte back to the kernel, and faulting the next in is half the cost of filling it."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, largest_block_bytes)
        mallopt(_M_TRIM_THRESHOLD, max(16 << 20, 2 * largest_block_bytes))
        mallopt(_M_ARENA_MAX, 4)
