"""A parser for the header of an untrusted safetensors file. No tensor is read."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.checkpoints.file import DTYPES, METADATA_KEY
from modelkiln.checkpoints.header import LENGTH_BYTES, MAX_HEADER_BYTES, OPENING_BYTES, other_file
from modelkiln.weights.expressions import ELEMENT_BYTES, QUANTISED
from modelkiln_service.diagnostics import Code, Diagnostic, DiagnosticError
from modelkiln_service.shapes import DType

UNNAMED = "the checkpoint"
"""In place of the name of a file that was given none."""

_MAX_RANK = 64
_DTYPES = {DTYPES[dtype][0]: dtype.value for dtype in DType} | QUANTISED


class StoredTensor(NamedTuple):
    dtype: str
    """Our name for it, or else its code, in upper case. That matters only if the model needs the tensor."""
    shape: tuple[int, ...]
    offset_bytes: int
    """From the start of the file."""
    size_bytes: int


@dataclass(frozen=True, slots=True)
class Header:
    tensors: Mapping[str, StoredTensor]
    aliases: Mapping[str, str]
    """Keys that the writer left out, since they are the same tensor as a stored one."""
    file_bytes: int


@dataclass(eq=False)
class _MalformedError(Exception):
    reason: str
    hint: str = ""


def read_header(path: Path, name: str = UNNAMED) -> Header:
    """Raises `DiagnosticError` unless the file is safetensors, and its tensors fill it exactly."""
    with path.open("rb") as file:
        content = file.read(OPENING_BYTES)
        content += file.read(max(_data_start(content) - len(content), 0))
    return parse_header(content, path.stat().st_size, name)


def parse_header(content: bytes, file_bytes: int, name: str) -> Header:
    """Likewise, from the start of a file of that size."""
    try:
        return _parse(content, file_bytes)
    except _MalformedError as error:
        message = f"{name} is not a safetensors file: {error.reason}"
        raise DiagnosticError(Diagnostic(Code.INVALID_CHECKPOINT, message, hint=error.hint)) from None


def _data_start(content: bytes) -> int:
    """Zero if it does not open as safetensors does."""
    length = int.from_bytes(content[:LENGTH_BYTES], "little")
    return LENGTH_BYTES + length if length <= MAX_HEADER_BYTES and content.startswith(b"{", LENGTH_BYTES) else 0


def _parse(content: bytes, file_bytes: int) -> Header:
    if not (start := _data_start(content)):
        raise _MalformedError(*other_file(content[:OPENING_BYTES]))
    if start > min(file_bytes, len(content)):
        raise _MalformedError("it ends within its header", "it was cut short: copy it again")
    if (fields := _json_object(content[LENGTH_BYTES:start])) is None:
        raise _MalformedError("its header is not JSON")
    metadata = fields.pop("__metadata__", None)
    tensors = {name: _stored(name, entry, start) for name, entry in fields.items()}
    end = start
    for name, stored in sorted(tensors.items(), key=lambda item: (item[1].offset_bytes, item[1].size_bytes)):
        if stored.offset_bytes != end:
            raise _MalformedError(f"tensor {name!r:.200} does not start where the one before it ends")
        end += stored.size_bytes
    if end != file_bytes:
        hint = "it was cut short: copy it again" if end > file_bytes else ""
        raise _MalformedError(f"its header describes {end:,} bytes, and it has {file_bytes:,}", hint)
    return Header(tensors, _aliases(metadata, tensors) if isinstance(metadata, dict) else {}, file_bytes)


def announced_size(path: Path) -> int | None:
    """The size that a growing file will have, by its header: None until that is whole, and 0 if it does not tell."""
    file_bytes = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(LENGTH_BYTES), "little")
        if length > MAX_HEADER_BYTES:
            return 0
        if (start := LENGTH_BYTES + length) > file_bytes:
            return None
        fields = _json_object(file.read(length)) or {}
    try:
        tensors = [_stored(name, entry, start) for name, entry in fields.items() if name != "__metadata__"]
    except _MalformedError:
        return 0
    return max((tensor.offset_bytes + tensor.size_bytes for tensor in tensors), default=0)


def _stored(name: str, entry: object, data_start: int) -> StoredTensor:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [start, stop]} if (
            name.isprintable()
            and len(shape) <= _MAX_RANK
            and all(type(number) is int and 0 <= number < 2**63 for number in (*shape, start, stop))
        ):
            dtype, size_bytes = _DTYPES.get(code, code.upper()), stop - start
            if size_bytes < 0 or (code in _DTYPES and size_bytes != math.prod(shape) * ELEMENT_BYTES[dtype]):
                raise _MalformedError(f"the offsets of tensor {name!r:.200} do not fit its shape")
            return StoredTensor(dtype, tuple(shape), data_start + start, size_bytes)
    raise _MalformedError(f"the entry of tensor {name!r:.200} is malformed")


def _aliases(metadata: Mapping[str, Any], tensors: Mapping[str, StoredTensor]) -> dict[str, str]:
    """From our own table, or from the metadata itself, where safetensors' `save_model` puts them."""
    ours = _json_object(metadata[METADATA_KEY]) if isinstance(metadata.get(METADATA_KEY), str) else None
    table = ours["aliases"] if ours and isinstance(ours.get("aliases"), dict) else metadata
    return {
        alias: name
        for alias, name in table.items()
        if isinstance(name, str) and name in tensors and alias.isprintable()
    }


def _json_object(text: str | bytes) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
