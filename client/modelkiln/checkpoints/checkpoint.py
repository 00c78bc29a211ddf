"""Checkpoint: a call's weights, and the message that describes them to the server, by digests or by headers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from modelkiln.checkpoints.file import CheckpointFile
from modelkiln.checkpoints.fingerprints import fingerprint
from modelkiln.text import as_text
from modelkiln.v1 import compiler_pb2


@dataclass(frozen=True, slots=True)
class Checkpoint:
    files: Sequence[CheckpointFile]
    upload: bool
    """Send the files, even where their headers would do."""

    @property
    def uploads(self) -> list[CheckpointFile]:
        """The files that go by digest. Those of an earlier build may have one, and no path."""
        return [file for file in self.files if self.upload or (file.digest and file.path is None)]

    def describe(self, message: compiler_pb2.Checkpoint) -> None:
        """Adds the files to a message that has the options."""
        if (uploads := set(self.uploads)) and self.fits_first_release(message):
            message.digest = self.files[0].hash()
            return
        for file in self.files:
            entry = message.files.add(name=file.name, size_bytes=file.size_bytes)
            if file in uploads:
                entry.digest = file.hash()
                continue
            entry.header = file.header
            if file.path is not None:
                entry.path, entry.fingerprint = as_text(str(file.path)), fingerprint(file)

    def fits_first_release(self, message: compiler_pb2.Checkpoint) -> bool:
        """Whether `Checkpoint.digest`, which every server reads, can say all of this."""
        return len(self.files) == 1 and not (message.ignore or message.HasField("key_rules"))

    def close(self) -> None:
        for file in self.files:
            file.close()
