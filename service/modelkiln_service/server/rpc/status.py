"""Maps the way that a call ended to its gRPC status code, message and trailers."""

from __future__ import annotations

import logging
import random

from google.protobuf.message import DecodeError
from grpc import StatusCode

from modelkiln_service.server.errors import StatusError, invalid, status_error_for

log = logging.getLogger(__name__)

_MESSAGE_CHARS = 600
"""Escaped, this stays under the 8 KiB of metadata past which gRPC drops a status at random."""


def failure_status(error: Exception, request_id: str) -> tuple[StatusCode, str, list[tuple[str, str]]]:
    """An unexpected exception is logged, and its text is kept from the client."""
    if isinstance(error, DecodeError):
        error = invalid("the request is not a well-formed message of its type, or nests deeper than protobuf allows")
    if (status := status_error_for(error)) is None:
        log.error("a call failed", exc_info=error)
        status = StatusError(
            StatusCode.INTERNAL, f"a fault in the server; its log has more under request id {request_id}"
        )
    message = status.message.encode(errors="replace").decode()
    if len(message) > _MESSAGE_CHARS:
        message = message[: _MESSAGE_CHARS - 3] + "..."
    if status.retry_seconds is None:
        return status.code, message, []
    # With jitter, so that callers who were refused together do not come back together.
    delay_ms = round(status.retry_seconds * random.uniform(750, 1250))
    return status.code, message, [("grpc-retry-pushback-ms", str(delay_ms))]


def cancellation_code(remaining_seconds: float | None) -> StatusCode:
    # A client whose deadline passes cancels the call, a moment before the server's copy of that deadline passes.
    expired = remaining_seconds is not None and remaining_seconds < 0.1
    return StatusCode.DEADLINE_EXCEEDED if expired else StatusCode.CANCELLED
