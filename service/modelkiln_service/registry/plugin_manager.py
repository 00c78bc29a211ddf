"""One process's view of the plugins: the indexed libraries, the probe cache, and the files that are polled for changes.

Only a build worker may import a plugin. Any other process works from the probe cache, and raises `NeedsTorch` on a
miss. A worker then computes the value, and stores it on disk for every process.
"""

from __future__ import annotations

import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Lock
from typing import Any

from modelkiln_service.catalog.component import NeedsTorch, Plugin
from modelkiln_service.registry.installed import installed_version
from modelkiln_service.registry.libraries import discovery
from modelkiln_service.registry.libraries.discovery import Location
from modelkiln_service.registry.libraries.import_hook import make_importable
from modelkiln_service.registry.libraries.index import Library, build_index, cached_index
from modelkiln_service.registry.probe_cache import ProbeCache
from modelkiln_service.registry.settings import RegistrySettings

# A quick poll for changes runs on every request. After a slower one, polling pauses for this many times as long.
_QUICK_POLL_SECONDS = 0.001
_PAUSE_FACTOR = 50
_MAX_PAUSE_SECONDS = 1.0
_MAX_INDEXERS = 4


class PluginManager(ABC):
    def __init__(self, settings: RegistrySettings | None = None, *, may_import: bool = False) -> None:
        self.settings = settings or RegistrySettings()
        self.may_import = may_import
        self.generation = 0
        """Increases when a name may have changed its meaning, which invalidates cached analyses."""
        self.stale = False
        """Whether a plugin in this process has since changed, or has left it unsound. It must build nothing more."""
        self.has_run_plugin = False
        """Whether a plugin may have been probed or built since the last `check_leftovers`."""
        self._cache = ProbeCache(self.settings.cache_dir)
        self._libraries: list[Library] | None = None
        self._loaded: set[Library] = set()
        self._watched: dict[object, tuple[Callable[[], object], object]] = {}
        self._in_use: dict[Location, str] = {}
        self._next_poll = self._poll_seconds = 0.0
        self._indexing = Lock()

    def memoise(self, key: object, compute: Callable[[], object]) -> Any:
        """The cached value. On a miss, a worker computes it, and any other process raises `NeedsTorch`."""
        key = key, installed_version("modelkiln")
        if (value := self._cache.get(key)) is None:
            if not self.may_import:
                raise NeedsTorch
            self.has_run_plugin = True
            value = self._cache.put(key, compute())
        return value

    def watch(self, key: object, read: Callable[[], Any]) -> Any:
        """The value of `read`. From now on `refresh` polls it, and starts a new generation when it changes."""
        if key not in self._watched:
            self._watched[key] = read, read()
        return self._watched[key][1]

    def use(self, location: Location, module: str, fingerprint: str) -> Plugin:
        """Records that generated source imports this module, and in a worker makes it importable."""
        if self.may_import and location not in self._in_use:
            self._in_use[location] = fingerprint
            make_importable(location)
        return Plugin(location.name, module, fingerprint)

    def check_leftovers(self) -> None:
        """Makes this process stale if tracing has left a meta or fake tensor where a plugin may find it again."""
        if self.has_run_plugin and self._in_use and "torch" in sys.modules:
            from modelkiln_service.registry.tensor_caches import keeps_valueless_tensor

            self.stale |= keeps_valueless_tensor({name for each in self._in_use for name in each.packages})
        self.has_run_plugin = False

    def indexed_libraries(self) -> list[Library]:
        if not self.is_indexed():
            raise NeedsTorch
        return self._located()

    def is_indexed(self) -> bool:
        """Whether every library has an index, so that listing them needs no worker. It also starts watching them."""
        if self.may_import:
            self.index()
        for library in self._located():
            if library not in self._loaded and not library.error:
                if (index := self._index_of(library)) is None:
                    return False
                self._load(library, index)
                self._loaded.add(library)
        return True

    def index(self) -> None:
        """Runs an indexer process for each library that has no index. It blocks, so call it in a thread."""
        build = partial(build_index, self._cache, timeout_seconds=self.settings.import_timeout_seconds)
        with self._indexing:
            waiting = [each for each in self._located() if each not in self._loaded and not each.error]
            if unknown := [library for library in waiting if self._index_of(library) is None]:
                with ThreadPoolExecutor(_MAX_INDEXERS) as pool:
                    list(pool.map(build, unknown))

    def refresh(self) -> None:
        """Polls the disk for changes. It imports nothing, and polls only what has been used."""
        if time.monotonic() < self._next_poll and not self.may_import:
            return
        started = time.thread_time()
        changed = [key for key, (read, seen) in list(self._watched.items()) if read() != seen]
        if changed or any(self._index_of(each) is None for each in self._loaded if each.error):
            self._watched, self._libraries, self._loaded = {}, None, set()
            self.generation += 1
        self.stale |= any(self._is_superseded(location, used) for location, used in self._in_use.items())
        # A poll that finds a change is slow just once, so only two slow polls in a row cause a pause.
        before, self._poll_seconds = self._poll_seconds, time.thread_time() - started
        pause = (min(before, self._poll_seconds) - _QUICK_POLL_SECONDS) * _PAUSE_FACTOR
        self._next_poll = time.monotonic() + min(pause, _MAX_PAUSE_SECONDS)

    @abstractmethod
    def _load(self, library: Library, index: Mapping[str, Any]) -> None:
        """Gives a library its records, or its error, from its index."""

    def _index_of(self, library: Library) -> Mapping[str, Any] | None:
        return cached_index(self._cache, library, self.settings.import_timeout_seconds)

    def _is_superseded(self, location: Location, used_fingerprint: str) -> bool:
        """A removed folder's modules stay imported, and would shadow those of the folder that replaces it."""
        is_removed = location.is_folder and all(each.location.name != location.name for each in self._located())
        return is_removed or discovery.fingerprint(location) != used_fingerprint

    def _located(self) -> list[Library]:
        def read() -> list[tuple[Location, str]]:
            return [(location, discovery.fingerprint(location)) for location in discovery.locate(self.settings)]

        if (libraries := self._libraries) is None:
            found = self.watch("libraries", read)
            libraries = [Library(location, fingerprint, location.error) for location, fingerprint in found]
            _disable_name_clashes(libraries)
            self._libraries = libraries
        return libraries


def _disable_name_clashes(libraries: list[Library]) -> None:
    """One process cannot hold two modules of one name."""
    owners: dict[str, Location] = {}
    for library in libraries:
        for package in sorted(library.location.packages):
            owner = owners.setdefault(package, library.location)
            if owner is not library.location and library.location.is_folder:
                library.error = f"its module {package} has the same name as one in {owner.name}"
