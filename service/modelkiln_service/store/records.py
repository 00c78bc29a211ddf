"""The small records of the store, and how they are kept: as JSON, behind a line that holds its CRC-32.

A record that fails its check reads as absent, so whatever it described is made again.
"""

from __future__ import annotations

import base64
import json
import zlib
from dataclasses import dataclass
from typing import Any

from modelkiln_service.diagnostics import Code, Diagnostic
from modelkiln_service.store.blobs import Blob

LAYOUT = "v1"
"""Part of every path in the store. A release that changes a record or a path changes this, and starts afresh."""


@dataclass(frozen=True, slots=True)
class CacheEntry:
    """What one key, and so one format of one model, was built into."""

    files: dict[str, Blob]
    warnings: tuple[Diagnostic, ...] = ()


def without_location(warning: Diagnostic) -> Diagnostic:
    """What an entry keeps of a warning. Many documents, of many users, lead to one entry."""
    return Diagnostic(warning.code, warning.message, warning.node, hint=warning.hint)


def write_blob_record(blob: Blob) -> bytes:
    return _seal(_blob_fields(blob))


def read_blob_record(data: bytes) -> Blob | None:
    fields = _unseal(data)
    return None if fields is None else _blob(fields)


def write_entry(entry: CacheEntry) -> bytes:
    warnings = [
        {"code": each.code, "message": each.message, "node": each.node, "hint": each.hint} for each in entry.warnings
    ]
    return _seal({"files": {name: _blob_fields(blob) for name, blob in entry.files.items()}, "warnings": warnings})


def read_entry(data: bytes) -> CacheEntry | None:
    if (fields := _unseal(data)) is None:
        return None
    warnings = tuple(Diagnostic(**{**each, "code": Code(each["code"])}) for each in fields["warnings"])
    return CacheEntry({name: _blob(each) for name, each in fields["files"].items()}, warnings)


def _blob_fields(blob: Blob) -> dict[str, Any]:
    checksums = base64.b64encode(blob.checksums).decode()
    return {"digest": blob.digest, "size_bytes": blob.size_bytes, "checksums": checksums}


def _blob(fields: dict[str, Any]) -> Blob:
    return Blob(fields["digest"], fields["size_bytes"], base64.b64decode(fields["checksums"]))


def _seal(fields: dict[str, Any]) -> bytes:
    body = json.dumps(fields).encode()
    return b"%08x\n%b" % (zlib.crc32(body), body)


def _unseal(data: bytes) -> Any:
    checksum, _, body = data.partition(b"\n")
    return json.loads(body) if body and checksum == b"%08x" % zlib.crc32(body) else None
