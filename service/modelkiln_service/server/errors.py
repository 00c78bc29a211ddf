"""`StatusError`, which ends a call with a gRPC status from any process. compiler.proto documents each code."""

from __future__ import annotations

import errno
from collections.abc import Sequence
from dataclasses import dataclass

from grpc import StatusCode

from modelkiln_service.diagnostics import Diagnostic
from modelkiln_service.store.blobs import BlobDamaged, BlobMissing, is_digest
from modelkiln_service.store.disk_space import CacheFull
from modelkiln_service.store.object_store import RETRY_SECONDS, Unreachable

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_STORE_CODES: dict[type, StatusCode] = {
    BlobMissing: StatusCode.NOT_FOUND,
    BlobDamaged: StatusCode.DATA_LOSS,
}


@dataclass(eq=False)
class StatusError(Exception):
    code: StatusCode
    message: str
    retry_seconds: float | None = None


def invalid(message: str) -> StatusError:
    return StatusError(StatusCode.INVALID_ARGUMENT, message)


def exhausted(message: str, *, retry_seconds: float | None = None) -> StatusError:
    return StatusError(StatusCode.RESOURCE_EXHAUSTED, message, retry_seconds)


def retry_delay(seconds: float) -> float:
    """Long enough to spare the server, and short enough that callers notice when there is room."""
    return min(max(seconds, 1), 30)


def summarise(diagnostics: Sequence[Diagnostic]) -> str:
    first, *rest = (diagnostic for diagnostic in diagnostics if diagnostic.is_error)
    return f"error[{first.code}]: {first.message}" + (f" (and {len(rest)} more)" if rest else "")


def status_error_for(error: BaseException) -> StatusError | None:
    """The status that an expected exception stands for, or None for an unexpected one."""
    if isinstance(error, StatusError):
        return error
    if code := _STORE_CODES.get(type(error)):
        return StatusError(code, str(error))
    if isinstance(error, Unreachable):
        return StatusError(StatusCode.UNAVAILABLE, str(error), RETRY_SECONDS)
    if isinstance(error, CacheFull):
        return exhausted(
            str(error), retry_seconds=None if error.retry_seconds is None else retry_delay(error.retry_seconds)
        )
    if isinstance(error, OSError) and error.errno in _DISK_FULL:
        return exhausted("the server's disk is full", retry_seconds=5)
    if isinstance(error, MemoryError):
        return exhausted("the server ran out of memory for this request")
    return None


def one_of(what: str, given: str, known: Sequence[str]) -> str:
    if given not in known:
        raise invalid(f"there is no {what} {given!r:.80}: choose from {', '.join(known)}")
    return given


def checked_digest(text: str) -> str:
    if not is_digest(text):
        raise invalid(f"{text!r:.100} is not a digest, which is 'sha256:' and 64 lower-case hex digits")
    return text
