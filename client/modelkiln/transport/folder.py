"""A build's files on their way into a folder. None appears until all have been checked, and the manifest comes last."""

from __future__ import annotations

from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from modelkiln.errors import ServerError
from modelkiln.files import PartialFile, file_errors
from modelkiln.manifest import FileInfo, Manifest
from modelkiln.transport.blobs import Blobs

MANIFEST_NAME = "manifest.json"


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._files: dict[str, PartialFile] = {}
        # Made now, so that a wrong path fails before a long build and not after it.
        with file_errors("write to", path):
            self._created = list(takewhile(lambda folder: not folder.exists(), [path, *path.parents]))
            path.mkdir(parents=True, exist_ok=True)

    @property
    def has_bytes(self) -> bool:
        return any(file.size for file in self._files.values())

    def file(self, name: str) -> PartialFile:
        if name not in self._files:
            if name.startswith(".") or not name.isprintable() or (self._path / name).parent != self._path:
                raise ServerError(f"the server sent {name!r}, which is not the plain name of a file")
            self._files[name] = PartialFile(self._path / name)
        return self._files[name]

    def publish(self, manifest: Manifest, wanted: list[FileInfo], blobs: Blobs) -> list[Path]:
        """Fetches whatever has not come yet. Returns the paths of the files."""
        for file in wanted:
            blobs.complete(file, self.file(file.name))
        self.file(MANIFEST_NAME).append(manifest.content)
        files = [self.file(name) for name in [*(file.name for file in wanted), MANIFEST_NAME]]
        for partial in files:
            partial.finish()
        for partial in files:
            partial.publish()
        return [partial.path for partial in files]

    def close(self) -> None:
        for file in self._files.values():
            file.close()
        for folder in self._created:
            with suppress(OSError):  # It stays if anything is in it.
                folder.rmdir()
