"""The Python that this server may run, and whether this process may run it.

The front process may not. It works from `Answers`, and raises `NeedsTorch` where they fall short; a worker then finds
the answer, and leaves it on disk for everyone.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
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

# A quick look for changes is made on every request. After a longer one, the server rests for this many times as long.
_QUICK_SECONDS = 0.001
_REST_FACTOR = 50
_LONGEST_REST_SECONDS = 1.0
_INDEXERS_AT_ONCE = 4


class Host:
    def __init__(
        self, settings: RegistrySettings, *, may_import: bool, fill: Callable[[Library, Mapping[str, Any]], None]
    ) -> None:
        """`fill` gives a library its entries, from its index."""
        self.settings = settings
        self.may_import = may_import
        self.answers = ProbeCache(settings.cache_dir)
        self.generation = 0
        self.stale = False
        self._fill = fill
        self._libraries: list[Library] | None = None
        self._filled: set[Library] = set()
        self._watched: dict[object, tuple[Callable[[], object], object]] = {}
        self._in_use: dict[Location, str] = {}
        self._next_look = self._look_seconds = 0.0
        self._indexing = Lock()

    def ask(self, question: object, find: Callable[[], object]) -> Any:
        question = question, installed_version("modelkiln")
        answer = self.answers.get(question)
        if answer is None:
            if not self.may_import:
                raise NeedsTorch
            answer = self.answers.put(question, find())
        return answer

    def watch(self, key: object, look: Callable[[], Any]) -> Any:
        """What `look` gives. From now on `refresh` looks too, and starts a new generation when it sees a change."""
        if key not in self._watched:
            self._watched[key] = look, look()
        return self._watched[key][1]

    def use(self, location: Location, module: str, fingerprint: str) -> Plugin:
        """Says that generated source imports this module."""
        if self.may_import and location not in self._in_use:
            self._in_use[location] = fingerprint
            make_importable(location)
        return Plugin(location.name, module, fingerprint)

    def libraries(self) -> list[Library]:
        if not self.is_indexed():
            raise NeedsTorch
        return self._located()

    def is_indexed(self) -> bool:
        if self.may_import:
            self.index()
        for library in self._located():
            if library not in self._filled and not library.error:
                if (index := self._index_of(library)) is None:
                    return False
                self._fill(library, index)
                self._filled.add(library)
        return True

    def index(self) -> None:
        def build(library: Library) -> None:
            build_index(self.answers, library, self.settings.import_timeout_seconds)

        with self._indexing:
            waiting = [each for each in self._located() if each not in self._filled and not each.error]
            if unknown := [library for library in waiting if self._index_of(library) is None]:
                with ThreadPoolExecutor(_INDEXERS_AT_ONCE) as pool:
                    list(pool.map(build, unknown))

    def refresh(self) -> None:
        if time.monotonic() < self._next_look and not self.may_import:
            return
        started = time.thread_time()
        changed = [key for key, (look, seen) in list(self._watched.items()) if look() != seen]
        if changed or any(self._index_of(each) is None for each in self._filled if each.error):
            self._watched, self._libraries, self._filled = {}, None, set()
            self.generation += 1
        self.stale |= any(self._is_superseded(location, used) for location, used in self._in_use.items())
        # A look that finds a change is slow just once, and is no reason to overlook the next.
        before, self._look_seconds = self._look_seconds, time.thread_time() - started
        rest = (min(before, self._look_seconds) - _QUICK_SECONDS) * _REST_FACTOR
        self._next_look = time.monotonic() + min(rest, _LONGEST_REST_SECONDS)

    def _index_of(self, library: Library) -> Mapping[str, Any] | None:
        return cached_index(self.answers, library, self.settings.import_timeout_seconds)

    def _is_superseded(self, location: Location, used_fingerprint: str) -> bool:
        """A removed folder's modules stay imported, and would stand in for those of the folder that replaces it."""
        is_removed = location.is_folder and all(each.location.name != location.name for each in self._located())
        return is_removed or discovery.fingerprint(location) != used_fingerprint

    def _located(self) -> list[Library]:
        def look() -> list[tuple[Location, str]]:
            return [(location, discovery.fingerprint(location)) for location in discovery.locate(self.settings)]

        if (libraries := self._libraries) is None:
            found = self.watch("libraries", look)
            libraries = [Library(location, fingerprint, location.error) for location, fingerprint in found]
            _set_aside_namesakes(libraries)
            self._libraries = libraries
        return libraries


def _set_aside_namesakes(libraries: list[Library]) -> None:
    """One process cannot hold two modules of one name."""
    owners: dict[str, Location] = {}
    for library in libraries:
        for package in sorted(library.location.packages):
            owner = owners.setdefault(package, library.location)
            if owner is not library.location and library.location.is_folder:
                library.error = f"its module {package} has the same name as one in {owner.name}"
