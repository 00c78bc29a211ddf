"""Running an ONNX file in ONNX Runtime, to try it before it is delivered."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import onnxruntime
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NotImplementedKernel

from modelkiln_service.backends.examples import example_inputs, typical_sizes
from modelkiln_service.backends.failures import first_cause
from modelkiln_service.backends.job import BuildJob, Unsupported

_FATAL_ONLY = 4


class NoKernel(Exception):
    """ONNX Runtime lacks an operation, in this dtype, on the CPU."""


def open_file(path: Path, job: BuildJob, *, is_large: bool) -> Callable[..., list[torch.Tensor]]:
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
        raise NoKernel(reason(error)) from error
    except Exception as error:
        raise Unsupported(f"was translated into a graph that ONNX Runtime refuses: {reason(error)}") from error

    def run(*inputs: torch.Tensor) -> list[torch.Tensor]:
        feed = {each.name: tensor.numpy() for each, tensor in zip(session.get_inputs(), inputs, strict=True)}
        return [torch.from_numpy(result) for result in session.run(None, feed)]

    try:
        run(*example_inputs(job.plan, typical_sizes(job.plan)))
    except Exception as error:
        # Some kernels say only when they run that they lack a dtype. Any other failure is for the trial to judge.
        if "data type is not supported" in str(error):
            raise NoKernel(reason(error)) from error
    return run


def reason(error: Exception) -> str:
    """Without the status codes and the file's name, which come first."""
    return first_cause(error).rpartition(" : ")[2].rpartition(" failed:")[2].strip()
