"""Multithreaded generation of whole tensors, as a stream of bytes or into arrays."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from modelkiln.weights.batches import Piece, batch_content, batches, in_order
from modelkiln.weights.elements import Array
from modelkiln_service.plan.model import Tensor
from modelkiln_service.weights.saving import SavedTensor
from modelkiln_service.weights.sources import Sources

_BATCH_BYTES = 2 << 20
_MAX_THREADS = 8
"""More would only wait for the reader, which hashes on one core."""


def stream(tensors: Iterable[Tensor | SavedTensor], sources: Sources, threads: int) -> Iterator[memoryview]:
    """The tensors' bytes, end to end. The buffers are the reader's to keep."""
    return in_order(batch_content, batches(sources.parts(tensors), _BATCH_BYTES), min(threads, _MAX_THREADS))


def fill_arrays(tensors: Sequence[Tensor], sources: Sources, threads: int, arrays: Mapping[str, Array]) -> None:
    """Writes each tensor into the flat array of its name."""

    def fill(batch: list[Piece]) -> None:
        for piece in batch:
            piece.fill(arrays[tensors[piece.part_number].name][piece.start : piece.stop])

    for _ in in_order(fill, batches(sources.parts(tensors), _BATCH_BYTES), min(threads, _MAX_THREADS)):
        pass
