"""The ReadArtifact and WriteArtifact RPCs: download and upload of blobs, by digest."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path

from grpc import StatusCode

from modelkiln.v1 import compiler_pb2 as pb
from modelkiln_service.diagnostics import DiagnosticError
from modelkiln_service.limits import Limits
from modelkiln_service.server.errors import StatusError, checked_digest, exhausted, invalid
from modelkiln_service.server.rpc.file_streaming import artifact_piece, send_pieces
from modelkiln_service.server.rpc.middleware import RpcContext
from modelkiln_service.server.telemetry import metrics
from modelkiln_service.store.blobs import Blob, hash_file, pieces
from modelkiln_service.store.tiered_store import Store

_MOST_RANGES = 100_000


class ArtifactHandler:
    def __init__(self, store: Store, limits: Limits) -> None:
        self._store = store
        self._limits = limits

    async def read(self, data: bytes, context: RpcContext) -> None:
        request = pb.ReadArtifactRequest.FromString(data)
        if len(request.ranges) > _MOST_RANGES:
            raise invalid(f"the request has {len(request.ranges):,} ranges, and one call takes {_MOST_RANGES:,}")
        with await self._store.open(checked_digest(request.digest)) as reader:
            spans = [_span(each, reader.blob.size_bytes) for each in request.ranges or [pb.ByteRange()]]

            def message_for(start: int, stop: int) -> bytes:
                return artifact_piece(start, reader.read(start, stop))

            wanted = (piece for span in spans for piece in pieces(*span))
            await send_pieces(context, wanted, message_for, "ReadArtifact")

    async def write(self, messages: AsyncIterator[bytes], context: RpcContext) -> bytes:
        first = pb.WriteArtifactRequest.FromString(await anext(messages, b""))
        if first.digest and self._store.disk.touch_blob(checked_digest(first.digest)):
            reader = self._store.disk.open_blob(first.digest)
        else:
            with self._store.disk.scratch() as folder:
                await self._receive(first, messages, path := folder / "upload")
                blob = await asyncio.to_thread(_check_and_hash, path)
                if first.digest not in ("", blob.digest):
                    raise invalid(f"the upload has the digest {blob.digest}, and {first.digest} was announced")
                reader = self._store.disk.add_blob(path, blob)
        with reader:
            await self._store.make_room()
            await self._store.share(reader.blob.digest)
        return pb.WriteArtifactResponse(
            digest=reader.blob.digest, size_bytes=reader.blob.size_bytes
        ).SerializeToString()

    async def _receive(self, first: pb.WriteArtifactRequest, messages: AsyncIterator[bytes], path: Path) -> None:
        with path.open("wb") as file:

            async def append(data: bytes) -> None:
                if file.tell() + len(data) > (allowed := self._limits.max_artifact_bytes):
                    raise exhausted(f"the upload has more than {allowed:,} bytes, which is max_artifact_bytes")
                await asyncio.to_thread(file.write, data)
                metrics.RECEIVED_BYTES.inc(len(data))

            await append(first.data)
            async for message in messages:
                await append(pb.WriteArtifactRequest.FromString(message).data)


async def stored_manifest(store: Store, digest: str) -> bytes:
    """The text of a manifest.json."""
    from modelkiln_service.server.jobs.manifests import OPENING

    with await store.open(digest) as reader:
        size_bytes = reader.blob.size_bytes
        if size_bytes < len(OPENING) or reader.read(0, len(OPENING)) != OPENING:
            raise invalid(f"{digest} is the digest of a file, and not of a manifest")
        return await asyncio.to_thread(reader.read, 0, size_bytes)


def _span(wanted: pb.ByteRange, size_bytes: int) -> tuple[int, int]:
    start = wanted.offset_bytes
    stop = start + wanted.size_bytes if wanted.size_bytes else max(start, size_bytes)
    if stop > size_bytes:
        raise StatusError(
            StatusCode.OUT_OF_RANGE, f"bytes {start:,} to {stop:,} pass the end of the blob, at {size_bytes:,}"
        )
    return start, stop


def _check_and_hash(path: Path) -> Blob:
    from modelkiln_service.weights.header import read_header

    try:
        read_header(path)
    except DiagnosticError as error:
        raise invalid(f"{error}; {error.diagnostics[0].hint}".removesuffix("; ")) from None
    return hash_file(path)
