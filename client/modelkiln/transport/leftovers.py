"""Files that earlier builds left in an output folder, and whether they hold the model that is being saved there.

manifest.json describes only the last build. So while other builds' files remain, a hidden file records their origins.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from modelkiln.digests import digest_of
from modelkiln.errors import ModelkilnError
from modelkiln.files import read_file, write_file
from modelkiln.manifest import MANIFEST_NAME, FileInfo, Manifest

_ORIGINS_NAME = ".modelkiln-origins.json"
_VERSION = 1
_SOURCE_HEADING = b"written by modelkiln"
_UNUSED, _UNKNOWN = "unused", "unknown"


class Leftovers:
    """What a build of the `wanted` files will leave in place. Make it before that build's manifest is published."""

    def __init__(
        self, folder: Path, formats: dict[str, str], manifest: Manifest, wanted: list[FileInfo], extras: list[Path]
    ) -> None:
        """`formats` has the format of each name that a build is known to write. `extras` are in no manifest, and may
        have been carried here with the earlier build.
        """
        self._folder, self._manifest = folder, manifest
        self._origins: dict[str, str] = {}
        earlier, recorded = _read_manifest(folder), _read_origins(folder)
        is_replaced = earlier and _identity(earlier, "huggingface") != _identity(manifest, "huggingface")
        self._extras = extras if is_replaced else []
        listed = {file.name: file for file in earlier.files} if earlier else {}
        self._formats = formats | {name: file.format for name, file in listed.items()}
        for name, format in self._formats.items():
            if any(file.name == name for file in wanted) or not (stamp := _stamp(folder / name)):
                continue
            if any(file.format == format for file in wanted):
                self._origins[name] = _UNUSED
            elif isinstance(record := recorded.get(name), list) and record[1:] == stamp:
                self._origins[name] = record[0]
            elif earlier and name in listed and listed[name].size_bytes == stamp[0]:
                self._origins[name] = _identity(earlier, format)
            elif format != "python" or _is_generated(folder / name):
                self._origins[name] = _UNKNOWN

    def stale(self) -> Iterator[tuple[Path, bool]]:
        """Each leftover file that may hold another model than this build's, and whether it certainly does."""
        for name, origin in self._origins.items():
            if origin != _identity(self._manifest, self._formats[name]):
                yield self._folder / name, origin != _UNKNOWN
        yield from ((path, False) for path in self._extras)

    def record(self) -> None:
        """A failure costs only precision: the next build then says that a file may be left over."""
        listed = {file.name for file in self._manifest.files}
        records = {
            name: [origin, *_stamp(self._folder / name)]
            for name, origin in self._origins.items()
            if origin != _UNKNOWN or name in listed
        }
        with suppress(ModelkilnError, OSError):
            if records:
                write_file(self._folder / _ORIGINS_NAME, json.dumps({"version": _VERSION, "files": records}).encode())
            else:
                (self._folder / _ORIGINS_NAME).unlink(missing_ok=True)


def is_from_a_build(path: Path) -> bool:
    earlier = _read_manifest(path.parent)
    listed = [file.name for file in earlier.files] if earlier else []
    record = _read_origins(path.parent).get(path.name)
    return path.name in listed or (isinstance(record, list) and record[0] != _UNKNOWN)


def _identity(manifest: Manifest, format: str) -> str:
    """What decides the model that a format's files hold. model.py holds no weights."""
    weights = () if format == "python" else (manifest.seed, manifest.checkpoint)
    return digest_of(json.dumps([manifest.plan_digest, manifest.dtype, *weights], sort_keys=True).encode())


def _stamp(path: Path) -> list[int]:
    """A file's size and time, which tell that it has not been replaced. Empty if there is no such file."""
    with suppress(OSError):
        if path.is_file():
            status = path.stat()
            return [status.st_size, status.st_mtime_ns]
    return []


def _is_generated(source: Path) -> bool:
    """A user's own module is often called model.py too."""
    with suppress(OSError), source.open("rb") as file:
        return _SOURCE_HEADING in file.readline(200)
    return False


def _read_manifest(folder: Path) -> Manifest | None:
    with suppress(ModelkilnError):
        if _stamp(folder / MANIFEST_NAME):
            return Manifest.read(folder / MANIFEST_NAME)
    return None


def _read_origins(folder: Path) -> dict[str, object]:
    with suppress(ModelkilnError, KeyError, TypeError, ValueError):
        if (content := json.loads(read_file(folder / _ORIGINS_NAME)))["version"] == _VERSION:
            return dict(content["files"])
    return {}
