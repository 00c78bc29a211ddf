"""Checkpoint uploads. Each try starts where the server's copy ends, whichever call or process began it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from modelkiln.checkpoints.file import CheckpointFile
from modelkiln.errors import FileError, InvalidRequestError, ModelkilnError, UnimplementedError
from modelkiln.transport.call_context import CallContext, Progress
from modelkiln.v1.compiler_pb2 import QueryUploadRequest, WriteArtifactRequest


def upload(context: CallContext, files: Iterable[CheckpointFile]) -> bool:
    """Sends what the server lacks of each file, and sets its `digest`. Returns whether every replica can find all."""
    shared = [_Upload(context, file).run() for file in files]
    return all(shared)


class _Upload:
    def __init__(self, context: CallContext, file: CheckpointFile) -> None:
        self._context, self._file, self._digest = context, file, file.hash()
        self._offset = self._furthest = 0
        self._restarts, self._from_start = 0, False
        self._failures: list[Exception] = []

    def run(self) -> bool:
        try:
            return not self._context.send(lambda stub: stub.WriteArtifact, self._next_try).unshared
        except InvalidRequestError as error:
            if not self._offset or self._restarts > self._context.settings.retries:
                raise self._named(error) from None
        finally:
            self._file.close()
            if self._failures:
                raise self._failures[0]
        # The bytes that it built on were damaged or evicted, or are on another replica.
        self._restarts, self._from_start = self._restarts + 1, True
        return self.run()

    def _named(self, error: InvalidRequestError) -> ModelkilnError:
        if f"{self._digest} was announced" in error.message:
            return FileError(f"cannot upload {self._file.name}: it has changed since it was hashed")
        return InvalidRequestError(f"cannot upload {self._file.name}: {error.message}")

    def _next_try(self) -> Iterator[WriteArtifactRequest]:
        self._offset = 0 if self._from_start else self._received_bytes()
        self._from_start = False
        if self._offset > self._furthest:
            self._furthest = self._offset
            self._context.advanced()
        return self._requests(self._offset)

    def _received_bytes(self) -> int:
        try:
            reply = self._context.call(lambda stub: stub.QueryUpload, QueryUploadRequest(digest=self._digest))
        except UnimplementedError:
            return 0
        return min(reply.received_bytes, self._file.size_bytes)

    def _requests(self, offset: int) -> Iterator[WriteArtifactRequest]:
        file = self._file
        yield WriteArtifactRequest(digest=self._digest, size_bytes=file.size_bytes, offset_bytes=offset)
        try:
            for chunk in file.chunks(offset):
                yield WriteArtifactRequest(data=chunk)
                offset += len(chunk)
                self._context.report_progress(Progress("uploading", file.name, offset, file.size_bytes))
        except Exception as error:  # From the file or the callback. This is gRPC's thread, which would only log it.
            self._failures.append(error)
