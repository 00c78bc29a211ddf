"""The last resort for TorchScript, where a plugin cannot be scripted: a recording of one run.

A recording forgets branches and may keep sizes as constants. So the model is traced twice. The first trace also returns
the margins of its assumptions, and trials show how far each can be broken without harm. The second guards the rest.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from modelkiln.torch_compat import trace as jit_trace
from modelkiln_service.backends.examples import required_inputs, spelled
from modelkiln_service.backends.failures import blame, first_cause
from modelkiln_service.backends.job import BuildJob, Unsupported
from modelkiln_service.backends.module import instantiate, make_weights
from modelkiln_service.backends.torchscript_trials import Kind, Outcome, Trial, outcome
from modelkiln_service.backends.trace_guards import Assumption, Recorder
from modelkiln_service.diagnostics import Code, Diagnostic
from modelkiln_service.plan.model import Plan

_LIMITS_SHOWN = 3


class Trace(NamedTuple):
    module: torch.jit.ScriptModule
    is_guarded: bool = False
    limits: Sequence[str] = ()
    """Sizes at which a guard is foreseen to fail, each with its place in the code."""


class _Reading(NamedTuple):
    trial: Trial
    margins: Sequence[float]
    is_right: bool


def trace(job: BuildJob, trials: Sequence[Trial], cause: Unsupported) -> Trace:
    plan, is_training = job.plan, job.mode == "train"
    example = trials[0]
    # Zeros would make all results alike. And a run may change the weights, so each trace has its own.
    with instantiate(plan, make_weights(job)[0]) as model:
        recorder = Recorder()
        with model.train(is_training).register_forward_hook(partial(_with_margins, recorder)):
            probe = _record(model, example, recorder, plan, cause)
        if not recorder.assumptions:
            return Trace(probe)
        readings = [each for trial in trials if (each := _read(trial, probe, model))]
    guarded = [_relaxed(each, index, readings) for index, each in enumerate(recorder.assumptions)]
    limits = [limit for index, each in enumerate(guarded) for limit in _foreseen_limits(each, index, readings, plan)]
    del probe, recorder, model
    with instantiate(plan, make_weights(job)[0]) as model:
        module = _record(model.train(is_training), example, Recorder(guarded), plan, cause)
    return Trace(module, not all(each.is_void for each in guarded), limits)


def judge(traced: Trace, outcomes: Sequence[Outcome], job: BuildJob, cause: Unsupported) -> list[Diagnostic]:
    """The warnings for a traced file, which may raise at some sizes or on extreme values, and may never be wrong."""
    free = {each.trial.symbol for each in outcomes if each.is_right}
    failures = [each for each in outcomes if not each.is_right]
    for trial, _, error in failures:
        if not error or trial.kind is Kind.DATA or trial.symbol not in free:
            raise Unsupported(f"{cause.reason}; and a trace of it is wrong {trial.where}", cause.node)
    node = cause.node.path if cause.node else ""
    guards = ", and raises an error where it sees that the code would take another" if traced.is_guarded else ""
    message = f"model.pt was traced, so it stays in {job.mode or 'eval'} mode and follows one path through the code"
    hint = "choose the mode when compiling, or use the python format"
    warnings = [Diagnostic(Code.FORMAT_CAVEAT, f"{message}{guards}; {cause}", node, hint=hint)]
    seen = {each.error: each.trial for each in reversed(failures) if each.trial.kind is Kind.SIZE}
    sizes = [*traced.limits] or [f"{spelled(trial.sizes)} ({error})" for error, trial in reversed(seen.items())]
    shortfalls = [f"{each.trial.where} ({each.error})" for each in failures if each.trial.kind is Kind.EXTREME][:1]
    if sizes:
        shown = "; ".join(list(dict.fromkeys(sizes))[:_LIMITS_SHOWN])
        shortfalls.insert(0, f"at some sizes that the spec allows, such as {shown}")
    hint = "make the layer scriptable, or use the python format"
    for shortfall in shortfalls:
        warnings.append(Diagnostic(Code.FORMAT_CAVEAT, f"model.pt raises an error {shortfall}", node, hint=hint))
    return [*warnings, *required_inputs(job.plan, "model.pt")]


def _record(model: nn.Module, example: Trial, recorder: Recorder, plan: Plan, cause: Unsupported) -> Any:
    try:
        inputs = example.arguments()
        with torch.enable_grad(), recorder:
            traced = jit_trace(model, inputs, check_trace=False)
        traced.save_to_buffer()
    except Exception as error:
        node = blame(error, model, plan) or cause.node
        raise Unsupported(f"can be neither scripted nor traced: {first_cause(error)}", node) from error
    return traced


def _with_margins(recorder: Recorder, model: nn.Module, inputs: object, results: Tensor | tuple[Tensor, ...]) -> object:
    if not recorder.margins:
        return results
    return *(results if isinstance(results, tuple) else [results]), torch.stack(recorder.margins)


def _read(trial: Trial, probe: nn.Module, model: nn.Module) -> _Reading | None:
    margins: list[float] = []

    def results(trial: Trial) -> Sequence[Tensor]:
        *outputs, last = trial.run(probe)
        margins.extend(last.tolist())
        return outputs

    found = outcome(trial, results, model)
    return _Reading(trial, margins, found.is_right) if found and margins else None


def _relaxed(assumption: Assumption, index: int, readings: Sequence[_Reading]) -> Assumption:
    """Both sides of a branch often give the same. Sizes are trusted as far as they were tried, and data throughout."""
    for trial, margins, is_right in readings:
        if is_right and not assumption.allows(margin := margins[index]):
            if trial.kind is Kind.SIZE:
                assumption = assumption.widened(margin, margin)
            elif trial.kind is Kind.DATA:
                assumption = assumption.widened(-math.inf, math.inf)
    return assumption


def _foreseen_limits(assumption: Assumption, index: int, readings: Sequence[_Reading], plan: Plan) -> Iterator[str]:
    """A margin that is linear in a symbol shows where its guard fails, even far beyond the sizes that were tried."""
    at_typical = [each for each in readings if each.trial.kind is not Kind.SIZE]
    if len(margins := {each.margins[index] for each in at_typical}) != 1:
        return
    typical, (base,) = at_typical[0].trial.sizes, margins
    for symbol, start in typical.items():
        moved = (each for each in readings if each.trial.symbol == symbol and each.trial.sizes[symbol] != start)
        slopes = {round((each.margins[index] - base) / (each.trial.sizes[symbol] - start), 9) for each in moved}
        if len(slopes) == 1 and (slope := slopes.pop()):
            for sizes in _sizes_near_the_ends(assumption, base, slope, symbol, typical, plan):
                if not assumption.allows(base + slope * (sizes[symbol] - start)):
                    yield f"{symbol}={sizes[symbol]} ({assumption.place})"
                    break


def _sizes_near_the_ends(
    assumption: Assumption, base: float, slope: float, symbol: str, typical: Mapping[str, int], plan: Plan
) -> Iterator[Mapping[str, int]]:
    for end in filter(math.isfinite, (assumption.low, 0, assumption.high)):
        size = typical[symbol] + math.floor((end - base) / slope)
        for floor in (size, size + 1, size - 1):
            yield plan.constraints.example({**typical, symbol: max(floor, 1)})
