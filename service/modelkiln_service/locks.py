"""Locks on files and folders, so that one process never removes what another is using.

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
                held.enter_context(_locked_folder(folder, fcntl.LOCK_SH))
            except FileNotFoundError:
                continue
            yield
            return


def unused(folders: Iterable[Path]) -> Iterator[Path]:
    """The folders that nobody is using. Each stays locked until the next is asked for."""
    for folder in folders:
        with suppress(OSError), _locked_folder(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
            yield folder


def is_unused(path: Path) -> bool:
    with suppress(BlockingIOError, FileNotFoundError), locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB):
        return True
    return False


@contextmanager
def locked(path: Path, operation: int, flags: int = 0) -> Iterator[int]:
    """Holds an `flock`, and yields its descriptor. `flags` are for `os.open`."""
    descriptor = os.open(path, os.O_RDONLY | flags)
    try:
        fcntl.flock(descriptor, operation)
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _locked_folder(folder: Path, operation: int) -> Iterator[None]:
    with locked(folder, operation, os.O_DIRECTORY) as descriptor:
        if not os.path.samestat(os.fstat(descriptor), folder.stat()):
            raise FileNotFoundError(f"{folder} was removed while its lock was awaited")
        yield
