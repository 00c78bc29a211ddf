"""The sources of a build's weights for this rank: what it generates from the recipe, and what it downloads."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import dataclass

from modelkiln.errors import BuildError, InvalidRequestError, InvalidSpecError, LoadError, NotFoundError, ServerError
from modelkiln.loading.companions import use_companion
from modelkiln.loading.destinations import Destination
from modelkiln.loading.downloading import download
from modelkiln.loading.generating import generate
from modelkiln.manifest import Manifest
from modelkiln.transport.blobs import Blobs
from modelkiln.transport.builds import BuildFetcher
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
    in_file = safetensors_recipe(manifest)

    def following(served: Manifest) -> WeightSources:
        file = served.file("recipe")
        assert file is not None
        recipe = read_recipe(builds.blobs.read_whole(file))
        if in_file is None:
            return WeightSources(manifest, recipe, served, recipe)
        return WeightSources(manifest, recipe, manifest, in_file)

    if manifest.file("recipe"):
        return following(manifest)
    reason = "a plugin made some of them"
    if manifest.portable if in_file is None else _is_worth_a_recipe(manifest, builds.blobs):
        try:
            return use_companion(builds, manifest, "recipe", following)
        except _NO_COMPANION as error:
            reason = error.message.partition("\n")[0]
            log.debug("the build %s has no recipe: %s", manifest.digest, error)
    if in_file is None:
        hint = 'hint: compile it with the format "recipe"'
        raise LoadError(f"this build has no weights to read, and they cannot be made again: {reason}\n  {hint}")
    return WeightSources(manifest, {}, manifest, in_file)


def _is_worth_a_recipe(manifest: Manifest, blobs: Blobs) -> bool:
    """A whole checkpoint leaves nothing to seed, and a file in the host's cache needs no server at all."""
    checkpoint, file = manifest.to_dict()["checkpoint"], manifest.file("safetensors")
    return (not checkpoint or checkpoint["partial"]) and not (blobs.cache and file and blobs.cache.has(file))
