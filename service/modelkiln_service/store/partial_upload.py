"""PartialUpload: the file that an upload is received into, which a later upload can take up.

It lies in its call's scratch folder, and a hard link named by its digest outlives that folder, and the server too.
Whoever has the file locked is its only writer. No call waits for another: a dead connection can hold its lock for a
minute, so a call that finds the file locked copies it, and moves the link to its copy.
"""

from __future__ import annotations

import fcntl
import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

_COPY_BYTES = 1 << 20


class PartialUpload:
    def __init__(self, path: Path, kept_as: Path | None) -> None:
        """With no `kept_as`, it is a plain scratch file."""
        self.path, self._kept_as = path, kept_as
        self.size_bytes = 0
        self._earlier: BinaryIO | None = None
        with ExitStack() as opened:
            if kept_as:
                with suppress(FileNotFoundError):
                    self._earlier = opened.enter_context(kept_as.open("r+b"))
            self._file = self._take_earlier() or opened.enter_context(path.open("xb"))
            fcntl.flock(self._file, fcntl.LOCK_SH)  # As a blob's readers do, which it is about to have.
            self.earlier_bytes = os.fstat(self._earlier.fileno()).st_size if self._earlier else 0
            self.close = opened.pop_all().close

    def start_at(self, offset_bytes: int) -> None:
        """Keeps that many of the earlier upload's bytes. It may take as long as copying them."""
        if self._earlier and self._file is not self._earlier:
            for start in range(0, offset_bytes, _COPY_BYTES):
                self._file.write(self._earlier.read(min(_COPY_BYTES, offset_bytes - start)))
        self.size_bytes = self._file.seek(offset_bytes)
        self._file.truncate()
        if self._kept_as and self._file is not self._earlier:
            with suppress(OSError):  # Without hard links it cannot be resumed, and works otherwise.
                self._kept_as.parent.mkdir(exist_ok=True)
                os.link(self.path, link := self.path.with_suffix(".link"))
                link.replace(self._kept_as)

    def append(self, data: bytes) -> None:
        self.size_bytes += self._file.write(data)
        self._file.flush()

    def forget(self) -> None:
        """Leaves nothing to resume. It must be called before the file becomes a blob, which nobody may write."""
        if self._kept_as:
            self._kept_as.unlink(missing_ok=True)

    def _take_earlier(self) -> BinaryIO | None:
        if self._earlier and self._kept_as:
            with suppress(OSError):
                fcntl.flock(self._earlier, fcntl.LOCK_EX | fcntl.LOCK_NB)
                fcntl.flock(self._earlier, fcntl.LOCK_SH)
                os.link(self._kept_as, self.path)
                # Since it was opened, it may have become a blob, and another upload may have its name.
                if os.path.samestat(self.path.stat(), os.fstat(self._earlier.fileno())):
                    return self._earlier
                self.path.unlink()
        return None
