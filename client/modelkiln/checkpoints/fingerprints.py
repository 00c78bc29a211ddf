"""Fingerprints: how a rank tells, without hashing it, that a file is the one that a build was made from.

A fingerprint is "1:CONTENT:TIMES". CONTENT covers the header and a sample of the tensors. TIMES covers sizes and
modification times, which catch a change that the sample misses.
"""

from __future__ import annotations

import hashlib
import re
from pathlib import Path

from modelkiln.checkpoints.distributed import DistributedFile
from modelkiln.checkpoints.file import CheckpointFile
from modelkiln.checkpoints.header import tensor_spans
from modelkiln.checkpoints.safetensors_file import SafetensorsFile
from modelkiln.files import file_errors

_VERSION = "1"
_MOST_SAMPLES = 256
_SAMPLE_BYTES = 32
_DIGITS = 32
_HUB_BLOB = re.compile(r"models--[^/]+/blobs/([0-9a-f]{64})")


def fingerprint(file: CheckpointFile) -> str:
    return f"{_VERSION}:{_content_print(file)}:{_time_print(file)}"


def difference(file: CheckpointFile, recorded: str) -> str:
    """How the file differs from the one that had this fingerprint, and what to do. Empty if it does not."""
    match recorded.split(":"):
        case [version, content, times] if version == _VERSION:
            if content != _content_print(file):
                return "has changed since\n  hint: compile again, or put the earlier file back"
            if times != _time_print(file):
                hint = "compile again, or copy the checkpoint with its times, as cp -p and rsync -t do"
                return f"may have changed since: it has another modification time\n  hint: {hint}"
            return ""
    return "this client cannot check its fingerprint\n  hint: upgrade modelkiln, or compile again"


def _content_print(file: CheckpointFile) -> str:
    """Samples the middle of every tensor, if there are not too many, since training may have changed only some."""
    spans = file.spans if isinstance(file, SafetensorsFile) else tensor_spans(file.name, file.size_bytes, file.header)
    ordered, hashed = list(filter(None, spans.values())), hashlib.sha256(file.header)
    count = min(len(ordered), _MOST_SAMPLES)
    for span in (ordered[number * len(ordered) // count] for number in range(count)):
        sample = span[max(len(span) - _SAMPLE_BYTES, 0) // 2 :][:_SAMPLE_BYTES]
        hashed.update(file.read(sample.start, sample.stop))
    file.close()
    return hashed.hexdigest()[:_DIGITS]


def _time_print(file: CheckpointFile) -> str:
    paths = file.parts if isinstance(file, DistributedFile) else filter(None, [file.path])
    return hashlib.sha256(repr(list(map(_stamp, paths))).encode()).hexdigest()[:_DIGITS]


def _stamp(path: Path) -> tuple[int, int | str]:
    """Each host downloads from the hub at its own time, but its cache names a file by its SHA-256."""
    with file_errors("read", path):
        status, blob = path.stat(), _HUB_BLOB.fullmatch("/".join(path.resolve().parts[-3:]))
    return status.st_size, blob[1] if blob else status.st_mtime_ns
