"""Trying an ONNX file in ONNX Runtime before it is delivered: torch's translation can be wrong without a word.

A file that gives other results than the model is refused. The exception is a model whose results are not settled
enough to judge by, since two runtimes may round, break ties and spread NaNs each in its own way.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir
import onnxruntime
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel
from torch import nn

from modelkiln_service.backends.examples import (
    agrees,
    example_inputs,
    least_sizes,
    results_of,
    spelled,
    typical_sizes,
    varied_inputs,
)
from modelkiln_service.backends.failures import first_cause
from modelkiln_service.backends.job import BuildJob, Unsupported
from modelkiln_service.diagnostics import Code, Diagnostic

_RANDOM_OPERATIONS = ("Random", "Dropout", "Bernoulli", "Multinomial")
_FATAL_ONLY = 4
_ROUNDINGS = 16
"""How far a model is nudged to see whether it is settled, in units of the last place."""


def try_out(path: Path, graph: ir.Graph, model: nn.Module, job: BuildJob) -> Iterator[Diagnostic]:
    try:
        session = _session(path, job.threads)
    except NoKernel as error:
        yield _no_kernel(path, error)
        return
    except Exception as error:
        raise Unsupported(f"was translated into a graph that ONNX Runtime refuses: {_reason(error)}") from error
    operations = {node.op_type for node in graph.all_nodes()}
    if any(operation.startswith(_RANDOM_OPERATIONS) for operation in operations):
        return

    failures: list[Exception] = []

    def run(*inputs: torch.Tensor) -> list[torch.Tensor]:
        feed = {value.name: tensor.numpy() for value, tensor in zip(graph.inputs, inputs, strict=True)}
        try:
            return [torch.from_numpy(result) for result in session.run(None, feed)]
        except Exception as error:
            failures.append(error)
            raise

    plan, typical, least = job.plan, typical_sizes(job.plan), least_sizes(job.plan)
    trials = [(sizes, example_inputs(plan, sizes, integer=1)) for sizes in (typical, least)]
    for sizes, inputs in [*trials, (typical, varied_inputs(plan, typical))]:
        if agrees(run, model, inputs) is False:
            # Some kernels say only when they run that they lack a dtype.
            if failures and "data type is not supported" in str(failures[0]):
                yield _no_kernel(path, failures[0])
                return
            if failures:
                raise Unsupported(f"was translated into a graph that fails in ONNX Runtime: {_reason(failures[0])}")
            where = f" at {spelled(sizes)}" if sizes else ""
            if "TopK" not in operations and _is_settled(model, inputs):
                raise Unsupported(f"was translated into a graph that gives other results in ONNX Runtime{where}")
            message = (
                f"in ONNX Runtime, {path.name} gave other results{where}, which rounding, ties or NaNs may explain"
            )
            yield Diagnostic(Code.FORMAT_CAVEAT, message, hint="compare it with the python format before relying on it")
            return


def _session(path: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, _FATAL_ONLY
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # External weights then stay in their mapped file, and take none of the worker's memory.
    options.add_session_config_entry("session.disable_prepacking", "1")
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def _is_settled(model: nn.Module, inputs: tuple[torch.Tensor, ...]) -> bool:
    """Whether its results are finite, and stay as they are when its inputs and weights move by a few roundings."""
    generator = torch.Generator().manual_seed(0)

    def nudged(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        noise = torch.randn(tensor.shape, generator=generator, dtype=tensor.dtype)
        return tensor * (1 + _ROUNDINGS * torch.finfo(tensor.dtype).eps * noise)

    def run_nudged(*inputs: torch.Tensor) -> list[torch.Tensor]:
        weights = {name: nudged(weight) for name, weight in model.named_parameters()}
        results: list[torch.Tensor] = torch.func.functional_call(model, weights, tuple(map(nudged, inputs)))
        return results

    is_finite = all(result.isfinite().all() for result in results_of(model, model, inputs))
    return is_finite and bool(agrees(run_nudged, model, inputs))


def _no_kernel(path: Path, error: Exception) -> Diagnostic:
    return Diagnostic(Code.FORMAT_CAVEAT, f"ONNX Runtime cannot run {path.name} on a CPU: {_reason(error)}")


def _reason(error: Exception) -> str:
    """Without the status codes and the file's name, which come first."""
    return first_cause(error).rpartition(" : ")[2].rpartition(" failed:")[2].strip()
