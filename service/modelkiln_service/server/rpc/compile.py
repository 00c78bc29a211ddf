"""The Compile RPC: streams the report, each format's files as they are found or built, and last the manifest."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from grpc import StatusCode

from modelkiln.v1 import compiler_pb2 as pb
from modelkiln_service.diagnostics import Diagnostic, DiagnosticError
from modelkiln_service.server.errors import StatusError, checked_digest, invalid, summarise
from modelkiln_service.server.jobs.build_task import BuildTask
from modelkiln_service.server.jobs.prepare import PreparedCompile, prepare
from modelkiln_service.server.jobs.reports import write_diagnostics
from modelkiln_service.server.rpc.context import RpcContext
from modelkiln_service.server.rpc.dispatcher import Dispatcher
from modelkiln_service.server.rpc.file_streaming import chunk_event, send_spans
from modelkiln_service.server.rpc.manifest_cache import ManifestCache, ServedManifest
from modelkiln_service.server.rpc.shared_builds import GrowingFile, SharedBuild, missing_checkpoint
from modelkiln_service.server.telemetry import metrics
from modelkiln_service.server.workers.pool import WorkerPool
from modelkiln_service.store.blobs import BlobLost
from modelkiln_service.store.object_store import Unreachable
from modelkiln_service.store.records import CacheEntry
from modelkiln_service.store.single_flight import SingleFlight
from modelkiln_service.store.thread_pool import ThreadPool
from modelkiln_service.store.tiered_store import Store

_ATTEMPTS = 3
"""A damaged blob may be met on disk, and again in the object store, before it is built anew."""
_PROGRESS_SECONDS = 0.1
_PROGRESS_EVENTS_PER_SECOND = 200
"""For all the calls that wait for one build."""
_DELIVERED_LEASE_SECONDS = 60
"""A caller who took the files may be one of a sweep, which longer leases would hold up."""
_WAITING = pb.CompileResponse(progress=pb.Progress(stage="waiting")).SerializeToString()


class CompileHandler:
    def __init__(self, dispatcher: Dispatcher, store: Store, build_pool: WorkerPool, lease_seconds: float) -> None:
        self._dispatcher = dispatcher
        self.store = store
        self.build_pool = build_pool
        self.lease_seconds = lease_seconds
        self.builds: SingleFlight[SharedBuild] = SingleFlight()
        self.manifests = ManifestCache(store)

    async def compile(self, data: bytes, context: RpcContext) -> None:
        request = pb.CompileRequest.FromString(data)
        stream = _ResponseStream(self, context, request)
        async with context.heartbeats(lambda: stream.heartbeat):
            if request.WhichOneof("target") == "manifest_digest":
                await stream.send_pinned_build(checked_digest(request.manifest_digest), list(request.formats))
            else:
                del request  # A build may take minutes, and this is a second copy of the spec.
                await stream.send_build(data, await self._dispatcher.run(prepare, data, context.peer))


class _ResponseStream:
    def __init__(self, handler: CompileHandler, context: RpcContext, request: pb.CompileRequest) -> None:
        self._handler = handler
        self._store = handler.store
        self._context = context
        self._omit_chunks = request.omit_chunks
        self._accepts_gzip = request.accept_gzip_manifest
        self._cache_hit = True
        self.heartbeat = _WAITING if request.accept_early_progress or request.manifest_digest else None

    async def send_build(self, request: bytes, prepared: PreparedCompile) -> None:
        await self._context.write_whole(len(prepared.report_event), lambda: prepared.report_event)
        self.heartbeat = _WAITING
        if prepared.draft is None:
            raise invalid(prepared.rejection)
        # A recipe points into the checkpoint, so even a cached one needs it.
        if "recipe" in prepared.keys:
            await self._require_uploads(prepared.draft.uploads)
        entries: dict[str, CacheEntry] = {}
        failures = list(prepared.failures)
        # Every format is held until it is leased, so that making room for one does not evict another.
        with ExitStack() as held:
            for digest in prepared.draft.uploads:
                held.enter_context(self._store.disk.holding(digest))
            for task in prepared.tasks(request):
                try:
                    beside_bytes = sum(entry.size_bytes for entry in entries.values())
                    entries[task.format] = await self._send_format(task, held, beside_bytes)
                except DiagnosticError as error:
                    failures = list(dict.fromkeys([*failures, *error.diagnostics]))
            if not entries:
                await self._send(result=pb.CompileResult(failures=write_diagnostics(failures)))
                raise StatusError(StatusCode.FAILED_PRECONDITION, summarise(failures))
            served = await self._handler.manifests.of_build(prepared.draft, entries)
            is_shared = await self._hand_out(served, [prepared.keys[name] for name in entries])
        await self._send_result(served, failures, is_shared=is_shared)

    async def send_pinned_build(self, digest: str, formats: list[str]) -> None:
        served = await self._handler.manifests.pinned(digest)
        built = sorted({file.format for file in served.manifest.files})
        if absent := [name for name in formats if name not in built]:
            raise StatusError(StatusCode.NOT_FOUND, f"that build has no {absent[0]!r} file: it has {', '.join(built)}")
        files = [file for file in served.manifest.files if file.format in (formats or built)]
        needed = {file.digest: file.name for file in files}
        if "recipe" in (formats or built):
            needed |= {blob: name or "the checkpoint" for blob, name in served.manifest.uploads.items()}
        with ExitStack() as held:
            for blob in served.manifest.blobs:
                held.enter_context(self._store.disk.holding(blob))
            for blob, name in needed.items():
                if not await self._store.has(blob):
                    raise StatusError(
                        StatusCode.NOT_FOUND, f"{name} of that build is no longer stored: compile it again"
                    )
            for file in () if self._omit_chunks else files:
                await self._send_stored(file.name, file.format, file.digest)
            is_shared = await self._hand_out(served, [])
        await self._send_result(served, [], is_shared=is_shared)

    async def _require_uploads(self, uploads: Mapping[str, str]) -> None:
        for digest, name in uploads.items():
            with suppress(Unreachable):  # Another upload gets the build going.
                if await self._store.has(digest):
                    continue
            raise missing_checkpoint(digest, name)

    async def _hand_out(self, served: ServedManifest, keys: Collection[str]) -> bool:
        manifest, seconds = served.manifest, self._handler.lease_seconds
        await self._store.add_bytes(manifest.json, manifest.digest)
        is_delivered = keys and not self._omit_chunks
        return await self._store.hand_out(
            manifest.blobs, keys, min(seconds, _DELIVERED_LEASE_SECONDS) if is_delivered else seconds
        )

    async def _send_format(self, task: BuildTask, held: ExitStack, beside_bytes: int) -> CacheEntry:
        attempts = 0
        while True:
            start = partial(
                SharedBuild,
                task,
                self._store,
                self._handler.build_pool,
                admitted=not self._cache_hit,
                beside_bytes=beside_bytes,
            )
            build = held.enter_context(self._handler.builds.join(task.key, start))
            await (self._send_progress if self._omit_chunks else self._send_growing_files)(build, task.format)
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
        """Passes on a build's progress until it has ended."""
        while not build.task.done():
            changed = build.stage_changed
            await self._tell_progress(build, format_name)
            with suppress(TimeoutError):
                async with asyncio.timeout(max(_PROGRESS_SECONDS, build.waiters / _PROGRESS_EVENTS_PER_SECOND)):
                    await changed.wait()

    async def _tell_progress(self, build: SharedBuild, format_name: str) -> None:
        done, total = sum(file.written_bytes for file in build.files), build.total_bytes
        progress = pb.Progress(stage=build.stage, format=format_name, done_bytes=done, total_bytes=total)
        if build.stage and (event := pb.CompileResponse(progress=progress).SerializeToString()) != self.heartbeat:
            self.heartbeat = event
            await self._context.write(event)

    async def _send_growing_files(self, build: SharedBuild, format_name: str) -> None:
        """Passes on a build's stages, and its files as they grow, until it has ended."""
        stage = ""
        sent_bytes: list[int] = []
        while True:
            changed, ended = build.changed, build.task.done()
            if ended and (build.task.cancelled() or build.task.exception()):
                return
            if not ended and build.stage != stage:
                stage = build.stage
                await self._tell_progress(build, format_name)
            for index, file in enumerate(build.files):
                if index == len(sent_bytes):
                    await self._send(file=pb.FileStart(name=file.name, format=format_name, size_bytes=file.size_bytes))
                    sent_bytes.append(0)
                while (start := sent_bytes[index]) < (stop := file.written_bytes):
                    await self._send_chunks(file.name, _reader_of(file), (start, stop), self._store.disk.threads)
                    sent_bytes[index] = stop
            if ended:
                return
            await changed.wait()

    async def _send_stored(self, name: str, format_name: str, digest: str) -> None:
        with await self._store.open_ranges(digest) as reader:
            reader.will_read(size_bytes := reader.blob.size_bytes)
            await self._send(file=pb.FileStart(name=name, format=format_name, size_bytes=size_bytes, digest=digest))
            await self._send_chunks(name, reader.read, (0, size_bytes), reader.threads)

    async def _send_chunks(
        self, name: str, read: Callable[[int, int], bytes], span: tuple[int, int], threads: ThreadPool
    ) -> None:
        def message_for(start: int, stop: int) -> bytes:
            return chunk_event(name, start, read(start, stop))

        await send_spans(self._context, [span], message_for, "Compile", threads, span[1])

    async def _send_result(self, served: ServedManifest, failures: list[Diagnostic], *, is_shared: bool) -> None:
        result = pb.CompileResult(
            manifest_digest=served.manifest.digest,
            cache_hit=self._cache_hit,
            failures=write_diagnostics(failures),
            unshared=not is_shared,
        )
        if self._accepts_gzip and served.gzipped:

            def event() -> bytes:
                result.manifest_json_gzip = served.gzipped
                return pb.CompileResponse(result=result).SerializeToString()

            await self._context.write_whole(len(served.gzipped), event)
        else:
            await self._context.write_whole(served.size_bytes, partial(served.event, result))

    async def _send(self, **event: Any) -> None:
        await self._context.write(pb.CompileResponse(**event).SerializeToString())


def _reader_of(growing: GrowingFile) -> Callable[[int, int], bytes]:
    return lambda start, stop: os.pread(growing.file.fileno(), stop - start, start)
