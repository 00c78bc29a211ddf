"""An earlier build as a checkpoint. What the server has, or can make by itself, goes by digest, and no bytes move."""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from modelkiln.checkpoints.file import CheckpointFile, VirtualFile, VirtualTensor
from modelkiln.checkpoints.header import read_header
from modelkiln.checkpoints.local_files import LocalFiles
from modelkiln.checkpoints.safetensors_file import SafetensorsFile
from modelkiln.compile_calls import pinned_call
from modelkiln.errors import BuildError, IntegrityError, InvalidRequestError, InvalidSpecError, LoadError, NotFoundError
from modelkiln.manifest import FileInfo, Manifest, StoredTensor
from modelkiln.transport.blobs import Blobs, Chunk
from modelkiln.transport.builds import BuildFetcher
from modelkiln.transport.companions import can_be_made_again, use_companion, weight_files
from modelkiln.transport.tensors import read_boxes
from modelkiln.v1.compiler_pb2 import AxisRange, TensorBox
from modelkiln.weights.batches import Part, Piece
from modelkiln.weights.box_views import span_slices
from modelkiln.weights.boxes import Box
from modelkiln.weights.elements import STORAGE
from modelkiln.weights.recipe import Seeded, gives_known_answers, read_recipe

log = logging.getLogger("modelkiln")


def build_files(builds: BuildFetcher, build: Manifest | str | Path) -> list[CheckpointFile]:
    """`build` is a manifest, its digest, or a manifest.json, beside which may lie what the server no longer has."""
    folder = build.parent if isinstance(build, Path) else None
    if isinstance(build, Path):
        build = Manifest.read(build)
    manifest = build if isinstance(build, Manifest) else builds.compile(pinned_call(build)).manifest
    try:
        if files := _saved_files(builds.blobs, manifest, folder):
            return files
        reason = "it has neither safetensors nor a recipe, and a plugin or a formula made some of them"
    except NotFoundError as error:
        reason = error.message
    try:
        if files := _made_again(builds, manifest):
            return files
    except (BuildError, InvalidSpecError, NotFoundError) as error:
        reason = error.message
    hint = "compile it again, with the format safetensors or recipe"
    raise NotFoundError(f"the weights of the build {manifest.digest} cannot be found: {reason}\n  hint: {hint}")


def _saved_files(blobs: Blobs, manifest: Manifest, folder: Path | None) -> list[CheckpointFile]:
    return [_saved_file(blobs, file, folder) for file in weight_files(manifest)]


def _saved_file(blobs: Blobs, listed: FileInfo, folder: Path | None) -> CheckpointFile:
    try:
        return _ServerFile(blobs, listed)
    except NotFoundError:
        if folder is None or not (path := folder / Path(listed.name).name).exists():
            raise
    if (file := SafetensorsFile(path)).hash() != listed.digest:
        hint = "to use it as it is now, give the file itself as the weights"
        raise IntegrityError(f"{path} is not the file that the manifest beside it lists\n  hint: {hint}")
    return file


def _made_again(builds: BuildFetcher, manifest: Manifest) -> list[CheckpointFile]:
    """Empty if the same bytes cannot be had."""
    is_uploaded = all(file["digest"] for file in (manifest.checkpoint or {}).get("files", ()))
    if can_be_made_again(manifest) and is_uploaded:
        try:
            return use_companion(builds, manifest, "safetensors", partial(_saved_files, builds.blobs, folder=None))
        except (BuildError, InvalidRequestError, InvalidSpecError, LoadError) as error:  # It may be too large to keep.
            log.debug("the server makes no file of the build %s: %s", manifest.digest, error)
    if manifest.file("recipe"):
        return [_RecipeFile(builds.blobs, manifest)]
    if can_be_made_again(manifest):
        return [use_companion(builds, manifest, "recipe", partial(_RecipeFile, builds.blobs))]
    return []


class _ServerFile(CheckpointFile):
    def __init__(self, blobs: Blobs, listed: FileInfo) -> None:
        self._blobs, self._listed = blobs, listed
        self.name, self.size_bytes, self.digest = listed.name, listed.size_bytes, listed.digest
        self.header = read_header(self.name, self.size_bytes, self.read)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        def take(chunks: Iterator[Chunk]) -> None:
            for position, data in chunks:
                part = memoryview(data)[max(offset - position, 0) : max(offset + len(buffer) - position, 0)]
                buffer[max(position - offset, 0) :][: len(part)] = part

        self._blobs.read(self._listed, [range(offset, offset + len(buffer))], take)


class _RecipeFile(VirtualFile):
    """Made here from seeds and from files that were not uploaded. The server sends only what else there is."""

    def __init__(self, blobs: Blobs, served: Manifest) -> None:
        listed = served.file("recipe")
        assert listed is not None
        recipe, self._files = read_recipe(blobs.read_whole(listed)), LocalFiles(served)
        # With its own count of retries, so that reading for an upload does not renew that upload's.
        self._context, self._digest = copy.copy(blobs.context), served.digest
        can_seed = gives_known_answers(recipe.values())

        def virtual(stored: StoredTensor) -> VirtualTensor:
            tensor, read = recipe.get(stored.name), partial(self._download, stored)
            if tensor and (can_seed if isinstance(tensor.source, Seeded) else tensor.is_local):
                read = partial(_fill, Part(Box.of(stored.shape), stored.dtype, tensor.filler(self._files.reader)))
            return VirtualTensor(stored.name, stored.dtype, tuple(stored.shape), read, tuple(stored.aliases))

        with closing(self._files):
            super().__init__("build.safetensors", map(virtual, served.tensors))

    def close(self) -> None:
        self._files.close()

    def _download(self, stored: StoredTensor, start: int, stop: int, buffer: memoryview) -> None:
        boxes = []
        for box in span_slices(tuple(stored.shape), start, stop):
            message = TensorBox(name=stored.name, ranges=[AxisRange(start=each.start, stop=each.stop) for each in box])
            boxes.append((message, Box.of(stored.shape, box).size * STORAGE[stored.dtype].itemsize))
        for data in read_boxes(self._context, self._digest, boxes):
            buffer[: len(data)], buffer = data, buffer[len(data) :]


def _fill(part: Part, start: int, stop: int, buffer: memoryview) -> None:
    Piece(part, 0, start, stop).fill(np.frombuffer(buffer, STORAGE[part.dtype]))
