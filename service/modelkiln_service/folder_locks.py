"""Locks on folders, so that one process never removes a folder that another is using.

The kernel frees a lock however its holder ends.
"""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


@contextmanager
def in_use(folder: Path) -> Iterator[None]:
    """Makes the folder if it is missing, and holds a shared lock on it."""
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as held:
            try:
                held.enter_context(_locked(folder, fcntl.LOCK_SH))
            except FileNotFoundError:
                continue
            yield
            return


def unused(folders: Iterable[Path]) -> Iterator[Path]:
    """Those that nobody is using. Each stays locked until the next is asked for."""
    for folder in folders:
        with suppress(OSError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
            yield folder


@contextmanager
def _locked(folder: Path, operation: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, operation)
        if not os.path.samestat(os.fstat(descriptor), folder.stat()):
            raise FileNotFoundError(f"{folder} was removed while its lock was awaited")
        yield
    finally:
        os.close(descriptor)
