"""`Client.load`: fetches model.py, constructs the module on the meta device, and fills its weights."""

from __future__ import annotations

import logging

import torch
from torch import nn

from modelkiln.errors import BuildError, LoadError
from modelkiln.loading.modules import Device, construct
from modelkiln.loading.weights import fill
from modelkiln.manifest import Manifest
from modelkiln.requests import BuildOptions, Document, Spec, compile_call
from modelkiln.transport.builds import BuildFetcher, BuildInfo

log = logging.getLogger("modelkiln")


def load(builds: BuildFetcher, spec: Spec | Manifest, device: Device, options: BuildOptions) -> nn.Module:
    on_meta = torch.device(device).type == "meta"
    call = compile_call(spec, ["python"] if on_meta else ["python", "safetensors"], options)

    def make(manifest: Manifest) -> nn.Module:
        model = construct(_source(builds, manifest), manifest, on_meta=on_meta)
        if not on_meta:
            fill(model, manifest, builds.blobs, device)
            # The caller gets only the module, which does not show that weights were seeded, or became infinite.
            for warning in manifest.warnings:
                if warning.code.startswith("checkpoint-"):
                    log.warning("%s", warning)
        return model.train(manifest.mode != "eval")

    def make_if_built(build: BuildInfo) -> nn.Module:
        if build.failures:
            raise BuildError("the model could not be built", build.failures)
        return make(build.manifest)

    return make(spec) if isinstance(spec, Manifest) else builds.use(call, make_if_built)


def _source(builds: BuildFetcher, manifest: Manifest) -> bytes:
    if (file := manifest.file("python")) is not None:
        return builds.blobs.read_whole(file)

    # A pinned build that was compiled without its source. The source follows from the spec, which the manifest holds.
    def read(build: BuildInfo) -> bytes:
        if build.manifest.plan_digest != manifest.plan_digest:
            raise LoadError(
                f"the build {manifest.digest} has no model.py, and this server makes another model of its spec\n"
                '  hint: compile with formats=["python", "safetensors"] to pin both'
            )
        return _source(builds, build.manifest)

    options = BuildOptions(dtype=manifest.dtype, check_inputs=manifest.check_inputs)
    return builds.use(compile_call(Document(manifest.spec_json, "manifest.json"), ["python"], options), read)
