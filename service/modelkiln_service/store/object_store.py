"""The object store that replicas share, under the operator's URL.

    v1/blobs/<hex>      a file, named by its SHA-256
    v1/checksums/<hex>  the chunk checksums of a large one, so that ranges of it can be checked
    v1/entries/<key>    the files that a key was built into

obstore retries each request. One that still fails is `Unreachable`. If no other succeeded meanwhile, that opens a
circuit breaker for a few seconds, so an outage costs one request a timeout and the others nothing.
"""

from __future__ import annotations

import asyncio
import logging
import re
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln_service.store import records
from modelkiln_service.store.blobs import PIECE_BYTES, Blob, BlobLost, BlobMissing, BlobReader, BlobWriter
from modelkiln_service.store.object_store_client import connect
from modelkiln_service.store.records import CacheEntry
from modelkiln_service.store.single_flight import discard

log = logging.getLogger(__name__)

RETRY_SECONDS = 5.0
_SMALL_REQUEST_SECONDS = 5.0
_RANGE_SECONDS = 25.0
_UPLOAD_SECONDS, _MULTIPART_SECONDS = 30, 90
_COMPLETION_BYTES_PER_SECOND = 50e6
"""Completing a multipart upload is one request, and some stores copy the whole object during it."""
_PART_BYTES = 8 * PIECE_BYTES
_PARTS_AT_ONCE = 4
_MOST_PARTS = 10_000
_LARGE_TRANSFERS, _SMALL_TRANSFERS = 2, 8
_RIGHTS = "it needs to get, put, delete and list: without s3:ListBucket, S3 answers 403 for a key that is missing"
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?\S*")


class Unreachable(BlobLost):
    def __init__(self) -> None:
        super().__init__("the object store cannot be reached")


@dataclass(slots=True)
class ObjectStoreStatistics:
    up: bool = True
    errors: int = 0
    damaged_blobs: int = 0


class PublishedEntry(NamedTuple):
    entry: CacheEntry | None
    """None if it is damaged."""
    version: Any


class ObjectStore:
    def __init__(self, url: str) -> None:
        """Credentials, region and endpoint come from the provider's usual variables, such as AWS_ENDPOINT_URL."""
        from obstore import exceptions

        self.statistics = ObjectStoreStatistics()
        self._exceptions = exceptions
        self._retry_at = self._succeeded_at = 0.0
        self._is_proven = False
        self._uploader = cache(lambda seconds: connect(url, timeout=f"{seconds}s"))
        self._next_timeouts: dict[str, int] = {}
        """In seconds, for the blobs whose last upload failed: doubled if it ran out of time."""
        self._uploads, self._downloads = _transfer_slots(), _transfer_slots()
        try:
            self._store = connect(url, read_timeout="10s", timeout="5min")
        except (ValueError, exceptions.BaseError) as error:
            raise ValueError(_first_line(error)) from None

    @asynccontextmanager
    async def _attempt(self, seconds: float | None = _SMALL_REQUEST_SECONDS) -> AsyncIterator[None]:
        if (began := time.monotonic()) < self._retry_at:
            raise Unreachable
        try:
            async with asyncio.timeout(seconds):
                yield
        except (self._exceptions.BaseError, FileNotFoundError, PermissionError, TimeoutError) as error:
            self.statistics.errors += 1
            refusals = (self._exceptions.PermissionDeniedError, self._exceptions.UnauthenticatedError, PermissionError)
            if isinstance(error, refusals):  # At once, and perhaps of this request only.
                self._note_down(error, _RIGHTS)
            elif self._succeeded_at < began:
                self._retry_at = time.monotonic() + RETRY_SECONDS
                self._note_down(error)
            else:
                log.warning("a request to the object store failed", extra={"error": _first_line(error)})
            raise Unreachable from None
        self._succeeded_at = time.monotonic()

    def _note_down(self, error: Exception, hint: str | None = None) -> None:
        if self.statistics.up:
            log.warning(
                "the object store failed; going on from disk", extra={"error": _first_line(error), "hint": hint}
            )
        self.statistics.up = self._is_proven = False

    async def probe(self) -> None:
        """Only this declares the store up: it must take a write, and say that a missing key is missing."""
        with suppress(Unreachable):
            async with self._attempt():
                if not self._is_proven:
                    await self._store.put_async(_path("probe", "alive"), b"alive\n")
                await self._size_bytes(_path("probe", "absent"))
            if not self.statistics.up:
                log.info("the object store is back")
            self.statistics.up = self._is_proven = True

    async def blob_size_bytes(self, digest: str) -> int | None:
        """None if there is no such blob."""
        async with self._attempt():
            return await self._size_bytes(_path("blobs", digest))

    async def has_blob(self, digest: str) -> bool:
        return await self.blob_size_bytes(digest) is not None

    async def _size_bytes(self, path: str) -> int | None:
        try:
            return int((await self._store.head_async(path))["size"])
        except FileNotFoundError:
            return None

    async def upload(self, reader: BlobReader) -> None:
        digest, size_bytes = reader.blob.digest, reader.blob.size_bytes
        part_bytes = max(_PART_BYTES, size_bytes // _MOST_PARTS + 1)

        async def parts() -> AsyncIterator[bytes]:
            for start in range(0, size_bytes, part_bytes):
                yield await asyncio.to_thread(reader.read, start, min(start + part_bytes, size_bytes))

        seconds = self._next_timeouts.pop(digest, None) or _upload_seconds(size_bytes)
        store, path, is_large = self._uploader(seconds), _path("blobs", digest), size_bytes > _PART_BYTES
        async with self._uploads[is_large], self._attempt(None):
            began = time.monotonic()
            try:
                if is_large:
                    await self._store.put_async(_path("checksums", digest), records.write_blob_record(reader.blob))
                    await store.put_async(path, parts(), chunk_size=part_bytes, max_concurrency=_PARTS_AT_ONCE)
                else:
                    await store.put_async(path, b"".join([part async for part in parts()]), use_multipart=False)
            except self._exceptions.BaseError:
                self._next_timeouts[digest] = seconds * 2 if time.monotonic() - began >= seconds else seconds
                raise

    async def read_checksums(self, digest: str) -> Blob | None:
        """None for a small blob, one that release 0.1 published, and one that is not the size that they say."""
        async with self._attempt():
            try:
                reply = await self._store.get_async(_path("checksums", digest))
            except FileNotFoundError:
                return None
            blob = records.read_blob_record(bytes(await reply.bytes_async()))
        return blob if blob and (blob.digest, blob.size_bytes) == (digest, await self.blob_size_bytes(digest)) else None

    async def read_range(self, digest: str, start: int, stop: int) -> bytes:
        async with self._attempt(_RANGE_SECONDS):
            return bytes(await self._range(digest, start, stop))

    async def _range(self, digest: str, start: int, stop: int) -> Any:
        try:
            return await self._store.get_range_async(_path("blobs", digest), start=start, end=stop)
        except FileNotFoundError:
            raise missing_everywhere(digest) from None

    async def download(self, digest: str, size_bytes: int, path: Path) -> Blob:
        """Downloads several parts at once, since S3 gives one connection about 100 MB/s."""
        starts = iter(range(0, size_bytes, _PART_BYTES))
        parts: deque[asyncio.Future[Any]] = deque()
        async with self._downloads[size_bytes > _PART_BYTES], self._attempt(None):
            with BlobWriter(path, size_bytes) as writer:
                try:
                    while writer.written_bytes < size_bytes:
                        for start in islice(starts, _PARTS_AT_ONCE - len(parts)):
                            stop = min(start + _PART_BYTES, size_bytes)
                            parts.append(asyncio.ensure_future(self._range(digest, start, stop)))
                        await asyncio.to_thread(writer.write, await parts.popleft())
                finally:
                    for part in parts:
                        discard(part)
                blob = await asyncio.to_thread(writer.finish)
        if blob.digest != digest:
            await self.drop_damaged(digest)
            raise BlobMissing(f"the stored blob {digest} was damaged, and has been dropped")
        return blob

    async def drop_damaged(self, digest: str) -> None:
        """Deletes a damaged blob, so that the next build replaces it."""
        self.statistics.damaged_blobs += 1
        async with self._attempt():
            for kind in ("blobs", "checksums"):
                with suppress(FileNotFoundError):
                    await self._store.delete_async(_path(kind, digest))

    async def read_entry(self, key: str) -> PublishedEntry | None:
        async with self._attempt():
            try:
                reply = await self._store.get_async(_path("entries", key))
            except FileNotFoundError:
                return None
            version = {name: value for name, value in reply.meta.items() if value and name in ("e_tag", "version")}
            return PublishedEntry(records.read_entry(bytes(await reply.bytes_async())), version)

    async def write_entry(self, key: str, entry: CacheEntry, replacing: PublishedEntry | None) -> bool:
        """Writes only if the key still holds what was read from it, and tells whether it did."""
        path, data = _path("entries", key), records.write_entry(entry)
        async with self._attempt():
            try:
                await self._store.put_async(path, data, mode=replacing.version if replacing else "create")
            except (self._exceptions.AlreadyExistsError, self._exceptions.PreconditionError):
                return False
            except NotImplementedError:  # A shared folder cannot compare and swap.
                await self._store.put_async(path, data)
            return True


def missing_everywhere(digest: str) -> BlobMissing:
    return BlobMissing(f"neither this server nor the object store has a blob {digest}")


def _transfer_slots() -> dict[bool, asyncio.Semaphore]:
    """By whether the blob has several parts, so that a manifest never waits behind weights. Parts take memory."""
    return {True: asyncio.Semaphore(_LARGE_TRANSFERS), False: asyncio.Semaphore(_SMALL_TRANSFERS)}


def _upload_seconds(size_bytes: int) -> int:
    """The timeout of each request of an upload. It goes by doublings, since each value needs a client of its own."""
    if size_bytes <= _PART_BYTES:
        return _UPLOAD_SECONDS
    return _MULTIPART_SECONDS << int(size_bytes / _COMPLETION_BYTES_PER_SECOND / _MULTIPART_SECONDS).bit_length()


def _path(kind: str, name: str) -> str:
    return f"{records.LAYOUT}/{kind}/{name.removeprefix('sha256:')}"


def _first_line(error: Exception) -> str:
    """Without any password or signature in a URL, and without the reply's body, which may quote a key."""
    return _URL_SECRETS.sub("", str(error).partition("\n")[0].partition("<")[0]) or type(error).__name__
