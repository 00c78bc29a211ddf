"""DistributedFile: the model in a torch.distributed.checkpoint folder, presented as one safetensors file.

A read goes straight to the elements that it covers, so it needs no torch, and no chunk is ever loaded whole.
"""

from __future__ import annotations

import io
import logging
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from modelkiln.checkpoints.distributed_metadata import Chunk, Metadata, SavedTensor
from modelkiln.checkpoints.file import DTYPES, VirtualFile, VirtualTensor
from modelkiln.checkpoints.tensor_archives import Layout, Window, read_layout, read_strided
from modelkiln.errors import FileError, InvalidRequestError
from modelkiln.files import check_regular, file_errors, read_file
from modelkiln.weights.box_views import span_slices

log = logging.getLogger("modelkiln")

_METADATA = ".metadata"
_RANK_METADATA = re.compile(r"__\d+\.metadata")
_INCOMPLETE = "\n  hint: the save may not have finished; every rank's files, and .metadata, must be in the one folder"


def is_distributed_checkpoint(folder: Path) -> bool:
    return any(name == _METADATA or name.endswith(".distcp") for name in _names(folder))


class DistributedFile(VirtualFile):
    """Every read fails once the size or modification time of its part has changed."""

    path: Path

    def __init__(self, folder: Path) -> None:
        self.path, names, metadata = folder.absolute(), _names(folder), Metadata()
        described_by = [_METADATA] if _METADATA in names else sorted(filter(_RANK_METADATA.fullmatch, names))
        if not described_by:
            raise FileError(f"the distributed checkpoint {folder} has no {_METADATA}{_INCOMPLETE}")
        for name in described_by:
            check_regular(path := folder / name)
            metadata.add(path, read_file(path))
        if missing := sorted(metadata.part_bytes.keys() - names):
            others = f", and so are {len(missing) - 1:,} more of the {len(metadata.part_bytes):,}" * (len(missing) > 1)
            raise FileError(f"the part {folder / missing[0]} is missing{others}{_INCOMPLETE}")
        parts = {name: _Part(self.path / name, size) for name, size in sorted(metadata.part_bytes.items())}
        self.parts = [self.path / name for name in (*described_by, *parts)]
        """Every file of the checkpoint."""
        if not (tensors := list(_tensors(folder, metadata, parts))):
            raise InvalidRequestError(f"the distributed checkpoint {folder} holds no model's tensors")
        super().__init__("distributed.safetensors", tensors)


def _names(folder: Path) -> set[str]:
    with file_errors("read", folder):
        return {each.name for each in folder.iterdir()}


def _tensors(folder: Path, metadata: Metadata, parts: dict[str, _Part]) -> Iterator[VirtualTensor]:
    for key, saved in metadata.model().items():
        if saved.dtype not in DTYPES:  # If the model needs it, it is then reported as missing.
            log.warning("%.200r in %s is left out, since safetensors cannot hold %.50r", key, folder, saved.dtype)
            continue
        if not saved.is_tiled():
            raise InvalidRequestError(f"the chunks of {key!r:.200} in {folder} do not make up the tensor{_INCOMPLETE}")
        if any(math.prod(each.shape) * DTYPES[saved.dtype][1] > each.size_bytes for each in saved.chunks.values()):
            raise InvalidRequestError(f"{key!r:.200} in {folder} has more elements than were saved of it")
        yield VirtualTensor(key, saved.dtype, saved.shape, _ChunkedTensor(key, saved, parts).read_elements)


class _Part:
    """Opened for each read, since a checkpoint may have more parts than a process may have open files."""

    def __init__(self, path: Path, least_bytes: int) -> None:
        check_regular(path)
        with file_errors("read", path):
            self.path, self._status = path, path.stat()
        if (size_bytes := self._status.st_size) < least_bytes:
            reason = f"{_METADATA} describes {least_bytes:,} bytes, and it has {size_bytes:,}"
            raise FileError(f"the part {path} is truncated: {reason}{_INCOMPLETE}")

    @contextmanager
    def window(self, start: int, size_bytes: int) -> Iterator[Window]:
        with file_errors("read", self.path), io.FileIO(self.path) as file:
            try:
                yield Window(file, start, size_bytes)
            finally:
                now = os.fstat(file.fileno())
                if (now.st_size, now.st_mtime_ns) != (self._status.st_size, self._status.st_mtime_ns):
                    raise OSError("it changed while it was being read")


class _ChunkedTensor:
    def __init__(self, key: str, saved: SavedTensor, parts: dict[str, _Part]) -> None:
        self._key, self._shape, self._parts = key, saved.shape, parts
        self._chunks, self._dtype = list(saved.chunks.values()), saved.dtype
        self._layouts: dict[Chunk, Layout] = {}

    @cached_property
    def _bounds(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        corners = np.array([each.corner for each in self._chunks], np.int64)
        return corners, corners + np.array([each.shape for each in self._chunks], np.int64)

    def read_elements(self, start: int, stop: int, buffer: memoryview) -> None:
        elements, (corners, ends) = np.frombuffer(buffer, f"<u{DTYPES[self._dtype][1]}"), self._bounds
        for box in span_slices(self._shape, start, stop):
            low, high = np.array([[each.start for each in box], [each.stop for each in box]], np.int64)
            out = elements[: np.prod(high - low)].reshape(high - low)
            firsts, lasts = np.maximum(corners, low), np.minimum(ends, high)
            for index in np.flatnonzero((firsts < lasts).all(axis=1)):
                within: tuple[Any, ...] = (*map(slice, firsts[index] - low, lasts[index] - low), ...)
                self._read_chunk(self._chunks[index], firsts[index] - corners[index], out[within])
            elements = elements[out.size :]

    def _read_chunk(self, chunk: Chunk, corner: NDArray[np.int64], out: NDArray[np.generic]) -> None:
        part = self._parts[chunk.part]
        with part.window(chunk.offset_bytes, chunk.size_bytes) as window:
            if chunk not in self._layouts:
                try:
                    self._layouts[chunk] = read_layout(window, chunk.shape, self._dtype)
                except ValueError:
                    raise InvalidRequestError(
                        f"{part.path} does not hold the chunk of {self._key!r:.200} that {_METADATA} describes\n"
                        "  hint: it is damaged, from another save, or not in torch's default serialization_format"
                    ) from None
            offset, strides = self._layouts[chunk]
            read_strided(window, offset + int(corner @ np.array(strides, np.int64)), strides, out)
