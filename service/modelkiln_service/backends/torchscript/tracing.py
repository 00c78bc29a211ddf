"""Tracing, TorchScript's fallback where a plugin cannot be scripted.

A trace forgets branches and may keep sizes as constants. So the model is traced twice. The first trace also returns the
margin of each guard, and running it on the samples shows how far each can be relaxed. The second holds the guards.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn

from modelkiln.loading.source import import_source
from modelkiln.torch_compat import script
from modelkiln.torch_compat import trace as jit_trace
from modelkiln_service.backends.failures import blame, root_cause
from modelkiln_service.backends.job import BuildJob, Unsupported, optional_input_warnings
from modelkiln_service.backends.module import instantiate, make_weights
from modelkiln_service.backends.source.requirements import CHECK_SIZES
from modelkiln_service.backends.torchscript.guards import GuardRecorder, TraceGuard
from modelkiln_service.backends.torchscript.verifier import describe, tolerance
from modelkiln_service.backends.verification.comparison import Comparison, references
from modelkiln_service.backends.verification.samples import Sample, SampleKind
from modelkiln_service.backends.verification.sizes import Sizes, spelled
from modelkiln_service.diagnostics import Code, Diagnostic
from modelkiln_service.plan.model import Plan

_LIMITS_SHOWN = 3


class TracedModel(NamedTuple):
    module: torch.jit.ScriptModule
    is_guarded: bool = False
    limits: Sequence[str] = ()
    """Sizes at which a guard is predicted to fail, each with its place in the code."""


class _Measurement(NamedTuple):
    sample: Sample
    margins: Sequence[float]
    is_right: bool


def trace(job: BuildJob, samples: Sequence[Sample], cause: Unsupported) -> TracedModel:
    plan, is_training = job.plan, job.mode == "train"
    # Zeros would make all results alike. And a run may change the weights, so each trace has its own.
    with instantiate(plan, make_weights(job)[0]) as model:
        recorder = GuardRecorder()
        with model.train(is_training).register_forward_hook(partial(_with_margins, recorder)):
            instrumented = _record(model, samples[0], recorder, plan, cause)
        if not recorder.guards:
            return TracedModel(instrumented)
        measured = list(_measure(instrumented, model, samples))
    guards = [_relaxed(guard, index, measured) for index, guard in enumerate(recorder.guards)]
    limits = [limit for index, guard in enumerate(guards) for limit in _predicted_limits(guard, index, measured, plan)]
    del instrumented, recorder, model
    with instantiate(plan, make_weights(job)[0]) as model:
        module = _record(model.train(is_training), samples[0], GuardRecorder(guards), plan, cause)
    return TracedModel(module, not all(guard.allows_all for guard in guards), limits)


def trace_warnings(
    traced: TracedModel, comparisons: Sequence[Comparison], job: BuildJob, cause: Unsupported
) -> list[Diagnostic]:
    """A traced file may raise at some sizes or on extreme values. One that is ever wrong is refused."""
    free = {each.sample.symbol for each in comparisons if each.is_right}
    for each in comparisons:
        may_raise = each.sample.kind is not SampleKind.DATA and each.sample.symbol in free
        if not (each.is_right or (may_raise and each.error is not None)):
            raise Unsupported(f"{cause.reason}; and a trace of it is wrong {each.sample.where}", cause.node)
    errors = [(each.sample, describe(each.error)) for each in comparisons if each.error is not None]
    node = cause.node.path if cause.node else ""
    guards = ", and raises an error where it sees that the code would take another" if traced.is_guarded else ""
    message = f"model.pt was traced, so it stays in {job.mode or 'eval'} mode and follows one path through the code"
    hint = "choose the mode when compiling, or use the python format"
    warnings = [Diagnostic(Code.FORMAT_CAVEAT, f"{message}{guards}; {cause}", node, hint=hint)]
    seen = {error: sample for sample, error in reversed(errors) if sample.kind is SampleKind.SIZE}
    sizes = [*traced.limits] or [f"{spelled(sample.sizes)} ({error})" for error, sample in reversed(seen.items())]
    shortfalls = [f"{sample.where} ({error})" for sample, error in errors if sample.kind is SampleKind.EXTREME][:1]
    if sizes:
        shown = "; ".join(list(dict.fromkeys(sizes))[:_LIMITS_SHOWN])
        shortfalls.insert(0, f"at some sizes that the spec allows, such as {shown}")
    hint = "make the layer scriptable, or use the python format"
    for shortfall in shortfalls:
        warnings.append(Diagnostic(Code.FORMAT_CAVEAT, f"model.pt raises an error {shortfall}", node, hint=hint))
    return [*warnings, *optional_input_warnings(job.plan, "model.pt")]


def _record(model: nn.Module, example: Sample, recorder: GuardRecorder, plan: Plan, cause: Unsupported) -> Any:
    try:
        inputs = example.arguments()
        with _with_scripted_checks(model), torch.enable_grad(), recorder:
            traced = jit_trace(model, inputs, check_trace=False)
        traced.save_to_buffer()
    except Exception as error:
        node = blame(error, model, plan) or cause.node
        raise Unsupported(f"can be neither scripted nor traced: {root_cause(error)}", node) from error
    return traced


def _with_scripted_checks(model: nn.Module) -> AbstractContextManager[object]:
    """A trace of the spec's `require` would keep one side of each `or`."""
    names = model.forward.__globals__
    if CHECK_SIZES not in names:
        return nullcontext()
    # The tracer records only calls that give a tensor.
    function = inspect.getsource(names[CHECK_SIZES]).replace("-> None:", "-> Tensor:", 1)
    source = f"import torch\nfrom torch import Tensor\n{function}    return torch.zeros(0)\n"
    return patch.dict(names, {CHECK_SIZES: script(getattr(import_source(source.encode()), CHECK_SIZES))})


def _with_margins(recorder: GuardRecorder, _: nn.Module, __: object, results: Tensor | tuple[Tensor, ...]) -> object:
    if not recorder.margins:
        return results
    return *(results if isinstance(results, tuple) else [results]), torch.stack(recorder.margins)


def _measure(instrumented: nn.Module, model: nn.Module, samples: Sequence[Sample]) -> Iterator[_Measurement]:
    margins: list[Tensor] = []

    def forward(*inputs: Tensor) -> Any:
        *outputs, last = instrumented(*inputs)
        margins.append(last)
        return outputs

    for reference in references(samples, model, tolerance):
        if (found := reference.compare(forward)).error is None:
            yield _Measurement(found.sample, margins[-1].tolist(), found.is_right)


def _relaxed(guard: TraceGuard, index: int, measured: Sequence[_Measurement]) -> TraceGuard:
    """Both sides of a branch often give the same. Sizes are trusted as far as they were tried, and data throughout."""
    for sample, margins, is_right in measured:
        if is_right and not guard.allows(margin := margins[index]):
            if sample.kind is SampleKind.SIZE:
                guard = guard.widened(margin, margin)
            elif sample.kind is SampleKind.DATA:
                guard = guard.widened(-math.inf, math.inf)
    return guard


def _predicted_limits(guard: TraceGuard, index: int, measured: Sequence[_Measurement], plan: Plan) -> Iterator[str]:
    """A margin that is linear in a symbol shows where its guard fails, even far beyond the sizes that were tried."""
    at_typical = [each for each in measured if each.sample.kind is not SampleKind.SIZE]
    if len(margins := {each.margins[index] for each in at_typical}) != 1:
        return
    typical, (base,) = at_typical[0].sample.sizes, margins
    for symbol, start in typical.items():
        moved = (each for each in measured if each.sample.symbol == symbol and each.sample.sizes[symbol] != start)
        slopes = {round((each.margins[index] - base) / (each.sample.sizes[symbol] - start), 9) for each in moved}
        if len(slopes) == 1 and (slope := slopes.pop()):
            for sizes in _boundary_sizes(guard, base, slope, symbol, typical, plan):
                if not guard.allows(base + slope * (sizes[symbol] - start)):
                    yield f"{symbol}={sizes[symbol]} ({guard.place})"
                    break


def _boundary_sizes(
    guard: TraceGuard, base: float, slope: float, symbol: str, typical: Sizes, plan: Plan
) -> Iterator[Sizes]:
    for end in filter(math.isfinite, (guard.low, 0, guard.high)):
        size = typical[symbol] + math.floor((end - base) / slope)
        for floor in (size, size + 1, size - 1):
            yield plan.constraints.example({**typical, symbol: max(floor, 1)})
