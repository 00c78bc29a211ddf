"""Ranged reads of stored tensors, straight into the tensors that will hold them.

A tensor is stored row after row, so any run of rows is one range of the file. All the ranges go in one request, and
each chunk that arrives is copied to its place. The weights are therefore in memory once.
"""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from modelkiln.manifest import FileInfo, Manifest, StoredTensor
from modelkiln.transport.blobs import Blobs, Chunk


class TensorSlice(NamedTuple):
    """A slice of a stored tensor, and the tensor of that shape which is to hold it."""

    stored: StoredTensor
    box: tuple[slice, ...]
    destination: torch.Tensor

    @property
    def span(self) -> range:
        """The bytes of the file that hold its rows."""
        stored = self.stored
        first, last, rows = (self.box[0].start, self.box[0].stop, stored.shape[0]) if stored.shape else (0, 1, 1)
        row_bytes = stored.size_bytes // rows
        return range(stored.offset_bytes + first * row_bytes, stored.offset_bytes + last * row_bytes)


class _Receiver:
    """Receives one range of rows. It uses a staging buffer only if they must be sliced, cast or moved."""

    def __init__(self, span: range, parts: list[TensorSlice]) -> None:
        self._span, self._parts = span, parts
        stored, _, first = parts[0]
        shape, dtype = (*first.shape[:1], *stored.shape[1:]), dtype_of(stored)
        is_plain_memory = type(first) is torch.Tensor and first.is_cpu and first.is_contiguous()
        if is_plain_memory and (first.shape, first.dtype) == (shape, dtype):
            self._rows = first
        else:
            self._rows = torch.empty(shape, dtype=dtype, device="cpu")
        self._memory = memoryview((ctypes.c_char * self._rows.nbytes).from_address(self._rows.data_ptr())).cast("B")

    def take(self, offset: int, data: bytes) -> bool:
        """Copies what it needs of a chunk. Returns whether it needs more."""
        span = self._span
        start, stop = max(offset, span.start), min(offset + len(data), span.stop)
        self._memory[start - span.start : stop - span.start] = memoryview(data)[start - offset : stop - offset]
        if stop < span.stop:
            return True
        for _, box, destination in self._parts:
            if destination is not self._rows:
                destination.copy_(self._rows[(slice(None), *box[1:])] if box else self._rows)
        return False


def read_slices(parts: Iterable[TensorSlice], manifest: Manifest, file: FileInfo, blobs: Blobs) -> None:
    by_span = defaultdict(list)
    for part in parts:
        if part.destination.numel():
            by_span[part.span].append(part)
    spans = sorted(by_span, key=lambda span: span.start)

    def receive(chunks: Iterator[Chunk]) -> None:
        waiting, receivers = spans[::-1], []
        for offset, data in chunks:
            while waiting and waiting[-1].start < offset + len(data):
                receivers.append(_Receiver(span := waiting.pop(), by_span[span]))
            receivers = [receiver for receiver in receivers if receiver.take(offset, data)]

    is_whole = sum(map(len, spans)) == sum(tensor.size_bytes for tensor in manifest.tensors)
    # With the header, since the whole file has a digest and can be cached.
    blobs.read(file, [range(file.size_bytes)] if is_whole else spans, receive)


def dtype_of(stored: StoredTensor) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, stored.dtype)
    return dtype
