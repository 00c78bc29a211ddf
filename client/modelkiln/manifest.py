"""Manifest: the record of one build, parsed from the exact bytes that its digest covers."""

from __future__ import annotations

import base64
import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self, TypeGuard

from modelkiln.digests import DIGEST, digest_of
from modelkiln.errors import InvalidRequestError
from modelkiln.files import read_file
from modelkiln.report_data import Diagnostic, Record, TensorInfo
from modelkiln.settings import StrPath, user_path

MANIFEST_NAME = "manifest.json"
_VERSION = 1


def is_digest(value: object) -> TypeGuard[str]:
    """Whether it is meant as one, and not as a path."""
    return isinstance(value, str) and value.startswith("sha256:")


@dataclass(frozen=True, slots=True)
class FileInfo:
    name: str
    format: str
    digest: str
    size_bytes: int
    checksum_chunk_bytes: int
    chunk_checksums: bytes = field(repr=False)

    def __post_init__(self) -> None:
        if not DIGEST.fullmatch(self.digest):  # It becomes a path in the local cache.
            raise ValueError(f"{self.digest!r} is not a digest")

    def checksum(self, chunk: int) -> int:
        return int.from_bytes(self.chunk_checksums[4 * chunk : 4 * chunk + 4], "big")


@dataclass(frozen=True, slots=True)
class StoredTensor:
    name: str
    dtype: str
    shape: list[int]
    offset_bytes: int
    size_bytes: int
    aliases: list[str]
    """Other keys of the state dict that are this same tensor."""
    trainable: bool
    """True for a parameter, even a frozen one, and False for a buffer."""
    frozen: bool = False
    """True for a parameter with `requires_grad=False`, by the spec or by a plugin."""


@dataclass(frozen=True, slots=True)
class PluginInfo:
    library: str
    module: str
    version: str


@dataclass(frozen=True)
class Manifest:
    """Pass it, or just its `digest`, in place of a spec to get exactly this build. It can be pickled."""

    digest: str
    plan_digest: str
    """Names the computation and its tensors, whatever the notation or the seed."""
    seed: int
    dtype: str
    mode: str
    check_inputs: bool
    parameter_count: int
    portable: bool
    """False if a plugin, a formula or `orthogonal` made some weights, whose bytes may then differ on another CPU."""
    files: list[FileInfo]
    versions: dict[str, str] = field(repr=False)
    inputs: list[TensorInfo] = field(repr=False)
    outputs: list[TensorInfo] = field(repr=False)
    constraints: list[str] = field(repr=False)
    renamed: dict[str, str] = field(repr=False)
    """Ids that could not be Python attributes, and what they became."""
    plugins: list[PluginInfo] = field(repr=False)
    warnings: list[Diagnostic] = field(repr=False)
    spec_json: str = field(repr=False)
    content: bytes = field(repr=False)
    """The file manifest.json."""
    frozen_parameter_count: int = 0
    """The part of `parameter_count` that is not trained."""
    computed_tensors: list[str] = field(default_factory=list, repr=False)
    """The keys whose initialiser is a formula or `orthogonal`, non-persistent buffers included."""

    @classmethod
    def read(cls, path: StrPath) -> Self:
        """Reads a manifest.json that was saved with a build."""
        return cls.parse(read_file(user_path(path)))

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            data = json.loads(content)
            if (version := data["manifest_version"]) == _VERSION:
                return _record(cls, data, digest=digest_of(content), content=content, **_nested_fields(data))
        except (KeyError, TypeError, ValueError) as error:
            raise InvalidRequestError(f"this is not a modelkiln manifest: {error!r}") from None
        raise InvalidRequestError(f"the manifest has version {version}, and this client reads {_VERSION}; upgrade it")

    @cached_property
    def tensors(self) -> list[StoredTensor]:
        """Every stored tensor, in the order of model.safetensors."""
        return [_record(StoredTensor, tensor) for tensor in self.to_dict()["tensors"]]

    @cached_property
    def checkpoint(self) -> dict[str, Any] | None:
        """The checkpoint that its weights came from, as manifest.json describes it."""
        described: dict[str, Any] | None = self.to_dict()["checkpoint"]
        return described

    def file(self, format: str) -> FileInfo | None:
        """The main file of a format, if this build has it."""
        return next((file for file in self.files if file.format == format), None)

    def to_dict(self) -> dict[str, Any]:
        """All of manifest.json."""
        return dict(json.loads(self.content))


def _nested_fields(data: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "files": [
            _record(FileInfo, file, chunk_checksums=base64.b64decode(file["chunk_checksums"])) for file in data["files"]
        ],
        "inputs": [_record(TensorInfo, tensor) for tensor in data["inputs"]],
        "outputs": [_record(TensorInfo, tensor) for tensor in data["outputs"]],
        "renamed": {rename["original"]: rename["renamed"] for rename in data["renamed"]},
        "plugins": [_record(PluginInfo, plugin) for plugin in data["plugins"]],
        "warnings": [_record(Diagnostic, each, notes=tuple(each.get("notes", ()))) for each in data["warnings"]],
    }


def _record(kind: type[Record], data: Mapping[str, Any], **converted: Any) -> Record:
    """Keys that a newer server has added are ignored."""
    known = {each.name: data[each.name] for each in dataclasses.fields(kind) if each.name in data}  # type: ignore[arg-type]
    return kind(**known | converted)
