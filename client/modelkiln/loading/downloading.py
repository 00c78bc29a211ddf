"""Downloads of boxes, each piece straight into its destination, so that the weights are in memory once.

ReadTensors sends exactly the boxes. Ranges of a file serve where the host's cache holds it, or is to, and where the
server is older than that call or has lost the manifest.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial

import numpy as np

from modelkiln.errors import NotFoundError, UnimplementedError
from modelkiln.files import CHUNK_BYTES
from modelkiln.loading.destinations import Destination
from modelkiln.manifest import FileInfo, Manifest
from modelkiln.transport.blobs import Blobs, Chunk
from modelkiln.transport.call_context import CallContext, Progress
from modelkiln.transport.tensors import read_boxes
from modelkiln.v1.compiler_pb2 import AxisRange, TensorBox
from modelkiln.weights.batches import Part, Piece
from modelkiln.weights.elements import STORAGE
from modelkiln.weights.recipe import Recipe, RecipeTensor, SourceFile, Stored

_WIDEST_ELEMENT_BYTES = 8


def download(destinations: Sequence[Destination], manifest: Manifest, recipe: Recipe, blobs: Blobs) -> None:
    """`recipe` is the one that the server follows for this manifest."""
    by_file: dict[SourceFile | None, list[Destination]] = defaultdict(list)
    for each in destinations:
        by_file[_file_of(recipe.get(each.stored.name))].append(each)
    for source, wanted in by_file.items():
        file = _file_info(source, manifest) if source else None
        if file is not None and _uses_cache(file, wanted, recipe, blobs):
            _read_file(file, wanted, recipe, blobs)
            continue
        try:
            _read_tensors(wanted, manifest, blobs.context)
        except (UnimplementedError, NotFoundError):
            if file is None:
                raise
            _read_file(file, wanted, recipe, blobs)


def _file_of(tensor: RecipeTensor | None) -> SourceFile | None:
    return tensor.source.file if tensor and isinstance(tensor.source, Stored) else None


def _file_info(file: SourceFile, manifest: Manifest) -> FileInfo:
    """A checkpoint has no checksums in the manifest. As a single chunk, it is always read whole, by its digest."""
    listed = (each for each in manifest.files if each.digest == file.digest)
    return next(listed, FileInfo(file.name, "", file.digest, file.size_bytes, file.size_bytes, b""))


def _uses_cache(file: FileInfo, wanted: list[Destination], recipe: Recipe, blobs: Blobs) -> bool:
    if blobs.cache is None:
        return False
    if file.chunk_checksums and blobs.cache.has(file):
        return True
    # A partial load may use little of its checkpoint. A cast to half width can use a quarter.
    is_worth_it = file.size_bytes < 4 * sum(each.size_bytes for each in wanted) + CHUNK_BYTES
    return is_worth_it and blobs.cache.can_hold(file) and _wants_all(file, wanted, recipe)


def _wants_all(file: FileInfo, wanted: list[Destination], recipe: Recipe) -> bool:
    whole = {each.stored.name for each in wanted if each.size_bytes == each.stored.size_bytes}
    held = (tensor for tensor in recipe.values() if (found := _file_of(tensor)) and found.digest == file.digest)
    return all(tensor.name in whole or 0 in tensor.shape for tensor in held)


def _read_tensors(destinations: list[Destination], manifest: Manifest, context: CallContext) -> None:
    def message(each: Destination) -> TensorBox:
        ranges = [AxisRange(start=r[0], stop=r[-1] + 1, step=r.step if len(r) > 1 else 1) for r in each.box.ranges]
        return TensorBox(name=each.stored.name, ranges=ranges)

    total_bytes, done_bytes = sum(each.size_bytes for each in destinations), 0
    waiting, start = destinations[::-1], 0
    with closing(
        read_boxes(context, manifest.digest, [(message(each), each.size_bytes) for each in destinations])
    ) as pieces:
        for data in pieces:
            rest = memoryview(data)
            while rest:
                each = waiting[-1]
                elements = np.frombuffer(
                    rest, each.storage, min(each.box.size - start, len(rest) // each.storage.itemsize)
                )
                each.write(start, start + len(elements), partial(np.copyto, src=elements))
                rest, start = rest[elements.nbytes :], (start + len(elements)) % each.box.size
                if not start:
                    waiting.pop()
            done_bytes += len(data)
            context.report_progress(Progress("downloading", "weights", done_bytes, total_bytes))


class _Receiver:
    """Picks one box's elements out of the chunks of a file."""

    def __init__(self, destination: Destination, tensor: RecipeTensor) -> None:
        assert isinstance(tensor.source, Stored)
        self._destination, self._tensor, self._done = destination, tensor, 0
        self._offset_bytes, self._element_bytes = tensor.source.offset_bytes, STORAGE[tensor.source.dtype].itemsize
        ends = destination.box.span.start, destination.box.span.stop
        self.span = range(*(self._offset_bytes + index * self._element_bytes for index in ends))
        """The bytes of the file from its first element to its last."""

    def take(self, offset: int, data: memoryview) -> bool:
        """Takes the elements that end in this data. Returns whether it needs more."""
        box, end = self._destination.box, min(offset + len(data), self.span.stop)
        start, self._done = self._done, box.count_before((end - self._offset_bytes) // self._element_bytes)
        if start < self._done:
            filler = self._tensor.filler(lambda file: lambda start, stop: data[start - offset : stop - offset])
            piece = Piece(Part(box, self._tensor.dtype, filler), 0, start, self._done)
            self._destination.write(start, self._done, piece.fill)
        return end < self.span.stop


def _read_file(file: FileInfo, destinations: list[Destination], recipe: Recipe, blobs: Blobs) -> None:
    def receivers() -> list[_Receiver]:
        return sorted((_Receiver(each, recipe[each.stored.name]) for each in destinations), key=lambda r: -r.span.start)

    def receive(chunks: Iterator[Chunk]) -> None:
        waiting, active, tail = receivers(), [], b""
        for offset, data in chunks:
            while waiting and waiting[-1].span.start < offset + len(data):
                active.append(waiting.pop())
            window = memoryview(tail + data)  # A chunk may end within an element.
            active = [receiver for receiver in active if receiver.take(offset - len(tail), window)]
            tail = bytes(window[-_WIDEST_ELEMENT_BYTES:])

    # With the header, since the whole file has a digest and can be cached.
    is_whole = _wants_all(file, destinations, recipe)
    blobs.read(file, [range(file.size_bytes)] if is_whole else [each.span for each in receivers()], receive)
