"""The LRU cache on local disk, which any number of servers may share at once.

Files are made in staging and renamed into place, so none is ever seen half-written. Nothing is synced: what a power
cut tears fails its checksum, and is built again. File locks stand in for all coordination, since the kernel frees
them however a process ends: a server holds one on its staging folder, and a reader on its blob. A file's modification
time is when it was last used, and a time in the future is a lease, which keeps it from eviction until then.
"""

from __future__ import annotations

import fcntl
import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from io import FileIO
from pathlib import Path

from modelkiln_service.locks import locked, unused
from modelkiln_service.store import records
from modelkiln_service.store.blobs import Blob, BlobMissing, FileBlobReader, is_digest
from modelkiln_service.store.disk_layout import DiskLayout
from modelkiln_service.store.disk_space import DiskSpace
from modelkiln_service.store.partial_upload import PartialUpload
from modelkiln_service.store.records import CacheEntry
from modelkiln_service.store.thread_pool import ThreadPool

_READ_THREADS = 4


class DiskCache:
    def __init__(self, cache_dir: Path, capacity_bytes: int) -> None:
        self.layout = DiskLayout(cache_dir)
        self.space = DiskSpace(self.layout, capacity_bytes)
        self.damaged_blobs = 0
        self.threads = ThreadPool(_READ_THREADS, "disk")
        self._held = ExitStack()
        self._staging = self._claim_staging()
        self._staged_names = itertools.count()
        self._sweeper = ThreadPoolExecutor(1, "sweeper")

    def close(self) -> None:
        self._sweeper.shutdown()
        shutil.rmtree(self._staging, ignore_errors=True)
        self._held.close()

    def _claim_staging(self) -> Path:
        parent = self.layout.root / "staging"
        parent.mkdir(parents=True, exist_ok=True)
        # The parent's lock keeps one server from sweeping another's folder between its creation and its locking.
        with locked(parent, fcntl.LOCK_EX):
            for folder in unused(parent.iterdir()):
                shutil.rmtree(folder, ignore_errors=True)
            staging = Path(tempfile.mkdtemp(dir=parent))
            self._held.enter_context(locked(staging, fcntl.LOCK_EX))
        return staging

    def _staged_path(self) -> Path:
        if not self._staging.is_dir():  # People clear caches under running servers.
            self._staging = self._claim_staging()
        return self._staging / str(next(self._staged_names))

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty folder from which files can be added, and which is removed soon after."""
        folder = self._staged_path()
        folder.mkdir()
        try:
            yield folder
        finally:
            # On a busy disk, removing even an empty folder would hold the event loop for tens of milliseconds.
            with suppress(RuntimeError):  # It has been closed, which removed them all.
                self._sweeper.submit(shutil.rmtree, folder, ignore_errors=True)

    @contextmanager
    def upload(self, digest: str | None) -> Iterator[PartialUpload]:
        """A scratch file to receive into. With a digest it goes on from an earlier one, and is kept if it is cut short.

        While it is open, a reservation must cover it. Afterwards it is counted and evicted like a blob.
        """
        kept_as = self.layout.path("partial", digest) if digest else None
        with self.scratch() as folder, closing(PartialUpload(folder / "upload", kept_as)) as upload:
            if upload.earlier_bytes:
                self.space.mark_stale()
            try:
                yield upload
            finally:
                if kept_as and kept_as.exists():
                    self.space.mark_stale()

    def partial_bytes(self, digest: str) -> int:
        with suppress(FileNotFoundError):
            return self.layout.path("partial", digest).stat().st_size
        return 0

    def add_blob(self, path: Path, blob: Blob) -> FileBlobReader:
        """Moves a file in from a scratch folder. It is open from the start, so that it cannot be evicted unused."""
        target = self.layout.path("blobs", blob.digest)
        with locked(path, fcntl.LOCK_SH), self.holding(blob.digest):
            with suppress(FileNotFoundError):  # It may replace a copy that is leased.
                _touch(path, max(target.stat().st_mtime - time.time(), 0))
            self._write(self.layout.path("checksums", blob.digest), records.write_blob_record(blob))
            self._move(path, target, blob.size_bytes)
            return self.open_blob(blob.digest)

    def touch_blob(self, digest: str) -> bool:
        """Marks a blob as just used, and tells whether it is here."""
        return _touch(self.layout.path("blobs", digest))

    @contextmanager
    def holding(self, digest: str) -> Iterator[None]:
        """Keeps a blob from eviction, if it is here."""
        with ExitStack() as held:
            with suppress(FileNotFoundError):
                held.enter_context(locked(self.layout.path("blobs", digest), fcntl.LOCK_SH))
            yield

    def lease(self, name: str, seconds: float) -> None:
        _touch(self.layout.path_of(name), seconds)

    def size_bytes(self, name: str) -> int:
        """The size of a blob, or of an entry's blobs. Zero if it is not here."""
        if is_digest(name):
            with suppress(FileNotFoundError):
                return self.layout.path_of(name).stat().st_size
        elif entry := self.read_entry(name):
            return entry.size_bytes
        return 0

    def open_blob(self, digest: str) -> FileBlobReader:
        path = self.layout.path("blobs", digest)
        with ExitStack() as on_failure:
            try:
                file = on_failure.enter_context(FileIO(path))
            except FileNotFoundError:
                raise BlobMissing(f"this server has no blob {digest}") from None
            fcntl.flock(file, fcntl.LOCK_SH)
            blob = records.read_blob_record(_read(self.layout.path("checksums", digest)))
            if blob is None or blob.digest != digest or blob.size_bytes != os.fstat(file.fileno()).st_size:
                self._drop_damaged(path, file)
                raise BlobMissing(f"the stored blob {digest} was damaged, and has been dropped")
            on_failure.pop_all()
        _touch(path)
        return FileBlobReader(blob, self.threads, file, lambda: self._drop_damaged(path, file))

    def _drop_damaged(self, path: Path, file: FileIO) -> None:
        with suppress(FileNotFoundError):
            # Another reader may have met the damage first, and a sound copy may have taken the name since.
            if os.path.samestat(path.stat(), os.fstat(file.fileno())):
                path.unlink()
                self.damaged_blobs += 1

    def read_entry(self, key: str) -> CacheEntry | None:
        path = self.layout.path("entries", key)
        return records.read_entry(_read(path)) if _touch(path) else None

    def write_entry(self, key: str, entry: CacheEntry) -> None:
        self._write(self.layout.path("entries", key), records.write_entry(entry))

    def _write(self, path: Path, data: bytes) -> None:
        staged = self._staged_path()
        try:
            staged.write_bytes(data)
            self._move(staged, path, len(data))
        except OSError:
            staged.unlink(missing_ok=True)
            raise

    def _move(self, source: Path, target: Path, size_bytes: int) -> None:
        target.parent.mkdir(exist_ok=True)
        source.replace(target)
        self.space.used_bytes += size_bytes


def _touch(path: Path, lease_seconds: float = 0) -> bool:
    """Never shortens a lease."""
    try:
        if path.stat().st_mtime < (until := time.time() + lease_seconds):
            os.utime(path, (until, until) if lease_seconds else None)
    except FileNotFoundError:
        return False
    return True


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""
