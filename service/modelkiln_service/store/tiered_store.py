"""The two-tier store: the disk cache, with an optional object store behind it.

Replicas take no locks. Each publishes what it has built, the first entry published wins, and the others adopt it,
so all of them serve the same bytes even for a format that never builds the same twice. The object store is the
authority: a local entry is trusted for a minute after the two last agreed, and for as long as the store is down.
That one rule also publishes what was built during an outage, and restores what a lifecycle policy expired.
"""

from __future__ import annotations

import asyncio
import math
from contextlib import ExitStack, suppress

from cachetools import TTLCache

from modelkiln_service.store.blobs import Blob, BlobLost, BlobMissing, BlobReader, hash_file
from modelkiln_service.store.disk import DiskCache
from modelkiln_service.store.object_store import ObjectStore, Unreachable
from modelkiln_service.store.records import CacheEntry
from modelkiln_service.store.single_flight import Flight, SingleFlight

_TRUST_SECONDS = 60.0


class Store:
    def __init__(self, disk: DiskCache, remote: ObjectStore | None = None) -> None:
        self.disk = disk
        self.remote = remote
        self._transfers: SingleFlight[Flight[None]] = SingleFlight()
        self._reconciled: TTLCache[str, bool] = TTLCache(math.inf, _TRUST_SECONDS)
        """The keys and digests on which the two tiers lately agreed."""

    async def lookup(self, key: str) -> CacheEntry | None:
        """The entry for a key, if all of its blobs exist."""
        entry = self.disk.read_entry(key)
        if entry and not all(self.disk.touch_blob(blob.digest) for blob in entry.files.values()):
            entry = None
        if self.remote and not (entry and key in self._reconciled):
            try:
                entry = await self._reconcile(self.remote, key, entry)
            except Unreachable:
                pass
            except BlobLost:
                return None
        return entry

    async def publish(self, key: str, entry: CacheEntry) -> CacheEntry:
        """Records an entry whose blobs are on disk, and returns the one to serve: another replica may have won."""
        self.disk.write_entry(key, entry)
        self._reconciled.pop(key, None)
        await self.make_room()
        return await self.lookup(key) or entry

    async def _reconcile(self, remote: ObjectStore, key: str, ours: CacheEntry | None) -> CacheEntry | None:
        published = await remote.read_entry(key)
        theirs = published.entry if published else None
        if theirs and all([await remote.has_blob(blob.digest) for blob in theirs.files.values()]):
            if theirs != ours:
                with suppress(OSError):  # A full disk must not turn a hit into a failure.
                    self.disk.write_entry(key, theirs)
            self._reconciled[key] = True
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
        self._reconciled[key] = True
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
                        return hash_file(folder / "blob")

                    held.enter_context(self.disk.add_blob(folder / "blob", await asyncio.to_thread(write)))
                await self.make_room()
            await self.share(digest)

    async def share(self, digest: str) -> None:
        """Copies a blob that belongs to no entry from the disk to the object store, if that is up."""
        if not (remote := self.remote) or digest in self._reconciled:
            return
        with (
            suppress(Unreachable),
            self._transfers.join(f"upload {digest}", lambda: Flight(lambda _: self._upload(remote, digest))) as flight,
        ):
            await flight.result()
            self._reconciled[digest] = True

    async def _upload(self, remote: ObjectStore, digest: str) -> None:
        if not await remote.has_blob(digest):
            with self.disk.open_blob(digest) as reader:
                await remote.upload(reader)

    async def make_room(self, incoming_bytes: int = 0) -> None:
        if self.disk.lacks_room(incoming_bytes):
            await asyncio.to_thread(self.disk.make_room, incoming_bytes)
