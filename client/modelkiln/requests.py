"""Request building: a caller's arguments, checked and converted to protobuf messages."""

from __future__ import annotations

import json
import logging
import operator
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypedDict

from modelkiln.checkpoints import hub
from modelkiln.checkpoints.header import refuse_pointer
from modelkiln.checkpoints.model_folders import is_folder_spec, is_model_folder
from modelkiln.errors import FileError, InvalidRequestError
from modelkiln.files import CONFIG_NAME, check_regular, read_file
from modelkiln.mesh import Mesh, read_mesh
from modelkiln.settings import StrPath, full_path, parse_size, user_path
from modelkiln.text import as_text
from modelkiln.v1 import compiler_pb2, spec_pb2
from modelkiln.values import write_value

if TYPE_CHECKING:
    from modelkiln.checkpoints.finding import Weights

_PRESET_NAME = re.compile(r"[A-Za-z_][\w-]*(@[\w.]+)?")
_INSTEAD_OF = {
    ".py": "modelkiln capture FILE.py:NAME writes one from a torch module",
    ".safetensors": "name its Hugging Face folder, or give it as the weights of a spec",
}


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
"""A file, a Hugging Face folder, hf://OWNER/NAME, a preset's name, a dict, a document or a built spec."""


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
    weights: Weights | None
    """Safetensors files, their index or folder, a distributed checkpoint, hf://OWNER/NAME, a state dict or a build."""
    renames: Mapping[str, str] | None
    """Prefixes of the checkpoint's keys, and what they become."""
    partial: bool
    """Seed what the checkpoint lacks, and ignore what it has in excess."""
    ignore: Iterable[str] | None
    """Patterns of the checkpoint's keys, whose tensors are dropped."""
    key_rules: StrPath | Document | Sequence[Mapping[str, Any]] | None
    """Rules that make the model's tensors from the checkpoint's, or a file of them."""
    upload: bool | None
    """Whether the server gets the checkpoint, for ranks that cannot see it. By default, only if it needs it."""
    max_shard_bytes: int | str | None
    """For the formats "huggingface" and "safetensors", which it shards: a number, or a size such as "2GB"."""


def source_files(spec: Spec, libraries: Iterable[Library]) -> dict[Path, str]:
    """The files that a spec and its libraries may name, each with its role."""
    named = [*((library, "library") for library in libraries), (_spec_file(spec), "spec")]
    return {full_path(each): role for each, role in named if isinstance(each, str | os.PathLike)}


def model_source(
    spec: Spec, overrides: Mapping[str, Any] | None = None, libraries: Iterable[Library] | None = None
) -> compiler_pb2.ModelSource:
    source = compiler_pb2.ModelSource(
        libraries=[document(library) for library in listed(libraries)],
        overrides=[_override(key, value) for key, value in (overrides or {}).items()],
    )
    spec = _spec_file(hub.fetch(spec) if hub.is_hub_name(spec) else spec)
    if isinstance(spec, spec_pb2.ModelSpec):
        source.spec.CopyFrom(spec)
    elif hasattr(spec, "to_proto"):
        source.spec.CopyFrom(spec.to_proto())
    elif isinstance(spec, str) and _PRESET_NAME.fullmatch(spec) and not _is_file(spec):
        source.preset = spec
        if is_model_folder(spec):
            logging.getLogger("modelkiln").warning("%s is the preset: for the folder, write ./%s", spec, spec)
    elif isinstance(spec, str | os.PathLike) and os.path.isdir(user_path(spec)):  # noqa: PTH112 - As in _is_file
        raise FileError(f"{os.fspath(spec)} is a folder with no {CONFIG_NAME}: name a file in it")
    else:
        _refuse_lookalike(spec)
        source.document.CopyFrom(document(spec))
    return source


def validate_request(
    source: compiler_pb2.ModelSource, sizes: Mapping[str, int] | None, dtype: object, nodes: bool, mesh: Mesh | None
) -> compiler_pb2.ValidateRequest:
    return compiler_pb2.ValidateRequest(
        source=source, sizes=size_values(sizes), dtype=dtype_name(dtype), include_nodes=nodes, mesh=read_mesh(mesh)
    )


def size_values(sizes: Mapping[str, int] | None) -> dict[str, int]:
    given = (sizes or {}).items()
    return {as_text(name): whole_number(f"the size {name}", size, -(2**63), 2**63) for name, size in given}


def listed(libraries: Iterable[Library] | None) -> list[Library]:
    return [libraries] if isinstance(libraries, str | os.PathLike | Mapping | Document) else list(libraries or ())


def _spec_file(spec: Spec) -> Spec:
    """A Hugging Face folder stands for its config."""
    if not is_folder_spec(spec):
        return spec
    check_regular(config := user_path(spec) / CONFIG_NAME)
    return config


def _refuse_lookalike(spec: object) -> None:
    """What other libraries take as a model, and is no spec."""
    if hub.lacks_scheme(spec):
        raise FileError(f"cannot read {spec}: no such file or directory; for a model on the hub, write hf://{spec}")
    if isinstance(spec, str | os.PathLike) and (instead := _INSTEAD_OF.get(Path(spec).suffix)):
        raise FileError(f"{os.fspath(spec)} is not a spec: {instead}")
    if hasattr(spec, "state_dict"):
        raise TypeError(f"{type(spec).__name__} is a torch module: modelkiln.capture(module, inputs) gives its spec")


def _is_file(name: str) -> bool:
    """A folder does not hide the preset of its name: `-o llama` makes one."""
    return os.path.lexists(name) and not os.path.isdir(name)  # noqa: PTH112 - Path raises on a name that is too long


def document(source: object) -> compiler_pb2.Document:
    match source:
        case Document(content, name):
            data = content.encode(errors="surrogatepass") if isinstance(content, str) else content
        case Mapping() | [*_]:
            name, data = "", _json(source)
        case str() if "\n" in source:
            raise InvalidRequestError("a string names a file or a preset; pass a spec's text as Document(text)")
        case str() | os.PathLike():
            name, data = os.fspath(source), read_file(user_path(source))
            refuse_pointer(name, data)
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


def _json(spec: object) -> bytes:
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


def dtype_name(dtype: object) -> str:
    return "" if dtype is None else str(dtype).removeprefix("torch.")


def name_of(what: str, name: str | None) -> str:
    if not isinstance(name, str | None):
        raise InvalidRequestError(f"{what} takes text, not {name!r:.80}")
    return as_text(name or "")


def names_of(what: str, names: str | Iterable[str] | None) -> list[str]:
    """One name, or several."""
    if names is None:
        return []
    several = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    return [name_of(what, name) for name in several]


def byte_count(what: str, size: int | str | None) -> int:
    """From a number, or a size such as "80GiB". Zero stands for None."""
    try:
        return 0 if size is None else parse_size(size)
    except ValueError as error:
        raise InvalidRequestError(f"{what} must be {error}, not {size!r:.80}") from None


def whole_number(what: str, value: int, start: int, stop: int) -> int:
    if not hasattr(value, "__index__") or not start <= operator.index(value) < stop:
        raise InvalidRequestError(f"{what} must be a whole number from {start} to {stop - 1}, not {value!r}")
    return operator.index(value)
