"""The local cache: an LRU cache of whole files by digest, shared by the ranks of a host so that one downloads each.

Nothing in it is trusted: whoever reads a file checks it, and discards it if it is damaged. So any file may be deleted
at any time.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from modelkiln.digests import digest_of
from modelkiln.errors import FileError
from modelkiln.files import PartialFile, file_errors
from modelkiln.manifest import FileInfo
from modelkiln.partial_names import is_abandoned
from modelkiln.transport.call_context import CallContext

_LOCK_POLL_SECONDS = 0.05
_IDLE_SECONDS = 600
"""A download whose lock is free is dead, unless it is another host's and the file system's locks are local."""
_OWN_FILE = re.compile(r"[0-9a-f]{64}|\.(?P<partial_of>[0-9a-f]{64})\.\w+\.partial")


class LocalCache:
    def __init__(self, folder: Path, context: CallContext) -> None:
        self._folder = folder / "v1" / "sha256"
        self._capacity_bytes = context.settings.max_local_cache_bytes
        self._context = context
        self._undeletable: set[str] = set()

    def has(self, file: FileInfo) -> bool:
        return file.digest not in self._undeletable and self._path(file).exists()

    def can_hold(self, file: FileInfo) -> bool:
        return file.size_bytes <= self._capacity_bytes

    def open(self, file: FileInfo) -> BinaryIO | None:
        if file.digest in self._undeletable:
            return None
        path = self._path(file)
        with suppress(OSError):  # It may be absent, or another user's.
            os.utime(path)
        with file_errors("read", path), suppress(FileNotFoundError):
            return path.open("rb")
        return None

    def ensure(self, file: FileInfo, download: Callable[[PartialFile], None]) -> None:
        """Leaves out a file that is larger than the whole cache."""
        path = self._path(file)
        if path.exists() or not self.can_hold(file):
            return
        while True:
            with self._try_lock(path.name) as is_locked:
                if is_locked:
                    if not path.exists():
                        self._add(path, file.size_bytes, download)
                    return
            self._context.sleep(_LOCK_POLL_SECONDS)

    def memoised(self, key: str, make: Callable[[], bytes]) -> bytes:
        """Small content that follows from `key`. Its file is named by the key, and so opens with its own digest."""
        file = FileInfo(key, "", digest_of(key.encode()), 0, 0, b"")
        if (opened := self.open(file)) is not None:
            with opened, file_errors("read", self._path(file)):
                digest, content = opened.readline(), opened.read()
            if digest == _digest_line(content):
                return content
            self.discard(file)
        content = make()
        with suppress(FileError):  # The folder may be read-only.
            self.ensure(file, lambda partial: partial.append(_digest_line(content) + content))
        return content

    def discard(self, file: FileInfo) -> None:
        """A file that cannot be removed, as on Windows while another rank has it open, is bypassed."""
        try:
            self._path(file).unlink(missing_ok=True)
        except OSError:
            self._undeletable.add(file.digest)

    def _add(self, path: Path, size_bytes: int, download: Callable[[PartialFile], None]) -> None:
        self._remove_abandoned(path.name)
        self._evict_down_to(self._capacity_bytes - size_bytes)
        with closing(PartialFile(path)) as partial:
            download(partial)
            partial.finish()
            with suppress(FileError):  # It has been deleted, or on Windows a copy has arrived and is open.
                partial.publish()
        self._evict_down_to(self._capacity_bytes)  # Other files may have arrived meanwhile.

    def _remove_abandoned(self, locked_name: str) -> None:
        for path in self._folder.glob(".*.partial"):
            with suppress(OSError):
                if (own := _OWN_FILE.fullmatch(path.name)) and is_abandoned(path, _IDLE_SECONDS):
                    if own["partial_of"] == locked_name:
                        path.unlink()
                    else:
                        self._remove_unless_locked(path, own["partial_of"])

    def _evict_down_to(self, allowed_bytes: int) -> None:
        """A rank that is reading an evicted file can finish, and one that is downloading is left alone."""
        files = []
        for path in self._folder.iterdir():
            with suppress(FileNotFoundError):
                if own := _OWN_FILE.fullmatch(path.name):
                    status = path.stat()
                    files.append((status.st_mtime_ns, status.st_size, path, bool(own["partial_of"])))
        used_bytes = sum(size_bytes for _, size_bytes, _, _ in files)
        for _, size_bytes, path, is_partial in sorted(files):
            if used_bytes > allowed_bytes and not is_partial and self._remove_unless_locked(path, path.name):
                used_bytes -= size_bytes

    def _remove_unless_locked(self, path: Path, name: str) -> bool:
        with suppress(OSError, FileError), self._try_lock(name) as is_locked:
            if is_locked:
                path.unlink(missing_ok=True)
                return True
        return False

    def _path(self, file: FileInfo) -> Path:
        return self._folder / file.digest.removeprefix("sha256:")

    @contextmanager
    def _try_lock(self, name: str) -> Iterator[bool]:
        """The lock is the kernel's, so a rank that dies with it holds nobody up."""
        from filelock import FileLock, Timeout

        lock = FileLock(self._folder / f"{name}.lock", blocking=False)
        with file_errors("write to", self._folder), suppress(Timeout):
            self._folder.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        try:
            yield lock.is_locked
        finally:
            lock.release()


def _digest_line(content: bytes) -> bytes:
    return f"{digest_of(content)}\n".encode()
