"""The store as the server sees it: the disk, with an optional object store behind it.

Replicas take no locks. Each publishes what it has built, the first entry published wins, and the others adopt it,
so all of them serve the same bytes even for a format that never builds the same twice. The object store is the
authority: a local entry is trusted for a minute after the two last agreed, and for as long as the store is down.
That one rule also publishes what was built during an outage, and restores what a lifecycle policy expired.
"""

from __future__ import annotations

import asyncio
import time
from contextlib import ExitStack, suppress

from modelkiln_service.store.blobs import Blob, BlobLost, BlobMissing, BlobReader, summarise_file
from modelkiln_service.store.disk import Disk
from modelkiln_service.store.flights import Flight, Flights
from modelkiln_service.store.records import CacheEntry
from modelkiln_service.store.remote import Remote, Unreachable

_TRUST_SECONDS = 60.0


class Store:
    def __init__(self, disk: Disk, remote: Remote | None = None) -> None:
        self.disk = disk
        self.remote = remote
        self._transfers: Flights[Flight[None]] = Flights()
        self._agreed_at: dict[str, float] = {}

    async def lookup(self, key: str) -> CacheEntry | None:
        """The entry for a key, if all of its blobs exist."""
        entry = self.disk.read_entry(key)
        if entry and not all(self.disk.touch_blob(blob.digest) for blob in entry.files.values()):
            entry = None
        if self.remote and not (entry and self._is_agreed(key)):
            try:
                entry = await self._agree(self.remote, key, entry)
            except Unreachable:
                pass
            except BlobLost:
                return None
        return entry

    async def publish(self, key: str, entry: CacheEntry) -> CacheEntry:
        """Records an entry whose blobs are on disk, and returns the one to serve: another replica may have won."""
        self.disk.write_entry(key, entry)
        self._agreed_at.pop(key, None)
        await self.make_room()
        return await self.lookup(key) or entry

    async def _agree(self, remote: Remote, key: str, ours: CacheEntry | None) -> CacheEntry | None:
        published = await remote.read_entry(key)
        theirs = published.entry if published else None
        if theirs and all([await remote.has_blob(blob.digest) for blob in theirs.files.values()]):
            if theirs != ours:
                with suppress(OSError):  # A full disk must not turn a hit into a failure.
                    self.disk.write_entry(key, theirs)
            self._note_agreement(key)
            return theirs
        if ours is None:
            return None
        for blob in ours.files.values():
            await self._upload(remote, blob.digest)
        if not await remote.write_entry(key, ours, replacing=published):
            winner = await remote.read_entry(key)
            if not winner or not winner.entry:
                return ours
            self.disk.write_entry(key, ours := winner.entry)
        self._note_agreement(key)
        return ours

    async def open(self, digest: str) -> BlobReader:
        """Fetches the blob to disk first if only the object store has it."""
        try:
            return self.disk.open_blob(digest)
        except BlobMissing:
            if not (remote := self.remote):
                raise

        async def fetch(held: ExitStack) -> None:
            with self.disk.scratch() as folder:
                blob = await remote.download(digest, folder / "blob")
                held.enter_context(self.disk.add_blob(folder / "blob", blob))
            await self.make_room()

        with self._transfers.join(f"fetch {digest}", lambda: Flight(fetch)) as flight:
            await flight.result()
            return self.disk.open_blob(digest)

    async def has(self, digest: str) -> bool:
        return self.disk.touch_blob(digest) or bool(self.remote and await self.remote.has_blob(digest))

    async def add_bytes(self, data: bytes, digest: str) -> None:
        """Stores a blob that belongs to no entry, for every replica."""
        with ExitStack() as held:
            if not self.disk.touch_blob(digest):
                with self.disk.scratch() as folder:

                    def write() -> Blob:
                        (folder / "blob").write_bytes(data)
                        return summarise_file(folder / "blob")

                    held.enter_context(self.disk.add_blob(folder / "blob", await asyncio.to_thread(write)))
                await self.make_room()
            await self.share(digest)

    async def share(self, digest: str) -> None:
        """Copies a blob that belongs to no entry from the disk to the object store, if that is up."""
        if not (remote := self.remote) or self._is_agreed(digest):
            return
        with (
            suppress(Unreachable),
            self._transfers.join(f"upload {digest}", lambda: Flight(lambda _: self._upload(remote, digest))) as flight,
        ):
            await flight.result()
            self._note_agreement(digest)

    async def _upload(self, remote: Remote, digest: str) -> None:
        if not await remote.has_blob(digest):
            with self.disk.open_blob(digest) as reader:
                await remote.upload(reader)

    async def make_room(self, incoming_bytes: int = 0) -> None:
        if self.disk.lacks_room(incoming_bytes):
            await asyncio.to_thread(self.disk.make_room, incoming_bytes)

    def _is_agreed(self, name: str) -> bool:
        return name in self._agreed_at and time.monotonic() - self._agreed_at[name] < _TRUST_SECONDS

    def _note_agreement(self, name: str) -> None:
        self._agreed_at.pop(name, None)
        self._agreed_at[name] = time.monotonic()
        while not self._is_agreed(oldest := next(iter(self._agreed_at))):
            del self._agreed_at[oldest]
