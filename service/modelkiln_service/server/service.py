"""`modelkiln.v1.ModelCompiler`: which part answers which call, and how the parts are joined."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

import grpc

from modelkiln.v1 import compiler_pb2 as pb
from modelkiln_service.server import questions
from modelkiln_service.server.analyst import Analyst
from modelkiln_service.server.artifacts import Artifacts
from modelkiln_service.server.calls import Calls, Context, Handler
from modelkiln_service.server.metrics import Metrics
from modelkiln_service.server.pool import Pool
from modelkiln_service.server.settings import Settings, SettingsError
from modelkiln_service.server.status import checked_digest
from modelkiln_service.server.workshop import Workshop
from modelkiln_service.store.disk import Disk
from modelkiln_service.store.remote import Remote
from modelkiln_service.store.tiers import Store

if TYPE_CHECKING:
    from modelkiln_service.server.builds import Builds
    from modelkiln_service.server.describing import Describer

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
        self.analyst = Analyst(settings, self.pools["analysis"], self.pools["build"])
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
            "Validate": (unary, self._asking(questions.validate)),
            "Compile": (streaming, self._compile),
            "ReadArtifact": (streaming, artifacts.read),
            "WriteArtifact": (grpc.stream_unary_rpc_method_handler, artifacts.write),
            "Convert": (unary, self._asking(questions.convert)),
            "ListComponents": (unary, self._asking(questions.list_components)),
            "GetComponent": (unary, self._asking(questions.get_component)),
            "GetServerInfo": (unary, self._server_info),
        }
        handlers = {name: kind(calls.wrap(name, handler)) for name, (kind, handler) in table.items()}
        return grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)

    def _asking(self, question: Callable[[bytes, Workshop], bytes]) -> Handler:
        return lambda request, context: self.analyst.ask(question, request)

    @cached_property
    def _builds(self) -> Builds:
        from modelkiln_service.server.builds import Builds

        return Builds(self.store, self.pools["build"], self._metrics)

    @cached_property
    def describer(self) -> Describer:
        from modelkiln_service.server.describing import Describer

        limits = self._settings.advertised_limits | {"max_reply_bytes": MAX_REPLY_BYTES}
        return Describer(self._settings, self.pools["build"], limits)

    async def _compile(self, data: bytes, context: Context) -> None:
        from modelkiln_service.server.compiling import Compilation
        from modelkiln_service.server.preparing import prepare

        request = pb.CompileRequest.FromString(data)
        compilation = Compilation(context, self.store, self._builds, self._metrics, omit_chunks=request.omit_chunks)
        if request.WhichOneof("target") == "manifest_digest":
            await compilation.of_manifest(checked_digest(request.manifest_digest), list(request.formats))
        else:
            del request  # A build may take minutes, and this is a second copy of the spec.
            await compilation.of_spec(data, await self.analyst.ask(prepare, data))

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
