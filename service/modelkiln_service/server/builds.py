"""One format of one model: found in the store or built, once, however many requests want it."""

from __future__ import annotations

import asyncio
import time
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from io import FileIO
from pathlib import Path

from modelkiln_service.backends import FORMATS
from modelkiln_service.diagnostics import Diagnostic, DiagnosticError
from modelkiln_service.server import building
from modelkiln_service.server.building import FileGrew, FileOpened
from modelkiln_service.server.channel import Started
from modelkiln_service.server.metrics import Metrics
from modelkiln_service.server.pool import Pool
from modelkiln_service.server.preparing import Order
from modelkiln_service.server.process import PluginCrashed
from modelkiln_service.store.blobs import BlobLost, BlobMissing
from modelkiln_service.store.flights import Flight, Flights
from modelkiln_service.store.records import Entry
from modelkiln_service.store.tiers import Store


@dataclass(slots=True)
class GrowingFile:
    """A file that a worker is still writing. It stays readable, wherever it is moved, while anyone waits."""

    name: str
    size_bytes: int
    file: FileIO
    written_bytes: int = 0
    digest: str = ""


class Build(Flight[Entry]):
    def __init__(self, order: Order, store: Store, pool: Pool, metrics: Metrics, *, admitted: bool) -> None:
        self.stage = ""
        """Empty for as long as it may be a hit; then "queued", "building" and "storing"."""
        self.files: list[GrowingFile] = []
        self.changed = asyncio.Event()
        """Set, and replaced, whenever the stage or the files change, and at the end."""
        self._order = order
        self._store = store
        self._pool = pool
        self._metrics = metrics
        self._admitted = admitted
        self._began: float | None = None
        super().__init__(self._find_or_build)
        self.task.add_done_callback(lambda _: self._announce())

    async def _find_or_build(self, held: ExitStack) -> Entry:
        if entry := await self._store.lookup(self._order.key):
            return entry
        self._announce("queued")
        checkpoint = await self._checkpoint(held) if self._order.checkpoint else Path()
        with self._store.disk.scratch() as scratch:
            entry, paths = await self._build(held, scratch, checkpoint)
            self._announce("storing")
            for name, blob in entry.files.items():
                held.enter_context(self._store.disk.add_blob(paths[name], blob))
        for file in self.files:
            file.digest = entry.files[file.name].digest
        return await self._store.publish(self._order.key, entry)

    async def _checkpoint(self, held: ExitStack) -> Path:
        try:
            reader = held.enter_context(await self._store.open(self._order.checkpoint))
        except BlobLost:  # Even if the object store is only down: another upload gets the build going.
            raise BlobMissing(f"this server has no checkpoint {self._order.checkpoint}: upload it") from None
        await asyncio.to_thread(reader.verify)
        return reader.path

    async def _build(self, held: ExitStack, scratch: Path, checkpoint: Path) -> tuple[Entry, dict[str, Path]]:
        order, outcome = self._order, "error"
        try:
            built = await self._pool.run(
                partial(building.build, order, scratch, checkpoint),
                partial(self._on_event, held),
                structure=order.plan_digest,
                wants_torch=FORMATS[order.format].is_compiled,
                admitted=self._admitted,
            )
            outcome = "ok"
            return built
        except DiagnosticError:
            outcome = "failed"
            raise
        except PluginCrashed as crash:
            outcome, problem, node = "failed", crash.suspect.problem(crash.cause), crash.suspect.node
            if node:
                raise problem.in_build_of(node) from None
            raise DiagnosticError(Diagnostic(problem.code, f"the build of {order.format} {problem}")) from None
        except asyncio.CancelledError:
            outcome = "cancelled"
            raise
        finally:
            if self._began is not None:
                self._metrics.builds.add(order.format, outcome)
                self._metrics.build_time.observe(order.format, seconds=time.monotonic() - self._began)

    def _on_event(self, held: ExitStack, event: Started | FileOpened | FileGrew) -> None:
        match event:
            case Started():
                self._began = time.monotonic()
            case FileOpened(name, path, size_bytes):
                in_background = partial(asyncio.get_running_loop().run_in_executor, None)
                self.files.append(GrowingFile(name, size_bytes, FileIO(path)))
                # Closing an abandoned file frees its gigabytes, which takes the kernel a while.
                held.callback(in_background, self.files[-1].file.close)
                if self._store.disk.lacks_room(size_bytes):
                    in_background(self._store.disk.make_room, size_bytes)
            case FileGrew(written_bytes):
                self.files[-1].written_bytes = written_bytes
        self._announce("building")

    def _announce(self, stage: str = "") -> None:
        self.stage = stage or self.stage
        self.changed.set()
        self.changed = asyncio.Event()


class Builds:
    def __init__(self, store: Store, pool: Pool, metrics: Metrics) -> None:
        self._start = partial(Build, store=store, pool=pool, metrics=metrics)
        self._flights: Flights[Build] = Flights()

    def join(self, order: Order, *, admitted: bool) -> AbstractContextManager[Build]:
        return self._flights.join(order.key, lambda: self._start(order, admitted=admitted))
