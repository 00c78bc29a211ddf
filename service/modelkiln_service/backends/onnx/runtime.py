"""An ONNX Runtime session for a file, in which it is verified before it is delivered."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir
import onnxruntime
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NotImplementedKernel

from modelkiln_service.backends.failures import root_cause
from modelkiln_service.backends.job import BuildJob, Unsupported
from modelkiln_service.backends.verification.samples import Forward, ordinary_sample
from modelkiln_service.backends.verification.sizes import typical_sizes

_FATAL_ONLY = 4
# By operator and dtype: the reductions that ONNX Runtime accepts in a file, and refuses only when they run.
_MISSING_REDUCTIONS = {
    ("ScatterElements", ir.DataType.FLOAT16): ("add", "mul"),
    ("ScatterND", ir.DataType.FLOAT16): ("add", "mul", "min", "max"),
    **{(name, ir.DataType.BFLOAT16): ("add", "mul", "min", "max") for name in ("ScatterElements", "ScatterND")},
    **{(name, ir.DataType.BOOL): ("min", "max") for name in ("ScatterElements", "ScatterND")},
}


class NoKernel(Exception):
    """ONNX Runtime lacks an operation, in this dtype, on the CPU."""


def open_file(path: Path, nodes: Sequence[ir.Node], job: BuildJob, *, is_large: bool) -> Forward:
    """The file as a function. It is optimised as by default, unless that would copy weights of gigabytes."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = job.threads, _FATAL_ONLY
    if is_large:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # External weights then stay in their mapped file, and take none of the worker's memory.
    options.add_session_config_entry("session.disable_prepacking", "1")
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except NotImplementedKernel as error:
        raise NoKernel(describe(error)) from error
    except Exception as error:
        raise Unsupported(f"was translated into a graph that ONNX Runtime refuses: {describe(error)}") from error

    def run(*inputs: torch.Tensor) -> list[torch.Tensor]:
        feed = {each.name: tensor.numpy() for each, tensor in zip(session.get_inputs(), inputs, strict=True)}
        return [torch.from_numpy(result) for result in session.run(None, feed)]

    try:
        if any(map(_may_lack_kernel, nodes)):
            run(*ordinary_sample(job.plan, typical_sizes(job.plan)).arguments())
    except Exception as error:
        raise NoKernel(describe(error)) from error
    return run


def _may_lack_kernel(node: ir.Node) -> bool:
    dtypes = {value.dtype for value in (*node.inputs, *node.outputs) if value and value.dtype}
    missing = [each for dtype in dtypes for each in _MISSING_REDUCTIONS.get((node.op_type, dtype), ())]
    return bool(missing) and node.attributes.get_string("reduction") in missing


def describe(error: Exception) -> str:
    """The error in a line, without the status codes and the file's name, which come first."""
    return root_cause(error).rpartition(" : ")[2].rpartition(" failed:")[2].strip()
