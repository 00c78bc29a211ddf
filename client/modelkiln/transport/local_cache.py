"""The local cache: whole files by digest, shared by the ranks of a host so that only one downloads each.

Nothing in it is trusted: whoever reads a file checks it, and discards it if it is damaged. So any file may be deleted
at any time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from modelkiln.files import PartialFile, file_errors
from modelkiln.manifest import FileInfo
from modelkiln.transport.call_context import CallContext

_LOCK_POLL_SECONDS = 0.05


class LocalCache:
    def __init__(self, folder: Path, context: CallContext) -> None:
        self._folder = folder / "v1" / "sha256"
        self._context = context

    def open(self, file: FileInfo) -> BinaryIO | None:
        path = self._path(file)
        with file_errors("read", path), suppress(FileNotFoundError):
            return path.open("rb")
        return None

    def ensure(self, file: FileInfo, download: Callable[[PartialFile], None]) -> None:
        path = self._path(file)
        if path.exists():
            return
        with self._locked(path):
            if not path.exists():
                for abandoned in self._folder.glob(f".{path.name}.*.partial"):
                    abandoned.unlink(missing_ok=True)
                with closing(PartialFile(path)) as partial:
                    download(partial)
                    partial.publish()

    def discard(self, file: FileInfo) -> None:
        with file_errors("remove", self._path(file)):
            self._path(file).unlink(missing_ok=True)

    def _path(self, file: FileInfo) -> Path:
        return self._folder / file.digest.removeprefix("sha256:")

    @contextmanager
    def _locked(self, path: Path) -> Iterator[None]:
        """The lock is the kernel's, so a rank that dies with it holds nobody up."""
        from filelock import FileLock, Timeout

        lock = FileLock(path.with_suffix(".lock"), blocking=False)
        while not lock.is_locked:
            with file_errors("write to", self._folder), suppress(Timeout):
                self._folder.mkdir(parents=True, exist_ok=True)
                lock.acquire()
                break
            self._context.sleep(_LOCK_POLL_SECONDS)
        try:
            yield
        finally:
            lock.release()
