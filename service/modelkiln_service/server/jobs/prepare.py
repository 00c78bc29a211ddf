"""The first job of a Compile: validates the request, and computes its report, draft manifest and cache keys."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from modelkiln.v1 import compiler_pb2 as pb
from modelkiln.v1 import manifest_pb2
from modelkiln_service.backends import FORMATS, versions
from modelkiln_service.catalog.initialisers import Computed
from modelkiln_service.diagnostics import Diagnostic, DiagnosticError
from modelkiln_service.plan.digest import plan_digest
from modelkiln_service.plan.model import Plan
from modelkiln_service.server.errors import invalid, one_of, summarise
from modelkiln_service.server.jobs.build_task import BuildTask, analysis_options, build_job, cache_key
from modelkiln_service.server.jobs.checkpoints import check_checkpoint, checkpoint_info, require_uploaded
from modelkiln_service.server.jobs.context import JobContext
from modelkiln_service.server.jobs.manifests import MANIFEST_VERSION, ManifestDraft, draft_manifest
from modelkiln_service.server.jobs.reports import write_report, write_tensors
from modelkiln_service.spec.model import ModelSpec
from modelkiln_service.spec.writing import write_spec
from modelkiln_service.weights.layout import layout

_DEFAULT_FORMAT = "safetensors"


@dataclass(frozen=True, slots=True)
class PreparedCompile:
    report_event: bytes
    rejection: str = ""
    """Why the spec is invalid, in short. There is then no draft."""
    draft: ManifestDraft | None = None
    keys: dict[str, str] = field(default_factory=dict)
    failures: tuple[Diagnostic, ...] = ()
    """Why a format has no key."""
    plan_digest: str = ""
    weight_bytes: int = 0
    """Zero if they pass max_artifact_bytes: the format refuses those, and names the others that could hold them."""

    def __len__(self) -> int:
        """Its approximate size in bytes, for the response cache."""
        return len(self.report_event) + (len(self.draft.message) + len(self.draft.json) if self.draft else 0)

    def tasks(self, request: bytes) -> list[BuildTask]:
        assert self.draft
        return [
            BuildTask(
                request,
                name,
                key,
                self.plan_digest,
                uploads=self.draft.uploads if FORMATS[name].holds_weights else {},
                size_bytes=self.weight_bytes if FORMATS[name].stores_weights else 0,
            )
            for name, key in self.keys.items()
        ]


def prepare(data: bytes, context: JobContext) -> PreparedCompile:
    request = pb.CompileRequest.FromString(data)
    formats = [one_of("format", name, list(FORMATS)) for name in dict.fromkeys(request.formats or [_DEFAULT_FORMAT])]
    if len(sharded := [name for name in formats if FORMATS[name].is_sharded]) > 1:
        raise invalid(f"{' and '.join(sharded)} write files of the same names: ask for one of them")
    if request.mode:
        one_of("mode", request.mode, ("train", "eval"))
    if request.HasField("checkpoint"):
        check_checkpoint(request.checkpoint, context.settings.limits)
    analysed = context.analyse_for_build(request.source, analysis_options(request))
    job = None
    if analysed.valid and analysed.plan:
        try:
            job = build_job(request, analysed.plan, context.settings, {})
        except DiagnosticError as error:  # The request's key rules are reported as the spec's own would be.
            analysed = replace(analysed, diagnostics=(*analysed.diagnostics, *error.diagnostics))
    report_event = pb.CompileResponse(report=write_report(analysed)).SerializeToString()
    if not (job and analysed.spec):
        return PreparedCompile(report_event, summarise(analysed.diagnostics))

    keys: dict[str, str] = {}
    failures: list[Diagnostic] = []
    for name in formats:
        try:
            if FORMATS[name].stores_weights:
                require_uploaded(request.checkpoint, name)
            keys[name] = cache_key(name, job)
        except DiagnosticError as error:
            failures.extend(error.diagnostics)
    manifest = _manifest(request, formats, analysed.spec, job.plan)
    if job.checkpoint:
        manifest.checkpoint.CopyFrom(checkpoint_info(request.checkpoint, job.limits))
    weight_bytes = job.plan.weight_bytes if job.plan.weight_bytes <= job.limits.max_artifact_bytes else 0
    return PreparedCompile(
        report_event,
        "",
        draft_manifest(manifest),
        keys,
        tuple(failures),
        manifest.plan_digest,
        weight_bytes,
    )


def _manifest(request: pb.CompileRequest, formats: list[str], spec: ModelSpec, plan: Plan) -> manifest_pb2.Manifest:
    manifest = manifest_pb2.Manifest(
        manifest_version=MANIFEST_VERSION,
        plan_digest=plan_digest(plan),
        spec_json=write_spec(spec, "json").content.decode(),
        seed=request.seed,
        dtype=plan.dtype.value,
        mode=request.mode,
        check_inputs=request.check_inputs,
        versions=versions(formats),
        inputs=write_tensors(plan.inputs),
        outputs=write_tensors(plan.outputs),
        constraints=plan.constraints.describe(),
        parameter_count=plan.parameter_count,
        frozen_parameter_count=plan.frozen_parameter_count,
        renamed=[manifest_pb2.Rename(original=path, renamed=key) for path, key in plan.renamed.items()],
        plugins=[manifest_pb2.PluginInfo(**plugin._asdict()) for plugin in plan.plugins],
        portable=plan.portable,
        computed_tensors=[each.name for each in plan.all_tensors if isinstance(each.weight.initialiser, Computed)],
    )
    for tensor, offset_bytes in layout(plan).slots:
        manifest.tensors.add(
            name=tensor.name,
            dtype=tensor.dtype.value,
            shape=tensor.weight.shape,
            offset_bytes=offset_bytes,
            size_bytes=tensor.size_bytes,
            aliases=tensor.aliases,
            trainable=tensor.weight.trainable,
            frozen=tensor.weight.frozen,
        )
    return manifest
