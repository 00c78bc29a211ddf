"""Ranged reads of a blob that only the object store has, checked against its chunks' checksums as a disk's are."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from modelkiln_service.store.blobs import Blob, BlobDamaged, BlobMissing, BlobReader
from modelkiln_service.store.disk import DiskCache
from modelkiln_service.store.object_store import ObjectStore
from modelkiln_service.store.thread_pool import ThreadPool

Result = TypeVar("Result")


class RemoteBlobReader(BlobReader):
    """Call `read` on one of its `threads`. It turns to the disk as soon as the blob has been fetched."""

    def __init__(
        self,
        blob: Blob,
        remote: ObjectStore,
        disk: DiskCache,
        threads: ThreadPool,
        on_demand: Callable[[int], None],
        on_loss: Callable[[], None],
    ) -> None:
        super().__init__(blob, threads)
        self._remote = remote
        self._disk = disk
        self._on_demand = on_demand
        self._on_loss = on_loss
        self._loop = asyncio.get_running_loop()

    def will_read(self, size_bytes: int) -> None:
        self._on_demand(size_bytes)

    def read(self, start: int, stop: int) -> bytes:
        with suppress(BlobMissing), self._disk.open_blob(self.blob.digest) as fetched:
            return fetched.read(start, stop)
        try:
            return super().read(start, stop)
        except (BlobDamaged, BlobMissing):
            self._loop.call_soon_threadsafe(self._on_loss)
            raise

    def _read_unchecked(self, start: int, stop: int) -> bytes:
        return self._on_loop(self._remote.read_range(self.blob.digest, start, stop))

    def _drop(self) -> None:
        self._on_loop(self._remote.drop_damaged(self.blob.digest))

    def _on_loop(self, request: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(request, self._loop).result()
