"""Middleware around every RPC: request id, admission control, status, metrics and the access log."""

from __future__ import annotations

import asyncio
import logging
import os
import re
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack
from typing import Any, TypeAlias

import grpc

from modelkiln_service.server.config.settings import Settings
from modelkiln_service.server.rpc.admission import Admission
from modelkiln_service.server.rpc.context import GrpcContext, RpcContext
from modelkiln_service.server.rpc.send_budget import SendBudget
from modelkiln_service.server.rpc.status import cancellation_code, failure_status
from modelkiln_service.server.telemetry import logs, metrics

log = logging.getLogger(__name__)

Handler: TypeAlias = Callable[[Any, RpcContext], Awaitable[bytes | None]]
"""Takes and gives serialized messages, so that a reply can be cached, or made in a worker, and sent as it is."""

_REQUEST_ID = re.compile(r"[\w.:/=+@-]{1,128}", re.ASCII)


class Middleware:
    def __init__(self, settings: Settings) -> None:
        self.admission = Admission(settings)
        self._budget = SendBudget()

    def wrap(self, method: str, handler: Handler) -> Callable[[Any, GrpcContext], Awaitable[bytes | None]]:
        async def call(request: Any, context: GrpcContext) -> bytes | None:
            started = time.perf_counter()
            logs.request_id.set(request_id := _request_id(context.invocation_metadata() or ()))
            # In the trailer, since gRPC's own retries stop once a server has sent a header.
            trailer = [("x-request-id", request_id)]
            with ExitStack() as held:
                try:
                    slot = self.admission.admit(method, len(request) if isinstance(request, bytes) else 0)
                    try:
                        reply = await handler(request, RpcContext(context, slot, self._budget, held))
                    finally:
                        slot.release()
                except (asyncio.CancelledError, grpc.aio.BaseError):
                    self._record(method, context, started, cancellation_code(context.time_remaining()))
                    raise asyncio.CancelledError from None
                except Exception as error:
                    code, message, more = failure_status(error, request_id)
                else:
                    self._record(method, context, started, grpc.StatusCode.OK)
                    context.set_trailing_metadata(trailer)
                    return reply
                # Outside the `except`, to free the handler's frames: the status waits behind what is still unread.
                self._record(method, context, started, code, message)
                try:
                    return await context.abort(code, message, (*trailer, *more))
                except grpc.aio.InternalError:  # Its peer left without reading it.
                    raise asyncio.CancelledError from None

        return call

    def _record(
        self, method: str, context: GrpcContext, started: float, code: grpc.StatusCode, error: str = ""
    ) -> None:
        seconds = time.perf_counter() - started
        metrics.REQUESTS.labels(method, code.name).inc()
        metrics.REQUEST_SECONDS.labels(method).observe(seconds)
        if log.isEnabledFor(logging.INFO):
            fields = {"method": method, "code": code.name, "seconds": round(seconds, 4), "peer": context.peer()}
            log.info("call ended", extra=fields | {"error": error or None})


def _request_id(metadata: Iterable[tuple[str, str | bytes]]) -> str:
    given = dict(metadata).get("x-request-id")
    return given if isinstance(given, str) and _REQUEST_ID.fullmatch(given) else os.urandom(8).hex()
