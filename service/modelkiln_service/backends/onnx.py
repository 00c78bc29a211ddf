"""model.onnx: the captured program, translated by torch, with the spec's names for its inputs, outputs and axes."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, NameFixPass
from torch.export import ExportedProgram

from modelkiln_service.analysis.plan import Plan
from modelkiln_service.backends.axes import check_not_frozen, widen
from modelkiln_service.backends.examples import required_inputs
from modelkiln_service.backends.export import captured
from modelkiln_service.backends.failures import blame, first_cause
from modelkiln_service.backends.job import BuildJob, Output, Unsupported
from modelkiln_service.backends.onnx_translations import TRANSLATIONS
from modelkiln_service.backends.onnx_trial import try_out
from modelkiln_service.backends.substitutes import FOR_ONNX
from modelkiln_service.diagnostics import Code, Diagnostic
from modelkiln_service.shapes import DType

OPSET = 20
_LARGEST_SINGLE_FILE_BYTES = 2**31 - (64 << 20)
"""Protobuf stops at 2 GiB, and the graph needs some of that."""


def build(job: BuildJob, output: Output) -> Sequence[Diagnostic]:
    plan, path = job.plan, output.scratch / "model.onnx"
    with captured(job, FOR_ONNX) as (program, module, warnings):
        translated = _translate(program, module, plan)
        assert translated.exported_program is not None
        check_not_frozen(translated.exported_program, plan)
        caveats = [*widen(translated.exported_program, module, plan, path.name), *required_inputs(plan, path.name)]
    model = translated.model
    _keep_constants(model.graph)
    caveats += _name_interface(model, plan)
    ClearMetadataAndDocStringPass()(model)  # Stack traces hold this machine's paths.
    weight_bytes = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
    is_large = weight_bytes > _LARGEST_SINGLE_FILE_BYTES
    ir.save(model, path, external_data=f"{path.name}.data" if is_large else None)
    if plan.dtype is not DType.BFLOAT16:  # NumPy could not feed it that.
        caveats += try_out(path, model.graph, module, job)
    for file in sorted(output.scratch.glob(f"{path.name}*")):
        output.adopt(file)
    return [*warnings, *caveats]


def _translate(program: ExportedProgram, module: torch.nn.Module, plan: Plan) -> torch.onnx.ONNXProgram:
    try:
        translated = torch.onnx.export(
            program, (), opset_version=OPSET, custom_translation_table=TRANSLATIONS, verbose=False
        )
    except Exception as error:
        raise Unsupported(f"cannot be translated: {first_cause(error)}", blame(error, module, plan)) from error
    assert translated is not None
    return translated


def _keep_constants(graph: ir.Graph) -> None:
    """onnxscript gives the bounds of two clamps of one tensor the same names, so the second pair evicts the first."""
    for number, value in enumerate(value for node in graph for value in node.inputs):
        if value and value.const_value is not None and value.producer() is None and not value.is_initializer():
            value.name = f"{value.name}:{number}"
            graph.register_initializer(value)


def _name_interface(model: ir.Model, plan: Plan) -> list[Diagnostic]:
    """Inputs and outputs share one set of names in ONNX, so an output may have to give way."""
    graph = model.graph
    for position, value in enumerate(graph.outputs):
        if value.producer() is None or value in graph.outputs[:position]:
            copy = ir.node("Identity", [value])
            copy.outputs[0].type = value.type
            graph.append(copy)
            graph.outputs[position] = copy.outputs[0]
    wanted = [*plan.inputs.items(), *plan.outputs.items()]
    # An initialiser cannot be renamed onto another, nor anything else onto it, so these step aside first.
    for name in plan.inputs.keys() | plan.outputs.keys():
        if name in graph.initializers:
            graph.initializers[name].name = f"{name}:weight"
    for value, (name, tensor) in zip([*graph.inputs, *graph.outputs], wanted, strict=True):
        value.name = name
        value.shape = ir.Shape([size if isinstance(size, int) else str(size) for size in tensor.shape])
    NameFixPass()(model)
    return [
        Diagnostic(Code.FORMAT_CAVEAT, f"the output {name} is {value.name} in model.onnx, since an input has its name")
        for name, value in zip(plan.outputs, graph.outputs, strict=True)
        if value.name != name
    ]
