"""`Client.load`: fetches model.py and the recipe, constructs the module on the meta device, and fills its weights."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from functools import partial

import torch
from torch import nn

from modelkiln.compile_calls import compile_call
from modelkiln.errors import BuildError, InvalidRequestError
from modelkiln.loading.buffers import unstored_tensors
from modelkiln.loading.memory import check_fits
from modelkiln.loading.modules import Device, construct
from modelkiln.loading.sources import NO_COMPANION, checkpoint_warnings, find_sources
from modelkiln.loading.weights import fill
from modelkiln.manifest import Manifest
from modelkiln.report_data import Diagnostic
from modelkiln.requests import BuildOptions, Spec
from modelkiln.transport.builds import UNSHARED, BuildFetcher, BuildInfo
from modelkiln.transport.companions import use_companion
from modelkiln.transport.earlier_builds import build_files

log = logging.getLogger("modelkiln")

_OLDER_SERVER = "there is no format 'recipe'"


def load(builds: BuildFetcher, spec: Spec | Manifest, device: Device, options: BuildOptions) -> nn.Module:
    on_meta = torch.device(device).type == "meta"
    formats, open_build = (["python"], None) if on_meta else (["python", "recipe"], partial(build_files, builds))
    call = compile_call(spec, formats, options, open_build, is_load=True)
    files = call.checkpoint.files if call.checkpoint else ()

    def make(manifest: Manifest, diagnostics: Iterable[Diagnostic] = ()) -> nn.Module:
        check_fits(sum(tensor.size_bytes for tensor in manifest.tensors), torch.device(device))
        model = construct(_source(builds, manifest), manifest, on_meta=on_meta)
        if not on_meta:
            fill(model, find_sources(builds, manifest, files), builds.blobs, device)
        # The caller gets only the module, which does not show that a field was skipped, or that weights were seeded.
        for warning in [*(each for each in diagnostics if each.severity == "warning"), *checkpoint_warnings(manifest)]:
            log.warning("%s", warning)
        return model.train(manifest.mode != "eval")

    def make_if_built(build: BuildInfo) -> nn.Module:
        if build.failures:
            raise BuildError("the model could not be built", build.failures)
        return make(build.manifest, [each for each in build.diagnostics if each != UNSHARED])

    if isinstance(spec, Manifest):
        return make(spec)
    try:
        return builds.use(call, make_if_built)
    except InvalidRequestError as error:
        if not error.message.startswith(_OLDER_SERVER):
            raise
    call.request.formats[-1] = "safetensors"
    return builds.use(call, make_if_built)


def unstored_values(builds: BuildFetcher, manifest: Manifest) -> dict[str, torch.Tensor]:
    """A build's non-persistent buffers, which only its model.py computes. There are none if that cannot be had."""
    try:
        return (
            {} if manifest.plugins else unstored_tensors(construct(_source(builds, manifest), manifest, on_meta=True))
        )
    except NO_COMPANION as error:
        log.debug("the build %s has no model.py: %s", manifest.digest, error)
        return {}


def _source(builds: BuildFetcher, manifest: Manifest) -> bytes:
    if (file := manifest.file("python")) is not None:
        return builds.blobs.read_whole(file)
    return use_companion(builds, manifest, "python", partial(_source, builds))
