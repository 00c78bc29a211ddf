"""The disk cache's capacity: reservations for files on their way in, and LRU eviction to make room."""

from __future__ import annotations

import fcntl
import os
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from modelkiln_service.locks import is_unused, locked
from modelkiln_service.store.disk_layout import DiskLayout

_FILL_AFTER_EVICTION = 0.9
"""Eviction scans the whole cache, so it leaves room for more than the next file."""
_FULL_DISK_SECONDS = 5
_ORPHAN_SECONDS = 60
_PARTIAL_UPLOAD_SECONDS = 24 * 3600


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


class DiskSpace:
    def __init__(self, layout: DiskLayout, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.used_bytes = 0
        """As of the last scan, plus what this server has added since."""
        self.evictions = 0
        self._layout = layout
        self._scanned = False
        self._evicting = threading.Lock()
        self._reservations: set[Reservation] = set()

    def mark_stale(self) -> None:
        """Has the files counted again before room is next given."""
        self._scanned = False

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
        wanted_bytes = self.used_bytes + self.reserved_bytes + incoming_bytes
        return not self._scanned or wanted_bytes > self._room_bytes()

    def make_room(self) -> None:
        """Counts the cache afresh, and evicts what it can of any excess."""
        with self._evicting:
            self._evict_for(0, must_fit=False)

    def expired_uploads(self) -> list[_Item]:
        return [item for item in self._idle_uploads() if item.used_at + _PARTIAL_UPLOAD_SECONDS < time.time()]

    def _evict_for(self, incoming_bytes: int, *, must_fit: bool) -> None:
        """Evicts what was used longest ago, and is neither leased nor being read."""
        for expired in self.expired_uploads():
            self._evict(expired)
        counted_before = self.used_bytes
        items, now = sorted(self._scan()), time.time()
        self.used_bytes += sum(item.size_bytes for item in items) - counted_before
        self._scanned, room_bytes = True, self._room_bytes()
        excess_bytes = self.used_bytes + self.reserved_bytes + incoming_bytes - room_bytes
        if excess_bytes <= 0:
            return
        victims, spare_bytes = [], room_bytes * (1 - _FILL_AFTER_EVICTION)
        for item in items:
            if excess_bytes <= (0 if item.is_unshared else -spare_bytes):
                break
            # Checksums are written just before their blob, and a scan can fall between the two.
            grace_seconds = _ORPHAN_SECONDS if item.paths[0].parent.name == "checksums" else 0
            if item.used_at + grace_seconds <= now and is_unused(item.paths[0]):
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
                self.used_bytes -= item.size_bytes

    def _room_bytes(self) -> int:
        """The cap, or less on a disk that would fill first."""
        try:
            on_disk_bytes = self.used_bytes + shutil.disk_usage(self._layout.root).free
        except FileNotFoundError:
            return self.capacity_bytes
        return min(self.capacity_bytes, on_disk_bytes)

    def _scan(self) -> Iterator[_Item]:
        unshared = set(map(self._layout.path_of, self._layout.unshared()))
        groups: dict[tuple[bool, str], list[tuple[Path, os.stat_result]]] = {}
        for kind in ("blobs", "checksums", "entries"):
            for path in (self._layout.root / kind).glob("*"):
                with suppress(FileNotFoundError):
                    groups.setdefault((kind == "entries", path.name), []).append((path, path.stat()))
        for files in filter(None, groups.values()):
            paths, size_bytes = [path for path, _ in files], sum(status.st_size for _, status in files)
            yield _Item(paths[0] in unshared, files[0][1].st_mtime, size_bytes, paths)
        yield from self._idle_uploads()

    def _idle_uploads(self) -> Iterator[_Item]:
        for path in filter(is_unused, (self._layout.root / "partial").glob("*")):
            with suppress(FileNotFoundError):
                status = path.stat()
                yield _Item(False, status.st_mtime, status.st_size, [path])

    def _evict(self, item: _Item) -> bool:
        try:
            with locked(item.paths[0], fcntl.LOCK_EX | fcntl.LOCK_NB):
                if item.paths[0].stat().st_mtime != item.used_at:  # It has been used or leased since the scan.
                    return False
                for path in item.paths:
                    path.unlink(missing_ok=True)
        except (BlockingIOError, FileNotFoundError):
            return False
        self.evictions += item.paths[0].parent.name == "blobs"
        return True
