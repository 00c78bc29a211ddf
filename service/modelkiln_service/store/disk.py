"""The LRU cache on local disk, which any number of servers may share at once.

    blobs/<hex>        a file, named by its SHA-256
    checksums/<hex>    its size and chunk checksums
    entries/<key>      the files that a key was built into
    unshared/<name>    an empty marker for each blob or entry that the object store may still lack
    partial/<hex>      what has arrived of an upload that can be resumed
    staging/<server>/  whatever is not yet whole

Files are made in staging and renamed into place, so none is ever seen half-written. Nothing is synced: what a power
cut tears fails its checksum, and is built again. File locks stand in for all coordination, since the kernel frees
them however a process ends: a server holds one on its staging folder, and a reader on its blob. A file's modification
time is when it was last used, and a time in the future is a lease, which keeps it from eviction until then.

A *name* is a blob's digest or an entry's key.
"""

from __future__ import annotations

import fcntl
import itertools
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import NamedTuple

from modelkiln_service.store import records
from modelkiln_service.store.blobs import Blob, BlobMissing, FileBlobReader, is_digest
from modelkiln_service.store.partial_upload import PartialUpload
from modelkiln_service.store.records import CacheEntry
from modelkiln_service.store.thread_pool import ThreadPool

_FILL_AFTER_EVICTION = 0.9
"""Eviction scans the whole cache, so it leaves room for more than the next file."""
_FULL_DISK_SECONDS = 5
_ORPHAN_SECONDS = 60
_PARTIAL_UPLOAD_SECONDS = 24 * 3600
_READ_THREADS = 4


@dataclass(slots=True)
class DiskStatistics:
    used_bytes: int = 0
    """As of the last scan, plus what this server has added since."""
    evictions: int = 0
    damaged_blobs: int = 0


class CacheFull(Exception):
    """There is no room for a file now. With no `retry_seconds`, there never will be."""

    def __init__(self, message: str, retry_seconds: float | None = None) -> None:
        super().__init__(message)
        self.retry_seconds = retry_seconds


@dataclass(eq=False, slots=True)
class Reservation:
    """Room for a file that is being built, uploaded or fetched."""

    size_bytes: int = 0


class _Item(NamedTuple):
    """A blob with its checksums, an entry, or an interrupted upload. Items sort in the order of their eviction."""

    is_unshared: bool
    used_at: float
    size_bytes: int
    paths: list[Path]


class DiskCache:
    def __init__(self, cache_dir: Path, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.statistics = DiskStatistics()
        self.threads = ThreadPool(_READ_THREADS, "disk")
        self._root = cache_dir.absolute() / f"store-{records.LAYOUT}"
        self._scanned = False
        self._evicting = threading.Lock()
        self._reservations: set[Reservation] = set()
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

    @contextmanager
    def upload(self, digest: str | None) -> Iterator[PartialUpload]:
        """A scratch file to receive into. With a digest it goes on from an earlier one, and is kept if it is cut short.

        While it is open, a reservation must cover it. Afterwards it is counted and evicted like a blob.
        """
        kept_as = self._path("partial", digest) if digest else None
        with self.scratch() as folder, closing(PartialUpload(folder / "upload", kept_as)) as upload:
            if upload.earlier_bytes:
                self._scanned = False
            try:
                yield upload
            finally:
                if kept_as and kept_as.exists():
                    self._scanned = False

    def partial_bytes(self, digest: str) -> int:
        with suppress(FileNotFoundError):
            return self._path("partial", digest).stat().st_size
        return 0

    def expired_uploads(self) -> list[_Item]:
        return [item for item in self._idle_uploads() if item.used_at + _PARTIAL_UPLOAD_SECONDS < time.time()]

    def _idle_uploads(self) -> Iterator[_Item]:
        for path in filter(_is_idle, (self._root / "partial").glob("*")):
            with suppress(FileNotFoundError):
                status = path.stat()
                yield _Item(False, status.st_mtime, status.st_size, [path])

    def add_blob(self, path: Path, blob: Blob) -> FileBlobReader:
        """Moves a file in from a scratch folder. It is open from the start, so that it cannot be evicted unused."""
        target = self._path("blobs", blob.digest)
        with _locked(path, fcntl.LOCK_SH), self.holding(blob.digest):
            with suppress(FileNotFoundError):  # It may replace a copy that is leased.
                _touch(path, max(target.stat().st_mtime - time.time(), 0))
            self._write(self._path("checksums", blob.digest), records.write_blob_record(blob))
            self._move(path, target, blob.size_bytes)
            return self.open_blob(blob.digest)

    def touch_blob(self, digest: str) -> bool:
        """Marks a blob as just used, and tells whether it is here."""
        return _touch(self._path("blobs", digest))

    @contextmanager
    def holding(self, digest: str) -> Iterator[None]:
        """Keeps a blob from eviction, if it is here."""
        with ExitStack() as held:
            with suppress(FileNotFoundError):
                held.enter_context(_locked(self._path("blobs", digest), fcntl.LOCK_SH))
            yield

    def lease(self, name: str, seconds: float) -> None:
        _touch(self._path_of(name), seconds)

    def size_bytes(self, name: str) -> int:
        """Of a blob, or of an entry's blobs. Zero if it is not here."""
        if is_digest(name):
            with suppress(FileNotFoundError):
                return self._path_of(name).stat().st_size
        elif entry := self.read_entry(name):
            return entry.size_bytes
        return 0

    def mark_unshared(self, name: str) -> None:
        with suppress(OSError):  # Only a restart needs the marker, so a full disk fails nothing.
            (self._root / "unshared").mkdir(exist_ok=True)
            self._marker(name).touch()

    def mark_shared(self, name: str) -> None:
        self._marker(name).unlink(missing_ok=True)

    def unshared(self) -> list[str]:
        return [path.name.replace("-", ":") for path in (self._root / "unshared").glob("*")]

    def _marker(self, name: str) -> Path:
        return self._root / "unshared" / name.replace(":", "-")

    def open_blob(self, digest: str) -> FileBlobReader:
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
        return FileBlobReader(blob, self.threads, file, lambda: self._drop_damaged(path, file))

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

    @property
    def reserved_bytes(self) -> int:
        return sum(each.size_bytes for each in list(self._reservations))

    @contextmanager
    def reservation(self) -> Iterator[Reservation]:
        """Counts against the capacity until it ends. `reserve` gives it room."""
        self._reservations.add(reservation := Reservation())
        try:
            yield reservation
        finally:
            self._reservations.remove(reservation)

    def reserve(self, reservation: Reservation, size_bytes: int) -> None:
        """Grows a reservation, evicting as needed. If that would not be enough, it evicts nothing and raises."""
        if size_bytes > self.capacity_bytes:
            raise CacheFull(f"{size_bytes:,} bytes cannot be kept: max_cache_bytes is {self.capacity_bytes:,}")
        with self._evicting:
            if self.lacks_room(more_bytes := size_bytes - reservation.size_bytes):
                self._evict_for(more_bytes, must_fit=True)
            reservation.size_bytes = size_bytes

    def lacks_room(self, incoming_bytes: int = 0) -> bool:
        wanted_bytes = self.statistics.used_bytes + self.reserved_bytes + incoming_bytes
        return not self._scanned or wanted_bytes > self._room_bytes()

    def make_room(self) -> None:
        """Counts the cache afresh, and evicts what it can of any excess."""
        with self._evicting:
            self._evict_for(0, must_fit=False)

    def _evict_for(self, incoming_bytes: int, *, must_fit: bool) -> None:
        """Evicts what was used longest ago, and is neither leased nor being read."""
        for expired in self.expired_uploads():
            self._evict(expired)
        counted_before = self.statistics.used_bytes
        items, now = sorted(self._scan()), time.time()
        self.statistics.used_bytes += sum(item.size_bytes for item in items) - counted_before
        self._scanned, room_bytes = True, self._room_bytes()
        excess_bytes = self.statistics.used_bytes + self.reserved_bytes + incoming_bytes - room_bytes
        if excess_bytes <= 0:
            return
        victims, spare_bytes = [], room_bytes * (1 - _FILL_AFTER_EVICTION)
        for item in items:
            if excess_bytes <= (0 if item.is_unshared else -spare_bytes):
                break
            # Checksums are written just before their blob, and a scan can fall between the two.
            grace_seconds = _ORPHAN_SECONDS if item.paths[0].parent.name == "checksums" else 0
            if item.used_at + grace_seconds <= now and _is_idle(item.paths[0]):
                victims.append(item)
                excess_bytes -= item.size_bytes
        if must_fit and excess_bytes > 0:
            if incoming_bytes > room_bytes:
                raise CacheFull("the server's disk is full", _FULL_DISK_SECONDS)
            first_expiry = min((item.used_at for item in items if item.used_at > now), default=now)
            message = "the server is busy: its cache is full of files that are leased, being read or being written"
            raise CacheFull(f"{message} (max_cache_bytes is {self.capacity_bytes:,})", first_expiry - now)
        for item in victims:
            if self._evict(item):
                self.statistics.used_bytes -= item.size_bytes

    def _room_bytes(self) -> int:
        """The cap, or less on a disk that would fill first."""
        try:
            on_disk_bytes = self.statistics.used_bytes + shutil.disk_usage(self._root).free
        except FileNotFoundError:
            return self.capacity_bytes
        return min(self.capacity_bytes, on_disk_bytes)

    def _scan(self) -> Iterator[_Item]:
        unshared = set(map(self._path_of, self.unshared()))
        groups: dict[tuple[bool, str], list[tuple[Path, os.stat_result]]] = {}
        for kind in ("blobs", "checksums", "entries"):
            for path in (self._root / kind).glob("*"):
                with suppress(FileNotFoundError):
                    groups.setdefault((kind == "entries", path.name), []).append((path, path.stat()))
        for files in filter(None, groups.values()):
            paths, size_bytes = [path for path, _ in files], sum(status.st_size for _, status in files)
            yield _Item(paths[0] in unshared, files[0][1].st_mtime, size_bytes, paths)
        yield from self._idle_uploads()

    def _evict(self, item: _Item) -> bool:
        try:
            with _locked(item.paths[0], fcntl.LOCK_EX | fcntl.LOCK_NB):
                if item.paths[0].stat().st_mtime != item.used_at:  # It has been used or leased since the scan.
                    return False
                for path in item.paths:
                    path.unlink(missing_ok=True)
        except (BlockingIOError, FileNotFoundError):
            return False
        self.statistics.evictions += item.paths[0].parent.name == "blobs"
        return True

    def _path_of(self, name: str) -> Path:
        return self._path("blobs" if is_digest(name) else "entries", name)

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


def _is_idle(path: Path) -> bool:
    with suppress(BlockingIOError, FileNotFoundError), _locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB):
        return True
    return False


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
