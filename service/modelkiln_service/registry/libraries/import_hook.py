"""An import hook that lets a build worker or the indexer import a library folder, without changing `sys.path`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import cache_from_source
from pathlib import Path
from types import CodeType, ModuleType

from modelkiln_service.registry.libraries.discovery import SPEC_SUFFIXES, Location

_folders: dict[str, str] = {}
"""The folder of each top-level module of the libraries in use."""


class _FreshSourceLoader(SourceFileLoader):
    """Uses cached bytecode only if it is newer than the source, to the nanosecond.

    Python compares sizes and whole seconds, so it can miss a quick edit, and build old code under a new fingerprint.
    """

    def get_code(self, fullname: str) -> CodeType | None:
        with suppress(OSError):
            if Path(cache_from_source(self.path)).stat().st_mtime_ns > Path(self.path).stat().st_ctime_ns:
                return super().get_code(fullname)
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None, /) -> ModuleSpec | None:
        if (folder := _folders.get(name.partition(".")[0])) is None:
            return None
        spec = PathFinder.find_spec(name, path, target)
        # The library's folder is tried last, so that it cannot hide a module that is installed.
        if path is None and not (spec and spec.origin):
            spec = PathFinder.find_spec(name, [folder], target)
        if spec and spec.origin and type(spec.loader) is SourceFileLoader:
            spec.loader = _FreshSourceLoader(name, spec.origin)
        return spec


def make_importable(location: Location) -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)
    _folders.update({root.stem: str(root.parent) for root in location.roots if root.suffix not in SPEC_SUFFIXES})
    PathFinder.invalidate_caches()
