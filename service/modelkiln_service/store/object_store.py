"""The object store that replicas share: `v1/blobs/<hex>` and `v1/entries/<key>` under the operator's URL.

Any failure of it is `Unreachable`, and opens a circuit breaker for a few seconds, so an outage costs one request a
timeout and the others nothing.
"""

from __future__ import annotations

import asyncio
import logging
import re
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln_service.store import records
from modelkiln_service.store.blobs import PIECE_BYTES, Blob, BlobLost, BlobMissing, BlobReader, BlobWriter
from modelkiln_service.store.records import CacheEntry
from modelkiln_service.store.single_flight import discard

log = logging.getLogger(__name__)

RETRY_SECONDS = 5.0
_SMALL_REQUEST_SECONDS = 5.0
_PART_BYTES = 8 * PIECE_BYTES
_PARTS_AT_ONCE = 4
_MOST_PARTS = 10_000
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
        from obstore import exceptions, store

        self.statistics = ObjectStoreStatistics()
        self._exceptions = exceptions
        self._retry_at = 0.0
        options: dict[str, Any] = {
            "client_options": {"connect_timeout": "3s", "timeout": "30s", "allow_http": True},
            "retry_config": {"max_retries": 2, "retry_timeout": timedelta(minutes=1)},
        }
        try:
            self._store = store.from_url(url, **({"mkdir": True} if url.startswith("file:") else options))
        except (ValueError, exceptions.BaseError) as error:
            raise ValueError(_first_line(error)) from None

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        if time.monotonic() < self._retry_at:
            raise Unreachable
        try:
            yield
        except (self._exceptions.BaseError, FileNotFoundError, TimeoutError) as error:
            if self.statistics.up:
                log.warning("the object store failed; going on from disk", extra={"error": _first_line(error)})
            self.statistics.up = False
            self.statistics.errors += 1
            self._retry_at = time.monotonic() + RETRY_SECONDS
            raise Unreachable from None
        if not self.statistics.up:
            log.info("the object store is back")
        self.statistics.up, self._retry_at = True, 0.0

    async def probe(self) -> None:
        """Keeps `statistics.up` true to life while no request needs the store. Only a write shows a missing bucket."""
        with suppress(Unreachable), self._attempt():
            async with asyncio.timeout(_SMALL_REQUEST_SECONDS):
                if self.statistics.up and await self._exists(_path("probe", "alive")):
                    return
                await self._store.put_async(_path("probe", "alive"), b"alive\n")

    async def has_blob(self, digest: str) -> bool:
        with self._attempt():
            async with asyncio.timeout(_SMALL_REQUEST_SECONDS):
                return await self._exists(_path("blobs", digest))

    async def _exists(self, path: str) -> bool:
        try:
            await self._store.head_async(path)
        except FileNotFoundError:
            return False
        return True

    async def upload(self, reader: BlobReader) -> None:
        size_bytes = reader.blob.size_bytes
        part_bytes = max(_PART_BYTES, size_bytes // _MOST_PARTS + 1)

        async def parts() -> AsyncIterator[bytes]:
            for start in range(0, size_bytes, part_bytes):
                yield await asyncio.to_thread(reader.read, start, min(start + part_bytes, size_bytes))

        path = _path("blobs", reader.blob.digest)
        with self._attempt():
            if size_bytes <= part_bytes:
                await self._store.put_async(path, b"".join([part async for part in parts()]), use_multipart=False)
            else:
                await self._store.put_async(path, parts(), chunk_size=part_bytes, max_concurrency=_PARTS_AT_ONCE)

    async def download(self, digest: str, path: Path) -> Blob:
        """A blob that does not match its digest is deleted, so that the next build replaces it."""
        with self._attempt():
            try:
                blob = await self._download(_path("blobs", digest), path)
            except FileNotFoundError:
                raise BlobMissing(f"neither this server nor the object store has a blob {digest}") from None
            if blob.digest != digest:
                self.statistics.damaged_blobs += 1
                with suppress(FileNotFoundError):
                    await self._store.delete_async(_path("blobs", digest))
                raise BlobMissing(f"the stored blob {digest} was damaged, and has been dropped")
            return blob

    async def _download(self, source: str, path: Path) -> Blob:
        """In several parts at once, since S3 gives one connection about 100 MB/s."""
        async with asyncio.timeout(_SMALL_REQUEST_SECONDS):
            size_bytes = (await self._store.head_async(source))["size"]
        starts = iter(range(0, size_bytes, _PART_BYTES))
        parts: deque[asyncio.Future[Any]] = deque()
        with BlobWriter(path, size_bytes) as writer:
            try:
                while writer.written_bytes < size_bytes:
                    for start in islice(starts, _PARTS_AT_ONCE - len(parts)):
                        end = min(start + _PART_BYTES, size_bytes)
                        parts.append(asyncio.ensure_future(self._store.get_range_async(source, start=start, end=end)))
                    await asyncio.to_thread(writer.write, await parts.popleft())
            finally:
                for part in parts:
                    discard(part)
            return await asyncio.to_thread(writer.finish)

    async def read_entry(self, key: str) -> PublishedEntry | None:
        with self._attempt():
            async with asyncio.timeout(_SMALL_REQUEST_SECONDS):
                try:
                    reply = await self._store.get_async(_path("entries", key))
                except FileNotFoundError:
                    return None
                version = {name: value for name, value in reply.meta.items() if value and name in ("e_tag", "version")}
                return PublishedEntry(records.read_entry(bytes(await reply.bytes_async())), version)

    async def write_entry(self, key: str, entry: CacheEntry, replacing: PublishedEntry | None) -> bool:
        """Writes only if the key still holds what was read from it, and tells whether it did."""
        path, data = _path("entries", key), records.write_entry(entry)
        with self._attempt():
            async with asyncio.timeout(_SMALL_REQUEST_SECONDS):
                try:
                    await self._store.put_async(path, data, mode=replacing.version if replacing else "create")
                except (self._exceptions.AlreadyExistsError, self._exceptions.PreconditionError):
                    return False
                except NotImplementedError:  # A shared folder cannot compare and swap.
                    await self._store.put_async(path, data)
                return True


def _path(kind: str, name: str) -> str:
    return f"{records.LAYOUT}/{kind}/{name.removeprefix('sha256:')}"


def _first_line(error: Exception) -> str:
    """Without any password or signature in a URL, and without the reply's body, which may quote a key."""
    return _URL_SECRETS.sub("", str(error).partition("\n")[0].partition("<")[0]) or type(error).__name__
