"""The store's records, cache entries and blob checksums: versioned JSON, after a line that holds its CRC-32.

A record that fails its check reads as absent, so whatever it described is made again. One from an earlier version is
migrated as it is read. A new version only adds fields, so that servers of both can share a store during an upgrade.
"""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from modelkiln_service.diagnostics import Code, Diagnostic
from modelkiln_service.store.blobs import Blob

LAYOUT = "v1"
"""Part of every path in the store. It never changes: a new kind of file gets a new folder beside the others."""

MIGRATIONS: list[Callable[[dict[str, Any]], dict[str, Any]]] = []
"""The first step turns a record of version 1 into one of version 2, and so on. Adding a step raises the version."""


@dataclass(frozen=True, slots=True)
class CacheEntry:
    """The files and warnings that were built for one cache key: one format of one model."""

    files: dict[str, Blob]
    warnings: tuple[Diagnostic, ...] = ()

    @property
    def digests(self) -> list[str]:
        return [blob.digest for blob in self.files.values()]

    @property
    def size_bytes(self) -> int:
        return sum(blob.size_bytes for blob in self.files.values())


def without_location(warning: Diagnostic) -> Diagnostic:
    """A warning without its file and line, since many documents, of many users, lead to one entry."""
    return Diagnostic(warning.code, warning.message, warning.node, hint=warning.hint)


def write_blob_record(blob: Blob) -> bytes:
    return _write_record(_blob_fields(blob))


def read_blob_record(data: bytes) -> Blob | None:
    fields = _read_record(data)
    return None if fields is None else _blob(fields)


def write_entry(entry: CacheEntry) -> bytes:
    warnings = [
        {"code": each.code, "message": each.message, "node": each.node, "hint": each.hint} for each in entry.warnings
    ]
    return _write_record(
        {"files": {name: _blob_fields(blob) for name, blob in entry.files.items()}, "warnings": warnings}
    )


def read_entry(data: bytes) -> CacheEntry | None:
    if (fields := _read_record(data)) is None:
        return None
    warnings = tuple(
        Diagnostic(Code(each["code"]), each["message"], each["node"], hint=each["hint"]) for each in fields["warnings"]
    )
    return CacheEntry({name: _blob(each) for name, each in fields["files"].items()}, warnings)


def _blob_fields(blob: Blob) -> dict[str, Any]:
    checksums = base64.b64encode(blob.checksums).decode()
    return {"digest": blob.digest, "size_bytes": blob.size_bytes, "checksums": checksums}


def _blob(fields: dict[str, Any]) -> Blob:
    return Blob(fields["digest"], fields["size_bytes"], base64.b64decode(fields["checksums"]))


def _write_record(fields: dict[str, Any]) -> bytes:
    body = json.dumps({"version": len(MIGRATIONS) + 1, **fields}).encode()
    return b"%08x\n%b" % (zlib.crc32(body), body)


def _read_record(data: bytes) -> dict[str, Any] | None:
    checksum, _, body = data.partition(b"\n")
    if not body or checksum != b"%08x" % zlib.crc32(body):
        return None
    fields: dict[str, Any] = json.loads(body)
    # Release 0.1 wrote version 1 without saying so.
    for migrate in MIGRATIONS[fields.pop("version", 1) - 1 :]:
        fields = migrate(fields)
    return fields
