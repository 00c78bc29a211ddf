"""Converts Plans and diagnostics to the messages of report.proto."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from modelkiln.v1 import report_pb2 as pb
from modelkiln.v1 import spec_pb2
from modelkiln_service.diagnostics import Diagnostic
from modelkiln_service.plan.active_parameters import active_parameter_count
from modelkiln_service.plan.outline import Row, model_results, outline
from modelkiln_service.server.jobs.context import AnalysedSpec
from modelkiln_service.shapes import TensorType
from modelkiln_service.shapes.costs import Cost
from modelkiln_service.spec.protobuf import write_value

_MOST_UINT64 = (1 << 64) - 1


def write_report(analysed: AnalysedSpec, *, include_nodes: bool = False) -> pb.Report:
    report = pb.Report(valid=analysed.valid, diagnostics=write_diagnostics(analysed.diagnostics))
    if plan := analysed.plan:
        report.name = plan.name
        report.inputs.extend(write_tensors(plan.inputs))
        report.outputs.extend(write_tensors(plan.outputs))
        report.constraints.extend(plan.constraints.describe())
        report.parameter_count = _count(plan.parameter_count)
        # An invalid spec may be too large to list its tensors.
        report.frozen_parameter_count = plan.frozen_parameter_count if analysed.valid else 0
        report.active_parameter_count = active_parameter_count(plan) if analysed.valid else 0
        report.weight_bytes = _count(plan.weight_bytes)
        report.macs.CopyFrom(_size(plan.macs))
        if include_nodes:
            report.nodes.extend(map(_node, outline(plan)))
            report.results.extend(pb.Edge(**edge._asdict()) for edge in model_results(plan))
    return report


def write_diagnostics(diagnostics: Iterable[Diagnostic]) -> list[pb.Diagnostic]:
    return [
        pb.Diagnostic(
            severity=pb.Severity.Value(f"SEVERITY_{each.severity.name}"),
            code=each.code.value,
            message=each.message,
            node=each.node,
            file=each.file,
            line=each.line,
            field_path=each.field_path,
            hint=each.hint,
            producer=each.producer,
            expected=each.expected,
            actual=each.actual,
            notes=each.notes,
        )
        for each in diagnostics
    ]


def write_tensors(tensors: Mapping[str, TensorType]) -> list[pb.TensorInfo]:
    return [
        pb.TensorInfo(name=name, shape=map(_size, each.shape), dtype=each.dtype.value, optional=each.optional)
        for name, each in tensors.items()
    ]


def _size(size: Cost) -> pb.Size:
    return pb.Size(value=size) if isinstance(size, int) and abs(size) < 1 << 63 else pb.Size(expression=str(size))


def _count(count: int) -> int:
    """A spec that is refused for its size can pass what the field holds."""
    return min(count, _MOST_UINT64)


def _node(row: Row) -> pb.NodeInfo:
    return pb.NodeInfo(
        path=row.path,
        parent=row.parent,
        kind=row.kind,
        type=row.type,
        params=[spec_pb2.NamedValue(name=name, value=write_value(value)) for name, value in row.params.items()],
        inputs=[pb.Edge(**edge._asdict()) for edge in row.inputs],
        outputs=write_tensors(row.outputs),
        results=[pb.Edge(**edge._asdict()) for edge in row.results],
        parameter_count=_count(row.parameter_count),
        weight_bytes=_count(row.weight_bytes),
        macs=_size(row.macs),
        contracts=row.contracts,
        same_as_previous=row.same_as_previous,
        line=row.line,
        doc=row.doc,
    )
