"""The Estimate RPC's query. Any process checks the request, and a build worker runs the model on fake tensors."""

from __future__ import annotations

from dataclasses import replace

from modelkiln.collector import collector_paused
from modelkiln.v1 import compiler_pb2 as pb
from modelkiln_service.analysis import Options
from modelkiln_service.analysis.context import AnalysisContext
from modelkiln_service.catalog.component import NeedsTorch
from modelkiln_service.diagnostics import DiagnosticError
from modelkiln_service.memory.job import LOSSES, OPTIMIZERS, TrainingJob, check_job, find_recomputed
from modelkiln_service.server.errors import one_of
from modelkiln_service.server.jobs.context import JobContext
from modelkiln_service.server.jobs.queries import read_dtype, read_mesh
from modelkiln_service.server.jobs.reports import write_report
from modelkiln_service.shapes import DType

_HALVES = (DType.BFLOAT16, DType.FLOAT16)


@collector_paused()
def estimate(data: bytes, context: JobContext) -> bytes:
    request = pb.EstimateRequest.FromString(data)
    job = _read_job(request)
    options = Options(read_dtype(request.dtype), dict(sorted(request.sizes.items())), tensor_parallel=job.tp)
    analysed = context.analyse_source(request.source, options)
    reply = pb.EstimateResponse()
    if analysed.valid and (plan := analysed.plan):
        matching = AnalysisContext(context.registry, context.settings.limits, plan.dtype)
        recomputed, unmatched = find_recomputed(plan, list(request.recompute), matching)
        errors = [*check_job(plan, job), *unmatched]
        if not errors:
            if not context.may_import:
                raise NeedsTorch
            from modelkiln_service.memory.estimate import estimate as estimate_memory

            try:
                job = replace(job, recomputed=recomputed)
                reply.estimate.CopyFrom(estimate_memory(plan, job, every_node=request.include_nodes))
            except DiagnosticError as error:
                errors += error.diagnostics
        analysed = replace(analysed, diagnostics=(*analysed.diagnostics, *errors))
    reply.report.CopyFrom(write_report(analysed, include_nodes=request.include_nodes))
    return reply.SerializeToString()


def has_estimate(reply: bytes) -> bool:
    return pb.EstimateResponse.FromString(reply).HasField("estimate")


def _read_job(request: pb.EstimateRequest) -> TrainingJob:
    mesh, half = read_mesh(request.mesh), request.mixed_precision
    return TrainingJob(
        dp=mesh["dp"],
        tp=mesh["tp"],
        pp=mesh["pp"],
        microbatches=request.microbatches or mesh["pp"],
        optimizer=OPTIMIZERS[one_of("optimizer", request.optimizer or "adamw", list(OPTIMIZERS))],
        loss=one_of("loss", request.loss or "none", LOSSES),
        mixed_precision=DType(one_of("mixed precision", half, _HALVES)) if half else None,
        optional_inputs=frozenset(request.optional_inputs),
        memory_bytes=request.memory_bytes,
    )
