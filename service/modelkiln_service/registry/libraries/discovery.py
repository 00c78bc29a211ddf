"""Library discovery and fingerprints: where the libraries are and whether they have changed, without importing them.

A fingerprint is a digest of content, so replicas that run the same code agree on it. A file is read again only when its
size or times change.
"""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import lru_cache
from pathlib import Path

from modelkiln_service.registry import installed
from modelkiln_service.registry.installed import Stamp, stamps
from modelkiln_service.registry.probe_cache import digest
from modelkiln_service.registry.settings import RegistrySettings

SPEC_SUFFIXES = (".yaml", ".yml")

_PRESETS = "presets"
_FAMILIES = "families"
_TOP_LEVEL_KEY = re.compile(rb"^(?:\xef\xbb\xbf)?(\w+):", re.MULTILINE)
_CODE_SUFFIXES = (".py", ".so", ".pyd", ".c", ".cpp", ".cu", ".cuh", ".h")
_TEXT_SUFFIXES = (".json", ".toml", ".ini", ".cfg", ".txt", ".csv", ".tsv", *SPEC_SUFFIXES)
_ARRAY_SUFFIXES = (".npy", ".npz", ".pt", ".pth", ".safetensors", ".pkl", ".bin", ".h5")
# Not every file: a log or a lock that is kept in a package would make each build find its library changed.
_WATCHED_SUFFIXES = (*_CODE_SUFFIXES, *_TEXT_SUFFIXES, *_ARRAY_SUFFIXES)
_NOT_LIBRARY_CODE = ("__*", "setup", "conftest", "noxfile", "test", "tests", "test_*", "*_test")


@dataclass(frozen=True, slots=True)
class Location:
    name: str
    modules: tuple[str, ...] = ()
    """Each is imported with all its submodules."""
    roots: tuple[Path, ...] = ()
    """The files and folders that are the library."""
    is_folder: bool = False
    """A folder is not installed, so its modules' names may clash with others."""
    error: str = ""

    @property
    def packages(self) -> frozenset[str]:
        return frozenset(module.partition(".")[0] for module in self.modules)


def locate(settings: RegistrySettings) -> list[Location]:
    found = list(_installed(installed.install_state()))
    listed: list[Path] = []
    if settings.library_list:
        try:
            listed = read_library_list(settings.library_list)
        except ValueError as error:
            found.append(Location(str(settings.library_list), error=str(error)))
    return found + [locate_folder(folder) for folder in dict.fromkeys([*settings.library_folders, *listed])]


def read_library_list(path: Path) -> list[Path]:
    try:
        match json.loads(path.read_bytes()):
            case {"version": 1, "folders": list(folders)} if all(isinstance(folder, str) for folder in folders):
                return [Path(folder) for folder in folders]
        reason = 'it should be {"version": 1, "folders": [...]}'
    except FileNotFoundError:
        return []
    except (OSError, ValueError) as error:
        reason = str(error)
    raise ValueError(f"the list of libraries in {path} cannot be read: {reason}")


def locate_folder(folder: Path) -> Location:
    """A folder's library is its specs, modules and packages, or those of its `src` if it has one."""
    if os.path.isfile(folder / "__init__.py"):  # noqa: PTH113 - Path.is_file raises where it may not look
        return Location(str(folder), (folder.name,), (folder,), is_folder=True)
    try:
        base = folder / "src" if (folder / "src").is_dir() else folder
        children = sorted(child for child in base.iterdir() if not child.name.startswith("."))
        code = [c for c in children if c.stem.isidentifier() and (c.suffix == ".py" or (c / "__init__.py").is_file())]
    except OSError as error:
        return Location(str(folder), error=f"the folder cannot be read: {error.strerror}")
    modules = tuple(path.stem for path in code if is_library_module(path.stem))
    specs = [child for child in children if child.suffix in SPEC_SUFFIXES or child.name in (_PRESETS, _FAMILIES)]
    return Location(str(folder), modules, tuple(dict.fromkeys([*code, *specs])), is_folder=True)


def is_library_module(name: str) -> bool:
    return not any(fnmatch(name, pattern) for pattern in _NOT_LIBRARY_CODE)


@lru_cache(maxsize=1)
def _installed(_install_state: object) -> tuple[Location, ...]:
    return tuple(locate_modules(name, modules) for name, modules in sorted(installed.library_modules().items()))


def locate_modules(name: str, modules: Iterable[str]) -> Location:
    installed.refresh_import_paths()
    modules, roots = tuple(modules), []
    for package in dict.fromkeys(module.partition(".")[0] for module in modules):
        # For a name without a dot, find_spec runs none of the package's code.
        spec = None
        with suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(package)
        if spec is None:
            return Location(name, error=f"there is no module {package}")
        roots += [Path(place) for place in spec.submodule_search_locations or [spec.origin or ""] if place]
    return Location(name, modules, tuple(roots))


def files(location: Location) -> Iterator[str]:
    for root in map(str, location.roots):
        if root.endswith(_WATCHED_SUFFIXES):
            yield root
        seen = set()
        # Imports follow links, so this does too, and enters a folder once however many of them lead to it.
        for folder, subfolders, names in os.walk(root, followlinks=True):
            if (real := os.path.realpath(folder)) in seen:
                subfolders.clear()
                continue
            seen.add(real)
            subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__pycache__")))
            yield from (f"{folder}{os.sep}{name}" for name in sorted(names) if name.endswith(_WATCHED_SUFFIXES))


def is_preset(path: Path) -> bool:
    return path.suffix in SPEC_SUFFIXES and path.parent.name == _PRESETS


def is_family(path: Path) -> bool:
    return path.suffix in SPEC_SUFFIXES and path.parent.name == _FAMILIES


def is_block_library(path: Path, content: bytes) -> bool:
    """Decided without parsing, so that a broken YAML file that is no part of the library cannot disable it."""
    keys = set(_TOP_LEVEL_KEY.findall(content)) if path.suffix in SPEC_SUFFIXES else set()
    return b"blocks" in keys and b"nodes" not in keys and (b"modelkiln" in keys or keys <= {b"blocks", b"params"})


def fingerprint(location: Location) -> str:
    return _fingerprint(location, tuple(stamps(files(location))))


@lru_cache(maxsize=256)
def _fingerprint(location: Location, stamped: tuple[Stamp, ...]) -> str:
    contents = []
    for stamp in stamped:
        path = Path(stamp[0])
        root = next(root for root in location.roots if path.is_relative_to(root))
        with suppress(OSError):
            # Specs are often kept beside the layers that they use, and editing one does not change the library.
            if path != root or path.suffix not in SPEC_SUFFIXES or is_block_library(path, path.read_bytes()):
                contents.append((path.relative_to(root.parent).as_posix(), _file_digest(stamp)))
    return digest([location.modules, contents])[:16]


@lru_cache(maxsize=4096)
def _file_digest(stamp: Stamp) -> str:
    """A library's data may be large, and is not read again for each edit of its code."""
    with Path(stamp[0]).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
