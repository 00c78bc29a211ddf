"""Client: a method for each of the server's calls, with deadlines, retries and integrity checks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from modelkiln import requests
from modelkiln.build_memo import BuildMemo
from modelkiln.compile_calls import compile_call
from modelkiln.components import ComponentInfo, Registry, ServerInfo
from modelkiln.errors import InvalidSpecError, ServerError
from modelkiln.estimate import Estimate
from modelkiln.manifest import Manifest, is_digest
from modelkiln.mesh import Mesh, read_mesh
from modelkiln.private_server import PrivateOptions, PrivateServer, choose_server
from modelkiln.report import Diagnostic, Report
from modelkiln.requests import BuildOptions, SourceOptions, Spec
from modelkiln.result import CompileResult, Conversion
from modelkiln.settings import Settings, StrPath, user_path
from modelkiln.text import as_text
from modelkiln.transport.builds import BuildFetcher
from modelkiln.transport.call_context import CallContext, ProgressCallback, Request, Response, UnaryMethod
from modelkiln.transport.connection import Connection
from modelkiln.v1 import compiler_pb2, report_pb2

if TYPE_CHECKING:
    from pathlib import Path

    import torch

    from modelkiln.checkpoints.file import CheckpointFile

Module = TypeVar("Module", bound="torch.nn.Module")


class Client:
    """A connection to a modelkiln server, which threads and forked processes can share.

    `server` is "HOST:PORT", or any gRPC target. Arguments that are left out come from MODELKILN_SERVER,
    MODELKILN_TOKEN and so on. If no server is named, a private one is started, which never outlives this process;
    `cache_dir`, `allow_factories` ("package.module:Class") and `allow_models` (hub ids, folders) are for that one.

    Any certificate turns TLS on, and `tls=True` does so with the default roots. `timeout` is in seconds, and covers
    the whole of a method, retries included. `local_cache` is a folder in which the processes of one host share files,
    up to `max_local_cache_bytes`. `threads` generate seeded weights; by default, the cores that fall to this rank.
    """

    def __init__(
        self,
        server: str | PrivateServer | None = None,
        *,
        token: str | None = None,
        tls: bool | None = None,
        ca_cert: StrPath | None = None,
        client_cert: StrPath | None = None,
        client_key: StrPath | None = None,
        timeout: float | None = None,
        retries: int | None = None,
        local_cache: StrPath | None = None,
        max_local_cache_bytes: int | str | None = None,
        threads: int | None = None,
        cache_dir: StrPath | None = None,
        allow_factories: Iterable[str] = (),
        allow_models: Iterable[str] = (),
    ) -> None:
        started = server if isinstance(server, PrivateServer) else None
        settings = Settings.resolve(
            server=None if started else server,
            token=token,
            tls=tls,
            ca_cert=ca_cert,
            client_cert=client_cert,
            client_key=client_key,
            timeout=timeout,
            retries=retries,
            local_cache=local_cache,
            max_local_cache_bytes=max_local_cache_bytes,
            threads=threads,
        )
        self._memo = BuildMemo()
        self._private = PrivateOptions(cache_dir, tuple(allow_factories), tuple(allow_models))
        self._connection = Connection(settings, started or choose_server(settings, self._private))

    def validate(
        self,
        spec: Spec,
        *,
        sizes: Mapping[str, int] | None = None,
        dtype: object = None,
        mesh: Mesh | None = None,
        nodes: bool = False,
        timeout: float | None = None,
        **options: Unpack[SourceOptions],
    ) -> Report:
        """Checks a model. An invalid spec is not an error: the report says what is wrong with it.

        With `sizes`, such as {"B": 8}, the constraints are checked and shapes come back in integers.
        With a `mesh`, such as {"tp": 2}, the model's tensor-parallel plan is checked for that degree.
        `nodes=True` fetches `report.nodes` in this call, and not when they are first accessed.
        """
        request = requests.validate_request(requests.model_source(spec, **options), sizes, dtype, nodes, mesh)

        def ask(include_nodes: bool) -> report_pb2.Report:
            request.include_nodes = include_nodes
            reply = self._call(lambda stub: stub.Validate, request, timeout)
            if request.mesh.get("tp", 1) > 1 and not reply.mesh:
                raise ServerError("the server is too old to check tensor parallelism\n  hint: upgrade it")
            return reply.report

        return Report.from_proto(ask(nodes), None if nodes else lambda: ask(True))

    def estimate(
        self,
        spec: Spec,
        *,
        sizes: Mapping[str, int] | None = None,
        mesh: Mesh | None = None,
        optimizer: str | None = None,
        recompute: str | Iterable[str] | None = None,
        memory: int | str | None = None,
        dtype: object = None,
        mixed_precision: object = None,
        loss: str | None = None,
        optional_inputs: str | Iterable[str] | None = None,
        microbatches: int | None = None,
        nodes: bool = False,
        timeout: float | None = None,
        **options: Unpack[SourceOptions],
    ) -> Estimate:
        """The memory that one rank needs to train a model, or to run it. No weights are read or made.

        `sizes` gives every symbol of the inputs, with the batch of one rank and one microbatch. `mesh` is such as
        {"dp": 8, "tp": 2, "pp": 2}. `recompute` has patterns of the nodes under activation checkpointing. With
        `memory`, in bytes or as "80GiB", it says whether the model fits. `nodes=True` lists every node in `blocks`.
        """
        source = requests.model_source(spec, **options)
        request = compiler_pb2.EstimateRequest(
            source=source,
            sizes=requests.size_values(sizes),
            dtype=requests.dtype_name(dtype),
            mesh=read_mesh(mesh),
            optimizer=requests.name_of("optimizer", optimizer),
            recompute=requests.names_of("recompute", recompute),
            memory_bytes=requests.byte_count("memory", memory),
            mixed_precision=requests.dtype_name(mixed_precision),
            loss=requests.name_of("loss", loss),
            optional_inputs=requests.names_of("optional_inputs", optional_inputs),
            microbatches=0 if microbatches is None else requests.whole_number("microbatches", microbatches, 1, 2**32),
            include_nodes=nodes,
        )

        def with_nodes() -> report_pb2.Report:
            again = compiler_pb2.ValidateRequest(
                source=source, sizes=request.sizes, dtype=request.dtype, include_nodes=True
            )
            return self._call(lambda stub: stub.Validate, again, timeout).report

        reply = self._call(lambda stub: stub.Estimate, request, timeout)
        report = Report.from_proto(reply.report, None if nodes else with_nodes)
        if not report.valid:
            raise InvalidSpecError("the memory cannot be estimated", report.diagnostics)
        return Estimate.from_proto(reply.estimate, report, nodes)

    def compile(
        self,
        spec: Spec | Manifest,
        formats: Iterable[str] | None = None,
        *,
        output: StrPath | None = None,
        timeout: float | None = None,
        progress: ProgressCallback | None = None,
        **options: Unpack[BuildOptions],
    ) -> CompileResult:
        """Builds a model, or finds it in the server's cache. The default format is "safetensors".

        With `output`, the files are written to that folder while they are being made. Without it only the manifest
        is fetched, and `result.save()` gets the files. A manifest or its digest, as `spec`, means exactly that build.
        A Hugging Face folder is a spec and its weights. If only some formats can be built, `result.failures` says why.
        """
        with self._builds(timeout, progress) as builds:
            call = compile_call(spec, formats, options, partial(_build_files, builds))
            build = builds.use(call, lambda build: build) if output is None else builds.save(call, user_path(output))
        self._memo.last_manifest = build.manifest
        return CompileResult(build, call, self._builds)

    def load(
        self,
        spec: Spec | Manifest,
        *,
        device: torch.device | str | int = "cpu",
        timeout: float | None = None,
        progress: ProgressCallback | None = None,
        **options: Unpack[BuildOptions],
    ) -> torch.nn.Module:
        """A plain, trainable module. On the device "meta" it has no weights, and none are made or fetched.

        A Hugging Face folder is a spec and its weights, which are read where they are. Warnings are logged.
        This runs the model.py that the server wrote, so it trusts the server, as loading TorchScript does.
        """
        from modelkiln.loading.load import load

        with self._builds(timeout, progress) as builds:
            return load(builds, self._memo.manifest(builds, spec) if is_digest(spec) else spec, device, options)

    def fill(
        self,
        model: Module,
        manifest: Manifest | str,
        *,
        device: torch.device | str | int | None = None,
        timeout: float | None = None,
        progress: ProgressCallback | None = None,
    ) -> Module:
        """Gives a module a build's weights, in place, making or fetching only what this rank holds of each.

        The module may be sharded by FSDP2 or tensor parallelism, be a stage of a pipeline, or be wrapped by peft. One
        that cannot be given exactly its values raises `LoadError`, unchanged. Tensors on meta get memory on `device`,
        which defaults to that of their mesh, or to the CPU.
        """
        from modelkiln.loading.load import unstored_values
        from modelkiln.loading.weights import fill

        with self._builds(timeout, progress) as builds:
            sources = self._memo.sources(builds, manifest)
            fill(model, sources, builds.blobs, device, lambda: unstored_values(builds, sources.manifest))
        return model

    def read_tensors(
        self,
        manifest: Manifest | str,
        keys: Iterable[str] | Mapping[str, slice | tuple[slice, ...] | None],
        *,
        timeout: float | None = None,
        progress: ProgressCallback | None = None,
    ) -> dict[str, torch.Tensor]:
        """Some of a build's tensors by their state-dict keys, or boxes of them.

        A slice selects rows, and a tuple has a slice for each leading axis: {"head.weight": (slice(None), slice(8))}.
        """
        from modelkiln.loading.weights import read_tensors

        wanted = keys if isinstance(keys, Mapping) else dict.fromkeys([keys] if isinstance(keys, str) else keys)
        with self._builds(timeout, progress) as builds:
            return read_tensors(self._memo.sources(builds, manifest), wanted, builds.blobs)

    def convert(
        self,
        spec: Spec,
        to: str = "yaml",
        *,
        expanded: bool = False,
        timeout: float | None = None,
        **options: Unpack[SourceOptions],
    ) -> Conversion:
        """The spec as "yaml", "json" or "mlnode". `expanded` writes one flat graph, with no blocks or repeats."""
        source = requests.model_source(spec, **options)
        request = compiler_pb2.ConvertRequest(source=source, notation=to, expanded=expanded)
        reply = self._convert(request, timeout)
        return Conversion(reply.document.content.decode(), list(map(Diagnostic.from_proto, reply.diagnostics)))

    def _convert(self, request: compiler_pb2.ConvertRequest, timeout: float | None) -> compiler_pb2.ConvertResponse:
        reply: compiler_pb2.ConvertResponse = self._call(lambda stub: stub.Convert, request, timeout)
        if not reply.HasField("document"):
            diagnostics = list(map(Diagnostic.from_proto, reply.diagnostics))
            raise InvalidSpecError(f"the spec cannot be written as {request.notation}", diagnostics)
        return reply

    def list_components(self, role: str | None = None, *, timeout: float | None = None) -> Registry:
        """What a node's type may name, and the presets; or only what can fill a slot of one role."""
        request = compiler_pb2.ListComponentsRequest(role=as_text(role or ""))
        return Registry.from_proto(self._call(lambda stub: stub.ListComponents, request, timeout))

    def get_component(self, name: str, *, timeout: float | None = None) -> ComponentInfo:
        """By "name", "role/name" or "name@version", with the JSON Schema of its params."""
        request = compiler_pb2.GetComponentRequest(name=as_text(name))
        return ComponentInfo.from_proto(self._call(lambda stub: stub.GetComponent, request, timeout).component)

    def server_info(self, *, timeout: float | None = None) -> ServerInfo:
        request = compiler_pb2.GetServerInfoRequest()
        return ServerInfo.from_proto(self._call(lambda stub: stub.GetServerInfo, request, timeout))

    def close(self) -> None:
        """Closes the channel, and stops a private server. Results stay usable, by connecting again."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Client of {self._connection}>"

    def __reduce__(self) -> tuple[Callable[[], Client], tuple[Any, ...]]:
        """A spawned process gets a client with the same settings."""
        return partial(type(self), **asdict(self._connection.settings), **asdict(self._private)), ()

    def _call(self, method: UnaryMethod[Request, Response], request: Request, timeout: float | None) -> Response:
        with self._connection.in_use():
            return CallContext(self._connection, timeout, None).call(method, request)

    @contextmanager
    def _builds(self, timeout: float | None, progress: ProgressCallback | None) -> Iterator[BuildFetcher]:
        with self._connection.in_use():
            yield BuildFetcher(CallContext(self._connection, timeout, progress))


def _build_files(builds: BuildFetcher, build: Manifest | str | Path) -> list[CheckpointFile]:
    from modelkiln.transport.earlier_builds import build_files  # Only now, since it imports NumPy.

    return build_files(builds, build)
