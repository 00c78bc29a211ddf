"""Writes and reads manifests, as protobuf and as the file manifest.json, whose digest names a build.

Most of it follows from the request, is large, and is written once, where the spec is analysed. The files are only
known later. Both protobuf and JSON let the two parts be joined as bytes, so a cache hit never looks inside the first.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from google.protobuf import json_format
from google.protobuf.message import Message

from modelkiln.digests import digest_of
from modelkiln.v1 import manifest_pb2 as pb
from modelkiln.v1 import report_pb2
from modelkiln_service.server.jobs.checkpoints import uploads
from modelkiln_service.server.jobs.reports import write_diagnostics
from modelkiln_service.store.blobs import Blob
from modelkiln_service.store.records import CacheEntry

MANIFEST_VERSION = 1
OPENING = b'{\n "manifest_version": '
"""How every manifest.json starts, and no other blob does."""

_LATE_FIELDS = ("files", "warnings")
_EARLY_FIELDS = tuple(name for name in pb.Manifest.DESCRIPTOR.fields_by_name if name not in _LATE_FIELDS)
_NEWER_CHECKPOINT_FIELDS = ("files", "ignore", "key_rules")
"""Written only if one of them is set, so that the manifests of other requests keep their digests."""


class ListedFile(NamedTuple):
    name: str
    format: str
    digest: str


@dataclass(frozen=True, slots=True)
class ManifestDraft:
    """A manifest without its files and warnings."""

    message: bytes
    json: bytes
    digest: str
    uploads: Mapping[str, str]
    """The checkpoint's uploaded files: their names, by digest."""


@dataclass(frozen=True, slots=True)
class SerializedManifest:
    message: bytes
    json: bytes
    digest: str
    files: tuple[ListedFile, ...]
    uploads: Mapping[str, str]
    """The uploaded files that its recipe points into, if ranks must read those."""

    @property
    def blobs(self) -> list[str]:
        """The digests of all that the build needs."""
        return [self.digest, *(file.digest for file in self.files), *self.uploads]


def draft_manifest(manifest: pb.Manifest) -> ManifestDraft:
    text = _members(manifest, _EARLY_FIELDS)
    return ManifestDraft(manifest.SerializeToString(), text, digest_of(text), uploads(manifest.checkpoint))


def finish_manifest(draft: ManifestDraft, entries: Mapping[str, CacheEntry]) -> SerializedManifest:
    late = pb.Manifest()
    # Sorted, so that the order in which formats were asked for does not change the digest.
    ordered = sorted(entries.items())
    for format_name, entry in ordered:
        late.files.extend(_file(format_name, name, blob) for name, blob in entry.files.items())
    late.warnings.extend(write_diagnostics(dict.fromkeys(each for _, entry in ordered for each in entry.warnings)))
    text = b"{\n%b,\n%b\n}\n" % (draft.json, _members(late, _LATE_FIELDS))
    return _serialized(draft.message + late.SerializeToString(), text, digest_of(text), late.files, draft.uploads)


def serialize_stored(text: bytes, digest: str) -> SerializedManifest:
    manifest = read_manifest(text)
    return _serialized(manifest.SerializeToString(), text, digest, manifest.files, uploads(manifest.checkpoint))


def _serialized(
    message: bytes, text: bytes, digest: str, files: Iterable[pb.FileInfo], uploaded: Mapping[str, str]
) -> SerializedManifest:
    listed = tuple(ListedFile(file.name, file.format, file.digest) for file in files)
    formats = {file.format for file in listed}
    is_needed = "recipe" in formats and "safetensors" not in formats
    return SerializedManifest(message, text, digest, listed, uploaded if is_needed else {})


def read_manifest(text: bytes) -> pb.Manifest:
    """Skips the fields that it does not know: during a rolling upgrade, a newer server may have written it."""
    # The hook lets other threads have the GIL, which the parser would otherwise hold to the end.
    fields = json.loads(text, object_hook=lambda members: members)
    tensors, known = fields.pop("tensors"), set(pb.StoredTensor.DESCRIPTOR.fields_by_name)
    for tensor in (*fields["inputs"], *fields["outputs"]):
        tensor["shape"] = [{"value" if isinstance(size, int) else "expression": size} for size in tensor["shape"]]
    for warning in fields["warnings"]:
        warning["severity"] = f"SEVERITY_{warning['severity'].upper()}"
    manifest = json_format.ParseDict(fields, pb.Manifest(), ignore_unknown_fields=True)
    for tensor in tensors:  # Ten times as fast as ParseDict.
        manifest.tensors.add(**{name: value for name, value in tensor.items() if name in known})
    return manifest


def _file(format_name: str, name: str, blob: Blob) -> pb.FileInfo:
    return pb.FileInfo(
        name=name,
        format=format_name,
        digest=blob.digest,
        size_bytes=blob.size_bytes,
        checksum_chunk_bytes=blob.chunk_bytes,
        chunk_checksums=blob.checksums,
    )


def _members(manifest: pb.Manifest, names: tuple[str, ...]) -> bytes:
    """A line for each field, or for each item of a list."""

    def member(name: str) -> str:
        value = _field(manifest, name)
        if value and isinstance(value, list):
            return f' "{name}": [\n  ' + ",\n  ".join(map(json.dumps, value)) + "\n ]"
        return f' "{name}": {json.dumps(value)}'

    return ",\n".join(map(member, names)).encode()


def _field(message: Message, name: str) -> Any:
    field = message.DESCRIPTOR.fields_by_name[name]
    if field.has_presence and not message.HasField(name):
        return None
    value = getattr(message, name)
    if field.enum_type:
        return report_pb2.Severity.Name(value).removeprefix("SEVERITY_").lower()
    return _plain(value)


def _plain(value: Any) -> Any:
    """Unlike protobuf's own JSON, which writes a 64-bit integer as a string."""
    match value:
        case str() | int():
            return value
        case bytes():
            return base64.b64encode(value).decode()
        case report_pb2.Size():
            return value.expression or value.value
        case pb.CheckpointInfo() if not any(getattr(value, name) for name in _NEWER_CHECKPOINT_FIELDS):
            names = (name for name in value.DESCRIPTOR.fields_by_name if name not in _NEWER_CHECKPOINT_FIELDS)
            return {name: _field(value, name) for name in names}
        case Message():
            return {name: _field(value, name) for name in value.DESCRIPTOR.fields_by_name}
        case Mapping():
            return dict(sorted(value.items()))
        case _:
            return [_plain(item) for item in value]
