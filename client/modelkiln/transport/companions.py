"""Companion builds: a format that a pinned build lacks, compiled from the spec that its manifest holds."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import TypeVar

from modelkiln.checkpoints.local_files import LocalFiles
from modelkiln.compile_calls import compile_call
from modelkiln.errors import LoadError
from modelkiln.manifest import FileInfo, Manifest
from modelkiln.requests import BuildOptions, Document
from modelkiln.transport.builds import BuildFetcher, BuildInfo
from modelkiln.v1 import compiler_pb2

Outcome = TypeVar("Outcome")


def use_companion(
    builds: BuildFetcher,
    manifest: Manifest,
    format: str,
    read: Callable[[Manifest], Outcome],
    saved: Sequence[FileInfo] = (),
) -> Outcome:
    """Raises `LoadError` unless the spec still means the same model. A companion's recipe runs no plugin.

    `saved` are files of the build itself, to take the weights from in place of its seed and its checkpoint.
    """
    options = BuildOptions(seed=manifest.seed, dtype=manifest.dtype, check_inputs=manifest.check_inputs)
    spec = _without_key_rules(manifest) if saved and saved[0].format != "huggingface" else manifest.spec_json
    call = compile_call(Document(spec, "manifest.json"), [format], options, None)
    call.request.omit_constructed = True
    for file in saved:
        call.request.checkpoint.files.add(name=file.name, digest=file.digest, size_bytes=file.size_bytes)
    if format != "python" and manifest.checkpoint and not saved:
        call.request.checkpoint.CopyFrom(_checkpoint_of(manifest))

    def read_if_same(build: BuildInfo) -> Outcome:
        if build.manifest.plan_digest != manifest.plan_digest:
            raise LoadError(
                f'the build {manifest.digest} lacks the format "{format}", and this server makes another model of its '
                'spec\n  hint: compile with formats=["python", "recipe"] to pin both'
            )
        return read(build.manifest)

    return builds.use(call, read_if_same)


def can_be_made_again(manifest: Manifest) -> bool:
    """Whether a companion has the same weights. Those that torch makes may differ, unless a checkpoint has them."""
    return manifest.portable or bool(manifest.checkpoint and not manifest.checkpoint["partial"])


def weight_files(manifest: Manifest) -> list[FileInfo]:
    """The safetensors files of one of its formats. Those with the model's own keys are preferred."""
    for format in ("safetensors", "sharded_safetensors", "huggingface"):
        if files := [file for file in manifest.files if file.format == format and file.name.endswith(".safetensors")]:
            return files
    return []


def _without_key_rules(manifest: Manifest) -> str:
    """For files that have the model's own keys, which a rule could change."""
    return json.dumps({key: value for key, value in json.loads(manifest.spec_json).items() if key != "key_rules"})


def _checkpoint_of(manifest: Manifest) -> compiler_pb2.Checkpoint:
    """A manifest holds no headers, so those of files that were not uploaded are read again."""
    listed, files = manifest.checkpoint or {}, LocalFiles(manifest)
    message = compiler_pb2.Checkpoint(digest=listed["digest"], partial=listed["partial"], ignore=listed.get("ignore"))
    for rename in listed["renames"]:
        message.renames.add(from_prefix=rename["original"], to_prefix=rename["renamed"])
    if rules := listed.get("key_rules"):
        message.key_rules.name, message.key_rules.content = "manifest.json", rules.encode()
    for file in listed.get("files", ()):
        header = b"" if file["digest"] else files.open(file["name"]).header
        known = {key: file[key] for key in ("name", "size_bytes", "digest", "path", "fingerprint")}
        message.files.add(header=header, **known)
    return message
