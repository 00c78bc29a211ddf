"""Companion builds: a format that a pinned build lacks, compiled from the spec that its manifest holds."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from modelkiln.errors import LoadError
from modelkiln.manifest import Manifest
from modelkiln.requests import BuildOptions, Document, compile_call
from modelkiln.transport.builds import BuildFetcher, BuildInfo

Outcome = TypeVar("Outcome")


def use_companion(
    builds: BuildFetcher, manifest: Manifest, format: str, read: Callable[[Manifest], Outcome]
) -> Outcome:
    """Raises `LoadError` unless the spec still means the same model. A companion's recipe runs no plugin."""
    options = BuildOptions(seed=manifest.seed, dtype=manifest.dtype, check_inputs=manifest.check_inputs)
    call = compile_call(Document(manifest.spec_json, "manifest.json"), [format], options)
    call.request.omit_constructed = True
    if format == "recipe" and (checkpoint := manifest.checkpoint):
        call.request.checkpoint.digest, call.request.checkpoint.partial = checkpoint["digest"], checkpoint["partial"]
        for rename in checkpoint["renames"]:
            call.request.checkpoint.renames.add(from_prefix=rename["original"], to_prefix=rename["renamed"])

    def read_if_same(build: BuildInfo) -> Outcome:
        if build.manifest.plan_digest != manifest.plan_digest:
            raise LoadError(
                f'the build {manifest.digest} lacks the format "{format}", and this server makes another model of its '
                'spec\n  hint: compile with formats=["python", "recipe"] to pin both'
            )
        return read(build.manifest)

    return builds.use(call, read_if_same)
