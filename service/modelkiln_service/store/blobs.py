"""Checksummed reading and writing of blobs, the files that the store keeps by digest.

A blob is named by its SHA-256. Hashing it again on every read would halve the speed of a download and rule out
ranged reads, so each chunk also has a CRC-32, taken while the bytes were still in memory. Every read checks those.
"""

from __future__ import annotations

import hashlib
import os
import struct
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Self

from zlib_ng.zlib_ng import crc32, crc32_combine

from modelkiln.digests import DIGEST
from modelkiln_service.store.thread_pool import ThreadPool

PIECE_BYTES = 1 << 20
"""The most that is read or sent at a time. Every chunk size divides it."""

REQUEST_COST_BYTES = 64 << 10
"""What a separate range counts for, besides its size, in `will_read`."""

_SMALLEST_CHUNK_BYTES = 256
_CHUNKS_A_FILE = 8192
_WRITES_AHEAD_OF_HASH = 4
_CHECKSUM = struct.Struct(">I")


class BlobLost(Exception):
    """A blob is missing, damaged or out of reach. Building or uploading it again restores it."""


class BlobMissing(BlobLost):
    pass


class BlobDamaged(BlobLost):
    pass


def is_digest(text: str) -> bool:
    return DIGEST.fullmatch(text) is not None


def chunk_bytes_for(size_bytes: int) -> int:
    """Small enough that a rank reads little beyond its share, and large enough that a manifest stays small."""
    power_of_two = 1 << (max(size_bytes - 1, 0) // _CHUNKS_A_FILE).bit_length()
    return min(max(power_of_two, _SMALLEST_CHUNK_BYTES), PIECE_BYTES)


@dataclass(frozen=True, slots=True)
class Blob:
    digest: str
    size_bytes: int
    checksums: bytes
    """The CRC-32 of each chunk, big-endian."""

    @property
    def chunk_bytes(self) -> int:
        return chunk_bytes_for(self.size_bytes)


class BlobHasher:
    """Computes the digest and chunk checksums of a stream whose size is known."""

    def __init__(self, size_bytes: int) -> None:
        self.size_bytes = size_bytes
        self.done_bytes = 0
        self.sha256 = hashlib.sha256()
        self._chunk_bytes = chunk_bytes_for(size_bytes)
        self._checksums: list[int] = []

    def add_to_checksums(self, data: memoryview) -> None:
        while data:
            filled = self.done_bytes % self._chunk_bytes
            part, data = data[: self._chunk_bytes - filled], data[self._chunk_bytes - filled :]
            self._checksums.append(crc32(part, self._checksums.pop() if filled else 0))
            self.done_bytes += len(part)

    def finish(self) -> Blob:
        if self.done_bytes != self.size_bytes:
            raise ValueError(f"a file of {self.size_bytes} bytes was promised, and {self.done_bytes} were written")
        checksums = b"".join(map(_CHECKSUM.pack, self._checksums))
        return Blob(f"sha256:{self.sha256.hexdigest()}", self.size_bytes, checksums)


def hash_file(path: Path) -> Blob:
    hasher = BlobHasher(path.stat().st_size)
    with path.open("rb") as file:
        while data := file.read(PIECE_BYTES):
            hasher.sha256.update(data)
            hasher.add_to_checksums(memoryview(data))
    return hasher.finish()


class BlobWriter(AbstractContextManager["BlobWriter"]):
    """Writes a file of a known size, while a second thread hashes the same bytes."""

    def __init__(self, path: Path, size_bytes: int) -> None:
        self._file = path.open("wb")
        self._hasher = BlobHasher(size_bytes)
        self._thread = ThreadPoolExecutor(1, "sha256")
        self._hashing: deque[Future[None]] = deque()

    @property
    def written_bytes(self) -> int:
        """Another process can already read this much."""
        return self._hasher.done_bytes

    def write(self, data: bytes | memoryview) -> None:
        """`data` is still being hashed after this returns, so the caller must not change it."""
        view = memoryview(data).cast("B")
        self._hashing.append(self._thread.submit(self._hasher.sha256.update, view))
        self._file.write(view)
        self._file.flush()
        self._hasher.add_to_checksums(view)
        if len(self._hashing) > _WRITES_AHEAD_OF_HASH:
            self._hashing.popleft().result()

    def finish(self) -> Blob:
        while self._hashing:
            self._hashing.popleft().result()
        self._file.close()
        return self._hasher.finish()

    def __exit__(self, *exception: object) -> None:
        self._thread.shutdown()
        self._file.close()


class BlobReader(ABC):
    """An open blob. Any number of threads may read it at once."""

    def __init__(self, blob: Blob, threads: ThreadPool) -> None:
        self.blob = blob
        self.threads = threads
        """Where to call `read`."""

    def will_read(self, size_bytes: int) -> None:  # noqa: B027 - a disk needs no hint
        """A hint of how much this reader is about to read."""

    def read(self, start: int, stop: int) -> bytes:
        """The bytes of a range that is not empty, once every chunk that it touches has passed its check."""
        chunk_bytes = self.blob.chunk_bytes
        first, last = start // chunk_bytes, (stop - 1) // chunk_bytes
        offset, end = first * chunk_bytes, min((last + 1) * chunk_bytes, self.blob.size_bytes)
        # One CRC of the whole window gives up the GIL once; one for each chunk would do so hundreds of times.
        expected = 0
        for chunk in range(first, last + 1):
            (checksum,) = _CHECKSUM.unpack_from(self.blob.checksums, chunk * _CHECKSUM.size)
            expected = crc32_combine(expected, checksum, min(chunk_bytes, end - chunk * chunk_bytes))
        data = self._read_unchecked(offset, end)
        if len(data) != end - offset or crc32(data) != expected:
            self._drop()
            raise BlobDamaged(f"the stored blob {self.blob.digest} was damaged, and has been dropped")
        return data[start - offset : stop - offset]

    @abstractmethod
    def _read_unchecked(self, start: int, stop: int) -> bytes: ...

    @abstractmethod
    def _drop(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:  # noqa: B027 - not every reader holds something open
        pass


class FileBlobReader(BlobReader):
    """A blob on disk, which is not evicted until it is closed."""

    def __init__(self, blob: Blob, threads: ThreadPool, file: FileIO, on_damage: Callable[[], None]) -> None:
        super().__init__(blob, threads)
        self.path = Path(file.name)
        self._file = file
        self._on_damage = on_damage

    def _read_unchecked(self, start: int, stop: int) -> bytes:
        return os.pread(self._file.fileno(), stop - start, start)

    def _drop(self) -> None:
        self._on_damage()

    def verify(self) -> None:
        for start in range(0, self.blob.size_bytes, PIECE_BYTES):
            self.read(start, min(start + PIECE_BYTES, self.blob.size_bytes))

    def __exit__(self, *exception: object) -> None:
        self._file.close()
