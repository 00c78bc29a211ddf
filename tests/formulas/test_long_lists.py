"""A short formula over many copies is within the limits, and its code imports, runs and scripts."""

import pytest
import torch

from modelkiln.torch_compat import script
from modelkiln_service.plan.digest import plan_digest
from modelkiln_service.plan.flatten import flatten
from tests.support import analysed, built, planned


def over(count, text, kind="Softsign"):
    experts = {"id": "experts", "type": kind, "repeat": count, "chain": False, "inputs": "x"}
    if kind == "Linear":
        experts["params"] = {"out_features": 4}
    return {"modelkiln": 1, "inputs": {"x": {"shape": ["B", 4]}}, "nodes": [experts, {"expr": text}]}


FORMULAS = {
    "sum(experts[:])": sum,
    "sum(experts[:][1::2])": lambda outputs: sum(outputs[1::2]),
    "sum(experts[:] + [experts])": lambda outputs: sum(outputs) + outputs[-1],
    "cat(experts[:][::-1], 1)": lambda outputs: torch.cat(outputs[::-1], 1),
    "amax(stack([experts] + experts[:]), 0)": lambda outputs: torch.stack(outputs).amax(0),
    "sum(unbind(stack(experts[:])))": sum,
}


@pytest.mark.parametrize("text", FORMULAS)
def test_many_copies(text):
    module, x = built(over(600, text, "Linear"), dtype="float64"), torch.randn(2, 4, dtype=torch.float64)
    torch.testing.assert_close(module(x), FORMULAS[text]([expert(x) for expert in module.experts]))


@pytest.mark.integration
@pytest.mark.parametrize("text", ["sum(experts[:])", "sum(unbind(stack(experts[:])))", "cat(experts[:][::-1], 1)"])
def test_many_copies_scripted(text):
    module, x = built(over(600, text)), torch.randn(2, 4)
    torch.testing.assert_close(script(module)(x), module(x))


def test_a_long_sum_expands_to_the_same_model():
    plan = planned(over(40, "sum(experts[:])"))
    assert plan_digest(planned(flatten(plan))) == plan_digest(plan)


def test_repeating_a_list_still_meets_the_limit():
    assert [each.code for each in analysed(over(600, "cat(experts[:][1:] * 20)")).diagnostics] == ["limit-exceeded"]


@pytest.mark.parametrize(
    ("text", "factor"),
    [
        ("sum(size(x))", 7),
        ("max(size(x)) * min([B, 2])", 8),
        (f"(2 if {' and '.join(['B'] * 250)} else 1)", 2),
        (f"min({', '.join(['B / 2'] * 300)})", 1.5),
    ],
    ids=["sum", "extremes", "conditions", "arguments"],
)
def test_many_numbers(text, factor):
    x = torch.ones(3, 4)
    torch.testing.assert_close(built(over(0, f"x * {text}"))(x), x * factor)
