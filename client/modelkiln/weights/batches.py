"""Batches: boxes of tensors, laid end to end and cut into pieces of work of equal size, which threads make in order.

Memory does not grow with the model: a large box is cut up, small ones share a batch, and only a few batches are made
ahead of their reader.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import NamedTuple, TypeVar

import numpy as np

from modelkiln.weights.boxes import Box
from modelkiln.weights.elements import STORAGE, Array, Filler

Item = TypeVar("Item")
Result = TypeVar("Result")

_STEP_ELEMENTS = 1 << 18
"""Few enough that a filler's arrays stay in the CPU's cache, and enough that threads seldom wait for the GIL."""


class Part(NamedTuple):
    """A box of a tensor, and how to make its elements."""

    box: Box
    dtype: str
    filler: Filler


class Piece(NamedTuple):
    """Some of a part's elements."""

    part: Part
    part_number: int
    start: int
    stop: int

    @property
    def size_bytes(self) -> int:
        return (self.stop - self.start) * STORAGE[self.part.dtype].itemsize

    def fill(self, out: Array) -> None:
        for runs in self.part.box.runs(self.start, self.stop, _STEP_ELEMENTS):
            self.part.filler(runs, out[: runs.size])
            out = out[runs.size :]


def batches(parts: Iterable[Part], batch_bytes: int, skipped_bytes: int = 0) -> Iterator[list[Piece]]:
    """Cuts the parts into batches of at most `batch_bytes`, after `skipped_bytes`, which must end with an element."""
    batch: list[Piece] = []
    room_bytes = batch_bytes
    for number, part in enumerate(parts):
        size, element_bytes = part.box.size, STORAGE[part.dtype].itemsize
        start = min(skipped_bytes // element_bytes, size)
        skipped_bytes -= start * element_bytes
        while start < size:
            if room_bytes < element_bytes:
                yield batch
                batch, room_bytes = [], batch_bytes
            batch.append(piece := Piece(part, number, start, min(start + room_bytes // element_bytes, size)))
            start, room_bytes = piece.stop, room_bytes - piece.size_bytes
    if batch:
        yield batch


def batch_content(batch: list[Piece]) -> memoryview:
    """The pieces' bytes, end to end, in a new buffer."""
    rest = buffer = np.empty(sum(piece.size_bytes for piece in batch), np.uint8)
    for piece in batch:
        piece.fill(rest[: piece.size_bytes].view(STORAGE[piece.part.dtype]))
        rest = rest[piece.size_bytes :]
    return buffer.data


def in_order(work: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Generator[Result]:
    """A parallel `map` with backpressure. No work is running once it has ended, or been closed.

    It uses no executor, which refuses work after the main thread has ended, while a load may still be running.
    """
    queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
    workers: list[Thread] = []
    ahead: deque[Future[Result]] = deque()

    def run(item: Item, future: Future[Result]) -> None:
        try:
            future.set_result(work(item))
        except BaseException as error:
            future.set_exception(error)

    def serve() -> None:
        while job := queue.get():
            job()

    try:
        for item in items:
            ahead.append(Future())
            queue.put(partial(run, item, ahead[-1]))
            if len(workers) < threads:
                (worker := Thread(target=serve, name="modelkiln-weights", daemon=True)).start()
                workers.append(worker)
            if len(ahead) == items_ahead(threads):
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        for _ in workers:
            queue.put(None)
        for worker in workers:
            worker.join()


def items_ahead(threads: int) -> int:
    """The most items that `in_order` has taken and not yet yielded."""
    return threads + 2
