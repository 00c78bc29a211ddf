"""The Compile call, with recovery from interrupted streams and lost blobs.

An interrupted stream is not replayed: the call is made again for the manifest alone, and the files are completed by
ranged reads. A blob that the server has lost is built again, unless the caller pinned a manifest.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from modelkiln.checkpoints.file import CheckpointFile
from modelkiln.compile_calls import CompileCall
from modelkiln.digests import digest_of
from modelkiln.errors import (
    BuildError,
    IntegrityError,
    InvalidRequestError,
    InvalidSpecError,
    NotFoundError,
    ServerError,
    UnimplementedError,
)
from modelkiln.manifest import Manifest
from modelkiln.report_data import Diagnostic
from modelkiln.transport.blobs import Blobs
from modelkiln.transport.call_context import CallContext, Progress
from modelkiln.transport.output_folder import STALE_FILE, OutputFolder
from modelkiln.transport.uploads import upload
from modelkiln.v1 import compiler_pb2

if TYPE_CHECKING:
    from modelkiln.checkpoints.checkpoint import Checkpoint

Outcome = TypeVar("Outcome")

_REBUILDS = 2
_OLDER_SERVER = "'' is not a digest"
"""What a server says of `Checkpoint.files`, if it does not know that field."""
_GZIP = 16 + zlib.MAX_WBITS
UNSHARED = Diagnostic(
    "warning",
    "not-shared",
    "this build is not yet in the server's object store, so other replicas may not find its digest",
    hint="the server keeps trying; compile again to see whether it has succeeded, before ranks are given the digest",
)


@dataclass(frozen=True, slots=True)
class BuildInfo:
    manifest: Manifest
    cache_hit: bool
    failures: list[Diagnostic]
    diagnostics: list[Diagnostic]
    """Warnings and notes about the spec, and about the folder that the build was saved to."""
    paths: list[Path] = field(default_factory=list)
    shared: bool = True


class BuildFetcher:
    def __init__(self, context: CallContext) -> None:
        self._context = context
        self.blobs = Blobs(context)

    def use(
        self,
        call: CompileCall,
        action: Callable[[BuildInfo], Outcome],
        known: BuildInfo | None = None,
        folder: OutputFolder | None = None,
    ) -> Outcome:
        """Runs `action` on the build, which is `known` already or is compiled now, into `folder` if there is one."""
        rebuilds = 0 if call.request.manifest_digest else _REBUILDS
        while True:
            try:
                return action(known or self.compile(call, folder))
            except (NotFoundError, IntegrityError):
                if not rebuilds:
                    raise
                known, rebuilds = None, rebuilds - 1

    def save(self, call: CompileCall, directory: Path, known: BuildInfo | None = None) -> BuildInfo:
        formats = call.request.formats if call.request.manifest_digest else ()

        def publish(build: BuildInfo) -> BuildInfo:
            wanted = [file for file in build.manifest.files if not formats or file.format in formats]
            folder.check_formats({file.format for file in wanted})
            carried = call.carried if build.manifest.file("huggingface") else {}
            paths, leftovers = folder.publish(build.manifest, wanted, self.blobs, carried)
            # Stale-file warnings from an earlier save are about another folder.
            kept = [each for each in build.diagnostics if each.code != STALE_FILE]
            return replace(build, paths=paths, diagnostics=[*kept, *leftovers])

        with closing(OutputFolder(directory, {**self._context.server_inputs, **call.inputs})) as folder:
            if not call.request.manifest_digest:  # Only the server knows which formats a pinned build has.
                folder.check_formats(call.request.formats or ["safetensors"])
            # With a local cache, the manifest comes first: the files may be here already.
            return self.use(call, publish, known, folder if self.blobs.cache is None else None)

    def compile(self, call: CompileCall, folder: OutputFolder | None = None) -> BuildInfo:
        if (checkpoint := call.checkpoint) is None:
            return self._compile(call.request, folder)
        with closing(checkpoint):
            try:
                return self._compile_with(checkpoint, call.request, folder)
            except InvalidRequestError as error:
                if not error.message.startswith(_OLDER_SERVER):
                    raise
            if not checkpoint.fits_first_release(call.request.checkpoint):
                raise UnimplementedError("this server takes weights only as one file, with no key rules: upgrade it")
            return self._compile_with(replace(checkpoint, upload=True), call.request, folder)

    def _compile_with(
        self, checkpoint: Checkpoint, options: compiler_pb2.CompileRequest, folder: OutputFolder | None
    ) -> BuildInfo:
        for file in checkpoint.uploads:
            file.hash(partial(self._hashed, file))
        request = compiler_pb2.CompileRequest()
        request.CopyFrom(options)
        checkpoint.describe(request.checkpoint)
        if list(request.formats) == ["python"]:  # The server would not miss them, until a rank asks for the recipe.
            upload(self._context, checkpoint.uploads)
        for _ in range(1 + self._context.settings.retries):
            try:
                return self._compile(request, folder)
            except NotFoundError:
                if not checkpoint.uploads:
                    raise
            # While the object store is down, the next call may reach a replica that the upload did not.
            if upload(self._context, checkpoint.uploads):
                break
        return self._compile(request, folder)

    def _hashed(self, file: CheckpointFile, done_bytes: int) -> None:
        self._context.check()
        self._context.report_progress(Progress("hashing", file.name, done_bytes, file.size_bytes))

    def _compile(self, request: compiler_pb2.CompileRequest, folder: OutputFolder | None) -> BuildInfo:
        context = self._context
        while True:
            this_try = compiler_pb2.CompileRequest(
                omit_chunks=folder is None or folder.has_bytes, accept_early_progress=True, accept_gzip_manifest=True
            )
            this_try.MergeFrom(request)
            with context.attempt(), context.receive(lambda stub: stub.Compile, this_try) as events:
                build = self._follow(events, folder)
                if request.manifest_digest not in ("", build.manifest.digest):
                    raise IntegrityError(f"the server sent another manifest than {request.manifest_digest}")
                return build

    def _follow(self, events: Iterator[compiler_pb2.CompileResponse], folder: OutputFolder | None) -> BuildInfo:
        result, total_bytes = None, 0
        diagnostics: list[Diagnostic] = []
        tell = self._context.report_progress
        for event in events:
            match event.WhichOneof("event"):
                case "chunk" if folder is not None:
                    file = folder.file(event.chunk.name)
                    file.append(event.chunk.data)
                    self._context.advanced()
                    tell(Progress("downloading", event.chunk.name, file.size, total_bytes))
                case "file" if folder is not None:
                    folder.file(event.file.name).restart()
                    total_bytes = event.file.size_bytes
                case "progress":
                    progress = event.progress
                    tell(Progress(progress.stage, progress.format, progress.done_bytes, progress.total_bytes))
                case "report":
                    diagnostics = [Diagnostic.from_proto(diagnostic) for diagnostic in event.report.diagnostics]
                    if not event.report.valid:
                        raise InvalidSpecError("the spec is not valid", diagnostics)
                case "result":
                    result = _read_result(event.result, diagnostics)
        if result is None:
            raise ServerError("the server ended the build without a result")
        return result


def _read_result(result: compiler_pb2.CompileResult, diagnostics: list[Diagnostic]) -> BuildInfo:
    failures = [Diagnostic.from_proto(failure) for failure in result.failures]
    content = result.manifest_json
    if result.manifest_json_gzip:
        with suppress(zlib.error):  # The digest then fails.
            content = zlib.decompress(result.manifest_json_gzip, _GZIP)
    if not result.manifest_digest:
        raise BuildError("nothing could be built", failures)
    if digest_of(content) != result.manifest_digest:
        raise IntegrityError(f"the manifest does not have the digest {result.manifest_digest}")
    warnings = [*diagnostics, UNSHARED] if result.unshared else diagnostics
    return BuildInfo(Manifest.parse(content), result.cache_hit, failures, warnings, shared=not result.unshared)
