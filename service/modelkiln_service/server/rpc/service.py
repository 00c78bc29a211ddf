"""`modelkiln.v1.ModelCompiler`: which part answers which call, and how the parts are joined."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

import grpc

from modelkiln.v1 import compiler_pb2 as pb
from modelkiln_service.server.config.settings import Settings, SettingsError
from modelkiln_service.server.errors import checked_digest
from modelkiln_service.server.jobs import queries
from modelkiln_service.server.jobs.context import JobContext
from modelkiln_service.server.rpc.artifacts import Artifacts
from modelkiln_service.server.rpc.dispatcher import Dispatcher
from modelkiln_service.server.rpc.middleware import Calls, Context, Handler
from modelkiln_service.server.telemetry.metrics import Metrics
from modelkiln_service.server.workers.pool import Pool
from modelkiln_service.store.disk import Disk
from modelkiln_service.store.remote import Remote
from modelkiln_service.store.tiers import Store

if TYPE_CHECKING:
    from modelkiln_service.server.rpc.server_info import Describer
    from modelkiln_service.server.rpc.shared_builds import Builds

_DESCRIPTOR = pb.DESCRIPTOR.services_by_name["ModelCompiler"]
SERVICE_NAME: str = _DESCRIPTOR.full_name
METHODS: list[str] = list(_DESCRIPTOR.methods_by_name)

MAX_REPLY_BYTES = 1 << 30


class Service:
    """What only Compile needs is imported at its first call, so a private server that validates never pays for it."""

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.store = _open_store(settings)
        self.pools = {
            "analysis": Pool("analysis", settings.analysis_workers, settings, metrics, may_import=False),
            "build": Pool("build", settings.build_workers, settings, metrics, may_import=True),
        }
        self.dispatcher = Dispatcher(settings, self.pools["analysis"], self.pools["build"])
        self._settings = settings
        self._metrics = metrics

    def close(self) -> None:
        for pool in self.pools.values():
            pool.close()
        self.store.disk.close()

    def handlers(self, calls: Calls) -> grpc.GenericRpcHandler:
        artifacts = Artifacts(self.store, self._settings.limits, self._metrics)
        unary, streaming = grpc.unary_unary_rpc_method_handler, grpc.unary_stream_rpc_method_handler
        table: dict[str, tuple[Callable[..., grpc.RpcMethodHandler[bytes, bytes]], Handler]] = {
            "Validate": (unary, self._asking(queries.validate)),
            "Compile": (streaming, self._compile),
            "ReadArtifact": (streaming, artifacts.read),
            "WriteArtifact": (grpc.stream_unary_rpc_method_handler, artifacts.write),
            "Convert": (unary, self._asking(queries.convert)),
            "ListComponents": (unary, self._asking(queries.list_components)),
            "GetComponent": (unary, self._asking(queries.get_component)),
            "GetServerInfo": (unary, self._server_info),
        }
        handlers = {name: kind(calls.wrap(name, handler)) for name, (kind, handler) in table.items()}
        return grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)

    def _asking(self, question: Callable[[bytes, JobContext], bytes]) -> Handler:
        return lambda request, context: self.dispatcher.ask(question, request)

    @cached_property
    def _builds(self) -> Builds:
        from modelkiln_service.server.rpc.shared_builds import Builds

        return Builds(self.store, self.pools["build"], self._metrics)

    @cached_property
    def describer(self) -> Describer:
        from modelkiln_service.server.rpc.server_info import Describer

        limits = self._settings.advertised_limits | {"max_reply_bytes": MAX_REPLY_BYTES}
        return Describer(self._settings, self.pools["build"], limits)

    async def _compile(self, data: bytes, context: Context) -> None:
        from modelkiln_service.server.jobs.prepare import prepare
        from modelkiln_service.server.rpc.compile import CompileHandler

        request = pb.CompileRequest.FromString(data)
        compilation = CompileHandler(context, self.store, self._builds, self._metrics, omit_chunks=request.omit_chunks)
        if request.WhichOneof("target") == "manifest_digest":
            await compilation.of_manifest(checked_digest(request.manifest_digest), list(request.formats))
        else:
            del request  # A build may take minutes, and this is a second copy of the spec.
            await compilation.of_spec(data, await self.dispatcher.ask(prepare, data))

    async def _server_info(self, data: bytes, context: Context) -> bytes:
        return await self.describer.describe()


def _open_store(settings: Settings) -> Store:
    try:
        remote = Remote(settings.store) if settings.store else None
    except ValueError as error:
        raise SettingsError(f"--store wants a URL such as s3://bucket/prefix: {error}") from None
    try:
        return Store(Disk(settings.cache_dir, settings.max_cache_bytes), remote)
    except OSError as error:
        problem = f"cannot keep a cache in {settings.cache_dir}: {error.strerror}"
        raise SettingsError(f"{problem}; name another folder with --cache-dir or MODELKILN_CACHE_DIR") from None
