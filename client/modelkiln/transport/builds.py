"""The Compile call, and getting a build's bytes whatever goes wrong on the way.

A stream that is cut is not replayed: the call is made again for the manifest alone, and the files are completed by
ranged reads. A blob that the server has lost is built again, unless the caller pinned a manifest.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from modelkiln.diagnostics import Diagnostic
from modelkiln.digests import digest_of
from modelkiln.errors import BuildError, IntegrityError, InvalidSpecError, NotFoundError, ServerError
from modelkiln.manifest import Manifest
from modelkiln.requests import CompileCall
from modelkiln.transport.blobs import Blobs
from modelkiln.transport.folder import STALE_FILE, OutputFolder
from modelkiln.transport.operation import Operation, Progress
from modelkiln.v1 import compiler_pb2

Outcome = TypeVar("Outcome")

_REBUILDS = 2


@dataclass(frozen=True, slots=True)
class Build:
    manifest: Manifest
    cache_hit: bool
    failures: list[Diagnostic]
    remarks: list[Diagnostic]
    """What validation had to say of a spec that passed it, and warnings about the folder that it was saved to."""
    paths: list[Path] = field(default_factory=list)


class Builds:
    def __init__(self, operation: Operation) -> None:
        self._operation = operation
        self.blobs = Blobs(operation)

    def use(
        self,
        order: CompileCall,
        action: Callable[[Build], Outcome],
        known: Build | None = None,
        folder: OutputFolder | None = None,
    ) -> Outcome:
        """Runs `action` on the build, which is `known` already or is compiled now, into `folder` if there is one."""
        rebuilds = 0 if order.request.manifest_digest else _REBUILDS
        while True:
            try:
                return action(known or self.compile(order, folder))
            except (NotFoundError, IntegrityError):
                if not rebuilds:
                    raise
                known, rebuilds = None, rebuilds - 1

    def save(self, order: CompileCall, directory: Path, known: Build | None = None) -> Build:
        formats = order.request.formats if order.request.manifest_digest else ()

        def publish(build: Build) -> Build:
            wanted = [file for file in build.manifest.files if not formats or file.format in formats]
            leftovers = folder.leftovers(build.manifest, wanted)
            paths = folder.publish(build.manifest, wanted, self.blobs)
            return replace(build, paths=paths, remarks=[*filter(_is_about_the_spec, build.remarks), *leftovers])

        with closing(OutputFolder(directory, {**self._operation.server_inputs, **order.inputs})) as folder:
            if not order.request.manifest_digest:  # Only the server knows which formats a pinned build has.
                folder.check_formats(order.request.formats or ["safetensors"])
            # With a local cache, the manifest comes first: the files may be here already.
            return self.use(order, publish, known, folder if self.blobs.cache is None else None)

    def compile(self, order: CompileCall, folder: OutputFolder | None = None) -> Build:
        try:
            return self._compile(order.request, folder)
        except NotFoundError:
            if order.weights is None:
                raise
        self.blobs.upload(order.weights, order.request.checkpoint.digest)
        return self._compile(order.request, folder)

    def _compile(self, request: compiler_pb2.CompileRequest, folder: OutputFolder | None) -> Build:
        operation = self._operation
        while True:
            this_try = compiler_pb2.CompileRequest(omit_chunks=folder is None or folder.has_bytes)
            this_try.MergeFrom(request)
            with operation.attempt(), operation.receive(lambda stub: stub.Compile, this_try) as events:
                build = self._follow(events, folder)
                if request.manifest_digest not in ("", build.manifest.digest):
                    raise IntegrityError(f"the server sent another manifest than {request.manifest_digest}")
                return build

    def _follow(self, events: Iterator[compiler_pb2.CompileResponse], folder: OutputFolder | None) -> Build:
        result, total_bytes = None, 0
        remarks: list[Diagnostic] = []
        tell = self._operation.report_progress
        for event in events:
            match event.WhichOneof("event"):
                case "chunk" if folder is not None:
                    file = folder.file(event.chunk.name)
                    file.append(event.chunk.data)
                    tell(Progress("downloading", event.chunk.name, file.size, total_bytes))
                case "file" if folder is not None:
                    folder.file(event.file.name).restart()
                    total_bytes = event.file.size_bytes
                case "progress":
                    progress = event.progress
                    tell(Progress(progress.stage, progress.format, progress.done_bytes, progress.total_bytes))
                case "report":
                    remarks = [Diagnostic.from_proto(diagnostic) for diagnostic in event.report.diagnostics]
                    if not event.report.valid:
                        raise InvalidSpecError("the spec is not valid", remarks)
                case "result":
                    result = _read_result(event.result, remarks)
        if result is None:
            raise ServerError("the server ended the build without a result")
        return result


def _is_about_the_spec(remark: Diagnostic) -> bool:
    """And not about a folder that the same build was saved to before."""
    return remark.code != STALE_FILE


def _read_result(result: compiler_pb2.CompileResult, remarks: list[Diagnostic]) -> Build:
    failures = [Diagnostic.from_proto(failure) for failure in result.failures]
    if not result.manifest.files:
        raise BuildError("nothing could be built", failures)
    if digest_of(result.manifest_json) != result.manifest_digest:
        raise IntegrityError(f"the manifest does not have the digest {result.manifest_digest}")
    return Build(Manifest.parse(result.manifest_json), result.cache_hit, failures, remarks)
