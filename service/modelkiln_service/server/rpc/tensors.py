"""The ReadTensors RPC: boxes of a build's tensors, made from its recipe or gathered from its files as they are sent."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from threading import Semaphore
from typing import NamedTuple

from cachetools import LRUCache
from grpc import StatusCode

from modelkiln.manifest import Manifest
from modelkiln.transport.tensors import BOXES_PER_CALL
from modelkiln.v1 import compiler_pb2 as pb
from modelkiln.weights.batches import Part, Piece, batch_content, batches
from modelkiln.weights.boxes import Box
from modelkiln.weights.elements import STORAGE, Filler
from modelkiln.weights.expressions import ELEMENT_BYTES, Expression, Permutation, walk
from modelkiln.weights.recipe import (
    Recipe,
    RecipeTensor,
    SourceFile,
    Stored,
    gives_known_answers,
    read_recipe,
    safetensors_recipe,
)
from modelkiln.weights.stored import Read
from modelkiln_service.server.errors import StatusError, checked_digest, invalid
from modelkiln_service.server.rpc.context import RpcContext
from modelkiln_service.server.rpc.file_streaming import send_messages, tensors_piece
from modelkiln_service.server.rpc.manifest_cache import stored_manifest
from modelkiln_service.server.rpc.send_budget import StreamShare
from modelkiln_service.store.blobs import REQUEST_COST_BYTES
from modelkiln_service.store.remote_reader import RemoteBlobReader
from modelkiln_service.store.single_flight import SharedCalls
from modelkiln_service.store.thread_pool import ThreadPool
from modelkiln_service.store.tiered_store import Store

_CACHED_KEYS = 200_000
_BANDED_CALLS = 2
"""A transposed tensor is read far faster in bands, but each takes tens of megabytes, so only a few calls use them."""
_UNBANDED_ELEMENTS = 1 << 20


class _ParsedRecipe(NamedTuple):
    recipe: Recipe
    blobs: tuple[str, ...]
    """The digests of what it was read from."""


class _Fillers:
    """One call's fillers. An expression may have a thousand leaves, so each is made off the loop, when first called."""

    def __init__(self, reader: Callable[[SourceFile], Read], may_use_bands: bool) -> None:
        self._reader = reader
        self._may_use_bands = may_use_bands
        self._last: tuple[tuple[str, Box | None], Filler] | None = None

    def __call__(self, tensor: RecipeTensor, box: Box) -> Filler:
        banded = box if self._may_use_bands and box.size > _UNBANDED_ELEMENTS else None
        if banded or self._last is None or self._last[0] != (tensor.name, None):
            made = cache(partial(tensor.filler, self._reader, banded))
            self._last = (tensor.name, banded), lambda runs, out: made()(runs, out)
        return self._last[1]


class TensorHandler:
    def __init__(self, store: Store, threads: int) -> None:
        self._store = store
        # Its own, so that a crowd of ranks does not hold up the short reads of other calls.
        self._threads = ThreadPool(threads, "tensors")
        self._recipes: LRUCache[str, _ParsedRecipe] = LRUCache(
            _CACHED_KEYS, lambda parsed: min(len(parsed.recipe) + 1, _CACHED_KEYS)
        )
        self._readings: SharedCalls[_ParsedRecipe] = SharedCalls()
        self._bands = Semaphore(_BANDED_CALLS)

    async def read(self, data: bytes, context: RpcContext) -> None:
        request = pb.ReadTensorsRequest.FromString(data)
        if len(request.boxes) > BOXES_PER_CALL:
            raise invalid(f"the request has {len(request.boxes):,} boxes, and one call takes {BOXES_PER_CALL:,}")
        recipe = await self._recipe(checked_digest(request.manifest_digest))
        total_bytes, costs, permutes = await self._threads.run(partial(_checked_costs, request, recipe), context.peer)
        with ExitStack() as held:
            readers = {file: held.enter_context(await self._store.open_ranges(file.digest)) for file in costs}
            for file, reader in readers.items():
                reader.will_read(costs[file])
            remote = (each.threads for each in readers.values() if isinstance(each, RemoteBlobReader))
            threads = next(remote, self._threads)

            if may_use_bands := permutes and self._bands.acquire(blocking=False):
                held.callback(self._bands.release)
            filler_of = _Fillers(lambda file: readers[file].read, may_use_bands)

            def parts() -> Iterator[Part]:
                """Made as they are sent: kept, the boxes of a thousand ranks would take hundreds of megabytes."""
                for tensor, box in _checked_boxes(request, recipe):
                    yield Part(box, tensor.dtype, filler_of(tensor, box))

            messages = _messages(parts, request.offset_bytes, context.share)
            await send_messages(context, messages, "ReadTensors", threads, total_bytes)

    async def _recipe(self, digest: str) -> Recipe:
        if (parsed := self._recipes.get(digest)) is None:
            parsed = self._recipes[digest] = await self._readings.run(digest, partial(self._read_recipe, digest))
        for blob in parsed.blobs:  # Or they would be evicted while the build is in use.
            self._store.disk.touch_blob(blob)
        return parsed.recipe

    async def _read_recipe(self, digest: str) -> _ParsedRecipe:
        manifest = await asyncio.to_thread(Manifest.parse, await stored_manifest(self._store, digest))
        if (recipe := await asyncio.to_thread(safetensors_recipe, manifest)) is not None:
            return _ParsedRecipe(recipe, (digest,))
        if (file := manifest.file("recipe")) is None:
            raise StatusError(StatusCode.FAILED_PRECONDITION, 'that build has no weights: add the format "recipe"')
        with await self._store.open(file.digest) as reader:
            recipe = await asyncio.to_thread(lambda: read_recipe(reader.read(0, file.size_bytes)))
        if not await asyncio.to_thread(gives_known_answers, recipe.values()):
            raise StatusError(StatusCode.INTERNAL, "this server's arithmetic disagrees with the recipe's known values")
        return _ParsedRecipe(recipe, (digest, file.digest))


def _checked_costs(request: pb.ReadTensorsRequest, recipe: Recipe) -> tuple[int, Counter[SourceFile], bool]:
    """Checks the whole request. Returns its size, how much of each file it reads, and whether it permutes axes."""
    costs, skipped_bytes, total_bytes = Counter[SourceFile](), request.offset_bytes, 0
    derived: dict[str, RecipeTensor] = {}
    for tensor, box in _checked_boxes(request, recipe):
        element_bytes = STORAGE[tensor.dtype].itemsize
        total_bytes += (size_bytes := box.size * element_bytes)
        if skipped_bytes < size_bytes and skipped_bytes % element_bytes:
            raise invalid(f"offset_bytes is {request.offset_bytes:,}, which splits an element of {tensor.name}")
        skipped_bytes = max(skipped_bytes - size_bytes, 0)
        if isinstance(tensor.source, Stored) and not tensor.copies:
            costs[tensor.source.file] += size_bytes and len(box.span) * element_bytes + REQUEST_COST_BYTES
        else:
            derived[tensor.name] = tensor
    # A box of an expression may be spread over the whole of its operands.
    for leaf in (leaf for tensor in derived.values() for leaf in tensor.stored):
        assert isinstance(leaf.source, Stored)
        costs[leaf.source.file] += leaf.size * ELEMENT_BYTES[leaf.dtype] + REQUEST_COST_BYTES
    if absent := next((file for file in costs if not file.digest), None):
        problem = f"{absent.name} was not uploaded, so only a rank that has the file can read its tensors"
        raise StatusError(StatusCode.FAILED_PRECONDITION, f"{problem}: upgrade modelkiln, or compile with --upload")
    if skipped_bytes:
        raise StatusError(StatusCode.OUT_OF_RANGE, f"offset_bytes is {skipped_bytes:,} past the end of the boxes")
    steps = (step for each in derived.values() if isinstance(each.source, Expression) for step in walk(each.source))
    return total_bytes, costs, any(isinstance(step.source, Permutation) for step in steps)


def _checked_boxes(request: pb.ReadTensorsRequest, recipe: Recipe) -> Iterator[tuple[RecipeTensor, Box]]:
    for wanted in request.boxes:
        if (tensor := recipe.get(wanted.name)) is None:
            raise StatusError(StatusCode.NOT_FOUND, f"that build has no tensor named {wanted.name!r:.200}")
        yield tensor, _checked_box(wanted, tensor)


def _checked_box(wanted: pb.TensorBox, tensor: RecipeTensor) -> Box:
    of_tensor = f"of {wanted.name}, whose shape is {list(tensor.shape)}"
    if len(wanted.ranges) > len(tensor.shape):
        raise invalid(f"there are {len(wanted.ranges):,} ranges for the axes {of_tensor}")
    for axis, (each, size) in enumerate(zip(wanted.ranges, tensor.shape, strict=False)):
        if not each.start <= each.stop <= size:
            raise StatusError(StatusCode.OUT_OF_RANGE, f"{each.start} to {each.stop} is not on axis {axis} {of_tensor}")
    return Box.of(tensor.shape, [slice(each.start, each.stop, each.step or 1) for each in wanted.ranges])


def _messages(
    parts: Callable[[], Iterator[Part]], offset_bytes: int, share: StreamShare
) -> Iterator[tuple[Callable[[], bytes], int]]:
    def message(offset_bytes: int, batch: list[Piece]) -> bytes:
        return tensors_piece(offset_bytes, batch_content(batch))

    for batch in batches(parts(), piece_bytes := share.piece_bytes, offset_bytes):
        yield partial(message, offset_bytes, batch), (size_bytes := sum(piece.size_bytes for piece in batch))
        offset_bytes += size_bytes
        if share.piece_bytes != piece_bytes:
            yield from _messages(parts, offset_bytes, share)
            return
