"""The front process's cache of manifests, each ready to send.

Every rank of a job asks for the same one, and it grows with the model. So each is joined or parsed, and compressed,
once, and a call only hands its bytes to gRPC.
"""

from __future__ import annotations

import asyncio
from collections.abc import Hashable, Mapping
from functools import cached_property, partial

from cachetools import LRUCache
from zlib_ng import zlib_ng

from modelkiln.v1 import compiler_pb2 as pb
from modelkiln_service.server.errors import invalid
from modelkiln_service.server.jobs import manifests
from modelkiln_service.server.rpc.file_streaming import result_event
from modelkiln_service.store.records import CacheEntry
from modelkiln_service.store.single_flight import SharedCalls
from modelkiln_service.store.tiered_store import Store

_CACHED_BYTES = 64 << 20
_CACHED_BUILDS = 4096
_SMALL_BYTES = 128 << 10
_GZIP = 16 + zlib_ng.MAX_WBITS


class ServedManifest:
    def __init__(self, manifest: manifests.SerializedManifest) -> None:
        self.manifest = manifest
        self.size_bytes = len(manifest.json) + len(manifest.message)
        is_large = len(manifest.json) > _SMALL_BYTES
        self.gzipped = zlib_ng.compress(manifest.json, 3, _GZIP) if is_large else b""

    def event(self, result: pb.CompileResult) -> bytes:
        """The serialized CompileResponse that has this result, with the manifest in both its forms."""
        return self._hit_event if result == self._hit else self._event(result)

    @property
    def _hit(self) -> pb.CompileResult:
        return pb.CompileResult(manifest_digest=self.manifest.digest, cache_hit=True)

    @cached_property
    def _hit_event(self) -> bytes:
        return self._event(self._hit)

    def _event(self, result: pb.CompileResult) -> bytes:
        return result_event(self.manifest.message, self.manifest.json, result)


class ManifestCache:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._by_digest: LRUCache[str, ServedManifest] = LRUCache(
            _CACHED_BYTES, lambda served: min(2 * served.size_bytes, _CACHED_BYTES)
        )
        self._digests: LRUCache[Hashable, str] = LRUCache(_CACHED_BUILDS)
        self._flights: SharedCalls[ServedManifest] = SharedCalls()

    async def of_build(self, draft: manifests.ManifestDraft, entries: Mapping[str, CacheEntry]) -> ServedManifest:
        files = [(name, blob.digest) for entry in entries.values() for name, blob in entry.files.items()]
        key = draft.digest, frozenset(files), frozenset((name, entry.warnings) for name, entry in entries.items())
        if served := self._by_digest.get(self._digests.get(key, "")):
            return served

        def finish() -> ServedManifest:
            return ServedManifest(manifests.finish_manifest(draft, entries))

        is_small = len(draft.json) <= _SMALL_BYTES
        served = finish() if is_small else await self._flights.run(key, partial(asyncio.to_thread, finish))
        self._digests[key], self._by_digest[served.manifest.digest] = served.manifest.digest, served
        return served

    async def pinned(self, digest: str) -> ServedManifest:
        async def read() -> ServedManifest:
            text = await stored_manifest(self._store, digest)
            return await asyncio.to_thread(lambda: ServedManifest(manifests.serialize_stored(text, digest)))

        if not (served := self._by_digest.get(digest)):
            served = self._by_digest[digest] = await self._flights.run(digest, read)
        return served


async def stored_manifest(store: Store, digest: str) -> bytes:
    """The text of a manifest.json."""
    with await store.open_ranges(digest) as reader:
        size_bytes, opening = reader.blob.size_bytes, manifests.OPENING

        def read() -> bytes:
            if size_bytes < len(opening) or reader.read(0, len(opening)) != opening:
                raise invalid(f"{digest} is the digest of a file, and not of a manifest")
            return reader.read(0, size_bytes)

        return await reader.threads.run(read)
