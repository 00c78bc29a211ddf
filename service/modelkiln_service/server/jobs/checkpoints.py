"""A request's Checkpoint message: its checks, and its conversion for a build and for the manifest."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from modelkiln.v1 import compiler_pb2 as pb
from modelkiln.v1 import manifest_pb2
from modelkiln_service.diagnostics import Code, Diagnostic, DiagnosticError
from modelkiln_service.limits import Limits
from modelkiln_service.server.errors import checked_digest, exhausted, invalid
from modelkiln_service.spec.document import Document
from modelkiln_service.spec.findings import Findings
from modelkiln_service.spec.key_rules import Ignore, ignore_rules, read_key_rules_file
from modelkiln_service.spec.syntax.encoding import decode
from modelkiln_service.weights.checkpoint import Checkpoint, CheckpointFile
from modelkiln_service.weights.folding import folded

_MOST_CHARS = {"name": 1024, "path": 4096, "fingerprint": 1024}


def check_checkpoint(message: pb.Checkpoint, limits: Limits) -> None:
    """Raises `StatusError` for a malformed message. The headers' contents are left to the build."""
    if not (message.files or message.digest):  # As an older client sends it, from a manifest that lists files.
        raise invalid("the checkpoint has neither a digest nor files: if it is from a manifest, upgrade the client")
    if not message.files:
        checked_digest(message.digest)
        return
    if message.digest:
        raise invalid("the checkpoint has both a digest and files: give one of the two")
    if (count := len(message.files)) > (allowed := limits.max_checkpoint_files):
        raise exhausted(f"the checkpoint has {count:,} files, and max_checkpoint_files is {allowed:,}")
    if (size_bytes := sum(len(file.header) for file in message.files)) > (allowed := limits.max_header_bytes):
        raise exhausted(f"the checkpoint's headers have {size_bytes:,} bytes, and max_header_bytes is {allowed:,}")
    for file in message.files:
        _check_file(file)
    ((name, uses),) = Counter(file.name for file in message.files).most_common(1)
    if uses > 1:
        raise invalid(f"the checkpoint has {uses:,} files named {name!r:.200}")


def _check_file(file: pb.CheckpointFile) -> None:
    if not (file.name and file.name.isprintable()):
        raise invalid(f"each file of a checkpoint needs a printable name, and one has {file.name!r:.200}")
    for field, allowed in _MOST_CHARS.items():
        if len(getattr(file, field)) > allowed:
            raise invalid(f"the {field} of the checkpoint's file {file.name!r:.200} passes {allowed:,} characters")
    if file.digest and file.header:
        raise invalid(f"the checkpoint's file {file.name!r:.200} has both a digest and a header: give one of the two")
    if file.digest:
        checked_digest(file.digest)
    elif file.size_bytes and not file.header:
        raise invalid(f"the checkpoint's file {file.name!r:.200} has neither a digest nor a header")


def uploads(message: pb.Checkpoint | manifest_pb2.CheckpointInfo) -> dict[str, str]:
    """The digests of the uploaded files, each with its name if it has one."""
    return {message.digest: ""} if message.digest else {file.digest: file.name for file in message.files if file.digest}


def require_uploaded(message: pb.Checkpoint, format_name: str) -> None:
    if names := [file.name for file in message.files if not file.digest]:
        problem = f"{format_name} needs the checkpoint's bytes, and the request has only the header of {folded(names)}"
        hint = "upload every file, or ask for the formats recipe and python, which need only headers"
        raise DiagnosticError(Diagnostic(Code.INVALID_CHECKPOINT, problem, hint=hint))


def read_checkpoint(message: pb.Checkpoint, paths: Mapping[str, Path], limits: Limits) -> Checkpoint:
    """`paths` are those of the uploads, by digest. Raises `DiagnosticError` for a mistake in the patterns or rules."""
    return Checkpoint(
        digest=message.digest,
        path=paths.get(message.digest),
        renames=tuple((each.from_prefix, each.to_prefix) for each in message.renames),
        partial=message.partial,
        listed=tuple(
            CheckpointFile(file.name, file.size_bytes, file.digest, file.header, paths.get(file.digest))
            for file in message.files
        ),
        ignore=tuple(rule.pattern for rule in ignore_rules(message.ignore) if isinstance(rule, Ignore)),
        rules=read_key_rules_file(_rules(message), limits) if message.key_rules.content else (),
    )


def checkpoint_info(message: pb.Checkpoint, limits: Limits) -> manifest_pb2.CheckpointInfo:
    kept = manifest_pb2.CheckpointFileInfo.DESCRIPTOR.fields_by_name
    return manifest_pb2.CheckpointInfo(
        digest=message.digest,
        renames=[manifest_pb2.Rename(original=each.from_prefix, renamed=each.to_prefix) for each in message.renames],
        partial=message.partial,
        files=[
            manifest_pb2.CheckpointFileInfo(**{name: getattr(file, name) for name in kept}) for file in message.files
        ],
        ignore=message.ignore,
        key_rules=decode(_rules(message), Findings(limits)),
    )


def _rules(message: pb.Checkpoint) -> Document:
    return Document(message.key_rules.name or "--key-rules", message.key_rules.content)
