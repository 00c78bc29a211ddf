"""The LRU cache on local disk, which any number of servers may share at once.

    blobs/<hex>        a file, named by its SHA-256
    checksums/<hex>    its size and chunk checksums
    entries/<key>      the files that a key was built into
    staging/<server>/  whatever is not yet whole

Files are made in staging and renamed into place, so none is ever seen half-written. Nothing is synced: what a power
cut tears fails its checksum, and is built again. File locks stand in for all coordination, since the kernel frees
them however a process ends: a server holds one on its staging folder, and a reader on its blob.
"""

from __future__ import annotations

import fcntl
import itertools
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

from modelkiln_service.store import records
from modelkiln_service.store.blobs import Blob, BlobMissing, BlobReader
from modelkiln_service.store.records import CacheEntry

_FILL_AFTER_EVICTION = 0.9
"""Eviction scans the whole cache, so it leaves room for more than the next file."""


@dataclass(slots=True)
class DiskStatistics:
    used_bytes: int = 0
    """As of the last scan, plus what this server has added since."""
    evictions: int = 0
    damaged_blobs: int = 0


class DiskCache:
    def __init__(self, cache_dir: Path, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.statistics = DiskStatistics()
        self._root = cache_dir.absolute() / f"store-{records.LAYOUT}"
        self._scanned = False
        self._evicting = threading.Lock()
        self._held = ExitStack()
        self._staging = self._claim_staging()
        self._staged_names = itertools.count()
        self._sweeper = ThreadPoolExecutor(1, "sweeper")

    def close(self) -> None:
        self._sweeper.shutdown()
        shutil.rmtree(self._staging, ignore_errors=True)
        self._held.close()

    def _claim_staging(self) -> Path:
        parent = self._root / "staging"
        parent.mkdir(parents=True, exist_ok=True)
        # The parent's lock keeps one server from sweeping another's folder between its creation and its locking.
        with _locked(parent, fcntl.LOCK_EX):
            for folder in parent.iterdir():
                with suppress(OSError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    shutil.rmtree(folder)
            staging = Path(tempfile.mkdtemp(dir=parent))
            self._held.enter_context(_locked(staging, fcntl.LOCK_EX))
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

    def add_blob(self, path: Path, blob: Blob) -> BlobReader:
        """Moves a file in from a scratch folder. It is open from the start, so that it cannot be evicted unused."""
        with _locked(path, fcntl.LOCK_SH):
            self._write(self._path("checksums", blob.digest), records.write_blob_record(blob))
            self._move(path, self._path("blobs", blob.digest), blob.size_bytes)
            return self.open_blob(blob.digest)

    def touch_blob(self, digest: str) -> bool:
        """Marks a blob as just used, and tells whether it is here."""
        return _touch(self._path("blobs", digest))

    def open_blob(self, digest: str) -> BlobReader:
        path = self._path("blobs", digest)
        with ExitStack() as on_failure:
            try:
                file = on_failure.enter_context(FileIO(path))
            except FileNotFoundError:
                raise BlobMissing(f"this server has no blob {digest}") from None
            fcntl.flock(file, fcntl.LOCK_SH)
            blob = records.read_blob_record(_read(self._path("checksums", digest)))
            if blob is None or blob.digest != digest or blob.size_bytes != os.fstat(file.fileno()).st_size:
                self._drop_damaged(path, file)
                raise BlobMissing(f"the stored blob {digest} was damaged, and has been dropped")
            on_failure.pop_all()
        _touch(path)
        return BlobReader(blob, file, lambda: self._drop_damaged(path, file))

    def _drop_damaged(self, path: Path, file: FileIO) -> None:
        with suppress(FileNotFoundError):
            # Another reader may have met the damage first, and a sound copy may have taken the name since.
            if os.path.samestat(path.stat(), os.fstat(file.fileno())):
                path.unlink()
                self.statistics.damaged_blobs += 1

    def read_entry(self, key: str) -> CacheEntry | None:
        path = self._path("entries", key)
        return records.read_entry(_read(path)) if _touch(path) else None

    def write_entry(self, key: str, entry: CacheEntry) -> None:
        self._write(self._path("entries", key), records.write_entry(entry))

    def lacks_room(self, incoming_bytes: int = 0) -> bool:
        used_bytes = self.statistics.used_bytes
        return not self._scanned or used_bytes + incoming_bytes > self._room_bytes(used_bytes, incoming_bytes)

    def make_room(self, incoming_bytes: int = 0) -> None:
        """Evicts what was used longest ago and is not being read, until the cache can take so many more bytes."""
        with self._evicting:
            if not self.lacks_room(incoming_bytes):
                return
            counted_before = self.statistics.used_bytes
            items = sorted(self._scan())
            used_bytes = sum(size for _, size, _ in items)
            if used_bytes + incoming_bytes > (room_bytes := self._room_bytes(used_bytes, incoming_bytes)):
                for _, size, paths in items:
                    if used_bytes + incoming_bytes <= room_bytes * _FILL_AFTER_EVICTION:
                        break
                    used_bytes -= size if self._evict(paths) else 0
            self.statistics.used_bytes += used_bytes - counted_before
            self._scanned = True

    def _room_bytes(self, used_bytes: int, incoming_bytes: int) -> int:
        """The cap, or less on a disk that would fill first; but nothing is evicted for a file that can never fit."""
        try:
            on_disk_bytes = used_bytes + shutil.disk_usage(self._root).free
        except FileNotFoundError:
            return self.capacity_bytes
        return min(self.capacity_bytes, on_disk_bytes) if incoming_bytes <= on_disk_bytes else sys.maxsize

    def _scan(self) -> Iterator[tuple[int, int, list[Path]]]:
        """When each blob (with its checksums) or entry was last used, its size, and its files."""
        groups: dict[tuple[bool, str], list[tuple[Path, os.stat_result]]] = {}
        for kind in ("blobs", "checksums", "entries"):
            for path in (self._root / kind).glob("*"):
                with suppress(FileNotFoundError):
                    groups.setdefault((kind == "entries", path.name), []).append((path, path.stat()))
        for files in filter(None, groups.values()):
            yield files[0][1].st_mtime_ns, sum(status.st_size for _, status in files), [path for path, _ in files]

    def _evict(self, paths: list[Path]) -> bool:
        try:
            with _locked(paths[0], fcntl.LOCK_EX | fcntl.LOCK_NB):
                for path in paths:
                    path.unlink(missing_ok=True)
        except (BlockingIOError, FileNotFoundError):
            return False
        self.statistics.evictions += paths[0].parent.name == "blobs"
        return True

    def _path(self, kind: str, name: str) -> Path:
        return self._root / kind / name.removeprefix("sha256:")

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
        self.statistics.used_bytes += size_bytes


@contextmanager
def _locked(path: Path, operation: int) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)


def _touch(path: Path) -> bool:
    try:
        os.utime(path)
    except FileNotFoundError:
        return False
    return True


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""
