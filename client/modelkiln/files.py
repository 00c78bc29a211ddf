"""Local file access: reads with clear errors, and atomic writes."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from modelkiln.digests import Hasher
from modelkiln.errors import FileError
from modelkiln.partial_names import partial_path, remove_abandoned

Inputs = Mapping[Path, str]
"""The files that a call reads, and what each is to it: "spec", "checkpoint"."""

CONFIG_NAME = "config.json"
INDEX_SUFFIX = ".safetensors.index.json"
WEIGHTS_NAMES = ("model.safetensors", f"model{INDEX_SUFFIX}")
"""What transformers looks for in a folder, in its order."""
CHUNK_BYTES = 1 << 20
_MAX_READ_BYTES = 256 << 20  # Far above any spec's size. A checkpoint given in place of one must not fill memory.


@contextmanager
def file_errors(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror or str(error)
        raise FileError(f"cannot {verb} {path}: {reason[:1].lower()}{reason[1:]}") from None


def read_file(path: Path) -> bytes:
    """The whole of a small file."""
    content = bytearray()
    for chunk in read_chunks(path):
        content += chunk
        if len(content) > _MAX_READ_BYTES:
            raise FileError(f"cannot read {path}: it is larger than {_MAX_READ_BYTES >> 20} MiB")
    return bytes(content)


def read_chunks(path: Path) -> Iterator[bytes]:
    with file_errors("read", path), path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def write_file(path: Path, content: bytes) -> None:
    with file_errors("write", path):
        # A pipe must not be replaced, nor the open file that /dev/stdout leads to.
        if (path.exists() and not path.is_file()) or (path.is_symlink() and path.is_relative_to("/dev")):
            path.write_bytes(content)
            return
    with closing(PartialFile(Path(os.path.realpath(path)) if path.is_symlink() else path)) as file:
        remove_abandoned(file.path.parent)
        file.append(content)
        file.publish()


def check_not_an_input(output: Path, inputs: Inputs) -> None:
    """Raises if writing `output` would replace one of the files that the same call reads."""
    if path := find_input(output, inputs):
        raise FileError(f"cannot write {output}: it is the {inputs[path]} {path}\n  hint: choose another output")


def find_input(file: Path, inputs: Inputs) -> Path | None:
    """The input that is this file, under any name or link."""
    for path in inputs:
        with suppress(OSError):  # The later read or write reports the problem.
            if file.is_file() and file.samefile(path):
                return path
    return None


def check_regular(path: Path) -> None:
    """Refuses a pipe or device that a search found, since opening it could wait for a writer."""
    with file_errors("read", path):
        if path.exists() and not path.is_file():
            raise OSError("it is not a regular file")


class PartialFile:
    """A file being written under a hidden name, which `publish` renames to `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0
        self._hidden = partial_path(path)
        with file_errors("write", path):
            if path.is_dir():
                raise IsADirectoryError("it is a folder")
            self._file = self._hidden.open("xb")
        self._hasher = Hasher()

    def append(self, data: bytes) -> None:
        self.size += len(data)
        self._hasher.update(data)
        with file_errors("write", self.path):
            self._file.write(data)

    def digest(self) -> str:
        return self._hasher.digest()

    def restart(self) -> None:
        self._hasher.close()
        self.size, self._hasher = 0, Hasher()
        with file_errors("write", self.path):
            self._file.seek(0)
            self._file.truncate()

    def finish(self) -> None:
        """Flushes and closes the file, so that any write error is raised here."""
        with file_errors("write", self.path):
            self._file.close()

    def publish(self) -> None:
        self.finish()
        with file_errors("write", self.path):
            self._hidden.replace(self.path)

    def close(self) -> None:
        """Discards it, unless it was published."""
        self._hasher.close()
        with suppress(OSError):
            self._file.raw.close()  # What is still buffered is unwanted, and may not fit on the disk.
        with suppress(OSError):  # It must not hide the error that is being raised.
            self._hidden.unlink()  # Only now, since Windows removes no open file.
