"""The sources of a build's weights for this rank: what it generates from the recipe, and what it downloads."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from modelkiln.errors import BuildError, InvalidRequestError, InvalidSpecError, LoadError, NotFoundError, ServerError
from modelkiln.loading.companions import use_companion
from modelkiln.loading.destinations import Destination
from modelkiln.loading.downloading import download
from modelkiln.loading.generating import generate
from modelkiln.manifest import Manifest
from modelkiln.transport.blobs import Blobs
from modelkiln.transport.builds import BuildFetcher
from modelkiln.transport.local_cache import LocalCache
from modelkiln.weights.recipe import Recipe, Seeded, gives_known_answers, read_recipe, safetensors_recipe

log = logging.getLogger("modelkiln")

_NO_COMPANION = (BuildError, InvalidRequestError, InvalidSpecError, LoadError, NotFoundError, ServerError)


@dataclass(frozen=True)
class WeightSources:
    manifest: Manifest
    recipe: Recipe
    """Empty if the server can give none."""
    served: Manifest
    """The build to download from: this one, or its companion."""
    served_recipe: Recipe

    def write(self, destinations: Iterable[Destination], blobs: Blobs) -> None:
        wanted = [each for each in destinations if each.size_bytes]
        known = (self.recipe.get(each.stored.name) for each in wanted)
        seeded = {tensor.name: tensor for tensor in known if tensor and isinstance(tensor.source, Seeded)}
        if not gives_known_answers(seeded.values()):
            log.warning("this machine's arithmetic does not give the recipe's known values, so weights are downloaded")
            seeded = {}
        download([each for each in wanted if each.stored.name not in seeded], self.served, self.served_recipe, blobs)
        generate([each for each in wanted if each.stored.name in seeded], seeded, blobs.context)


def find_sources(builds: BuildFetcher, manifest: Manifest) -> WeightSources:
    in_file, cache = safetensors_recipe(manifest), builds.blobs.cache

    def content_of(build: Manifest) -> bytes:
        file = build.file("recipe")
        assert file is not None
        return builds.blobs.read_whole(file)

    def following(served: Manifest) -> WeightSources:
        recipe = read_recipe(content_of(served))
        return WeightSources(manifest, recipe, served, in_file or recipe)

    if manifest.file("recipe"):
        return following(manifest)
    reason = "a plugin made some of them" if manifest.plugins else "the server computed some of them"
    try:
        if in_file is None and manifest.portable:
            return use_companion(builds, manifest, "recipe", following)
        if in_file is not None and _is_worth_a_recipe(manifest, cache):
            fetch = partial(use_companion, builds, manifest, "recipe", content_of)
            # So that a host that has loaded a build can do so again with no server.
            content = cache.memoised(f"recipe 1 of {manifest.digest}", fetch) if cache else fetch()
            return WeightSources(manifest, read_recipe(content), manifest, in_file)
    except _NO_COMPANION as error:
        reason = error.message.partition("\n")[0]
        log.debug("the build %s has no recipe: %s", manifest.digest, error)
    if in_file is None:
        hint = 'hint: compile it with the format "recipe"'
        raise LoadError(f"this build has no weights to read, and they cannot be made again: {reason}\n  {hint}")
    return WeightSources(manifest, {}, manifest, in_file)


def _is_worth_a_recipe(manifest: Manifest, cache: LocalCache | None) -> bool:
    """A whole checkpoint leaves nothing to seed. A host's cache shares only whole files, so it needs all or none."""
    checkpoint, file = manifest.checkpoint, manifest.file("safetensors")
    if cache is None:
        return not checkpoint or checkpoint["partial"]
    return manifest.portable and not checkpoint and not (file and cache.has(file))
