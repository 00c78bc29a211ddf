"""Single-flight builds: each cache key is looked up, and built if missing, once for all the calls that want it."""

from __future__ import annotations

import asyncio
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from io import FileIO
from pathlib import Path

from modelkiln_service.backends import FORMATS
from modelkiln_service.diagnostics import Code, Diagnostic, DiagnosticError
from modelkiln_service.server.jobs.build import FileGrew, FileOpened, build
from modelkiln_service.server.jobs.build_task import BuildTask
from modelkiln_service.server.telemetry import metrics
from modelkiln_service.server.workers.handle import PluginCrashed
from modelkiln_service.server.workers.pool import WorkerPool
from modelkiln_service.server.workers.protocol import JobStarted
from modelkiln_service.store.blobs import BlobLost, BlobMissing
from modelkiln_service.store.disk_space import Reservation
from modelkiln_service.store.records import CacheEntry
from modelkiln_service.store.single_flight import Flight
from modelkiln_service.store.tiered_store import Store

_SHARE_OF_FILES = 0.99
"""The rest of the cache is for their checksums, entries and manifest."""


@dataclass(slots=True)
class GrowingFile:
    """A file that a worker is still writing. It stays readable, wherever it is moved, while anyone waits."""

    name: str
    size_bytes: int
    file: FileIO
    written_bytes: int = 0
    digest: str = ""


def missing_checkpoint(digest: str, name: str) -> BlobMissing:
    return BlobMissing(f"this server has no checkpoint {digest}{f' ({name})' if name else ''}: upload it")


class SharedBuild(Flight[CacheEntry]):
    """The lookup or build of one cache key, with the progress that each waiting call passes on."""

    def __init__(self, task: BuildTask, store: Store, pool: WorkerPool, *, admitted: bool, beside_bytes: int) -> None:
        """`beside_bytes` is the size of the same build's other files, which the cache must hold too."""
        self.stage = ""
        """Empty while it may be a cache hit; then "queued", "building" and "storing"."""
        self.files: list[GrowingFile] = []
        self.changed = asyncio.Event()
        """Set, and replaced, whenever the stage or the files change, and at the end."""
        self.stage_changed = asyncio.Event()
        """Likewise, but not as the files grow."""
        self._build_task = task
        self._store = store
        self._pool = pool
        self._admitted = admitted
        self._beside_bytes = beside_bytes
        self._began: float | None = None
        super().__init__(self._find_or_build)
        self.task.add_done_callback(lambda _: self._notify())

    @property
    def total_bytes(self) -> int:
        """Zero until a file is open. Shards are opened one by one, so those that are open may not tell it."""
        return max(sum(file.size_bytes for file in self.files), self._build_task.size_bytes) if self.files else 0

    async def _find_or_build(self, held: ExitStack) -> CacheEntry:
        if entry := await self._store.lookup(self._build_task.key):
            for digest in entry.digests:
                held.enter_context(self._store.disk.holding(digest))
            return entry
        self._notify("queued")
        uploads = await self._open_uploads(held)
        with self._store.disk.space.reservation() as room, self._store.disk.scratch() as scratch:
            await self._reserve(room)
            entry, paths = await self._build(held, scratch, uploads, room)
            self._notify("storing")
            for name, blob in entry.files.items():
                held.enter_context(self._store.add_blob(paths[name], blob))
        for file in self.files:
            file.digest = entry.files[file.name].digest
        return await self._store.publish(self._build_task.key, entry)

    async def _reserve(self, room: Reservation) -> None:
        task, allowed_bytes = self._build_task, self._store.disk.space.capacity_bytes
        if task.size_bytes + self._beside_bytes > allowed_bytes * _SHARE_OF_FILES:
            others = f" beside {self._beside_bytes:,} in the build's other files" if self._beside_bytes else ""
            problem = f"{task.size_bytes:,} bytes of weights{others}, and max_cache_bytes is {allowed_bytes:,}"
            hint = "raise MODELKILN_MAX_CACHE_BYTES at the server, or use load and fill, which need no file of weights"
            raise DiagnosticError(
                Diagnostic(Code.LIMIT_EXCEEDED, f"{task.format} cannot be kept: it has {problem}", hint=hint)
            )
        await self._store.reserve(room, task.size_bytes)

    async def _open_uploads(self, held: ExitStack) -> dict[str, Path]:
        """The paths of the checkpoint's files, by digest. None is read until all are found."""
        readers = {}
        for digest, name in self._build_task.uploads.items():
            try:
                readers[digest] = held.enter_context(await self._store.open(digest))
            except BlobLost:  # Even if the object store is only down: another upload gets the build going.
                raise missing_checkpoint(digest, name) from None
        for reader in readers.values():
            self._beside_bytes += reader.blob.size_bytes
            await asyncio.to_thread(reader.verify)
        return {digest: reader.path for digest, reader in readers.items()}

    async def _build(
        self, held: ExitStack, scratch: Path, uploads: dict[str, Path], room: Reservation
    ) -> tuple[CacheEntry, dict[str, Path]]:
        task, outcome = self._build_task, "error"
        try:
            built = await self._pool.run(
                partial(build, task, scratch, uploads),
                partial(self._on_event, held, room),
                affinity=task.plan_digest,
                wants_torch=FORMATS[task.format].is_compiled,
                admitted=self._admitted,
            )
            outcome = "ok"
            return built
        except DiagnosticError:
            outcome = "failed"
            raise
        except PluginCrashed as crash:
            outcome, problem, node = "failed", crash.call.problem(crash.cause), crash.call.node
            if node:
                raise problem.in_build_of(node) from None
            raise DiagnosticError(Diagnostic(problem.code, f"the build of {task.format} {problem}")) from None
        except asyncio.CancelledError:
            outcome = "cancelled"
            raise
        finally:
            if self._began is not None:
                metrics.BUILDS.labels(task.format, outcome).inc()
                metrics.BUILD_SECONDS.labels(task.format).observe(time.monotonic() - self._began)

    def _on_event(self, held: ExitStack, room: Reservation, event: JobStarted | FileOpened | FileGrew) -> None:
        match event:
            case JobStarted():
                self._began = time.monotonic()
            case FileOpened(name, path, size_bytes):
                in_background = partial(asyncio.get_running_loop().run_in_executor, None)
                self.files.append(GrowingFile(name, size_bytes, FileIO(path)))
                # Closing an abandoned file frees its gigabytes, which takes the kernel a while.
                held.callback(in_background, self.files[-1].file.close)
                room.size_bytes = max(room.size_bytes, sum(file.size_bytes for file in self.files))
                if self._store.disk.space.lacks_room():
                    in_background(self._store.disk.space.make_room)
            case FileGrew(written_bytes):
                self.files[-1].written_bytes = written_bytes
        self._notify("building")

    def _notify(self, stage: str = "") -> None:
        """With no stage, the build has ended."""
        if not stage or stage != self.stage:
            self.stage_changed.set()
            self.stage, self.stage_changed = stage or self.stage, asyncio.Event()
        self.changed.set()
        self.changed = asyncio.Event()
