"""Holds the whole pipeline, from a spec to a running module, to torch's verdict."""

import torch

from modelkiln_service.shapes import evaluate
from tests.catalog.judge import run_both_ways
from tests.support import module_of

TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 1e-1}


def holds_at(plan, sizes):
    """Whether the constraints hold, read as a client reads them: as Python."""
    return all(eval(constraint, {}, sizes) for constraint in plan.constraints.describe())


def verdict(make_judge, tensors):
    """torch's layer before it ran, and its results; or None, and why not."""
    try:
        judge = make_judge()
        if any(map(torch.nn.parameter.is_lazy, judge.state_dict(keep_vars=True).values())):
            with torch.no_grad():
                judge.eval()(dict(tensors))
        state = {
            key: t.detach().clone().requires_grad_(t.requires_grad)
            for key, t in judge.state_dict(keep_vars=True).items()
        }
        return state, run_both_ways(judge, type(judge).__call__, tensors)
    except Exception as error:
        return None, repr(error)[:300]


def assert_same_types(plan, sizes, state, expected):
    declared = [([evaluate(size, sizes) for size in t.shape], str(t.dtype)) for t in plan.outputs.values()]
    assert declared * 2 == [(list(t.shape), str(t.dtype).removeprefix("torch.")) for t in expected]
    weights = [(t.name, t.weight.shape, f"torch.{t.dtype}", t.weight.trainable) for t in plan.tensors]
    assert weights == [(key, tuple(t.shape), str(t.dtype), t.requires_grad) for key, t in state.items()]


def assert_same_results(module, state, tensors, expected):
    module.load_state_dict(state)
    actual = run_both_ways(module, lambda model, fresh: model(*fresh.values() or [torch.zeros(1)]), tensors)
    tolerance = max(TOLERANCES.get(t.dtype, 1e-4) for t in (*expected, *tensors.values(), *state.values()))
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert torch.allclose(ours, theirs, atol=tolerance, rtol=tolerance, equal_nan=True), f"{ours} is not {theirs}"


def assert_agreement(plan, sizes, state, tensors, expected):
    assert_same_types(plan, sizes, state, expected)
    assert_same_results(module_of(plan), state, tensors, expected)
