"""The client's check of a safetensors header: enough to name a bad file before any call. The server checks the rest."""

from __future__ import annotations

import json
import re
from collections.abc import Callable

from modelkiln.errors import InvalidRequestError

LENGTH_BYTES = 8
OPENING_BYTES = 64
MAX_HEADER_BYTES = 100_000_000  # The limit of safetensors' own reader.

_LFS_POINTER = b"version https://git-lfs"
_LFS_HINT = "fetch the real file with git lfs pull"
_CUT_SHORT = "it was cut short: copy it again"
_CONVERT = (
    "convert it on your own machine: state = torch.load(FILE, weights_only=True); "
    "safetensors.torch.save_file({k: v.contiguous().clone() for k, v in state.items()}, 'model.safetensors')"
)
_OTHER_FILES = (
    (rb"PK\x03\x04|\x80[\x02-\x05]", "it is a pickle, as torch.save writes, and pickles are never loaded", _CONVERT),
    (_LFS_POINTER, "it is a Git LFS pointer", _LFS_HINT),
    (rb"\s*\{\s*\"", "it is JSON", "if it is the index of a sharded checkpoint, give the shards that it names"),
    (rb"\Z", "it is empty", ""),
)


def refuse_pointer(name: object, content: bytes) -> None:
    if content.startswith(_LFS_POINTER):
        raise InvalidRequestError(f"{name} is a Git LFS pointer\n  hint: {_LFS_HINT}")


def other_file(opening: bytes) -> tuple[str, str]:
    """Why a file that starts with these bytes is not safetensors, and what to do about it, if anything."""
    known = ((reason, hint) for pattern, reason, hint in _OTHER_FILES if re.match(pattern, opening))
    return next(known, ("it has no header", ""))


def read_header(name: object, size_bytes: int, read: Callable[[int, int], memoryview]) -> bytes:
    """Everything before the first tensor. Raises unless the file is safetensors, and as long as its header says."""
    opening = bytes(read(0, min(size_bytes, OPENING_BYTES)))
    length = int.from_bytes(opening[:LENGTH_BYTES], "little")
    if length > MAX_HEADER_BYTES or not opening[LENGTH_BYTES:].startswith(b"{"):
        raise _not_safetensors(name, *other_file(opening))
    if LENGTH_BYTES + length > size_bytes:
        raise _not_safetensors(name, "it is truncated, and ends within its header", _CUT_SHORT)
    return bytes(read(0, LENGTH_BYTES + length))


def tensor_spans(name: object, size_bytes: int, header: bytes) -> dict[str, range]:
    """The bytes of the file that hold each tensor. Raises unless the last ends where the file does."""
    try:
        entries = json.loads(header[LENGTH_BYTES:])
    except (ValueError, RecursionError):
        raise _not_safetensors(name, "its header is not JSON") from None
    entries.pop("__metadata__", None)
    spans = {}
    for key, entry in entries.items():
        match entry:
            case {"data_offsets": [int(start), int(stop)]} if 0 <= start <= stop < 2**63:
                spans[key] = range(len(header) + start, len(header) + stop)
            case _:
                raise _not_safetensors(name, f"the entry of tensor {key!r:.200} is malformed")
    if (end := max((span.stop for span in spans.values()), default=len(header))) != size_bytes:
        reason = f"its header describes {end:,} bytes, and it has {size_bytes:,}"
        if end > size_bytes:
            raise _not_safetensors(name, f"it is truncated: {reason}", _CUT_SHORT)
        raise _not_safetensors(name, reason)
    return spans


def _not_safetensors(name: object, reason: str, hint: str = "") -> InvalidRequestError:
    return InvalidRequestError(f"{name} is not a safetensors file: {reason}" + (hint and f"\n  hint: {hint}"))
