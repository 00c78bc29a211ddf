"""CheckpointFile: a safetensors file, real or virtual. Hashing, uploading and loading all read through it.

A virtual file is never written anywhere. Its header is made from a table of tensors, and each read goes to the tensors
that it covers.
"""

from __future__ import annotations

import json
import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from modelkiln.checkpoints.header import LENGTH_BYTES
from modelkiln.digests import Hasher
from modelkiln.files import CHUNK_BYTES

DTYPES = {
    "bool": ("BOOL", 1),
    "uint8": ("U8", 1),
    "int8": ("I8", 1),
    "uint16": ("U16", 2),
    "int16": ("I16", 2),
    "uint32": ("U32", 4),
    "int32": ("I32", 4),
    "uint64": ("U64", 8),
    "int64": ("I64", 8),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e4m3fnuz": ("F8_E4M3FNUZ", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "float8_e5m2fnuz": ("F8_E5M2FNUZ", 1),
    "float8_e8m0fnu": ("F8_E8M0", 1),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "float32": ("F32", 4),
    "float64": ("F64", 8),
    "complex64": ("C64", 8),
}
"""By torch's name: safetensors' code, and the bytes of one element."""

METADATA_KEY = "modelkiln"
_METADATA_VERSION = 1
_ALIGNMENT_BYTES = 64


class CheckpointFile(ABC):
    name: str
    size_bytes: int
    header: bytes
    """Everything before the first tensor: the 8 bytes of the length, and the JSON."""
    path: Path | None = None
    """Where another process can open it again, if anywhere."""
    digest: str | None = None
    """Of the whole file, once that is known."""

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fills a flat buffer of bytes from `offset` on, or raises a `ModelkilnError`. Any thread may call it."""

    def close(self) -> None:  # noqa: B027 - Most files hold nothing open.
        """Releases what it holds open. A later read opens it again."""

    def read(self, start: int, stop: int) -> memoryview:
        self.read_into(start, buffer := memoryview(bytearray(stop - start)))
        return buffer

    def chunks(self, start: int = 0) -> Iterator[bytes]:
        """The file from `start` to its end."""
        for offset in range(start, self.size_bytes, CHUNK_BYTES):
            yield bytes(self.read(offset, min(offset + CHUNK_BYTES, self.size_bytes)))

    def hash(self, advanced: Callable[[int], object] = lambda done_bytes: None) -> str:
        """Reads the whole file for `digest`, unless that is known."""
        if self.digest is None:
            with closing(Hasher()) as hasher:
                done_bytes = 0
                for chunk in self.chunks():
                    hasher.update(chunk)
                    advanced(done_bytes := done_bytes + len(chunk))
                self.digest = hasher.digest()
        return self.digest


class VirtualTensor(NamedTuple):
    name: str
    dtype: str
    """A key of `DTYPES`."""
    shape: tuple[int, ...]
    read_elements: Callable[[int, int, memoryview], None]
    """Writes the elements from one index to another, in row-major order, into a buffer of exactly their bytes."""
    aliases: tuple[str, ...] = ()

    @property
    def element_bytes(self) -> int:
        return DTYPES[self.dtype][1]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        start, skipped = divmod(offset, self.element_bytes)
        stop, spare = divmod(offset + len(buffer), self.element_bytes)
        if skipped or spare:
            stop += bool(spare)
            self.read_elements(start, stop, whole := memoryview(bytearray((stop - start) * self.element_bytes)))
            buffer[:] = whole[skipped : skipped + len(buffer)]
        elif buffer:
            self.read_elements(start, stop, buffer)


class VirtualFile(CheckpointFile):
    """Tensors presented as a safetensors file. Their order does not matter, so equal checkpoints have one digest."""

    def __init__(self, name: str, tensors: Iterable[VirtualTensor]) -> None:
        self.name = name
        # The widest elements come first, which aligns every tensor.
        self._tensors = sorted(tensors, key=lambda tensor: (-tensor.element_bytes, tensor.name))
        self._offsets = [0, *accumulate(math.prod(each.shape) * each.element_bytes for each in self._tensors)]
        aliases = {alias: tensor.name for tensor in self._tensors for alias in sorted(tensor.aliases)}
        self.header = write_header(((each.name, each.dtype, each.shape) for each in self._tensors), aliases)
        self.size_bytes = len(self.header) + self._offsets[-1]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if not 0 <= offset <= self.size_bytes - len(buffer):
            raise IndexError(f"{len(buffer):,} bytes at {offset:,} are not within {self.name}")
        opening = self.header[offset : offset + len(buffer)]
        buffer[: len(opening)] = opening
        position, rest = offset + len(opening) - len(self.header), buffer[len(opening) :]
        while rest:
            index = bisect_right(self._offsets, position) - 1
            part = rest[: self._offsets[index + 1] - position]
            self._tensors[index].read_into(position - self._offsets[index], part)
            position, rest = position + len(part), rest[len(part) :]


def write_header(tensors: Iterable[tuple[str, str, tuple[int, ...]]], aliases: Mapping[str, str]) -> bytes:
    """Everything before the first of these tensors, each a name, a dtype and a shape, which lie end to end."""
    # Hugging Face's loaders refuse metadata that does not name its framework.
    metadata = {"format": "pt", METADATA_KEY: _json({"version": _METADATA_VERSION, "aliases": aliases})}
    fields: dict[str, object] = {"__metadata__": metadata}
    stop = 0
    for name, dtype, shape in tensors:
        code, element_bytes = DTYPES[dtype]
        start, stop = stop, stop + math.prod(shape) * element_bytes
        fields[name] = {"dtype": code, "shape": shape, "data_offsets": (start, stop)}
    text = _json(fields).encode()
    text += b" " * (-(LENGTH_BYTES + len(text)) % _ALIGNMENT_BYTES)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
