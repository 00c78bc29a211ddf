"""The writer of model.onnx: the captured program, translated, with the spec's names for inputs, outputs and axes."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, NameFixPass
from torch import nn
from torch.export import ExportedProgram

from modelkiln_service.backends.export.assumptions import find_assumptions
from modelkiln_service.backends.export.axes import check_not_frozen
from modelkiln_service.backends.export.capture import captured
from modelkiln_service.backends.export.empty_inputs import input_caveats
from modelkiln_service.backends.export.verifier import ExportVerifier
from modelkiln_service.backends.failures import blame, root_cause
from modelkiln_service.backends.job import BuildJob, BuildOutput, Unsupported
from modelkiln_service.backends.onnx.decompositions import ONNX_DECOMPOSITIONS
from modelkiln_service.backends.onnx.guards import insert_guards
from modelkiln_service.backends.onnx.optimiser import is_random, optimise
from modelkiln_service.backends.onnx.runtime import NoKernel, describe, open_file
from modelkiln_service.backends.onnx.translations import TRANSLATIONS
from modelkiln_service.diagnostics import Code, Diagnostic
from modelkiln_service.plan.model import Plan
from modelkiln_service.shapes import DType

OPSET = 20
_ONNX_DTYPES = {DType.FLOAT32: "FLOAT", DType.FLOAT64: "DOUBLE"}
_LARGEST_SINGLE_FILE_BYTES = 2**31 - (64 << 20)
"""Protobuf stops at 2 GiB, and the graph needs some of that."""


def build(job: BuildJob, output: BuildOutput) -> Sequence[Diagnostic]:
    plan, path = job.plan, output.scratch / "model.onnx"
    with captured(job, ONNX_DECOMPOSITIONS) as (program, module, warnings, empty_inputs):
        translated = _translate(program, module, plan)
        model, decomposed = translated.model, translated.exported_program
        assert decomposed is not None
        check_not_frozen(decomposed, plan)
        assumptions = [*find_assumptions(decomposed, plan), *(each.assumption for each in empty_inputs)]
        optimise(model)
        renamed = _name_interface(model, plan)
        ClearMetadataAndDocStringPass()(model)  # Stack traces hold this machine's paths.
        _save(model, path)
        verifier = _verifier(path, model, decomposed, module, job)
        needed = verifier.verify(assumptions)
    caveats = [*input_caveats(empty_inputs, needed, plan, path.name), *renamed, *verifier.warnings]
    del verifier  # Its session maps the weights' file.
    if needed or plan.requirements:
        insert_guards(model.graph, plan, needed)
        NameFixPass()(model)
        _save(model, path)
    for file in sorted(output.scratch.glob(f"{path.name}*")):
        output.adopt(file)
    return [*warnings, *caveats]


def _is_large(model: ir.Model) -> bool:
    weights = (value.const_value for value in model.graph.initializers.values())
    return sum(weight.nbytes for weight in weights if weight) > _LARGEST_SINGLE_FILE_BYTES


def _save(model: ir.Model, path: Path) -> None:
    ir.save(model, path, external_data=f"{path.name}.data" if _is_large(model) else None)


def _verifier(path: Path, model: ir.Model, source: ExportedProgram, module: nn.Module, job: BuildJob) -> ExportVerifier:
    """Where ONNX Runtime's results cannot be had or compared, the program that was translated stands in for it."""
    nodes, caveats = list(model.graph.all_nodes()), []
    sorts, draws = any(node.op_type == "TopK" for node in nodes), any(map(is_random, nodes))
    dtypes = {job.plan.dtype, *(tensor.dtype for tensor in (*job.plan.inputs.values(), *job.plan.outputs.values()))}
    if DType.BFLOAT16 not in dtypes:  # NumPy could not feed it that.
        try:
            run = open_file(path, nodes, job, is_large=_is_large(model))
        except NoKernel as error:
            caveats.append(Diagnostic(Code.FORMAT_CAVEAT, f"ONNX Runtime cannot run {path.name} on a CPU: {error}"))
        else:
            if not draws:
                return ExportVerifier(run, module, job.plan, path.name, sorts, "ONNX Runtime", describe)
    stand_in = source.module(check_guards=False)
    return ExportVerifier(stand_in, module, job.plan, path.name, is_lenient=True, warnings=caveats)


def _translate(program: ExportedProgram, module: nn.Module, plan: Plan) -> torch.onnx.ONNXProgram:
    try:
        translated = torch.onnx.export(
            program, (), opset_version=OPSET, custom_translation_table=TRANSLATIONS, optimize=False, verbose=False
        )
    except Exception as error:
        raise Unsupported(f"cannot be translated: {root_cause(error)}", blame(error, module, plan)) from error
    assert translated is not None
    return translated


def _name_interface(model: ir.Model, plan: Plan) -> list[Diagnostic]:
    """Inputs and outputs share one set of names in ONNX, so an output may have to give way."""
    graph = model.graph
    for position, (value, tensor) in enumerate(zip(graph.outputs, plan.outputs.values(), strict=True)):
        dtype = ir.DataType[_ONNX_DTYPES.get(tensor.dtype, tensor.dtype.upper())]
        # Torch's translation leaves an output in float32 where it computes a half in that.
        if value.dtype != dtype or value.producer() is None or value in graph.outputs[:position]:
            graph.append(copy := ir.node("Cast", [value], {"to": dtype}))
            copy.outputs[0].dtype = dtype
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
