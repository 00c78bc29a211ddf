"""Pauses Python's cyclic garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes many objects and no garbage, whose time the collector's passes would double."""
    if not gc.isenabled():  # Disabling it again could outlast the thread that is to enable it.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
