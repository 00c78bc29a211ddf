"""Boxes of a tensor that `torch.save` wrote by itself: a zip archive, in which the elements lie uncompressed."""

from __future__ import annotations

import io
import math
import struct
import zipfile
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from modelkiln.checkpoints.file import DTYPES
from modelkiln.checkpoints.pickles import MALFORMED, Shape, numbers, read_pickle

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_MAX_PICKLE_BYTES = 1 << 16
_STORAGES = {
    "torch.BoolStorage": "torch.bool",
    "torch.ByteStorage": "torch.uint8",
    "torch.CharStorage": "torch.int8",
    "torch.ShortStorage": "torch.int16",
    "torch.IntStorage": "torch.int32",
    "torch.LongStorage": "torch.int64",
    "torch.HalfStorage": "torch.float16",
    "torch.BFloat16Storage": "torch.bfloat16",
    "torch.FloatStorage": "torch.float32",
    "torch.DoubleStorage": "torch.float64",
    "torch.ComplexFloatStorage": "torch.complex64",
}
"""Newer dtypes have no class of storage, and are named in the pickle."""


class Window(io.RawIOBase):
    """A range of a file, as a file of its own."""

    def __init__(self, file: io.FileIO, start: int, size_bytes: int) -> None:
        self._file, self._start, self._size_bytes, self._position = file, start, size_bytes, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max((0, self._position, self._size_bytes)[whence] + offset, 0)
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        left = max(self._size_bytes - self._position, 0)
        buffer = memoryview(bytearray(left if size is None or size < 0 else min(size, left)))
        self.fill(self._position, buffer)
        self._position += len(buffer)
        return bytes(buffer)

    def fill(self, offset: int, buffer: memoryview) -> None:
        self._file.seek(self._start + offset)
        while buffer:
            if not (count := self._file.readinto(buffer)):
                raise OSError("it is truncated")
            buffer = buffer[count:]


class Layout(NamedTuple):
    """Where a tensor's elements lie within the archive, in bytes."""

    offset: int
    strides: Shape


def read_layout(window: Window, shape: Shape, dtype: str) -> Layout:
    """Raises `ValueError` unless the archive holds a tensor of this shape and dtype."""
    try:
        return _layout(window, shape, dtype)
    except (zipfile.BadZipFile, struct.error, NotImplementedError, OverflowError, *MALFORMED) as error:
        raise ValueError from error


def _layout(window: Window, shape: Shape, dtype: str) -> Layout:
    with zipfile.ZipFile(window) as archive:
        members = {each.filename.partition("/")[2]: each for each in archive.infolist()}

    def span(name: str) -> range:
        member = members[name]
        window.seek(member.header_offset)
        signature, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(window.read(_LOCAL_HEADER.size))
        start = member.header_offset + _LOCAL_HEADER.size + name_bytes + extra_bytes
        if signature != b"PK\3\4" or member.compress_type or start + member.file_size > window.seek(0, io.SEEK_END):
            raise ValueError
        return range(start, start + member.file_size)

    def content(name: str) -> bytes:
        window.seek((found := span(name)).start)
        return window.read(min(len(found), _MAX_PICKLE_BYTES))

    tensor, element_bytes = read_pickle(content("data.pkl")), DTYPES[dtype][1]
    (_, storage_kind, storage, *_), first, sizes, steps, _, _, *more = tensor.arguments
    saved_dtype = more.pop(0) if tensor.kind == "torch._utils._rebuild_tensor_v3" else _STORAGES[storage_kind]
    elements = span("data/" + storage)
    offset = numbers([first])[0] * element_bytes
    strides = tuple(step * element_bytes * (size > 1) for size, step in zip(shape, numbers(steps), strict=True))
    fits = offset + _reach(shape, strides) + element_bytes <= len(elements)
    is_little_endian = "byteorder" not in members or content("byteorder") == b"little"
    # `more` would mark the elements as conjugated or negated.
    if not (
        fits and is_little_endian and numbers(sizes) == shape and saved_dtype == f"torch.{dtype}" and not any(more)
    ):
        raise ValueError
    return Layout(elements.start + offset, strides)


def _reach(shape: Sequence[int], strides: Shape) -> int:
    """The bytes from the first element to the last."""
    return sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def read_strided(window: Window, offset: int, strides: Shape, out: NDArray[np.generic]) -> None:
    """Reads as few runs of bytes as it can, of each of which at least half is wanted."""
    axes = [axis for axis, size in enumerate(out.shape) if size > 1]
    if out.flags.c_contiguous and all(strides[axis] == out.strides[axis] for axis in axes):
        window.fill(offset, out.reshape(-1).view(np.uint8).data)
        return
    starts, run_shape, outer = [offset], list(out.shape), list[int]()
    for axis in sorted(axes, key=lambda axis: -strides[axis]):
        if _reach(run_shape, strides) < 2 * math.prod(run_shape) * out.itemsize:
            break
        starts = [start + index * strides[axis] for start in starts for index in range(out.shape[axis])]
        run_shape[axis] = 1
        outer.append(axis)
    runs = np.empty((*(out.shape[axis] for axis in outer), _reach(run_shape, strides) + out.itemsize), np.uint8)
    for start, run in zip(starts, runs.reshape(len(starts), -1), strict=True):
        window.fill(start, run.data)
    packed = dict(enumerate(strides)) | dict(zip(outer, runs.strides, strict=False))
    out[...] = np.ndarray(out.shape, out.dtype, runs, strides=tuple(packed.values()))
