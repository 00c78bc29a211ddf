"""A build's output folder. No file appears in it until all are verified, and the manifest comes last."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from modelkiln.checkpoints.hub import EXTRA_FILES
from modelkiln.compile_calls import SHARDED_FORMATS
from modelkiln.errors import FileError, ServerError
from modelkiln.files import (
    CONFIG_NAME,
    WEIGHTS_NAMES,
    Inputs,
    PartialFile,
    check_not_an_input,
    file_errors,
    find_input,
    read_chunks,
)
from modelkiln.manifest import MANIFEST_NAME, FileInfo, Manifest
from modelkiln.partial_names import remove_abandoned
from modelkiln.report_data import Diagnostic
from modelkiln.transport.blobs import Blobs
from modelkiln.transport.leftovers import Leftovers, is_from_a_build

STALE_FILE = "stale-file"
FILE_NAMES = {
    "safetensors": ("model.safetensors",),
    "python": ("model.py",),
    "torchscript": ("model.pt",),
    "pt2": ("model.pt2",),
    "onnx": ("model.onnx", "model.onnx.data"),
    "recipe": ("recipe.binpb", "recipe.data"),
    "huggingface": ("config.json", "model.safetensors.index.json"),
    "sharded_safetensors": ("model.safetensors.index.json",),
}
"""Each format's files, but for shards, so that an output that would replace an input is refused before the build."""
_SHARDS = "model-?????-of-?????.safetensors"
# A config.json is far more often the user's own than a build's.
_FORMATS = {name: format for format, names in FILE_NAMES.items() if format not in SHARDED_FORMATS for name in names}


class OutputFolder:
    def __init__(self, path: Path, inputs: Inputs) -> None:
        self._path = path
        self._inputs = inputs
        self._files: dict[str, PartialFile] = {}
        # Made now, so that a wrong path fails before a long build and not after it.
        with file_errors("write to", path):
            self._created = list(takewhile(lambda folder: not folder.exists(), [path, *path.parents]))
            path.mkdir(parents=True, exist_ok=True)
        remove_abandoned(path)

    @property
    def has_bytes(self) -> bool:
        return any(file.size for file in self._files.values())

    def check_formats(self, formats: Collection[str]) -> None:
        """Refuses, before a build, what `file` would refuse during it, and shards that no loader would open."""
        for name in (MANIFEST_NAME, *(name for each in formats for name in FILE_NAMES.get(each, ()))):
            check_not_an_input(self._path / name, self._inputs)
        is_sharded = not set(formats).isdisjoint(SHARDED_FORMATS)
        for shard in self._path.glob(_SHARDS) if is_sharded else ():
            check_not_an_input(shard, self._inputs)
        if is_sharded or "safetensors" in formats:
            self._check_not_the_source()
        if (
            is_sharded
            and "safetensors" not in formats
            and (whole := self._path / FILE_NAMES["safetensors"][0]).exists()
        ):
            hint = "move it away, or give this build a folder of its own"
            raise FileError(f"cannot write shards beside {whole}, which would be loaded in their place\n  hint: {hint}")

    def _check_not_the_source(self) -> None:
        """A config is read without the trained weights beside it, which new ones would replace or hide."""
        if not find_input(self._path / CONFIG_NAME, self._inputs):
            return
        for name in WEIGHTS_NAMES:
            if (path := self._path / name).exists() and not is_from_a_build(path):
                raise FileError(
                    f"cannot write weights to {self._path}: they would take the place of {path}, which belongs to "
                    f"the {CONFIG_NAME} that this build reads\n  hint: choose another output"
                )

    def file(self, name: str) -> PartialFile:
        if name not in self._files:
            if name.startswith(".") or not name.isprintable() or (self._path / name).parent != self._path:
                raise ServerError(f"the server sent {name!r}, which is not the plain name of a file")
            check_not_an_input(self._path / name, self._inputs)
            self._files[name] = PartialFile(self._path / name)
        return self._files[name]

    def publish(
        self, manifest: Manifest, wanted: list[FileInfo], blobs: Blobs, carried: Mapping[str, Path]
    ) -> tuple[list[Path], list[Diagnostic]]:
        """Downloads whatever is missing, and renames the files into place. Returns their paths, and any warnings."""
        plugin_sources = dict.fromkeys(_plugin_sources(manifest), "plugin")
        for file in wanted:
            check_not_an_input(self._path / file.name, plugin_sources)
        for file in wanted:
            blobs.complete(file, self.file(file.name))
        self.file(MANIFEST_NAME).append(manifest.content)
        files = [*(self.file(file.name) for file in wanted), *self._copy(carried), self.file(MANIFEST_NAME)]
        for partial in files:
            partial.finish()
        leftovers = Leftovers(self._path, _FORMATS, manifest, wanted, self._not_carried(wanted, carried))
        for partial in files:
            partial.publish()
        leftovers.record()
        return [partial.path for partial in files], self._warnings(leftovers)

    def _not_carried(self, wanted: list[FileInfo], carried: Collection[str]) -> list[Path]:
        """A tokenizer's files and the like that are here already, and that transformers would take for this model's."""
        if all(file.format != "huggingface" for file in wanted):
            return []
        found = {path for pattern in EXTRA_FILES for path in self._path.glob(pattern)}
        return sorted(path for path in found if path.relative_to(self._path).as_posix() not in carried)

    def _copy(self, carried: Mapping[str, Path]) -> Iterator[PartialFile]:
        for name, source in carried.items():
            check_not_an_input(path := self._path / name, self._inputs)
            with file_errors("write to", path.parent):
                if not path.parent.exists():
                    path.parent.mkdir()
                    self._created.insert(0, path.parent)
            self._files[name] = file = PartialFile(path)
            for chunk in read_chunks(source):
                file.append(chunk)
            yield file

    def _warnings(self, leftovers: Leftovers) -> list[Diagnostic]:
        """Warnings about files of earlier builds that remain in the folder, and could be mistaken for this one's."""
        hint = "delete it, or give each build a folder of its own"
        return [
            Diagnostic(
                "warning",
                STALE_FILE,
                f"{path} {'is' if is_certain else 'may be'} left from a different build",
                hint=hint,
            )
            for path, is_certain in leftovers.stale()
            if not find_input(path, self._inputs)
        ]

    def close(self) -> None:
        for file in self._files.values():
            file.close()
        for folder in self._created:
            with suppress(OSError):  # It stays if anything is in it.
                folder.rmdir()


def _plugin_sources(manifest: Manifest) -> Iterator[Path]:
    """Where a build's plugins may lie on this machine. A user's own module is often called model.py too."""
    for plugin in manifest.plugins:
        for folder in (plugin.library, *sys.path, "."):
            yield Path(folder, f"{plugin.module.replace('.', '/')}.py").absolute()
