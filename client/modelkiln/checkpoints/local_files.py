"""LocalFiles: the files of a build's checkpoint that were not uploaded, which each rank reads for itself."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from modelkiln.checkpoints import hub
from modelkiln.checkpoints.distributed import DistributedFile
from modelkiln.checkpoints.file import CheckpointFile
from modelkiln.checkpoints.fingerprints import difference
from modelkiln.checkpoints.safetensors_file import SafetensorsFile
from modelkiln.errors import FileError, InvalidRequestError, LoadError
from modelkiln.manifest import Manifest
from modelkiln.weights.expressions import SourceFile
from modelkiln.weights.stored import ExactRead

_UNSEEN_HINT = "put the checkpoint at that path for every rank, or compile with upload=True (--upload)"


class LocalFiles:
    """A file is opened when it is first needed, so a rank need not see those of which it holds nothing."""

    def __init__(self, manifest: Manifest, opened: Iterable[CheckpointFile] = ()) -> None:
        """`opened` are those that this same call described to the server."""
        self._manifest = manifest
        self._opened = {file.name: file for file in opened}

    def open(self, name: str) -> CheckpointFile:
        """Raises `LoadError` unless it is there, and is as it was when the build was made."""
        if name not in self._opened:
            listed = (self._manifest.checkpoint or {}).get("files", ())
            entry: dict[str, str] = next((each for each in listed if each["name"] == name), {})
            self._opened[name] = _reopen(name, entry.get("path", ""), entry.get("fingerprint", ""))
        return self._opened[name]

    def reader(self, source: SourceFile) -> ExactRead:
        file = self.open(source.name)
        if isinstance(file, SafetensorsFile):
            return ExactRead(file.gather)

        def gather(offsets: Sequence[int], buffer: memoryview) -> None:
            size = len(buffer) // len(offsets)
            for number, offset in enumerate(offsets):
                file.read_into(offset, buffer[number * size :][:size])

        return ExactRead(gather)

    def close(self) -> None:
        for file in self._opened.values():
            file.close()


def _reopen(name: str, path: str, recorded: str) -> CheckpointFile:
    problem = f"this build's weights are in {path or name}, which was not uploaded"
    if not path:
        raise LoadError(f"{problem}, and has no path\n  hint: compile with upload=True (--upload)")
    if not os.path.exists(path) and (on_hub := hub.name_of(Path(path))):  # noqa: PTH110 - As below
        path = str(hub.fetch(on_hub))  # The same commit, in this host's cache.
    try:
        is_folder = os.path.isdir(path)  # noqa: PTH112 - Path raises on a name that is too long
        file = DistributedFile(Path(path)) if is_folder else SafetensorsFile(Path(path))
        changed = difference(file, recorded)
    except FileError as error:
        raise LoadError(f"{problem}, and this process {error.message}\n  hint: {_UNSEEN_HINT}") from None
    except InvalidRequestError as error:
        raise LoadError(f"{problem}, and has changed since: {error.message}") from None
    if changed:
        raise LoadError(f"{problem}, and {changed}")
    return file
