"""Server start-up and graceful shutdown: listening sockets, health checks, signals and draining."""

from __future__ import annotations

import asyncio
import gc
import logging
import os
import signal
import tempfile
import threading
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from typing import Any, cast
from urllib.parse import quote

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from modelkiln_service.server.config.parsers import Address
from modelkiln_service.server.config.settings import NetworkSettings, Settings, SettingsError
from modelkiln_service.server.jobs.context import JobContext
from modelkiln_service.server.rpc.middleware import Middleware
from modelkiln_service.server.rpc.service import MAX_REPLY_BYTES, METHODS, SERVICE_NAME, Service
from modelkiln_service.store.publisher import Publisher

log = logging.getLogger(__name__)

_READINESS = ("", SERVICE_NAME)
_LIVENESS = "liveness"
_LONGEST_SOCKET_FOLDER = 70
_FLUSH_SECONDS = 2
_PRIVATE_GRACE_SECONDS = 1


async def serve(settings: Settings) -> None:
    middleware = Middleware(settings)
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    with closing(Service(settings)) as service:
        service.store.resume_publishing()
        if settings.network:
            await _serve_publicly(settings, settings.network, service, middleware, stop)
        else:
            await _serve_privately(settings, service, middleware, stop)


async def _serve_privately(settings: Settings, service: Service, middleware: Middleware, stop: asyncio.Event) -> None:
    loop = asyncio.get_running_loop()

    def stop_with_stdin() -> None:
        with suppress(OSError):
            while os.read(0, 4096):
                pass
        loop.call_soon_threadsafe(stop.set)

    threading.Thread(target=stop_with_stdin, daemon=True).start()
    # Ctrl-C reaches the whole process group, and a notebook that is interrupted goes on using its server.
    loop.add_signal_handler(signal.SIGINT, lambda: None)
    # A socket's path has about a hundred bytes at most, and gRPC splits a target at commas, even escaped ones.
    preferred = os.fsencode(tempfile.gettempdir())
    parent = None if len(preferred) <= _LONGEST_SOCKET_FOLDER and b"," not in preferred else "/tmp"
    with tempfile.TemporaryDirectory(prefix="modelkiln-", dir=parent) as folder:
        server = _grpc_server(settings, service, middleware, await _health())
        # A target is a URI, in which a second slash would start a host's name.
        server.add_insecure_port(target := f"unix:/{quote(os.fsencode(folder.lstrip('/')))}/grpc")
        await server.start()
        print(target, flush=True)
        await stop.wait()
        # Without some grace, a connection that is still closing is told of an error, which gRPC prints to its owner.
        await server.stop(_PRIVATE_GRACE_SECONDS)


async def _serve_publicly(
    settings: Settings,
    network: NetworkSettings,
    service: Service,
    middleware: Middleware,
    stop: asyncio.Event,
) -> None:
    from grpc_reflection.v1alpha import reflection

    from modelkiln_service.server.rpc import auth, periodic_tasks
    from modelkiln_service.server.telemetry import exporter

    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, stop.set)
    if settings.prewarm:
        await service.dispatcher.run_in_front(JobContext.warm_up)
    gc.freeze()
    checks = [auth.TokenCheck(network.tokens_file, middleware, METHODS)] if network.tokens_file else []
    credentials = None
    if network.tls_cert and network.tls_key:
        credentials = auth.tls_credentials(network.tls_cert, network.tls_key, network.tls_client_ca)
    status = await _health()
    server = _grpc_server(settings, service, middleware, status, checks)
    reflection.enable_server_reflection([SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], server)

    async with AsyncExitStack() as stack:
        for task in periodic_tasks.start_periodic_tasks(service, prewarm=settings.prewarm):
            stack.callback(task.cancel)
        addresses = {}
        if network.metrics_listen:
            addresses["metrics_address"] = stack.enter_context(
                exporter.export(network.metrics_listen, service.store, METHODS)
            )
        if network.health_listen:
            probes = grpc.aio.server(options=[("grpc.so_reuseport", 0)])
            health_pb2_grpc.add_HealthServicer_to_server(status, probes)
            addresses["health_address"] = await stack.enter_async_context(_listening(probes, network.health_listen))
        addresses["address"] = await stack.enter_async_context(_listening(server, network.listen, credentials))
        fields = {name: str(address) for name, address in addresses.items()}
        log.info("listening", extra=fields | {"tls": bool(credentials), "tokens": bool(checks), "pid": os.getpid()})

        await stop.wait()
        log.info("stopping")
        for name in _READINESS:
            await status.set(name, health_pb2.HealthCheckResponse.NOT_SERVING)
        stop.clear()
        draining = asyncio.create_task(_drain(network, middleware, service.store.publisher))
        second_signal = asyncio.create_task(stop.wait())
        await asyncio.wait([draining, second_signal], return_when=asyncio.FIRST_COMPLETED)


async def _drain(network: NetworkSettings, middleware: Middleware, publisher: Publisher) -> None:
    await asyncio.sleep(network.shutdown_delay_seconds)
    problem = "calls were still in flight after drain_seconds, and are cut short"
    try:
        async with asyncio.timeout(network.drain_seconds or 1e-3):
            await middleware.admission.drain()
            problem = "some builds were not yet in the object store after drain_seconds"
            await publisher.drain()
    except TimeoutError:
        log.warning(problem)


@asynccontextmanager
async def _listening(
    server: grpc.aio.Server, address: Address, credentials: grpc.ServerCredentials | None = None
) -> AsyncIterator[Address]:
    try:
        target = str(address)
        port = server.add_secure_port(target, credentials) if credentials else server.add_insecure_port(target)
    except RuntimeError:
        raise SettingsError(f"cannot listen on {address}: the port is taken, or the host is not this one") from None
    await server.start()
    try:
        yield address._replace(port=port)
    finally:
        await server.stop(_FLUSH_SECONDS)


async def _health() -> Any:
    status = health.aio.HealthServicer()
    for name in (*_READINESS, _LIVENESS):
        await status.set(name, health_pb2.HealthCheckResponse.SERVING)
    return status


def _grpc_server(
    settings: Settings,
    service: Service,
    middleware: Middleware,
    status: Any,
    checks: Sequence[grpc.aio.ServerInterceptor] = (),
) -> grpc.aio.Server:
    request_bytes = max(settings.limits.max_spec_bytes, settings.limits.max_header_bytes)
    options = {
        "grpc.so_reuseport": 0,
        # Twice the limit, so that a request that is somewhat too large gets our message, which names the setting.
        "grpc.max_receive_message_length": min(2 * request_bytes + (4 << 20), (1 << 31) - 1),
        "grpc.max_send_message_length": MAX_REPLY_BYTES,
        # Past these, gRPC would end the calls of a burst with a bare CANCELLED, before we could count or answer them.
        "grpc.server_max_unrequested_time_in_server": 3600,
        "grpc.server.max_pending_requests": 1 << 20,
        "grpc.server.max_pending_requests_hard_limit": 1 << 20,
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.min_ping_interval_without_data_ms": 5_000,
        "grpc.http2.max_ping_strikes": 0,
    }
    if settings.network:
        # Finds a client that vanished, whose call would hold its build and its blobs.
        options["grpc.keepalive_time_ms"] = 60_000
        if age_seconds := settings.network.max_connection_age_seconds:
            options["grpc.max_connection_age_ms"] = min(round(age_seconds * 1000), (1 << 31) - 1)
    handlers = service.handlers(middleware)
    generic = grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)
    server: Any = grpc.aio.server(handlers=[generic], interceptors=checks, options=list(options.items()))
    # A recent gRPC gives each registered method a queue of its own, so a burst of one holds up no other.
    server.add_registered_method_handlers(SERVICE_NAME, handlers)
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    return cast(grpc.aio.Server, server)
