"""CompileCall: the arguments of `compile` or `load`, as a request and the local files that go with it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from modelkiln import requests
from modelkiln.checkpoints import hub
from modelkiln.checkpoints.model_folders import carried_files, is_folder_spec, is_model_folder
from modelkiln.digests import DIGEST
from modelkiln.errors import InvalidRequestError
from modelkiln.files import CONFIG_NAME, Inputs
from modelkiln.manifest import Manifest, is_digest
from modelkiln.requests import BuildOptions, Spec
from modelkiln.settings import full_path, user_path
from modelkiln.text import as_text
from modelkiln.v1 import compiler_pb2

if TYPE_CHECKING:
    from modelkiln.checkpoints.checkpoint import Checkpoint
    from modelkiln.checkpoints.finding import OpenBuild, Weights

_BUILT_FROM_HEADERS = {"python", "recipe"}
SHARDED_FORMATS = ("huggingface", "sharded_safetensors")
_NEED_WEIGHTS = ("renames", "partial", "ignore", "key_rules", "upload")


@dataclass(frozen=True, slots=True)
class CompileCall:
    request: compiler_pb2.CompileRequest
    """Its checkpoint has only the options. How the files are added depends on the formats, and on the server."""
    checkpoint: Checkpoint | None = None
    inputs: Inputs = field(default_factory=dict)
    carried: Mapping[str, Path] = field(default_factory=dict)
    """Files to copy beside those of the format "huggingface", by name."""


def pinned_call(manifest_digest: str, formats: Iterable[str] | None = None) -> CompileCall:
    if not isinstance(manifest_digest, str) or not DIGEST.fullmatch(manifest_digest):
        hint = 'kiln.compile(spec, ["python", "recipe"]).manifest gives one'
        raise InvalidRequestError(f"expected a manifest or its digest, not {manifest_digest!r}\n  hint: {hint}")
    return CompileCall(compiler_pb2.CompileRequest(manifest_digest=manifest_digest, formats=formats))


def compile_call(
    spec: Spec | Manifest,
    formats: Iterable[str] | None,
    options: BuildOptions,
    open_build: OpenBuild | None,
    *,
    is_load: bool = False,
) -> CompileCall:
    """With no `open_build`, the call has no weights, and none are looked for or fetched."""
    if unknown := options.keys() - BuildOptions.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    formats = [formats] if isinstance(formats, str) else list(formats or ())
    if isinstance(spec, Manifest) or is_digest(spec):
        if given := [name for name, value in options.items() if value or name == "seed"]:
            raise InvalidRequestError(f"a manifest fixes the whole build, so {given[0]} cannot be given with it")
        return pinned_call(spec.digest if isinstance(spec, Manifest) else spec, formats)

    carries, weights = "huggingface" in formats, options.get("weights")
    if hub.is_hub_name(name := spec):
        spec = hub.fetch(name, weights=bool(open_build) and (weights is None or _is(weights, name)), extras=carries)
        weights = spec if _is(weights, name) else weights
    libraries = requests.listed(options.get("libraries"))
    request, inputs = _request(spec, libraries, formats, options), requests.source_files(spec, libraries)
    if weights is None and is_folder_spec(spec):
        weights = user_path(spec)
    if weights is None and (given := [name for name in _NEED_WEIGHTS if options.get(name)]):
        raise InvalidRequestError(f"{given[0]} applies to weights, and none were given")

    folders = [path.parent for path, role in inputs.items() if role == "spec" and path.name == CONFIG_NAME]
    checkpoint = None
    if weights is not None and open_build:
        # Only now, since the readers import NumPy, which would slow every command.
        from modelkiln.checkpoints.checkpoint import Checkpoint
        from modelkiln.checkpoints.finding import find_weights

        if hub.is_hub_name(weights):
            weights = hub.fetch(weights, weights=True, extras=carries)
        request.checkpoint.CopyFrom(_checkpoint_options(options))
        if isinstance(rules := options.get("key_rules"), str | os.PathLike):
            inputs[full_path(rules)] = "file of key rules"
        files, paths = find_weights(weights, open_build)
        inputs |= {path.absolute(): "checkpoint" for path in paths}
        if isinstance(weights, str | os.PathLike) and is_model_folder(weights):
            folders.append(user_path(weights))
            inputs.setdefault(full_path(weights) / CONFIG_NAME, "checkpoint's config")
        has_no_path = not all(file.path or file.digest for file in files)
        checkpoint = Checkpoint(files, _uploads(weights, has_no_path, formats, options.get("upload"), is_load=is_load))
    return CompileCall(request, checkpoint, inputs, carried_files(folders) if carries else {})


def _is(weights: object, name: str) -> bool:
    return isinstance(weights, str) and weights == name


def _request(
    spec: Spec, libraries: list[requests.Library], formats: list[str], options: BuildOptions
) -> compiler_pb2.CompileRequest:
    request = compiler_pb2.CompileRequest(
        source=requests.model_source(spec, options.get("overrides"), libraries),
        formats=formats,
        seed=requests.whole_number("the seed", options.get("seed", 0), 0, 2**64),
        dtype=requests.dtype_name(options.get("dtype")),
        mode=options.get("mode") or "",
        check_inputs=options.get("check_inputs", False),
    )
    if (size := options.get("max_shard_bytes")) is not None:
        request.formats[:] = _sharded(formats or ["safetensors"])
        request.max_shard_bytes = requests.byte_count("max_shard_bytes", size)
    return request


def _sharded(formats: list[str]) -> list[str]:
    if not set(formats).isdisjoint(SHARDED_FORMATS):
        return formats
    if "safetensors" not in formats:
        raise InvalidRequestError("a size of shards applies only to the formats safetensors and huggingface")
    return ["sharded_safetensors" if each == "safetensors" else each for each in formats]


def _checkpoint_options(options: BuildOptions) -> compiler_pb2.Checkpoint:
    ignore = requests.names_of("ignore", options.get("ignore") or None)
    message = compiler_pb2.Checkpoint(partial=options.get("partial", False), ignore=ignore)
    for old, new in (options.get("renames") or {}).items():
        message.renames.add(from_prefix=as_text(old), to_prefix=as_text(new))
    if rules := options.get("key_rules"):
        message.key_rules.CopyFrom(requests.document(rules))
    return message


def _uploads(weights: Weights, has_no_path: bool, formats: list[str], upload: bool | None, *, is_load: bool) -> bool:
    """`load` reads the files itself. After `compile`, other ranks will, unless they may be unable to."""
    if is_load:
        return bool(upload)
    needs_bytes = not _BUILT_FROM_HEADERS.issuperset(formats or ["safetensors"])
    if upload is None:
        is_one_file = isinstance(weights, str | os.PathLike) and _is_safetensors_file(user_path(weights))
        return needs_bytes or has_no_path or is_one_file
    if not upload and needs_bytes:
        raise InvalidRequestError("only the formats python and recipe can be built with no upload of the weights")
    if not upload and has_no_path:
        raise InvalidRequestError("no rank could find these weights with no upload, since they are not in a file")
    return upload


def _is_safetensors_file(path: Path) -> bool:
    return path.suffix != ".json" and os.path.isfile(path)  # noqa: PTH113 - Path raises on a name that is too long
