"""A build as its worker sees it: a format writes into a scratch folder, and the front process is told as files grow."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from grpc import StatusCode

from modelkiln.v1 import compiler_pb2 as pb
from modelkiln_service.backends import FORMATS
from modelkiln_service.diagnostics import Code, Diagnostic, DiagnosticError
from modelkiln_service.server.preparing import Order, analysis_options, build_job, key_of
from modelkiln_service.server.status import Refusal
from modelkiln_service.server.workshop import Workshop
from modelkiln_service.store.blobs import PIECE_BYTES, Blob, BlobWriter, summarise_file
from modelkiln_service.store.records import Entry, placeless

_ANNOUNCED_BYTES = 4 * PIECE_BYTES


@dataclass(frozen=True, slots=True)
class FileOpened:
    name: str
    path: Path
    size_bytes: int


@dataclass(frozen=True, slots=True)
class FileGrew:
    """About the file that was opened last."""

    written_bytes: int


def build(order: Order, scratch: Path, checkpoint: Path, workshop: Workshop) -> tuple[Entry, dict[str, Path]]:
    """Returns the entry, and where each of its files lies."""
    request = pb.CompileRequest.FromString(order.request)
    examined = workshop.examine_to_build(request.source, analysis_options(request))
    job = build_job(request, examined.plan, workshop.settings, checkpoint) if examined.valid and examined.plan else None
    if job is None or key_of(order.format, job) != order.key:
        raise Refusal(StatusCode.UNAVAILABLE, "a library changed during this call: send it again")
    output = _Output(scratch, workshop)
    warnings = FORMATS[order.format].build(job, output)
    return Entry(output.blobs, tuple(map(placeless, warnings))), output.paths


class _Output:
    def __init__(self, folder: Path, workshop: Workshop) -> None:
        self.scratch = folder / "scratch"
        self.scratch.mkdir()
        self.blobs: dict[str, Blob] = {}
        self.paths: dict[str, Path] = {}
        self._folder = folder
        self._workshop = workshop

    @contextmanager
    def stream(self, name: str, size_bytes: int) -> Iterator[_Sink]:
        self._check_size(name, size_bytes)
        path = self.paths[name] = self._folder / name
        with BlobWriter(path, size_bytes) as writer:
            self._workshop.emit(FileOpened(name, path, size_bytes))
            yield _Sink(writer, self._workshop)
            self._workshop.emit(FileGrew(writer.written_bytes))
            self.blobs[name] = writer.finish()

    def adopt(self, path: Path) -> None:
        self._check_size(path.name, path.stat().st_size)
        self.paths[path.name], self.blobs[path.name] = path, summarise_file(path)

    def _check_size(self, name: str, size_bytes: int) -> None:
        if size_bytes > (allowed := self._workshop.settings.limits.max_artifact_bytes):
            message = f"{name} has {size_bytes:,} bytes, and max_artifact_bytes allows {allowed:,}"
            raise DiagnosticError(Diagnostic(Code.LIMIT_EXCEEDED, message))


class _Sink:
    def __init__(self, writer: BlobWriter, workshop: Workshop) -> None:
        self._writer = writer
        self._workshop = workshop
        self._announced_bytes = 0

    def write(self, data: bytes | memoryview, /) -> None:
        self._writer.write(data)
        # In whole pieces, so that what is sent meanwhile is not cut into more messages than it needs.
        whole_bytes = self._writer.written_bytes // PIECE_BYTES * PIECE_BYTES
        if whole_bytes >= self._announced_bytes + _ANNOUNCED_BYTES:
            self._announced_bytes = whole_bytes
            self._workshop.emit(FileGrew(whole_bytes))
