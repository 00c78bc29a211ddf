"""Streaming of files and tensors: reads or makes each piece on a thread while the one before is on the wire."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from zlib_ng.zlib_ng import crc32

from modelkiln.v1 import compiler_pb2 as pb
from modelkiln_service.server.rpc.context import RpcContext
from modelkiln_service.server.rpc.send_budget import SMALLEST_PIECE_BYTES
from modelkiln_service.server.telemetry import metrics
from modelkiln_service.store.single_flight import discard
from modelkiln_service.store.thread_pool import ThreadPool

_BRIEF_SECONDS = 1.0


def chunk_event(name: str, offset_bytes: int, data: bytes) -> bytes:
    """A serialized CompileResponse. Given `data`, protobuf would copy it three times, where once will do."""
    chunk = pb.FileChunk(name=name, offset_bytes=offset_bytes).SerializeToString()
    chunk += _field_head(pb.FileChunk.DATA_FIELD_NUMBER, len(data))
    return _field_head(pb.CompileResponse.CHUNK_FIELD_NUMBER, len(chunk) + len(data)) + chunk + data


def artifact_piece(offset_bytes: int, data: bytes) -> bytes:
    """A serialized ReadArtifactResponse, made in the same way."""
    head = pb.ReadArtifactResponse(offset_bytes=offset_bytes).SerializeToString()
    return head + _field_head(pb.ReadArtifactResponse.DATA_FIELD_NUMBER, len(data)) + data


def tensors_piece(offset_bytes: int, data: memoryview) -> bytes:
    """A serialized ReadTensorsResponse, likewise."""
    head = pb.ReadTensorsResponse(offset_bytes=offset_bytes, checksum=crc32(data)).SerializeToString()
    return head + _field_head(pb.ReadTensorsResponse.DATA_FIELD_NUMBER, len(data)) + data


def result_event(manifest: bytes, manifest_json: bytes, rest: pb.CompileResult) -> bytes:
    """A serialized CompileResponse, likewise. `manifest` is serialized, and `rest` has the result's other fields."""
    parts = [
        *(_field_head(pb.CompileResult.MANIFEST_FIELD_NUMBER, len(manifest)), manifest),
        *(_field_head(pb.CompileResult.MANIFEST_JSON_FIELD_NUMBER, len(manifest_json)), manifest_json),
        rest.SerializeToString(),
    ]
    return b"".join([_field_head(pb.CompileResponse.RESULT_FIELD_NUMBER, sum(map(len, parts))), *parts])


def _field_head(number: int, size_bytes: int) -> bytes:
    """What opens a length-delimited field numbered below 16: its tag, and its size as a varint."""
    head = [number << 3 | 2]
    while size_bytes > 0x7F:
        head.append(size_bytes & 0x7F | 0x80)
        size_bytes >>= 7
    return bytes([*head, size_bytes])


async def send_spans(
    context: RpcContext,
    spans: Iterable[tuple[int, int]],
    message_for: Callable[[int, int], bytes],
    method: str,
    threads: ThreadPool,
    total_bytes: int,
) -> None:
    def messages() -> Iterator[tuple[Callable[[], bytes], int]]:
        for start, stop in spans:
            while start < stop:
                piece_bytes = context.share.piece_bytes
                end = min(start - start % piece_bytes + piece_bytes, stop)
                yield partial(message_for, start, end), end - start
                start = end

    await send_messages(context, messages(), method, threads, total_bytes)


async def send_messages(
    context: RpcContext,
    messages: Iterable[tuple[Callable[[], bytes], int]],
    method: str,
    threads: ThreadPool,
    total_bytes: int,
) -> None:
    """Each message is a function that makes it, and the size of its payload."""

    async def send(message: bytes, size_bytes: int) -> None:
        if context.slot.age_seconds > _BRIEF_SECONDS:
            context.slot.count_as_stream()
        await context.write(message)
        context.share.note_sent(size_bytes)
        metrics.SENT_BYTES.labels(method).inc(size_bytes)

    waiting: tuple[bytes, int] | None = None
    for make, size_bytes in messages:
        if waiting and context.share.piece_bytes == SMALLEST_PIECE_BYTES:  # Memory is short, so nothing is read ahead.
            await send(*waiting)
            waiting = None
        making = asyncio.create_task(threads.run(make, context.peer, total_bytes))
        try:
            if waiting:
                await send(*waiting)
            waiting = await making, size_bytes
        finally:
            discard(making)
    if waiting:
        await send(*waiting)
