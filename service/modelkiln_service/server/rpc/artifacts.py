"""The ReadArtifact, WriteArtifact and QueryUpload RPCs: download and upload of blobs, by digest."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from grpc import StatusCode

from modelkiln.v1 import compiler_pb2 as pb
from modelkiln_service.diagnostics import DiagnosticError
from modelkiln_service.server.config.settings import Settings
from modelkiln_service.server.errors import StatusError, checked_digest, exhausted, invalid
from modelkiln_service.server.rpc.context import RpcContext
from modelkiln_service.server.rpc.file_streaming import artifact_piece, send_spans
from modelkiln_service.server.telemetry import metrics
from modelkiln_service.store.blobs import REQUEST_COST_BYTES, Blob, FileBlobReader, hash_file
from modelkiln_service.store.disk_space import Reservation
from modelkiln_service.store.partial_upload import PartialUpload
from modelkiln_service.store.tiered_store import Store

_MOST_RANGES = 100_000
_FEW_RANGES = 64


class ArtifactHandler:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings

    async def read(self, data: bytes, context: RpcContext) -> None:
        request = pb.ReadArtifactRequest.FromString(data)
        if len(request.ranges) > _MOST_RANGES:
            raise invalid(f"the request has {len(request.ranges):,} ranges, and one call takes {_MOST_RANGES:,}")
        with await self._store.open_ranges(checked_digest(request.digest)) as reader:

            def spans() -> Iterator[tuple[int, int]]:
                return (_span(each, reader.blob.size_bytes) for each in request.ranges or [pb.ByteRange()])

            def checked_cost() -> int:
                return sum(stop - start + REQUEST_COST_BYTES for start, stop in spans())

            def message_for(start: int, stop: int) -> bytes:
                return artifact_piece(start, reader.read(start, stop))

            is_quick = len(request.ranges) <= _FEW_RANGES
            cost_bytes = checked_cost() if is_quick else await self._store.disk.threads.run(checked_cost, context.peer)
            reader.will_read(cost_bytes)
            await send_spans(context, spans(), message_for, "ReadArtifact", reader.threads, cost_bytes)

    async def query_upload(self, data: bytes) -> bytes:
        digest = checked_digest(pb.QueryUploadRequest.FromString(data).digest)
        received_bytes = await self._store.size_bytes(digest) or self._store.disk.partial_bytes(digest)
        return pb.QueryUploadResponse(received_bytes=received_bytes).SerializeToString()

    async def write(self, messages: AsyncIterator[bytes], context: RpcContext) -> bytes:
        store, first = self._store, pb.WriteArtifactRequest.FromString(await context.read(messages) or b"")
        if first.offset_bytes and not (first.digest and first.offset_bytes <= first.size_bytes):
            raise invalid("offset_bytes needs a digest, and a size_bytes that is no smaller")
        if first.digest and store.disk.touch_blob(checked_digest(first.digest)):
            reader = store.disk.open_blob(first.digest)
        elif 0 < first.offset_bytes == first.size_bytes == await store.size_bytes(first.digest):
            return pb.WriteArtifactResponse(digest=first.digest, size_bytes=first.size_bytes).SerializeToString()
        else:
            reader = await self._add(first, _contents(first, messages, context))
        with reader:
            is_shared = await store.hand_out([reader.blob.digest], [], self._settings.lease_seconds)
        reply = pb.WriteArtifactResponse(digest=reader.blob.digest, size_bytes=reader.blob.size_bytes)
        reply.unshared = not is_shared
        return reply.SerializeToString()

    async def _add(self, first: pb.WriteArtifactRequest, contents: AsyncIterator[bytes]) -> FileBlobReader:
        disk = self._store.disk
        with disk.space.reservation() as room, disk.upload(first.digest if first.size_bytes else None) as upload:
            if first.offset_bytes > upload.earlier_bytes:
                problem = f"this server has {upload.earlier_bytes:,} bytes of the upload"
                raise StatusError(StatusCode.OUT_OF_RANGE, f"{problem}, and cannot resume at {first.offset_bytes:,}")
            await self._reserve(room, first.size_bytes)
            await asyncio.to_thread(upload.start_at, first.offset_bytes)
            await self._receive(contents, upload, room, first.size_bytes or None)
            # A broken connection can look like the end of the stream, so what is short is kept.
            if (size_bytes := upload.size_bytes) < first.size_bytes:
                raise invalid(f"the upload ended after {size_bytes:,} of its {first.size_bytes:,} bytes")
            try:
                blob = await asyncio.to_thread(_check_and_hash, upload.path, first)
            except StatusError:
                upload.forget()
                raise
            upload.forget()
            return self._store.add_blob(upload.path, blob)

    async def _receive(
        self, contents: AsyncIterator[bytes], upload: PartialUpload, room: Reservation, announced_bytes: int | None
    ) -> None:
        """Takes room for the whole file as soon as its size is known, so one that cannot be kept evicts nothing."""
        from modelkiln_service.weights.header import announced_size

        async for data in contents:
            await self._reserve(room, upload.size_bytes + len(data))
            await asyncio.to_thread(upload.append, data)
            metrics.RECEIVED_BYTES.inc(len(data))
            if announced_bytes is None:
                announced_bytes = await asyncio.to_thread(announced_size, upload.path)
                await self._reserve(room, announced_bytes or 0)

    async def _reserve(self, room: Reservation, size_bytes: int) -> None:
        for setting, allowed_bytes in self._settings.file_limits.items():
            if size_bytes > allowed_bytes:
                raise exhausted(f"the upload has more than {allowed_bytes:,} bytes, which is {setting}")
        if size_bytes > room.size_bytes:
            await self._store.reserve(room, size_bytes)


async def _contents(
    first: pb.WriteArtifactRequest, messages: AsyncIterator[bytes], context: RpcContext
) -> AsyncIterator[bytes]:
    yield first.data
    while (message := await context.read(messages)) is not None:
        yield pb.WriteArtifactRequest.FromString(message).data


def _span(wanted: pb.ByteRange, size_bytes: int) -> tuple[int, int]:
    start = wanted.offset_bytes
    stop = start + wanted.size_bytes if wanted.size_bytes else max(start, size_bytes)
    if stop > size_bytes:
        raise StatusError(
            StatusCode.OUT_OF_RANGE, f"bytes {start:,} to {stop:,} pass the end of the blob, at {size_bytes:,}"
        )
    return start, stop


def _check_and_hash(path: Path, announced: pb.WriteArtifactRequest) -> Blob:
    from modelkiln_service.weights.header import read_header

    try:
        read_header(path)
    except DiagnosticError as error:
        raise invalid(f"{error}; {error.diagnostics[0].hint}".removesuffix("; ")) from None
    blob = hash_file(path)
    if announced.digest not in ("", blob.digest):
        raise invalid(f"the upload has the digest {blob.digest}, and {announced.digest} was announced")
    if announced.size_bytes not in (0, blob.size_bytes):
        raise invalid(f"the upload has {blob.size_bytes:,} bytes, and {announced.size_bytes:,} were announced")
    return blob
