"""Request building: a caller's arguments, checked and converted to protobuf messages."""

from __future__ import annotations

import json
import operator
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypedDict, TypeGuard

from modelkiln.errors import InvalidRequestError
from modelkiln.files import Inputs, digest_of_file, read_file
from modelkiln.manifest import DIGEST, Manifest
from modelkiln.settings import StrPath, full_path, user_path
from modelkiln.v1 import compiler_pb2, spec_pb2
from modelkiln.values import write_value

_PRESET_NAME = re.compile(r"[A-Za-z_][\w-]*(@[\w.]+)?")


class BuiltSpec(Protocol):
    def to_proto(self) -> spec_pb2.ModelSpec: ...


@dataclass(frozen=True, slots=True)
class Document:
    """A spec or a library that is already in memory, in any notation. Its name appears in diagnostics."""

    content: str | bytes
    name: str = ""


class YamlText(str):
    """An override's value as a person typed it, for the server to read."""


Library = StrPath | Mapping[str, Any] | Document
Spec = Library | BuiltSpec | spec_pb2.ModelSpec
"""A path, a preset's name, a dict, a document or a built spec."""


class SourceOptions(TypedDict, total=False):
    overrides: Mapping[str, Any] | None
    """By a param's name, or by a node's path or pattern and then a param: {"depth": 4, "head.out_features": 10}."""
    libraries: Iterable[Library] | None


class BuildOptions(SourceOptions, total=False):
    seed: int
    dtype: object
    """A name such as "bfloat16", or a torch dtype."""
    mode: str | None
    check_inputs: bool
    weights: StrPath | None
    """A safetensors checkpoint, in place of seeded weights."""
    renames: Mapping[str, str] | None
    """Prefixes of the checkpoint's keys, and what they become."""
    partial: bool
    """Seed what the checkpoint lacks, and ignore what it has in excess."""


@dataclass(frozen=True, slots=True)
class CompileCall:
    """A request to compile, and the checkpoint to upload if the server turns out to lack it."""

    request: compiler_pb2.CompileRequest
    weights: Path | None = None
    inputs: Inputs = field(default_factory=dict)


def source_files(spec: Spec, libraries: Iterable[Library]) -> dict[Path, str]:
    """The files that a spec and its libraries may name, each with its role."""
    named = [*((library, "library") for library in libraries), (spec, "spec")]
    return {full_path(each): role for each, role in named if isinstance(each, str | os.PathLike)}


def model_source(
    spec: Spec, overrides: Mapping[str, Any] | None = None, libraries: Iterable[Library] | None = None
) -> compiler_pb2.ModelSource:
    source = compiler_pb2.ModelSource(
        libraries=[_document(library) for library in _listed(libraries)],
        overrides=[_override(key, value) for key, value in (overrides or {}).items()],
    )
    if isinstance(spec, spec_pb2.ModelSpec):
        source.spec.CopyFrom(spec)
    elif hasattr(spec, "to_proto"):
        source.spec.CopyFrom(spec.to_proto())
    elif isinstance(spec, str) and _PRESET_NAME.fullmatch(spec) and not _is_file(spec):
        source.preset = spec
    else:
        source.document.CopyFrom(_document(spec))
    return source


def validate_request(
    source: compiler_pb2.ModelSource, sizes: Mapping[str, int] | None, dtype: object, nodes: bool
) -> compiler_pb2.ValidateRequest:
    given = (sizes or {}).items()
    checked = {as_text(name): _integer(f"the size {name}", size, -(2**63), 2**63) for name, size in given}
    return compiler_pb2.ValidateRequest(source=source, sizes=checked, dtype=_dtype(dtype), include_nodes=nodes)


def is_digest(spec: object) -> TypeGuard[str]:
    return isinstance(spec, str) and spec.startswith("sha256:")


def pinned_call(manifest_digest: str, formats: Iterable[str] | None = None) -> CompileCall:
    if not isinstance(manifest_digest, str) or not DIGEST.fullmatch(manifest_digest):
        raise InvalidRequestError(f"expected a manifest or its digest, not {manifest_digest!r}")
    return CompileCall(compiler_pb2.CompileRequest(manifest_digest=manifest_digest, formats=formats))


def compile_call(spec: Spec | Manifest, formats: Iterable[str] | None, options: BuildOptions) -> CompileCall:
    if unknown := options.keys() - BuildOptions.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    formats = [formats] if isinstance(formats, str) else formats
    if isinstance(spec, Manifest) or is_digest(spec):
        if given := [name for name, value in options.items() if value or name == "seed"]:
            raise InvalidRequestError(f"a manifest fixes the whole build, so {given[0]} cannot be given with it")
        return pinned_call(spec.digest if isinstance(spec, Manifest) else spec, formats)
    libraries = _listed(options.get("libraries"))
    source, inputs = model_source(spec, options.get("overrides"), libraries), source_files(spec, libraries)
    request = compiler_pb2.CompileRequest(source=source, formats=formats)
    request.seed = _integer("the seed", options.get("seed", 0), 0, 2**64)
    request.dtype = _dtype(options.get("dtype"))
    request.mode = options.get("mode") or ""
    request.check_inputs = options.get("check_inputs", False)
    renames, partial = options.get("renames") or {}, options.get("partial", False)
    if (weights := options.get("weights")) is None:
        if renames or partial:
            raise InvalidRequestError("renames and a partial load apply to weights, and none were given")
        return CompileCall(request, inputs=inputs)
    request.checkpoint.digest = digest_of_file(user_path(weights))
    request.checkpoint.partial = partial
    for old, new in renames.items():
        request.checkpoint.renames.add(from_prefix=as_text(old), to_prefix=as_text(new))
    checkpoint = full_path(weights)
    return CompileCall(request, checkpoint, inputs | {checkpoint: "checkpoint"})


def _listed(libraries: Iterable[Library] | None) -> list[Library]:
    return [libraries] if isinstance(libraries, str | os.PathLike | Mapping | Document) else list(libraries or ())


def _is_file(name: str) -> bool:
    """A folder does not hide the preset of its name: `-o llama` makes one."""
    return os.path.lexists(name) and not os.path.isdir(name)  # noqa: PTH112 - Path raises on a name that is too long


def _document(source: object) -> compiler_pb2.Document:
    match source:
        case Document(content, name):
            data = content.encode(errors="surrogatepass") if isinstance(content, str) else content
        case Mapping():
            name, data = "", _json(source)
        case str() if "\n" in source:
            raise InvalidRequestError("a string names a file or a preset; pass a spec's text as Document(text)")
        case str() | os.PathLike():
            name, data = os.fspath(source), read_file(user_path(source))
        case _:
            raise TypeError(f"expected a path, a preset's name, a dict or a built spec, not {type(source).__name__}")
    return compiler_pb2.Document(name=as_text(name), content=data)


def _override(key: str, value: object) -> compiler_pb2.Override:
    if isinstance(value, YamlText):
        return compiler_pb2.Override(key=as_text(key), text=as_text(value))
    try:
        return compiler_pb2.Override(key=key, value=write_value(value, f"the override {key}"))
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(str(error)) from None


def _json(spec: Mapping[str, Any]) -> bytes:
    try:
        return json.dumps(spec, default=_plain).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"the spec is not plain data: {error}") from None


def _plain(value: object) -> object:
    """Sweeps draw their values from NumPy, and keep them in mappings of their own."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a value of type {type(value).__name__}")


def as_text(value: str) -> str:
    """File names and arguments may hold bytes that are not text, which protobuf refuses."""
    return value.encode(errors="replace").decode()


def _dtype(dtype: object) -> str:
    return "" if dtype is None else str(dtype).removeprefix("torch.")


def _integer(what: str, value: int, start: int, stop: int) -> int:
    if not hasattr(value, "__index__") or not start <= operator.index(value) < stop:
        raise InvalidRequestError(f"{what} must be a whole number from {start} to {stop - 1}, not {value!r}")
    return operator.index(value)
