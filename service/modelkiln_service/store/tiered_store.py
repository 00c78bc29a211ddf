"""The two-tier store: the disk cache, with an optional object store behind it.

Replicas take no locks. Each publishes what it has built, the first entry published wins, and the others adopt it,
so all of them serve the same bytes even for a format that never builds the same twice. The object store is the
authority: a local entry is trusted for a minute after the two last agreed, and for as long as the store is down.
That one rule also restores what a lifecycle policy expired.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Collection
from contextlib import ExitStack, suppress
from contextvars import Context
from functools import partial
from pathlib import Path
from typing import Any

from cachetools import TTLCache

from modelkiln_service.store.blobs import Blob, BlobLost, BlobMissing, BlobReader, FileBlobReader, hash_file, is_digest
from modelkiln_service.store.disk import DiskCache
from modelkiln_service.store.disk_space import CacheFull, Reservation
from modelkiln_service.store.object_store import ObjectStore, PublishedEntry, Unreachable, missing_everywhere
from modelkiln_service.store.publisher import Publisher
from modelkiln_service.store.records import CacheEntry
from modelkiln_service.store.remote_reader import RemoteBlobReader
from modelkiln_service.store.single_flight import Flight, SharedCalls, SingleFlight
from modelkiln_service.store.thread_pool import ThreadPool

_TRUST_SECONDS = 60.0
_RANGE_THREADS = 32
_REMOTE_BLOBS = 64
_DEMAND_SECONDS = 600.0


class Store:
    def __init__(self, disk: DiskCache, remote: ObjectStore | None = None) -> None:
        self.disk = disk
        self.remote = remote
        self.publisher = Publisher(disk, self._publish)
        self._calls: SharedCalls[Any] = SharedCalls()
        self._fetches: SingleFlight[Flight[None]] = SingleFlight()
        self._prefetches: dict[str, asyncio.Task[None]] = {}
        self._range_threads = ThreadPool(_RANGE_THREADS, "ranges")
        self._reconciled: TTLCache[str, bool] = TTLCache(math.inf, _TRUST_SECONDS)
        """The keys and digests that the object store lately had."""
        self._remote_blobs: TTLCache[str, Blob] = TTLCache(_REMOTE_BLOBS, _TRUST_SECONDS)
        self._demand_bytes: TTLCache[str, int] = TTLCache(math.inf, _DEMAND_SECONDS)

    def resume_publishing(self) -> None:
        """Takes up what an earlier server left unshared in this folder."""
        for name in self.disk.layout.unshared() if self.remote else ():
            self.publisher.start(name)

    async def lookup(self, key: str) -> CacheEntry | None:
        """The entry for a key, if all of its blobs exist."""
        entry = self.disk.read_entry(key)
        is_here = entry and all(map(self.disk.touch_blob, entry.digests))
        if not self.remote:
            return entry if is_here else None
        if not is_here:
            with suppress(Unreachable):
                return await self._adopt(self.remote, key, await self.remote.read_entry(key))
            return None
        if key in self._reconciled:
            return entry
        self.publisher.start(key)
        await self.publisher.wait([key])
        # Another replica's entry may have won, or a blob may have proved damaged.
        entry = self.disk.read_entry(key)
        return entry if entry and (key in self._reconciled or all(map(self.disk.touch_blob, entry.digests))) else None

    async def publish(self, key: str, entry: CacheEntry) -> CacheEntry:
        """Records an entry whose blobs are on disk, and returns the one to serve: another replica may have won."""
        self.disk.write_entry(key, entry)
        self._reconciled.pop(key, None)
        await self.make_room()
        return await self.lookup(key) or entry

    async def hand_out(self, digests: Collection[str], keys: Collection[str], lease_seconds: float) -> bool:
        """Sees to it that callers will find these blobs, and the entries that lead to them, here and on any replica.

        Returns False if they are not yet known to be in the object store. Publishing then goes on in the background.
        """
        at_risk = list(digests)
        if self.remote:
            at_risk = [each for each in digests if each not in self._reconciled and self.disk.touch_blob(each)]
            for digest in at_risk:
                self.publisher.start(digest)
            await self.publisher.wait([*keys, *at_risk] if at_risk else [])
            # What the object store has can be fetched again, and needs no lease.
            at_risk = [each for each in at_risk if each not in self._reconciled]
        for name in (*at_risk, *keys) if at_risk else ():
            self.disk.lease(name, lease_seconds)
        return not (self.remote and at_risk)

    async def has(self, digest: str) -> bool:
        if self.disk.touch_blob(digest) or digest in self._reconciled:
            return True
        if found := bool(self.remote and await self._calls.run(("has", digest), partial(self.remote.has_blob, digest))):
            self._reconciled[digest] = True
        return found

    async def size_bytes(self, digest: str) -> int:
        """The size of a blob that is here or is known to be in the object store, and otherwise zero."""
        if not (size_bytes := self.disk.size_bytes(digest)) and self.remote:
            with suppress(Unreachable):
                return await self.remote.blob_size_bytes(digest) or 0
        return size_bytes

    async def open(self, digest: str) -> FileBlobReader:
        """Fetches the blob to disk first if only the object store has it."""
        try:
            return self.disk.open_blob(digest)
        except BlobMissing:
            if not self.remote:
                raise
        with self._fetches.join(digest, partial(Flight, partial(self._fetch, self.remote, digest))) as flight:
            await flight.result()
            return self.disk.open_blob(digest)

    async def open_ranges(self, digest: str) -> BlobReader:
        """Like `open`, but a large blob is read where it is, until so much of it is wanted that fetching pays."""
        if not (remote := self.remote) or self.disk.touch_blob(digest):
            return await self.open(digest)
        find = partial(self._calls.run, ("checksums", digest), partial(remote.read_checksums, digest))
        if (blob := self._remote_blobs.get(digest)) is None:
            if (blob := await find()) is None:
                return await self.open(digest)
            self._remote_blobs[digest] = blob
        on_demand, on_loss = partial(self._note_demand, blob), partial(self._forget, digest)
        return RemoteBlobReader(blob, remote, self.disk, self._range_threads, on_demand, on_loss)

    def add_blob(self, path: Path, blob: Blob) -> FileBlobReader:
        """Whoever made it again may have found it lost, so the object store will be asked afresh."""
        self._reconciled.pop(blob.digest, None)
        return self.disk.add_blob(path, blob)

    async def add_bytes(self, data: bytes, digest: str) -> None:
        """Stores a small blob that belongs to no entry. It is never refused, since cache hits need it."""

        async def add() -> None:
            with self.disk.scratch() as folder:

                def write() -> Blob:
                    (folder / "blob").write_bytes(data)
                    return hash_file(folder / "blob")

                with self.add_blob(folder / "blob", await asyncio.to_thread(write)):
                    await self.make_room()

        if not self.disk.touch_blob(digest):
            await self._calls.run(("add", digest), add)

    async def reserve(self, reservation: Reservation, size_bytes: int) -> None:
        await asyncio.to_thread(self.disk.space.reserve, reservation, size_bytes)

    async def make_room(self) -> None:
        if self.disk.space.lacks_room() or self.disk.space.expired_uploads():
            await self._calls.run("make room", partial(asyncio.to_thread, self.disk.space.make_room))

    async def _publish(self, name: str) -> None:
        assert self.remote
        await (self._upload if is_digest(name) else self._publish_entry)(self.remote, name)

    async def _publish_entry(self, remote: ObjectStore, key: str) -> None:
        published = await remote.read_entry(key)
        if await self._adopt(remote, key, published) or not (ours := self.disk.read_entry(key)):
            return
        for digest in ours.digests:
            await self._upload(remote, digest)
        if await remote.write_entry(key, ours, replacing=published):
            self._reconciled[key] = True
        else:
            await self._adopt(remote, key, await remote.read_entry(key))

    async def _adopt(self, remote: ObjectStore, key: str, published: PublishedEntry | None) -> CacheEntry | None:
        """Takes a published entry as ours, unless it is damaged or has lost a blob."""
        theirs = published.entry if published else None
        if not theirs or not all([await remote.has_blob(digest) for digest in theirs.digests]):
            return None
        if theirs != self.disk.read_entry(key):
            with suppress(OSError):  # A full disk must not turn a hit into a failure.
                self.disk.write_entry(key, theirs)
        self._reconciled.update(dict.fromkeys([key, *theirs.digests], True))
        return theirs

    async def _upload(self, remote: ObjectStore, digest: str) -> None:
        async def upload() -> None:
            if not await remote.has_blob(digest):
                self._reconciled.pop(digest, None)
                with self.disk.open_blob(digest) as reader:
                    await remote.upload(reader)
            self._reconciled[digest] = True

        await self._calls.run(("upload", digest), upload)

    async def _fetch(self, remote: ObjectStore, digest: str, held: ExitStack) -> None:
        try:
            if (size_bytes := await remote.blob_size_bytes(digest)) is None:
                raise missing_everywhere(digest)
            with self.disk.space.reservation() as room, self.disk.scratch() as folder:
                await self.reserve(room, size_bytes)
                blob = await remote.download(digest, size_bytes, folder / "blob")
                held.enter_context(self.disk.add_blob(folder / "blob", blob))
        except BlobMissing:
            self._forget(digest)
            raise
        self._reconciled[digest] = True

    def _forget(self, digest: str) -> None:
        self._reconciled.pop(digest, None)
        self._remote_blobs.pop(digest, None)

    def _note_demand(self, blob: Blob, size_bytes: int) -> None:
        async def prefetch() -> None:
            try:
                with suppress(BlobLost, CacheFull, OSError), await self.open(blob.digest):
                    pass
            finally:
                del self._prefetches[blob.digest]

        self._demand_bytes[blob.digest] = self._demand_bytes.get(blob.digest, 0) + size_bytes
        if 2 * self._demand_bytes[blob.digest] >= blob.size_bytes and blob.digest not in self._prefetches:
            del self._demand_bytes[blob.digest]
            self._prefetches[blob.digest] = asyncio.create_task(prefetch(), context=Context())
