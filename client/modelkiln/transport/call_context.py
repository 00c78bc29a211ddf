"""Deadline, retries, cancellation and progress for one call of a Client method, which may take several RPCs.

This is the only place where gRPC's statuses are read; everything above sees the client's own errors.
"""

from __future__ import annotations

import random
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias, TypeVar, cast

import grpc

from modelkiln import errors
from modelkiln.transport.connection import Connection
from modelkiln.v1.compiler_pb2_grpc import ModelCompilerStub

Request = TypeVar("Request")
Response = TypeVar("Response")
UnaryMethod: TypeAlias = "Callable[[ModelCompilerStub], grpc.UnaryUnaryMultiCallable[Request, Response]]"
UploadMethod: TypeAlias = "Callable[[ModelCompilerStub], grpc.StreamUnaryMultiCallable[Request, Response]]"
StreamMethod: TypeAlias = "Callable[[ModelCompilerStub], grpc.UnaryStreamMultiCallable[Request, Response]]"

_FIRST_BACKOFF_SECONDS = 0.1
_LONGEST_BACKOFF_SECONDS = 10.0
_BUSY_ANSWERS_PER_RETRY = 5  # A server that says when to come back is alive, and worth more patience.
_LONGEST_TIMEOUT_SECONDS = 1e8  # gRPC takes a deadline much further off for one that has passed.
_PREAMBLE = re.compile(r"^.*last error: (\w+: )?(ipv\d:\S+: )?(Failed to connect to remote host: )?")

_ERRORS: dict[grpc.StatusCode, type[errors.ModelkilnError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: errors.InvalidRequestError,
    grpc.StatusCode.OUT_OF_RANGE: errors.InvalidRequestError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: errors.InvalidRequestError,
    grpc.StatusCode.FAILED_PRECONDITION: errors.BuildError,
    grpc.StatusCode.NOT_FOUND: errors.NotFoundError,
    grpc.StatusCode.DATA_LOSS: errors.IntegrityError,
}


@dataclass(frozen=True, slots=True)
class Progress:
    """For people to watch. Neither the stages nor their order are promised."""

    stage: str
    """Such as "queued", "building", "uploading", "downloading" or "generating"."""
    subject: str = ""
    """A format, or a file's name."""
    done_bytes: int = 0
    total_bytes: int = 0
    """Zero if unknown."""


ProgressCallback = Callable[[Progress], object]


class Cancellation:
    """Lets one thread cancel the call that another is running."""

    def __init__(self) -> None:
        self.requested = threading.Event()
        self._call: grpc.Future[Any] | None = None

    def cancel(self) -> None:
        self.requested.set()
        if self._call is not None:
            self._call.cancel()

    def watch(self, call: grpc.Future[Any]) -> None:
        self._call = call
        if self.requested.is_set():
            call.cancel()


CANCELLATION: ContextVar[Cancellation | None] = ContextVar("cancellation", default=None)


@cache
def _keep_buffers_mapped() -> None:
    """glibc returns each message's megabyte to the kernel, and faulting in the next doubles the cost of receiving it.

    It stops once the process has freed a larger block, so here is one. Unlike `mallopt`, this overrides no setting of
    the host program, and the block's pages are never touched.
    """
    bytes(16 << 20)


def _pushback_seconds(milliseconds: str) -> float:
    return int(milliseconds) / 1000 * random.SystemRandom().uniform(1, 1.5)


class CallContext:
    def __init__(self, connection: Connection, timeout: float | None, progress: ProgressCallback | None) -> None:
        self.report_progress = progress or (lambda event: None)
        self.settings = connection.settings
        self.server_inputs = connection.server_inputs
        self._connection = connection
        self._timeout = self.settings.timeout if timeout is None else timeout
        self._started = time.monotonic()
        self._cancellation = CANCELLATION.get() or Cancellation()
        self._failures = 0
        self._busy_answers = 0
        self._was_answered = False

    def call(self, method: UnaryMethod[Request, Response], request: Request) -> Response:
        """One request and its reply, with retries."""
        return cast(Response, self._reply(method, lambda: request))

    def send(self, method: UploadMethod[Request, Response], requests: Callable[[], Iterator[Request]]) -> Response:
        """A stream of requests and its reply. A retry sends them all again."""
        return cast(Response, self._reply(method, requests))

    @contextmanager
    def receive(self, method: StreamMethod[Request, Response], request: Request) -> Iterator[Iterator[Response]]:
        """One try at a stream of replies. Use it within `attempt`: only the caller knows how to resume."""
        _keep_buffers_mapped()
        with self._watching(self._start(method(self._connection.stub()), request)) as call:
            yield call

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Swallows a failure that is worth another try, after waiting as long as it calls for. Use it in a loop."""
        try:
            yield
        except grpc.RpcError as failure:
            self._check_cancelled()
            self.sleep(self._delay_before_retry(failure))

    def advanced(self) -> None:
        """Resets the retry count when new bytes arrive, so each interruption of a download gets every retry."""
        self._failures, self._busy_answers, self._was_answered = 0, 0, True

    def check(self) -> None:
        """Raises if the call was cancelled or its deadline has passed, for long work that makes no RPC."""
        self._check_cancelled()
        self._seconds_left()

    def sleep(self, seconds: float) -> None:
        self._cancellation.requested.wait(min(seconds, self._seconds_left() or seconds))
        self._check_cancelled()

    def _reply(self, method: Callable[[ModelCompilerStub], Any], request: Callable[[], object]) -> object:
        while True:
            with self.attempt():
                rpc = method(self._connection.stub())
                if CANCELLATION.get() is None:  # A future costs gRPC a thread, which doubles the time of a small call.
                    return self._start(rpc, request())
                with self._watching(self._start(rpc.future, request())) as call:
                    return call.result()

    def _start(self, rpc: Callable[..., Any], request: object) -> Any:
        return rpc(request, timeout=self._seconds_left(), metadata=self._connection.metadata)

    @contextmanager
    def _watching(self, call: Any) -> Iterator[Any]:
        self._cancellation.watch(call)
        try:
            yield call
        finally:
            call.cancel()  # If it was left early, as by Ctrl-C, the server can stop building.

    def _delay_before_retry(self, failure: grpc.RpcError) -> float:
        """Raises the client's own error if there is to be no retry."""
        code, details, server = failure.code(), failure.details() or "", self._connection
        trailers = {entry.key: entry.value for entry in failure.trailing_metadata() or ()}
        pushback = str(trailers.get("grpc-retry-pushback-ms", ""))
        retries = self.settings.retries
        if code is grpc.StatusCode.RESOURCE_EXHAUSTED and pushback.isdecimal():
            self._busy_answers += 1
            if self._busy_answers > retries * _BUSY_ANSWERS_PER_RETRY:
                raise errors.UnavailableError(f"{server} cannot take the request now: {details}") from None
            return _pushback_seconds(pushback)
        # A server that is stopping cancels the calls that outlast its grace period.
        is_cut = code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
        # Every status of the server's own has a request id. This is what a proxy that lost it in mid-stream leaves.
        is_answer = "x-request-id" in trailers
        if is_cut or (code is grpc.StatusCode.INTERNAL and not is_answer):
            self._failures += 1
            if self._failures > retries:
                if is_answer:
                    raise errors.UnavailableError(f"{server} cannot take the request now: {details}") from None
                cause = _PREAMBLE.sub("", details)
                raise errors.UnavailableError(f"cannot reach {server}: {cause}{server.proxy_hint()}") from None
            if pushback.isdecimal():
                return _pushback_seconds(pushback)
            backoff = min(_FIRST_BACKOFF_SECONDS * 2.0 ** min(self._failures - 1, 30), _LONGEST_BACKOFF_SECONDS)
            # Not the global generator: every rank seeds that alike, and a retry must not disturb it.
            return backoff * random.SystemRandom().uniform(0.5, 1)
        raise self._error(code, details) from None

    def _error(self, code: grpc.StatusCode, details: str) -> errors.ModelkilnError:
        server = self._connection
        if code is grpc.StatusCode.DEADLINE_EXCEEDED and self._timeout is not None:
            return self._deadline_error()
        if code in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED):
            problem = "refused the token" if server.metadata else "wants a token"
            return errors.AuthenticationError(f"{server} {problem}; set MODELKILN_TOKEN to one that it knows")
        if code is grpc.StatusCode.UNIMPLEMENTED:
            return errors.UnimplementedError(f"{server} does not have this call, and may need an upgrade: {details}")
        if code in _ERRORS:
            return _ERRORS[code](details)
        return errors.ServerError(f"{server} failed with {code.name}: {details}{server.log_tail()}")

    def _seconds_left(self) -> float | None:
        if self._timeout is None:
            return None
        if (left := self._started + self._timeout - time.monotonic()) <= 0:
            raise self._deadline_error()
        return min(left, _LONGEST_TIMEOUT_SECONDS)

    def _deadline_error(self) -> errors.DeadlineError:
        outcome = "could not be reached" if self._failures else "did not finish"
        hint = "" if self._was_answered else self._connection.proxy_hint()
        return errors.DeadlineError(f"{self._connection} {outcome} within the timeout of {self._timeout:g} s{hint}")

    def _check_cancelled(self) -> None:
        if self._cancellation.requested.is_set():
            raise CancelledError
