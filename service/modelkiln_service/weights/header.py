"""A parser for the header of an untrusted safetensors file. No tensor is read."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln_service.diagnostics import Code, Diagnostic, DiagnosticError
from modelkiln_service.shapes import DType
from modelkiln_service.weights.layout import DTYPE_CODES, HEADER_LENGTH, METADATA_KEY

_MAX_HEADER_BYTES = 100_000_000  # The limit of safetensors' own reader.
_MAX_RANK = 64
_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}

_CONVERT = (
    "convert it on your own machine: state = torch.load(FILE, weights_only=True); "
    "safetensors.torch.save_file({k: v.contiguous().clone() for k, v in state.items()}, 'model.safetensors')"
)
_OTHER_FILES = (
    (rb"PK\x03\x04|\x80[\x02-\x05]", "it is a pickle, as torch.save writes, and pickles are never loaded", _CONVERT),
    (rb"version https://git-lfs", "it is a Git LFS pointer", "fetch the real file with git lfs pull"),
    (rb"\s*\{\s*\"", "it is JSON", "if it is the index of a sharded checkpoint, merge the shards into one file"),
)


class StoredTensor(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    offset_bytes: int
    """From the start of the file."""
    size_bytes: int


@dataclass(frozen=True, slots=True)
class Header:
    tensors: Mapping[str, StoredTensor]
    aliases: Mapping[str, str]
    """Keys that the writer left out, since they are the same tensor as a stored one."""


def read_header(path: Path) -> Header:
    """Raises `DiagnosticError` unless the file is safetensors, and its tensors fill it exactly."""
    file_bytes = path.stat().st_size
    with path.open("rb") as file:
        opening = file.read(64)
        length = int.from_bytes(opening[: HEADER_LENGTH.size], "little")
        if length > _MAX_HEADER_BYTES or not opening[HEADER_LENGTH.size :].startswith(b"{"):
            raise _other_file(opening)
        start = HEADER_LENGTH.size + length
        if start > file_bytes:
            raise _not_safetensors("it ends within its header", "it was cut short: copy it again")
        file.seek(HEADER_LENGTH.size)
        fields = _json_object(file.read(length))
    if fields is None:
        raise _not_safetensors("its header is not JSON")
    metadata = fields.pop("__metadata__", None)
    tensors = {name: _stored(name, entry, start) for name, entry in fields.items()}
    end = start
    for name, stored in sorted(tensors.items(), key=lambda item: (item[1].offset_bytes, item[1].size_bytes)):
        if stored.offset_bytes != end:
            raise _not_safetensors(f"tensor {name!r:.200} does not start where the one before it ends")
        end += stored.size_bytes
    if end != file_bytes:
        hint = "it was cut short: copy it again" if end > file_bytes else ""
        raise _not_safetensors(f"its header describes {end:,} bytes, and it has {file_bytes:,}", hint)
    return Header(tensors, _aliases(metadata, tensors) if isinstance(metadata, dict) else {})


def announced_size(path: Path) -> int | None:
    """The size that a growing file will have, by its header: None until that is whole, and 0 if it does not tell."""
    file_bytes = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(HEADER_LENGTH.size), "little")
        if length > _MAX_HEADER_BYTES:
            return 0
        if (start := HEADER_LENGTH.size + length) > file_bytes:
            return None
        fields = _json_object(file.read(length)) or {}
    try:
        tensors = [_stored(name, entry, start) for name, entry in fields.items() if name != "__metadata__"]
    except DiagnosticError:
        return 0
    return max((tensor.offset_bytes + tensor.size_bytes for tensor in tensors), default=0)


def _stored(name: str, entry: object, data_start: int) -> StoredTensor:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [start, stop]} if (
            name.isprintable()
            and len(shape) <= _MAX_RANK
            and all(type(number) is int and 0 <= number < 2**63 for number in (*shape, start, stop))
        ):
            if code not in _DTYPES:
                message = f"the checkpoint's tensor {name!r:.200} has the dtype {code!r:.20}, which cannot be read"
                hint = f"convert it to one of {', '.join(_DTYPES)}"
                raise DiagnosticError(Diagnostic(Code.INVALID_CHECKPOINT, message, hint=hint))
            if stop - start != math.prod(shape) * _DTYPES[code].size_bytes:
                raise _not_safetensors(f"the offsets of tensor {name!r:.200} do not fit its shape")
            return StoredTensor(_DTYPES[code], tuple(shape), data_start + start, stop - start)
    raise _not_safetensors(f"the entry of tensor {name!r:.200} is malformed")


def _aliases(metadata: Mapping[str, Any], tensors: Mapping[str, StoredTensor]) -> dict[str, str]:
    """From our own table, or from the metadata itself, where safetensors' `save_model` puts them."""
    ours = _json_object(metadata[METADATA_KEY]) if isinstance(metadata.get(METADATA_KEY), str) else None
    table = ours["aliases"] if ours and isinstance(ours.get("aliases"), dict) else metadata
    return {alias: name for alias, name in table.items() if isinstance(name, str) and name in tensors}


def _json_object(text: str | bytes) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _other_file(opening: bytes) -> DiagnosticError:
    for pattern, reason, hint in _OTHER_FILES:
        if re.match(pattern, opening):
            return _not_safetensors(reason, hint)
    return _not_safetensors("it has no header" if opening else "it is empty")


def _not_safetensors(reason: str, hint: str = "") -> DiagnosticError:
    message = f"the checkpoint is not a safetensors file: {reason}"
    return DiagnosticError(Diagnostic(Code.INVALID_CHECKPOINT, message, hint=hint))
