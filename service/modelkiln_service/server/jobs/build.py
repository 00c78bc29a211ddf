"""The build job: a format writes its files to a scratch folder, and events tell the front process as they grow."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from grpc import StatusCode

from modelkiln.v1 import compiler_pb2 as pb
from modelkiln_service.backends import FORMATS
from modelkiln_service.diagnostics import Code, Diagnostic, DiagnosticError
from modelkiln_service.server.errors import StatusError
from modelkiln_service.server.jobs.build_task import BuildTask, analysis_options, build_job, cache_key
from modelkiln_service.server.jobs.context import JobContext
from modelkiln_service.store.blobs import PIECE_BYTES, Blob, BlobWriter, hash_file
from modelkiln_service.store.records import CacheEntry, without_location

_ANNOUNCED_BYTES = 4 * PIECE_BYTES


@dataclass(frozen=True, slots=True)
class FileOpened:
    name: str
    path: Path
    size_bytes: int


@dataclass(frozen=True, slots=True)
class FileGrew:
    """Progress of the file that was opened last."""

    written_bytes: int


def build(
    task: BuildTask, scratch: Path, uploads: Mapping[str, Path], context: JobContext
) -> tuple[CacheEntry, dict[str, Path]]:
    """Takes the paths of the checkpoint's files, by digest. Returns the entry, and the path of each of its files."""
    request = pb.CompileRequest.FromString(task.request)
    analysed = context.analyse_for_build(request.source, analysis_options(request))
    job = build_job(request, analysed.plan, context.settings, uploads) if analysed.valid and analysed.plan else None
    if job is None or cache_key(task.format, job) != task.key:
        raise StatusError(StatusCode.UNAVAILABLE, "a library changed during this call: send it again")
    context.registry.check_leftovers()  # Analysis probes again if the probe cache has lost a result.
    if context.registry.stale:
        raise StatusError(StatusCode.UNAVAILABLE, "a plugin had to be checked again during this call: send it again")
    context.registry.has_run_plugin = bool(job.plan.plugins)
    output = _Output(scratch, context)
    warnings = FORMATS[task.format].build(job, output)
    files = dict(sorted(output.blobs.items()))  # A format's main file comes first, whenever it was written.
    return CacheEntry(files, tuple(map(without_location, warnings))), output.paths


class _Output:
    def __init__(self, folder: Path, context: JobContext) -> None:
        self.scratch = folder / "scratch"
        self.scratch.mkdir()
        self.blobs: dict[str, Blob] = {}
        self.paths: dict[str, Path] = {}
        self._folder = folder
        self._context = context

    @contextmanager
    def stream(self, name: str, size_bytes: int) -> Iterator[_Sink]:
        self._check_size(name, size_bytes)
        path = self.paths[name] = self._folder / name
        with BlobWriter(path, size_bytes) as writer:
            self._context.emit(FileOpened(name, path, size_bytes))
            yield _Sink(writer, self._context)
            self._context.emit(FileGrew(writer.written_bytes))
            self.blobs[name] = writer.finish()

    def adopt(self, path: Path) -> None:
        self._check_size(path.name, path.stat().st_size)
        self.paths[path.name], self.blobs[path.name] = path, hash_file(path)

    def digest(self, name: str) -> str:
        return self.blobs[name].digest

    def _check_size(self, name: str, size_bytes: int) -> None:
        for setting, allowed in self._context.settings.file_limits.items():
            if size_bytes > allowed:
                message = f"{name} has {size_bytes:,} bytes, and {setting} allows {allowed:,}"
                raise DiagnosticError(Diagnostic(Code.LIMIT_EXCEEDED, message))


class _Sink:
    def __init__(self, writer: BlobWriter, context: JobContext) -> None:
        self._writer = writer
        self._context = context
        self._announced_bytes = 0

    def write(self, data: bytes | memoryview, /) -> None:
        self._writer.write(data)
        # In whole pieces, so that what is sent meanwhile is not cut into more messages than it needs.
        whole_bytes = self._writer.written_bytes // PIECE_BYTES * PIECE_BYTES
        if whole_bytes >= self._announced_bytes + _ANNOUNCED_BYTES:
            self._announced_bytes = whole_bytes
            self._context.emit(FileGrew(whole_bytes))
