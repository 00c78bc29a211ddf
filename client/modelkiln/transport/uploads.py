"""Checkpoint uploads."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from modelkiln.checkpoints.file import CheckpointFile
from modelkiln.transport.call_context import CallContext, Progress
from modelkiln.v1.compiler_pb2 import WriteArtifactRequest


def upload(context: CallContext, files: Iterable[CheckpointFile]) -> bool:
    """Sends what the server lacks of each file, and sets its `digest`. Returns whether every replica can find all."""
    shared = [_upload(context, file) for file in files]
    return all(shared)


def _upload(context: CallContext, file: CheckpointFile) -> bool:
    digest, failures = file.hash(), list[Exception]()

    def requests() -> Iterator[WriteArtifactRequest]:
        yield WriteArtifactRequest(digest=digest)
        sent = 0
        try:
            for chunk in file.chunks():
                yield WriteArtifactRequest(data=chunk)
                sent += len(chunk)
                context.report_progress(Progress("uploading", file.name, sent, file.size_bytes))
        except Exception as error:  # From the file or the callback. This is gRPC's thread, which would only log it.
            failures.append(error)

    try:
        return not context.send(lambda stub: stub.WriteArtifact, requests).unshared
    finally:
        if failures:
            raise failures[0]
