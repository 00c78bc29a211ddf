"""What happens around every call: its id, its admission, its status, its metrics and its line in the log."""

from __future__ import annotations

import asyncio
import logging
import os
import re
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import DecodeError

from modelkiln_service.server.errors import StatusError, exhausted, invalid, status_error_for
from modelkiln_service.server.telemetry import logs
from modelkiln_service.server.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"
Handler: TypeAlias = Callable[[Any, Context], Awaitable[bytes | None]]
"""Takes and gives serialized messages, so that a reply can be remembered, or made in a worker, and sent as it is."""

_REQUEST_ID = re.compile(r"[\w.:/=+@-]{1,128}", re.ASCII)


class Calls:
    def __init__(self, metrics: Metrics, max_concurrent_calls: int) -> None:
        self._metrics = metrics
        self._most = max_concurrent_calls
        self._in_flight = 0
        self._draining = False
        self._idle = asyncio.Event()
        self._idle.set()
        metrics.in_flight.source = lambda: {(): self._in_flight}

    async def drain(self) -> None:
        """Refuses new calls, and returns when those in flight have ended."""
        self._draining = True
        await self._idle.wait()

    def wrap(self, method: str, handler: Handler) -> Handler:
        async def call(request: Any, context: Context) -> bytes | None:
            started = time.perf_counter()
            logs.request_id.set(request_id := _request_id(context.invocation_metadata() or ()))
            # In the trailer, since gRPC's own retries stop once a server has sent a header.
            trailer = [("x-request-id", request_id)]
            try:
                reply = await self._admitted(handler, request, context)
            except (asyncio.CancelledError, grpc.aio.BaseError):
                self._record(method, context, started, _abandoned(context))
                raise asyncio.CancelledError from None
            except Exception as error:
                refusal = _refusal(error, request_id)
                self._record(method, context, started, refusal.code, refusal.summary)
                await context.abort(refusal.code, refusal.summary, (*trailer, *refusal.metadata))
            self._record(method, context, started, grpc.StatusCode.OK)
            context.set_trailing_metadata(trailer)
            return reply

        return call

    async def _admitted(self, handler: Handler, request: Any, context: Context) -> bytes | None:
        if self._draining:
            raise StatusError(grpc.StatusCode.UNAVAILABLE, "the server is stopping")
        if self._in_flight >= self._most:
            raise exhausted(f"the server is busy: max_concurrent_calls is {self._most}", retry_seconds=1)
        self._in_flight += 1
        self._idle.clear()
        try:
            return await handler(request, context)
        finally:
            self._in_flight -= 1
            if not self._in_flight:
                self._idle.set()

    def _record(self, method: str, context: Context, started: float, code: grpc.StatusCode, error: str = "") -> None:
        seconds = time.perf_counter() - started
        self._metrics.requests.add(method, code.name)
        self._metrics.request_time.observe(method, seconds=seconds)
        if log.isEnabledFor(logging.INFO):
            fields = {"method": method, "code": code.name, "seconds": round(seconds, 4), "peer": context.peer()}
            log.info("call ended", extra=fields | {"error": error or None})


def _request_id(metadata: Iterable[tuple[str, str | bytes]]) -> str:
    given = dict(metadata).get("x-request-id")
    return given if isinstance(given, str) and _REQUEST_ID.fullmatch(given) else os.urandom(8).hex()


def _abandoned(context: Context) -> grpc.StatusCode:
    # A client whose deadline passes cancels the call, a moment before the server's copy of that deadline passes.
    remaining = context.time_remaining()
    return grpc.StatusCode.DEADLINE_EXCEEDED if remaining is not None and remaining < 0.1 else grpc.StatusCode.CANCELLED


def _refusal(error: Exception, request_id: str) -> StatusError:
    if isinstance(error, DecodeError):
        return invalid("the request is not a well-formed message of its type, or nests deeper than protobuf allows")
    if refusal := status_error_for(error):
        return refusal
    log.error("a call failed", exc_info=error)
    return StatusError(
        grpc.StatusCode.INTERNAL, f"a fault in the server; its log has more under request id {request_id}"
    )
