"""The sources of a build's weights for this rank: what it generates, what it reads, and what it downloads."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from modelkiln.checkpoints.file import CheckpointFile
from modelkiln.checkpoints.local_files import LocalFiles
from modelkiln.errors import BuildError, InvalidRequestError, InvalidSpecError, LoadError, NotFoundError, ServerError
from modelkiln.loading.destinations import Destination
from modelkiln.loading.downloading import download
from modelkiln.loading.generating import generate
from modelkiln.loading.local_reading import LocalReading
from modelkiln.manifest import Manifest
from modelkiln.report_data import Diagnostic
from modelkiln.transport.blobs import Blobs
from modelkiln.transport.builds import BuildFetcher
from modelkiln.transport.companions import can_be_made_again, use_companion, weight_files
from modelkiln.transport.local_cache import LocalCache
from modelkiln.weights.elements import Filler
from modelkiln.weights.recipe import Recipe, Seeded, gives_known_answers, read_recipe, safetensors_recipe

log = logging.getLogger("modelkiln")

NO_COMPANION = (BuildError, InvalidRequestError, InvalidSpecError, LoadError, NotFoundError, ServerError)


@dataclass(frozen=True)
class WeightSources:
    manifest: Manifest
    recipe: Recipe
    """Empty if the server can give none."""
    served: Manifest
    """The build to download from: this one, or its companion."""
    served_recipe: Recipe
    files: LocalFiles

    def open_files(self, names: Iterable[str]) -> None:
        """Raises if these tensors need a file that this rank cannot see, or that has changed."""
        for tensor in filter(None, map(self.recipe.get, names)):
            for file in tensor.files if tensor.is_local else ():
                self.files.open(file.name)

    def write(self, destinations: Iterable[Destination], blobs: Blobs) -> None:
        wanted = [each for each in destinations if each.size_bytes]
        known = [tensor for each in wanted if (tensor := self.recipe.get(each.stored.name))]
        seeded = {tensor.name: tensor for tensor in known if isinstance(tensor.source, Seeded)}
        if not gives_known_answers(seeded.values()):
            log.warning("this machine's arithmetic does not give the recipe's known values, so weights are downloaded")
            seeded = {}
        made = seeded.keys() | {tensor.name for tensor in known if tensor.is_local}
        download([each for each in wanted if each.stored.name not in made], self.served, self.served_recipe, blobs)
        reading = LocalReading(self.files)

        def filler_of(each: Destination) -> Filler:
            return reading.filler(self.recipe[each.stored.name], each.box)

        with closing(self.files):
            stage = "generating" if len(made) == len(seeded) else "reading"
            generate([each for each in wanted if each.stored.name in made], filler_of, stage, blobs.context)
        if warning := reading.warning():
            log.warning("%s", warning)


def checkpoint_warnings(manifest: Manifest) -> list[Diagnostic]:
    return [warning for warning in manifest.warnings if warning.code.startswith(("checkpoint-", "unused-pattern"))]


def find_sources(builds: BuildFetcher, manifest: Manifest, opened: Iterable[CheckpointFile] = ()) -> WeightSources:
    """`opened` are the checkpoint's files, if this call was given them."""
    files = LocalFiles(manifest, opened)
    in_file, cache = safetensors_recipe(manifest), builds.blobs.cache

    def content_of(build: Manifest) -> bytes:
        file = build.file("recipe")
        assert file is not None
        return builds.blobs.read_whole(file)

    def following(served: Manifest) -> WeightSources:
        recipe = read_recipe(content_of(served))
        if served is not manifest:  # Whoever compiled the manifest has not seen these.
            for warning in checkpoint_warnings(served):
                log.warning("%s", warning)
        return WeightSources(manifest, recipe, served, in_file or recipe, files)

    if manifest.file("recipe"):
        return following(manifest)
    reason = "a plugin made some of them" if manifest.plugins else "the server computed some of them"
    try:
        if in_file is None and can_be_made_again(manifest):
            return use_companion(builds, manifest, "recipe", following)
        if in_file is None and (shards := weight_files(manifest)):
            return use_companion(builds, manifest, "recipe", following, shards)
        if in_file is not None and _is_worth_a_recipe(manifest, cache):
            fetch = partial(use_companion, builds, manifest, "recipe", content_of)
            # So that a host that has loaded a build can do so again with no server.
            content = cache.memoised(f"recipe 1 of {manifest.digest}", fetch) if cache else fetch()
            return WeightSources(manifest, read_recipe(content), manifest, in_file, files)
    except NO_COMPANION as error:
        if in_file is None and any(each.code.startswith("checkpoint-") for each in error.diagnostics):
            # The format "python" reads no checkpoint, so this is the first that anyone hears of it.
            raise LoadError("this build's checkpoint does not fit its model", error.diagnostics) from None
        reason = error.message.partition("\n")[0]
        log.debug("the build %s has no recipe: %s", manifest.digest, error)
    if in_file is None:
        hint = 'hint: compile it with the format "recipe"'
        raise LoadError(f"this build has no weights to read, and they cannot be made again: {reason}\n  {hint}")
    return WeightSources(manifest, {}, manifest, in_file, files)


def _is_worth_a_recipe(manifest: Manifest, cache: LocalCache | None) -> bool:
    """A whole checkpoint leaves nothing to seed. A host's cache shares only whole files, so it needs all or none."""
    checkpoint, file = manifest.checkpoint, manifest.file("safetensors")
    if cache is None:
        return not checkpoint or checkpoint["partial"]
    return manifest.portable and not checkpoint and not (file and cache.has(file))
