"""The `modelkiln.v1.ModelCompiler` service: the table from each RPC to its handler."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

import grpc

from modelkiln.v1 import compiler_pb2 as pb
from modelkiln_service.server.config.settings import Settings, SettingsError
from modelkiln_service.server.jobs import queries
from modelkiln_service.server.jobs.placement import Query, RunIn
from modelkiln_service.server.rpc.artifacts import ArtifactHandler
from modelkiln_service.server.rpc.context import RpcContext
from modelkiln_service.server.rpc.dispatcher import Dispatcher
from modelkiln_service.server.rpc.middleware import Handler, Middleware
from modelkiln_service.server.workers.memory import MemoryMonitor
from modelkiln_service.server.workers.pool import WorkerPool
from modelkiln_service.store.disk import DiskCache
from modelkiln_service.store.object_store import ObjectStore
from modelkiln_service.store.tiered_store import Store

if TYPE_CHECKING:
    from modelkiln_service.server.rpc.compile import CompileHandler
    from modelkiln_service.server.rpc.server_info import ServerInfoHandler
    from modelkiln_service.server.rpc.tensors import TensorHandler

_DESCRIPTOR = pb.DESCRIPTOR.services_by_name["ModelCompiler"]
SERVICE_NAME: str = _DESCRIPTOR.full_name
METHODS: list[str] = list(_DESCRIPTOR.methods_by_name)

MAX_REPLY_BYTES = 1 << 30


class Service:
    """What only one RPC needs is imported at its first call, so a private server that validates never pays for it."""

    def __init__(self, settings: Settings) -> None:
        self.store = _open_store(settings)
        memory = MemoryMonitor(settings)
        self.pools = {
            "analysis": WorkerPool("analysis", settings.analysis_workers, settings, may_import=False, memory=memory),
            "build": WorkerPool("build", settings.build_workers, settings, may_import=True, memory=memory),
        }
        self.dispatcher = Dispatcher(settings, self.pools["analysis"], self.pools["build"])
        self._settings = settings

    def close(self) -> None:
        for pool in self.pools.values():
            pool.close()
        self.store.disk.close()

    def handlers(self, middleware: Middleware) -> dict[str, grpc.RpcMethodHandler[bytes, bytes]]:
        artifacts = ArtifactHandler(self.store, self._settings)
        unary, streaming = grpc.unary_unary_rpc_method_handler, grpc.unary_stream_rpc_method_handler
        table: dict[str, tuple[Callable[..., grpc.RpcMethodHandler[bytes, bytes]], Handler]] = {
            "Validate": (unary, self._dispatched(queries.validate)),
            "Estimate": (unary, self._estimate),
            "Compile": (streaming, lambda request, context: self._compiler.compile(request, context)),
            "ReadArtifact": (streaming, artifacts.read),
            "ReadTensors": (streaming, lambda request, context: self._tensors.read(request, context)),
            "WriteArtifact": (grpc.stream_unary_rpc_method_handler, artifacts.write),
            "QueryUpload": (unary, lambda request, context: artifacts.query_upload(request)),
            "Convert": (unary, self._dispatched(queries.convert)),
            "ListComponents": (unary, self._dispatched(queries.list_components)),
            "GetComponent": (unary, self._dispatched(queries.get_component)),
            "GetServerInfo": (unary, lambda request, context: self.server_info.describe()),
        }
        return {name: kind(middleware.wrap(name, handler)) for name, (kind, handler) in table.items()}

    def _dispatched(self, query: Query[bytes]) -> Handler:
        return lambda request, context: self.dispatcher.run(query, request, context.peer)

    async def _estimate(self, request: bytes, context: RpcContext) -> bytes:
        from modelkiln_service.server.jobs import estimates

        # An analysis worker would only find the request valid, and pass it on.
        return await self.dispatcher.run(
            estimates.estimate, request, context.peer, if_costly=RunIn.BUILD_WORKER, is_lasting=estimates.has_estimate
        )

    @cached_property
    def _compiler(self) -> CompileHandler:
        from modelkiln_service.server.rpc.compile import CompileHandler

        return CompileHandler(self.dispatcher, self.store, self.pools["build"], self._settings.lease_seconds)

    @cached_property
    def _tensors(self) -> TensorHandler:
        from modelkiln_service.server.rpc.tensors import TensorHandler

        return TensorHandler(self.store, self._settings.worker_threads)

    @cached_property
    def server_info(self) -> ServerInfoHandler:
        from modelkiln_service.server.rpc.server_info import ServerInfoHandler

        limits = self._settings.advertised_limits | {"max_reply_bytes": MAX_REPLY_BYTES}
        return ServerInfoHandler(self._settings, self.pools["build"], limits)


def _open_store(settings: Settings) -> Store:
    try:
        remote = ObjectStore(settings.store) if settings.store else None
    except ValueError as error:
        raise SettingsError(f"--store wants a URL such as s3://bucket/prefix: {error}") from None
    try:
        return Store(DiskCache(settings.cache_dir, settings.max_cache_bytes), remote)
    except OSError as error:
        problem = f"cannot keep a cache in {settings.cache_dir}: {error.strerror}"
        raise SettingsError(f"{problem}; name another folder with --cache-dir or MODELKILN_CACHE_DIR") from None
