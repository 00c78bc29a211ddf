"""The last resort for TorchScript, where a plugin cannot be scripted: a recording of one run.

A recording forgets branches and may keep sizes as constants. So it is tried on other inputs before it is delivered.
"""

from __future__ import annotations

from itertools import islice

import torch
from torch import nn

from modelkiln import torch_compat
from modelkiln_service.backends.examples import (
    agrees,
    example_inputs,
    other_sizes,
    required_inputs,
    spelled,
    typical_sizes,
    varied_inputs,
)
from modelkiln_service.backends.failures import blame, first_cause
from modelkiln_service.backends.job import BuildJob, Unsupported
from modelkiln_service.diagnostics import Code, Diagnostic

_TRIALS = 12


def trace(model: nn.Module, job: BuildJob, cause: Unsupported) -> tuple[torch.jit.ScriptModule, tuple[Diagnostic, ...]]:
    plan, mode = job.plan, job.mode or "eval"
    sizes = typical_sizes(plan)
    try:
        traced = torch_compat.trace(model.train(mode == "train"), example_inputs(plan, sizes), check_trace=False)
        traced.save_to_buffer()
    except Exception as error:
        node = blame(error, model, plan) or cause.node
        raise Unsupported(f"can be neither scripted nor traced: {first_cause(error)}", node) from error
    for trial in islice(other_sizes(plan, sizes), _TRIALS):
        if agrees(traced, model, example_inputs(plan, trial)) is False:
            raise Unsupported(
                f"{cause.reason}; and a trace of it is wrong at other sizes, such as {spelled(trial)}", cause.node
            )
    if agrees(traced, model, varied_inputs(plan, sizes)) is False:
        raise Unsupported(f"{cause.reason}; and a trace of it is wrong on other data", cause.node)
    caveat = Diagnostic(
        Code.FORMAT_CAVEAT,
        f"model.pt was traced, so it stays in {mode} mode and follows one path through the code; {cause}",
        cause.node.path if cause.node else "",
        hint="choose the mode when compiling, or use the python format",
    )
    return traced, (caveat, *required_inputs(plan, "model.pt"))
