"""Where the disk cache keeps each file.

    blobs/<hex>        a file, named by its SHA-256
    checksums/<hex>    its size and chunk checksums
    entries/<key>      the files that a key was built into
    unshared/<name>    an empty marker for each blob or entry that the object store may still lack
    partial/<hex>      what has arrived of an upload that can be resumed
    staging/<server>/  whatever is not yet whole

A *name* is a blob's digest or an entry's key.
"""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from modelkiln_service.store import records
from modelkiln_service.store.blobs import is_digest


class DiskLayout:
    def __init__(self, cache_dir: Path) -> None:
        self.root = cache_dir.absolute() / f"store-{records.LAYOUT}"

    def path(self, kind: str, name: str) -> Path:
        return self.root / kind / name.removeprefix("sha256:")

    def path_of(self, name: str) -> Path:
        return self.path("blobs" if is_digest(name) else "entries", name)

    def mark_unshared(self, name: str) -> None:
        with suppress(OSError):  # Only a restart needs the marker, so a full disk fails nothing.
            (self.root / "unshared").mkdir(exist_ok=True)
            self._marker(name).touch()

    def mark_shared(self, name: str) -> None:
        self._marker(name).unlink(missing_ok=True)

    def unshared(self) -> list[str]:
        return [path.name.replace("-", ":") for path in (self.root / "unshared").glob("*")]

    def _marker(self, name: str) -> Path:
        return self.root / "unshared" / name.replace(":", "-")
