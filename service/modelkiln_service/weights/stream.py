"""Multithreaded tensor generation, as a stream of bytes or into arrays.

A stream's memory does not grow with the model: a large tensor is cut into chunks, small ones share a buffer, and only
a few buffers are made ahead of the reader.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from modelkiln_service.plan.model import Tensor
from modelkiln_service.weights.elements import CHUNK_ELEMENTS, STORAGE, Array, Filler
from modelkiln_service.weights.sources import Sources

_BATCH_BYTES = 2 << 20
_MAX_THREADS = 8
"""More would only wait for the reader, which hashes on one core."""

_Result = TypeVar("_Result")


class _Chunk(NamedTuple):
    tensor: Tensor
    filler: Filler
    start: int
    stop: int

    @property
    def size_bytes(self) -> int:
        return (self.stop - self.start) * self.tensor.dtype.size_bytes

    def fill(self, out: Array) -> None:
        # A spec may ask for values past its dtype's range. They become infinite, as in torch.
        with np.errstate(over="ignore", invalid="ignore"):
            self.filler(self.start, out)


def stream(tensors: Iterable[Tensor], sources: Sources, threads: int) -> Iterator[memoryview]:
    """The tensors' bytes, end to end. The buffers are the reader's to keep."""

    def make(chunks: list[_Chunk]) -> memoryview:
        buffer = np.empty(sum(chunk.size_bytes for chunk in chunks), np.uint8)
        offset = 0
        for chunk in chunks:
            chunk.fill(buffer[offset : offset + chunk.size_bytes].view(STORAGE[chunk.tensor.dtype]))
            offset += chunk.size_bytes
        return buffer.data

    return _in_order(make, _batches(tensors, sources), threads)


def fill_arrays(tensors: Iterable[Tensor], sources: Sources, threads: int, arrays: Mapping[str, Array]) -> None:
    """Writes each tensor into the flat array of its name."""

    def fill(chunks: list[_Chunk]) -> None:
        for chunk in chunks:
            chunk.fill(arrays[chunk.tensor.name][chunk.start : chunk.stop])

    for _ in _in_order(fill, _batches(tensors, sources), threads):
        pass


def _batches(tensors: Iterable[Tensor], sources: Sources) -> Iterator[list[_Chunk]]:
    batch: list[_Chunk] = []
    batch_bytes = 0
    for tensor in tensors:
        filler, elements = sources.filler(tensor), math.prod(tensor.weight.shape)
        for start in range(0, elements, CHUNK_ELEMENTS):
            batch.append(_Chunk(tensor, filler, start, min(start + CHUNK_ELEMENTS, elements)))
            batch_bytes += batch[-1].size_bytes
            if batch_bytes >= _BATCH_BYTES:
                yield batch
                batch, batch_bytes = [], 0
    if batch:
        yield batch


def _in_order(
    work: Callable[[list[_Chunk]], _Result], batches: Iterable[list[_Chunk]], threads: int
) -> Iterator[_Result]:
    """`Executor.map` with backpressure: that one submits every batch at once, and keeps every unread result."""
    threads = min(threads, _MAX_THREADS)
    ahead: deque[Future[_Result]] = deque()
    with ThreadPoolExecutor(threads, "weights") as pool:
        for batch in batches:
            ahead.append(pool.submit(work, batch))
            if len(ahead) > threads + 1:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
