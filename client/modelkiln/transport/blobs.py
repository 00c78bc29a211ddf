"""Blob transfer by digest: resumable downloads and ranged reads.

An interrupted download resumes at the byte where it stopped. Bytes that fail their check are fetched from the server
once more before an error is raised.
"""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from itertools import islice
from typing import BinaryIO

from modelkiln.digests import Hasher
from modelkiln.errors import IntegrityError
from modelkiln.files import CHUNK_BYTES, PartialFile
from modelkiln.manifest import FileInfo
from modelkiln.transport.call_context import CallContext, Progress
from modelkiln.transport.local_cache import LocalCache
from modelkiln.v1.compiler_pb2 import ByteRange, ReadArtifactRequest

Chunk = tuple[int, bytes]
"""Bytes of a file, and their offset in it."""

_RANGES_PER_CALL = 1024


class Blobs:
    def __init__(self, context: CallContext) -> None:
        self.context = context
        folder = context.settings.local_cache
        self.cache = None if folder is None else LocalCache(folder, context)

    def complete(self, file: FileInfo, partial: PartialFile) -> None:
        """Appends whatever `partial` lacks, and checks the whole against the digest."""
        self._fill_cache(file)
        self._complete(file, partial)

    def read(self, file: FileInfo, spans: Iterable[range], consume: Callable[[Iterator[Chunk]], None]) -> None:
        """Gives `consume` verified chunks that cover the spans, in order. After corruption, it is called again."""
        ranges = _whole_chunks(file, spans)
        if sum(map(len, ranges)) == file.size_bytes:
            self._fill_cache(file)

        def read_once() -> None:
            with closing(self._chunks(file, ranges)) as chunks, closing(_checked(file, ranges, chunks)) as checked:
                consume(checked)

        self._retry_once(file, read_once)

    def read_whole(self, file: FileInfo) -> bytes:
        content = bytearray()

        def collect(chunks: Iterator[Chunk]) -> None:
            content[:] = b"".join(data for _, data in chunks)

        self.read(file, [range(file.size_bytes)], collect)
        return bytes(content)

    def _fill_cache(self, file: FileInfo) -> None:
        if self.cache is not None:
            self.cache.ensure(file, lambda partial: self._complete(file, partial))

    def _complete(self, file: FileInfo, partial: PartialFile) -> None:
        def append_the_rest() -> None:
            with closing(self._chunks(file, [range(partial.size, file.size_bytes)])) as chunks:
                for _, data in chunks:
                    partial.append(data)
            if partial.digest() != file.digest:
                partial.restart()
                raise _wrong_digest(file)

        self._retry_once(file, append_the_rest)

    def _retry_once(self, file: FileInfo, read: Callable[[], None]) -> None:
        try:
            read()
        except IntegrityError:
            if self.cache is not None:
                self.cache.discard(file)
            read()

    def _chunks(self, file: FileInfo, ranges: list[range]) -> Generator[Chunk]:
        cached = self.cache and self.cache.open(file)
        total, done = sum(map(len, ranges)), 0
        with closing(_read_local(cached, ranges) if cached else self._read_remote(file, ranges)) as chunks:
            for offset, data in chunks:
                yield offset, data
                done += len(data)
                self.context.report_progress(Progress("reading" if cached else "downloading", file.name, done, total))

    def _read_remote(self, file: FileInfo, ranges: list[range]) -> Generator[Chunk]:
        context, left = self.context, deque(filter(None, ranges))
        while left:
            asked = [
                ByteRange(offset_bytes=each.start, size_bytes=len(each)) for each in islice(left, _RANGES_PER_CALL)
            ]
            request = ReadArtifactRequest(digest=file.digest, ranges=asked)
            expected_left = len(left) - len(asked)
            with context.attempt(), context.receive(lambda stub: stub.ReadArtifact, request) as replies:
                for reply in replies:
                    offset, data = reply.offset_bytes, reply.data
                    if not left or offset != left[0].start or len(data) > len(left[0]):
                        raise IntegrityError(f"the server sent a part of {file.name} that was not asked for")
                    left[0] = left[0][len(data) :]
                    if not left[0]:
                        left.popleft()
                    context.advanced()
                    yield offset, data
                if len(left) != expected_left:
                    raise IntegrityError(f"the server sent less of {file.name} than was asked for")


def _read_local(file: BinaryIO, ranges: list[range]) -> Generator[Chunk]:
    with file:
        for each in ranges:
            file.seek(each.start)
            for offset in each[::CHUNK_BYTES]:
                size = min(CHUNK_BYTES, each.stop - offset)
                if len(data := file.read(size)) < size:
                    raise IntegrityError(f"{file.name} is cut short")
                yield offset, data


def _whole_chunks(file: FileInfo, spans: Iterable[range]) -> list[range]:
    """The spans widened to the chunks that have checksums, sorted and merged."""
    chunk = file.checksum_chunk_bytes
    merged: list[range] = []
    for span in sorted(filter(None, spans), key=lambda span: span.start):
        start, stop = span.start // chunk * chunk, min(-(-span.stop // chunk) * chunk, file.size_bytes)
        if merged and start <= merged[-1].stop:
            start, stop = merged[-1].start, max(stop, merged.pop().stop)
        merged.append(range(start, stop))
    return merged


def _checked(file: FileInfo, ranges: list[range], chunks: Iterator[Chunk]) -> Generator[Chunk]:
    """Verifies a whole file against its digest at the end, and a part against each chunk's checksum."""
    if sum(map(len, ranges)) == file.size_bytes:
        with closing(Hasher()) as hasher:
            for piece in chunks:
                hasher.update(piece[1])
                yield piece
            if hasher.digest() != file.digest:
                raise _wrong_digest(file)
        return
    chunk, checksum = file.checksum_chunk_bytes, 0
    for offset, data in chunks:
        position, view = offset, memoryview(data)
        while view:
            index, within = divmod(position, chunk)
            part, view = view[: chunk - within], view[chunk - within :]
            position, checksum = position + len(part), zlib.crc32(part, checksum)
            if position % chunk == 0 or position == file.size_bytes:
                if checksum != file.checksum(index):
                    raise IntegrityError(f"{file.name} fails its checksum at byte {index * chunk}")
                checksum = 0
        yield offset, data


def _wrong_digest(file: FileInfo) -> IntegrityError:
    return IntegrityError(f"{file.name} does not have the digest that its manifest gives, {file.digest}")
