"""The Compile RPC: streams the report, each format's files as they are found or built, and last the manifest."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from cachetools import LRUCache
from grpc import StatusCode

from modelkiln.v1 import compiler_pb2 as pb
from modelkiln.v1.manifest_pb2 import Manifest
from modelkiln_service.diagnostics import Diagnostic, DiagnosticError
from modelkiln_service.server.errors import StatusError, checked_digest, invalid, summarise
from modelkiln_service.server.jobs import manifests
from modelkiln_service.server.jobs.build_task import BuildTask
from modelkiln_service.server.jobs.prepare import PreparedCompile, prepare
from modelkiln_service.server.jobs.reports import write_diagnostics
from modelkiln_service.server.rpc.artifacts import stored_manifest
from modelkiln_service.server.rpc.dispatcher import Dispatcher
from modelkiln_service.server.rpc.file_streaming import chunk_event, send_pieces
from modelkiln_service.server.rpc.middleware import RpcContext
from modelkiln_service.server.rpc.shared_builds import GrowingFile, SharedBuild, missing_checkpoint
from modelkiln_service.server.telemetry import metrics
from modelkiln_service.server.workers.pool import WorkerPool
from modelkiln_service.store.blobs import BlobLost, pieces
from modelkiln_service.store.records import CacheEntry
from modelkiln_service.store.single_flight import SingleFlight
from modelkiln_service.store.tiered_store import Store

_ATTEMPTS = 3
"""A damaged blob may be met on disk, and again in the object store, before it is built anew."""
_PROGRESS_SECONDS = 0.1
_CACHED_BYTES = 64 << 20


def _manifest_cache() -> LRUCache[str, manifests.SerializedManifest]:
    """Every rank of a job asks for the manifest that was just built, and parsing one takes a while."""
    return LRUCache(_CACHED_BYTES, lambda manifest: min(len(manifest.json) + len(manifest.message), _CACHED_BYTES))


@dataclass
class CompileHandler:
    dispatcher: Dispatcher
    store: Store
    build_pool: WorkerPool
    builds: SingleFlight[SharedBuild] = field(default_factory=SingleFlight)
    parsed: LRUCache[str, manifests.SerializedManifest] = field(default_factory=_manifest_cache)

    async def compile(self, data: bytes, context: RpcContext) -> None:
        request = pb.CompileRequest.FromString(data)
        stream = _ResponseStream(self, context, omit_chunks=request.omit_chunks)
        if request.WhichOneof("target") == "manifest_digest":
            await stream.send_pinned_build(checked_digest(request.manifest_digest), list(request.formats))
        else:
            del request  # A build may take minutes, and this is a second copy of the spec.
            await stream.send_build(data, await self.dispatcher.run(prepare, data))


class _ResponseStream:
    def __init__(self, handler: CompileHandler, context: RpcContext, *, omit_chunks: bool) -> None:
        self._handler = handler
        self._store = handler.store
        self._context = context
        self._omit_chunks = omit_chunks
        self._cache_hit = True

    async def send_build(self, request: bytes, prepared: PreparedCompile) -> None:
        await self._context.write(prepared.report_event)
        if prepared.draft is None:
            raise invalid(prepared.rejection)
        # A recipe points into the checkpoint, so even a cached one needs it.
        if prepared.checkpoint and "recipe" in prepared.keys and not await self._store.has(prepared.checkpoint):
            raise missing_checkpoint(prepared.checkpoint)
        entries: dict[str, CacheEntry] = {}
        failures = list(prepared.failures)
        # Every build is held to the end, so that making room for one format does not evict another.
        with ExitStack() as held:
            for task in prepared.tasks(request):
                try:
                    entries[task.format] = await self._send_format(task, held)
                except DiagnosticError as error:
                    failures = list(dict.fromkeys([*failures, *error.diagnostics]))
            if not entries:
                await self._send(result=pb.CompileResult(failures=write_diagnostics(failures)))
                raise StatusError(StatusCode.FAILED_PRECONDITION, summarise(failures))
            manifest = manifests.finish_manifest(prepared.draft, entries)
            self._handler.parsed[manifest.digest] = manifest
            await self._store.add_bytes(manifest.json, manifest.digest)
            await self._send_result(manifest, failures)

    async def send_pinned_build(self, digest: str, formats: list[str]) -> None:
        text = await stored_manifest(self._store, digest)
        if (manifest := self._handler.parsed.get(digest)) is None:
            message = await asyncio.to_thread(manifests.read_manifest, text)
            manifest = self._handler.parsed[digest] = manifests.SerializedManifest(
                message.SerializeToString(), text, digest
            )
        listed = Manifest.FromString(manifest.message).files
        built = sorted({file.format for file in listed})
        if absent := [name for name in formats if name not in built]:
            raise StatusError(StatusCode.NOT_FOUND, f"that build has no {absent[0]!r} file: it has {', '.join(built)}")
        files = [file for file in listed if file.format in (formats or built)]
        for file in files:
            if not await self._store.has(file.digest):
                raise StatusError(
                    StatusCode.NOT_FOUND, f"{file.name} of that build is no longer stored: compile it again"
                )
        for file in () if self._omit_chunks else files:
            await self._send_stored(file.name, file.format, file.digest)
        await self._send_result(manifest, [])

    async def _send_format(self, task: BuildTask, held: ExitStack) -> CacheEntry:
        attempts = 0
        while True:
            start = partial(SharedBuild, task, self._store, self._handler.build_pool, admitted=not self._cache_hit)
            build = held.enter_context(self._handler.builds.join(task.key, start))
            await self._send_progress(build, task.format)
            self._cache_hit &= not build.stage
            entry = await build.result()
            sent = {(file.name, file.digest) for file in build.files}
            try:
                for name, blob in () if self._omit_chunks else entry.files.items():
                    if (name, blob.digest) not in sent:
                        await self._send_stored(name, task.format, blob.digest)
            except BlobLost:
                if (attempts := attempts + 1) == _ATTEMPTS:
                    raise
            else:
                (metrics.CACHE_MISSES if build.stage else metrics.CACHE_HITS).labels(task.format).inc()
                return entry

    async def _send_progress(self, build: SharedBuild, format_name: str) -> None:
        """Passes on a build's progress, and its files as they grow, until it has ended."""
        stage, next_progress = "", 0.0
        sent_bytes: list[int] = []
        while True:
            changed, ended, now = build.changed, build.task.done(), asyncio.get_running_loop().time()
            if ended and (build.task.cancelled() or build.task.exception()):
                return
            if not ended and build.stage and (build.stage != stage or (self._omit_chunks and now >= next_progress)):
                stage, next_progress = build.stage, now + _PROGRESS_SECONDS
                done = sum(file.written_bytes for file in build.files)
                total = sum(file.size_bytes for file in build.files)
                await self._send(
                    progress=pb.Progress(stage=stage, format=format_name, done_bytes=done, total_bytes=total)
                )
            for index, file in enumerate(() if self._omit_chunks else build.files):
                if index == len(sent_bytes):
                    await self._send(file=pb.FileStart(name=file.name, format=format_name, size_bytes=file.size_bytes))
                    sent_bytes.append(0)
                while (start := sent_bytes[index]) < (stop := file.written_bytes):
                    await self._send_chunks(file.name, _reader_of(file), start, stop)
                    sent_bytes[index] = stop
            if ended:
                return
            await changed.wait()

    async def _send_stored(self, name: str, format_name: str, digest: str) -> None:
        with await self._store.open(digest) as reader:
            size_bytes = reader.blob.size_bytes
            await self._send(file=pb.FileStart(name=name, format=format_name, size_bytes=size_bytes, digest=digest))
            await self._send_chunks(name, reader.read, 0, size_bytes)

    async def _send_chunks(self, name: str, read: Callable[[int, int], bytes], start: int, stop: int) -> None:
        def message_for(start: int, stop: int) -> bytes:
            return chunk_event(name, start, read(start, stop))

        await send_pieces(self._context, pieces(start, stop), message_for, "Compile")

    async def _send_result(self, manifest: manifests.SerializedManifest, failures: list[Diagnostic]) -> None:
        result = pb.CompileResult(
            manifest_json=manifest.json,
            manifest_digest=manifest.digest,
            cache_hit=self._cache_hit,
            failures=write_diagnostics(failures),
        )
        result.manifest.MergeFromString(manifest.message)
        await self._send(result=result)

    async def _send(self, **event: Any) -> None:
        await self._context.write(pb.CompileResponse(**event).SerializeToString())


def _reader_of(growing: GrowingFile) -> Callable[[int, int], bytes]:
    return lambda start, stop: os.pread(growing.file.fileno(), stop - start, start)
