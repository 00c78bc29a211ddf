"""Installed Python packages: their versions and entry points, which pip may change while the server runs."""

from __future__ import annotations

import os
import site
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from importlib import invalidate_caches
from pathlib import Path

from modelkiln.version import VERSION

ENTRY_POINT_GROUP = "modelkiln.libraries"

# An installer creates a package's folders and then fills them. Only the first changes the mtime of site-packages.
_INSTALL_NANOSECONDS = 5 * 10**9

Stamp = tuple[str, int, int, int]
"""A path with its size, mtime and ctime."""

# An editable install's metadata keeps the version that it was installed at, whatever code has been pulled since.
_versions = {"modelkiln": VERSION}


def stamps(paths: Iterable[str]) -> Iterator[Stamp]:
    for path in paths:
        with suppress(OSError):
            status = os.stat(path)  # noqa: PTH116 - making a Path would cost more than the call
            yield path, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def environment() -> tuple[Stamp, ...]:
    """A value that changes when a package is installed or removed."""
    return tuple(stamps(filter(None, sys.path)))


def install_state() -> object:
    """A memo key for facts about installed packages. Unlike `environment`, it also follows an install in progress."""
    stamped, now = environment(), time.time_ns()
    recent = [Path(folder) for folder, *_, changed in stamped if 0 <= now - changed < _INSTALL_NANOSECONDS]
    records = (str(record / "entry_points.txt") for folder in recent for record in folder.glob("*.dist-info"))
    return stamped, bool(recent), tuple(stamps(records))


def library_modules() -> dict[str, list[str]]:
    """The modules that each distribution's entry points name."""
    from importlib.metadata import entry_points

    modules: dict[str, list[str]] = {}
    for point in entry_points(group=ENTRY_POINT_GROUP):
        name = point.dist.name if point.dist else point.name
        modules.setdefault(name, []).append(point.value.partition(":")[0].strip())
    return modules


def refresh_import_paths() -> None:
    """Lets imports find what was installed since this process started.

    Python caches the listings of folders, and reads the .pth file of an editable install only when it starts.
    """
    for path, *_ in (unread := _path_files() - _read_path_files):
        site.addpackage(str(Path(path).parent), Path(path).name, None)
    _read_path_files.update(unread)
    invalidate_caches()


def installed_version(distribution: str) -> str | None:
    """The first version that this process saw, since that is the one that it may have imported."""
    if distribution not in _versions and (version := _version(distribution, install_state())):
        _versions[distribution] = version
    return _versions.get(distribution)


@lru_cache(maxsize=32)
def _version(distribution: str, _install_state: object) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _path_files() -> set[Stamp]:
    folders = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    return set(stamps(str(path) for folder in folders for path in Path(folder).glob("*.pth")))


_read_path_files = _path_files()
