"""Local generation: this rank's threads seed or read elements, in place or in a ring of staging buffers.

Only the calling thread uses torch, since streams, devices and grad modes belong to a thread. It starts the copy of
each finished buffer, and waits for that copy only when the buffer comes round again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cached_property, partial
from itertools import cycle
from typing import Any, NamedTuple

import torch

from modelkiln import resources
from modelkiln.loading.destinations import Destination
from modelkiln.loading.prefaulting import Prefaulter
from modelkiln.transport.call_context import CallContext, Progress
from modelkiln.weights.batches import Part, Piece, batches, in_order, items_ahead
from modelkiln.weights.elements import Array, Filler

_FillerOf = Callable[[Destination], Filler]

_BATCH_BYTES = 4 << 20
_MAX_THREADS = 16
"""This bounds the memory of the ring and of the threads' scratch arrays. More would mostly wait for the GIL."""
_COPIES_IN_FLIGHT = 4
_PINNING_DEVICES = ("cuda", "xpu")


class _StagingBuffer:
    def __init__(self, size_bytes: int, *, pinned: bool) -> None:
        self._size_bytes, self._pinned = size_bytes, pinned
        self._events: dict[torch.device, Any] = {}

    @cached_property
    def memory(self) -> torch.Tensor:
        return torch.empty(self._size_bytes, dtype=torch.uint8, device="cpu", pin_memory=self._pinned)

    def start_copy(self, destination: Destination, start: int, staged: torch.Tensor) -> None:
        device = destination.tensor.device
        is_asynchronous = device.type in _PINNING_DEVICES
        destination.copy_from(start, staged, non_blocking=is_asynchronous)
        if is_asynchronous:
            self._events[device] = torch.get_device_module(device).current_stream(device).record_event()

    def wait_for_copies(self) -> None:
        while self._events:
            self._events.popitem()[1].synchronize()


class _Task(NamedTuple):
    outs: list[tuple[Piece, Array]]
    buffer: _StagingBuffer
    copies: list[tuple[Destination, int, torch.Tensor]]


def generate(destinations: Sequence[Destination], filler_of: _FillerOf, stage: str, context: CallContext) -> None:
    # The widest elements come first, so that every piece of a staging buffer is aligned.
    ordered = sorted(destinations, key=lambda each: -each.storage.itemsize)
    threads = min(context.settings.threads or resources.rank_cpu_count(), _MAX_THREADS)
    total_bytes, done_bytes = sum(each.size_bytes for each in ordered), 0
    pinned = any(each.tensor.device.type in _PINNING_DEVICES for each in ordered)
    buffers = items_ahead(threads) + _COPIES_IN_FLIGHT
    ring = [_StagingBuffer(min(total_bytes, _BATCH_BYTES), pinned=pinned) for _ in range(buffers)]
    run = partial(_run, Prefaulter(each.memory for each in ordered if each.memory is not None))
    with ExitStack() as stack:
        for buffer in ring:
            stack.callback(buffer.wait_for_copies)
        for task in stack.enter_context(closing(in_order(run, _tasks(ordered, filler_of, ring), threads))):
            for copy in task.copies:
                task.buffer.start_copy(*copy)
            done_bytes += sum(out.nbytes for _, out in task.outs)
            context.check()
            context.report_progress(Progress(stage, "weights", done_bytes, total_bytes))


def _tasks(destinations: Sequence[Destination], filler_of: _FillerOf, ring: list[_StagingBuffer]) -> Iterator[_Task]:
    parts = (Part(each.box, each.stored.dtype, filler_of(each)) for each in destinations)
    for batch, buffer in zip(batches(parts, _BATCH_BYTES), cycle(ring)):
        buffer.wait_for_copies()
        task, used_bytes = _Task([], buffer, []), 0
        for piece in batch:
            destination = destinations[piece.part_number]
            if destination.memory is not None:
                task.outs.append((piece, destination.memory[piece.start : piece.stop]))
            else:
                staged = buffer.memory[used_bytes : (used_bytes := used_bytes + piece.size_bytes)]
                task.outs.append((piece, staged.numpy().view(destination.storage)))
                task.copies.append((destination, piece.start, staged))
        yield task


def _run(prefaulter: Prefaulter, task: _Task) -> _Task:
    for piece, out in task.outs:
        if not task.copies:  # A staging buffer is used again and again.
            prefaulter.prefault(out)
        piece.fill(out)
    return task
