"""The ReadTensors call. It resumes at the byte where it was interrupted, or where a message failed its checksum."""

from __future__ import annotations

import zlib
from collections.abc import Generator, Sequence

from modelkiln.errors import IntegrityError
from modelkiln.transport.call_context import CallContext
from modelkiln.v1.compiler_pb2 import ReadTensorsRequest, TensorBox

BOXES_PER_CALL = 10_000


def read_boxes(context: CallContext, manifest_digest: str, boxes: Sequence[tuple[TensorBox, int]]) -> Generator[bytes]:
    """Verified bytes of the boxes, end to end, in pieces that split no element. Each box is given with its size."""
    for first in range(0, len(boxes), BOXES_PER_CALL):
        asked = boxes[first : first + BOXES_PER_CALL]
        request = ReadTensorsRequest(manifest_digest=manifest_digest, boxes=[box for box, _ in asked])
        yield from _read(context, request, sum(size_bytes for _, size_bytes in asked))


def _read(context: CallContext, request: ReadTensorsRequest, total_bytes: int) -> Generator[bytes]:
    done_bytes, failed_at = 0, None
    while done_bytes < total_bytes:
        request.offset_bytes = done_bytes
        with context.attempt(), context.receive(lambda stub: stub.ReadTensors, request) as replies:
            for reply in replies:
                data = reply.data
                is_next = reply.offset_bytes == done_bytes and done_bytes + len(data) <= total_bytes
                if not is_next or zlib.crc32(data) != reply.checksum:
                    break
                done_bytes += len(data)
                context.advanced()
                yield data
            if done_bytes == failed_at:
                raise IntegrityError(f"the tensors that the server sent fail their check at byte {done_bytes:,}")
            failed_at = done_bytes
