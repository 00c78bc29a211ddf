"""Query jobs: the Validate, Convert, ListComponents and GetComponent RPCs.

A query maps a request's bytes to its reply's and keeps no state, so it can run in any process and be cached.
"""

from __future__ import annotations

import json
from collections.abc import Mapping

from grpc import StatusCode

from modelkiln import mesh as meshes
from modelkiln.collector import collector_paused
from modelkiln.errors import InvalidRequestError
from modelkiln.syntax import ALL_COPIES
from modelkiln.v1 import compiler_pb2 as pb
from modelkiln_service.analysis import Options
from modelkiln_service.analysis.graph.resolved_wiring import BlockWiring, resolved_wiring
from modelkiln_service.analysis.graph.wiring import Link
from modelkiln_service.diagnostics import Code, Diagnostic, DiagnosticError, Origin, Problem, suggest
from modelkiln_service.registry import ROLES, ComponentRecord
from modelkiln_service.server.errors import StatusError, one_of
from modelkiln_service.server.jobs.context import JobContext
from modelkiln_service.server.jobs.reports import write_diagnostics, write_report
from modelkiln_service.shapes import WEIGHT_DTYPES, DType


def read_dtype(name: str) -> DType:
    return DType(one_of("dtype", name or DType.FLOAT32, WEIGHT_DTYPES))


def read_mesh(mesh: Mapping[str, int]) -> dict[str, int]:
    """The number of ranks along each axis. One that is left out is 1."""
    try:
        return dict.fromkeys(meshes.AXES, 1) | meshes.read_mesh(dict(sorted(mesh.items())))
    except InvalidRequestError as error:
        raise StatusError(StatusCode.INVALID_ARGUMENT, str(error)) from None


@collector_paused()
def validate(data: bytes, context: JobContext) -> bytes:
    request = pb.ValidateRequest.FromString(data)
    sizes, degree = dict(sorted(request.sizes.items())), read_mesh(request.mesh)["tp"]
    options = Options(dtype=read_dtype(request.dtype), sizes=sizes, tensor_parallel=degree)
    analysed = context.analyse_source(request.source, options, expands=request.include_nodes)
    report = write_report(analysed, include_nodes=request.include_nodes)
    return pb.ValidateResponse(report=report, mesh=request.mesh).SerializeToString()


def convert(data: bytes, context: JobContext) -> bytes:
    from modelkiln_service.analysis.tensor_parallel import parallel_plan
    from modelkiln_service.plan.flatten import flatten
    from modelkiln_service.spec.writing import NOTATIONS, write_spec

    request = pb.ConvertRequest.FromString(data)
    notation = one_of("notation", request.notation, list(NOTATIONS))
    # MLnode has no params to work out and no repeats, so it is always written from the flat graph.
    is_mlnode = notation == "mlnode"
    flattens = request.expanded or is_mlnode
    analysed = context.analyse_source(request.source, Options(), expands=flattens)
    reply = pb.ConvertResponse(diagnostics=write_diagnostics(analysed.diagnostics))
    if analysed.valid and analysed.spec and analysed.plan:
        try:
            spec, plan = analysed.spec, analysed.plan
            if flattens:
                parallel = parallel_plan(plan)
                splits = None if is_mlnode else parallel.splits
                spec = flatten(plan, with_shapes=is_mlnode and not plan.weights_only, splits=splits)
                if (parallel.splits or parallel.errors) and not spec.tensor_parallel:
                    reply.diagnostics.extend(write_diagnostics([_lost_plan(analysed.spec.origin, is_mlnode)]))
            # The result is for editing, after which a config would describe another model.
            spec = spec.model_copy(update={"huggingface_config": None})
            document = write_spec(spec, notation, regroup=is_mlnode and not request.expanded)
            reply.document.name, reply.document.content = document.name, document.content
        except DiagnosticError as error:
            reply.diagnostics.extend(write_diagnostics(error.diagnostics))
        if request.include_wiring:
            wiring = resolved_wiring(analysed.spec, context.registry, context.settings.limits)
            reply.wiring.extend(map(_wiring, wiring))
    return reply.SerializeToString()


def _lost_plan(origin: Origin, is_mlnode: bool) -> Diagnostic:
    reason = "MLnode has none" if is_mlnode else "it splits a block as one, or does not hold for this model"
    return Diagnostic.at(origin, Code.LEFT_OUT, f"the tensor-parallel plan is left out: {reason}")


def _wiring(wiring: BlockWiring) -> pb.BlockWiring:
    nodes = [pb.NodeWiring(id=name, inputs=map(_link, links)) for name, links in wiring.nodes.items()]
    return pb.BlockWiring(block=wiring.block, nodes=nodes, outputs=map(_link, wiring.outputs))


def _link(link: Link) -> pb.Link:
    selector = link.rest if not link.rest or link.rest.startswith(ALL_COPIES) else f".{link.rest}"
    return pb.Link(port=link.port or "", source=link.name, selector=selector)


def list_components(data: bytes, context: JobContext) -> bytes:
    role = pb.ListComponentsRequest.FromString(data).role
    if role:
        one_of("role", role, list(ROLES))
    return pb.ListComponentsResponse(
        components=[_component(entry) for entry in context.registry.records() if role in ("", entry.role)],
        libraries=[pb.LibraryInfo(**status._asdict()) for status in context.registry.libraries()],
    ).SerializeToString()


def get_component(data: bytes, context: JobContext) -> bytes:
    name = pb.GetComponentRequest.FromString(data).name
    try:
        entry = context.registry.find(name)
    except Problem as problem:
        code = StatusCode.NOT_FOUND if problem.code is Code.UNKNOWN_TYPE else StatusCode.INVALID_ARGUMENT
        raise StatusError(code, f"the request {problem}; {problem.hint}".removesuffix("; ")) from None
    if entry is None:
        hint = suggest(name, [entry.name for entry in context.registry.records()])
        raise StatusError(StatusCode.NOT_FOUND, f"there is no component named {name!r:.200}; {hint}".removesuffix("; "))
    component = _component(entry)
    component.params_schema_json = json.dumps(entry.schema())
    return pb.GetComponentResponse(component=component).SerializeToString()


def _component(entry: ComponentRecord) -> pb.ComponentInfo:
    return pb.ComponentInfo(
        name=entry.name,
        version=entry.version,
        role=entry.role or "",
        kind=entry.kind,
        origin=entry.origin,
        doc=entry.doc,
        inputs=[pb.PortInfo(name=port.name, optional=port.optional, variadic=port.variadic) for port in entry.ports],
        outputs=entry.outputs,
    )
