"""Middleware around every RPC: request id, admission control, status, metrics and the access log."""

from __future__ import annotations

import asyncio
import logging
import os
import re
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeAlias

import grpc

from modelkiln_service.server.errors import StatusError, exhausted
from modelkiln_service.server.rpc.status import cancellation_code, failure_status
from modelkiln_service.server.telemetry import logs, metrics

log = logging.getLogger(__name__)

RpcContext: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"
Handler: TypeAlias = Callable[[Any, RpcContext], Awaitable[bytes | None]]
"""Takes and gives serialized messages, so that a reply can be cached, or made in a worker, and sent as it is."""

_REQUEST_ID = re.compile(r"[\w.:/=+@-]{1,128}", re.ASCII)


class Middleware:
    def __init__(self, max_concurrent_calls: int) -> None:
        self._max_concurrent_calls = max_concurrent_calls
        self._in_flight = 0
        self._draining = False
        self._idle = asyncio.Event()
        self._idle.set()
        metrics.IN_FLIGHT.set_function(lambda: self._in_flight)

    async def drain(self) -> None:
        """Refuses new calls, and returns when those in flight have ended."""
        self._draining = True
        await self._idle.wait()

    def wrap(self, method: str, handler: Handler) -> Handler:
        async def call(request: Any, context: RpcContext) -> bytes | None:
            started = time.perf_counter()
            logs.request_id.set(request_id := _request_id(context.invocation_metadata() or ()))
            # In the trailer, since gRPC's own retries stop once a server has sent a header.
            trailer = [("x-request-id", request_id)]
            try:
                reply = await self._admitted(handler, request, context)
            except (asyncio.CancelledError, grpc.aio.BaseError):
                self._record(method, context, started, cancellation_code(context.time_remaining()))
                raise asyncio.CancelledError from None
            except Exception as error:
                code, message, more = failure_status(error, request_id)
                self._record(method, context, started, code, message)
                await context.abort(code, message, (*trailer, *more))
            self._record(method, context, started, grpc.StatusCode.OK)
            context.set_trailing_metadata(trailer)
            return reply

        return call

    async def _admitted(self, handler: Handler, request: Any, context: RpcContext) -> bytes | None:
        if self._draining:
            raise StatusError(grpc.StatusCode.UNAVAILABLE, "the server is stopping")
        if self._in_flight >= self._max_concurrent_calls:
            raise exhausted(
                f"the server is busy: max_concurrent_calls is {self._max_concurrent_calls}", retry_seconds=1
            )
        self._in_flight += 1
        self._idle.clear()
        try:
            return await handler(request, context)
        finally:
            self._in_flight -= 1
            if not self._in_flight:
                self._idle.set()

    def _record(self, method: str, context: RpcContext, started: float, code: grpc.StatusCode, error: str = "") -> None:
        seconds = time.perf_counter() - started
        metrics.REQUESTS.labels(method, code.name).inc()
        metrics.REQUEST_SECONDS.labels(method).observe(seconds)
        if log.isEnabledFor(logging.INFO):
            fields = {"method": method, "code": code.name, "seconds": round(seconds, 4), "peer": context.peer()}
            log.info("call ended", extra=fields | {"error": error or None})


def _request_id(metadata: Iterable[tuple[str, str | bytes]]) -> str:
    given = dict(metadata).get("x-request-id")
    return given if isinstance(given, str) and _REQUEST_ID.fullmatch(given) else os.urandom(8).hex()
