"""SafetensorsFile: a checkpoint file on this machine's disk.

It is read, and never mapped: a mapped file that shrinks kills the process, and its pages count as the process's memory.
"""

from __future__ import annotations

import os
import stat
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path

from modelkiln.checkpoints.file import CheckpointFile
from modelkiln.checkpoints.header import read_header, tensor_spans
from modelkiln.files import file_errors

_SHORT_RUN_BYTES = 16 << 10
_SHORT_RUNS = threading.Lock()
"""Each read releases the GIL. Threads that make short ones side by side spend most of their time handing it over."""


def _renew_lock() -> None:
    global _SHORT_RUNS
    _SHORT_RUNS = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


class _Descriptor:
    """An open file, which is closed when its last reader lets go of it."""

    def __init__(self, path: Path) -> None:
        if not stat.S_ISREG(mode := path.stat().st_mode):  # Opening a pipe would wait for a writer.
            raise OSError("it is a folder" if stat.S_ISDIR(mode) else "it is read twice, so it must be a regular file")
        self.number = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        weakref.finalize(self, os.close, self.number).atexit = False
        self._seeking = threading.Lock()

    def stamp(self) -> tuple[int, int]:
        status = os.fstat(self.number)
        return status.st_size, status.st_mtime_ns

    def read_into(self, offset: int, buffer: memoryview) -> bool:
        """Returns whether the file was long enough."""
        while buffer and (count := self._read_some(offset, buffer)):
            offset, buffer = offset + count, buffer[count:]
        return not buffer

    def _read_some(self, offset: int, buffer: memoryview) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.number, [buffer], offset)
        with self._seeking, open(self.number, "rb", buffering=0, closefd=False) as file:
            file.seek(offset)
            return file.readinto(buffer)


class SafetensorsFile(CheckpointFile):
    """Every read fails once the file's size or modification time has changed."""

    path: Path

    def __init__(self, path: Path) -> None:
        self.name, self.path = path.name, path.absolute()
        with file_errors("read", path):
            self._open: _Descriptor | None = _Descriptor(path)
            self._stamp = self._open.stamp()
        self.size_bytes = self._stamp[0]
        self.header = read_header(path, self.size_bytes, self.read)
        self.spans = tensor_spans(path, self.size_bytes, self.header)
        self.close()  # A checkpoint may have more shards than a process may have open files.

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.gather([offset], buffer)

    def gather(self, offsets: Sequence[int], buffer: memoryview) -> None:
        """Fills the buffer with equally long runs of bytes, one from each offset."""
        with file_errors("read", self.path):
            file = self._open = self._open or _Descriptor(self.path)
            is_whole = _gather(file, offsets, buffer)
            if not is_whole or file.stamp() != self._stamp:
                raise OSError("it changed while it was being read")

    def close(self) -> None:
        self._open = None


def _gather(file: _Descriptor, offsets: Sequence[int], buffer: memoryview) -> bool:
    size = len(buffer) // len(offsets)
    if len(offsets) > 1 and size < _SHORT_RUN_BYTES and hasattr(os, "pread"):
        pread, number = os.pread, file.number
        with _SHORT_RUNS:
            content = b"".join([pread(number, size, offset) for offset in offsets])
        if len(content) == len(buffer):
            buffer[:] = content
            return True
    return all(file.read_into(offset, buffer[index * size :][:size]) for index, offset in enumerate(offsets))
