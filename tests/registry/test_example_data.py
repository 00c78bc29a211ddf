"""Probing modules whose inputs' values matter: lengths, offsets, permutations, probabilities and positions."""

import re

import pytest
import torch

from modelkiln_service.diagnostics import Code
from tests.registry.helpers import direct, error_of, shapes_of
from tests.support import analysed, module_of, planned


def with_lengths(factory, *args):
    spec = direct(f"readers:{factory}", *args, shape=["B", "T", 8])
    spec["inputs"]["lengths"] = {"shape": ["B"], "dtype": "int64"}
    spec["nodes"][0]["inputs"] = ["x", "lengths"]
    return spec


def test_a_module_that_needs_lengths_is_probed(worker):
    plan = planned(with_lengths("PackedLSTM"), registry=worker)
    assert (shapes_of(plan), plan.constraints.describe()) == ({"output": "float32[B, T, 6]"}, [])
    assert module_of(plan)(torch.ones(2, 5, 8), torch.tensor([2, 3])).shape == (2, 5, 6)


@pytest.mark.parametrize(
    ("what", "shape"),
    [
        ("last_step", "[B, 8]"),
        ("shuffled", "[B, T, 8]"),
        ("unpadded", "[B, T, 8]"),
        ("bagged", "[B, 8]"),
        ("likelihood", "[B, T, 8]"),
    ],
)
def test_examples_are_found_that_a_module_accepts(worker, what, shape):
    plan = planned(with_lengths("Reads", what), registry=worker)
    assert (shapes_of(plan), plan.constraints.describe()) == ({"output": f"float32{shape}"}, [])


@pytest.mark.parametrize("node", [("PackedLSTM", False), ("Reads", "trimmed"), ("Reads", "summed_by_group")])
def test_a_size_that_follows_the_integers_is_not_taken_for_a_constant(worker, node):
    error = error_of(with_lengths(*node), worker)
    assert error.code is Code.PLUGIN_FAILED
    assert error.message.endswith("gives output a size that depends on the data")


def test_the_failure_reported_is_not_that_of_an_unsuitable_example(worker):
    spec = with_lengths("PackedLSTM")
    spec["inputs"]["x"]["dtype"] = "float64"
    assert re.search("dtype|type", error_of(spec, worker).message)


@pytest.mark.integration
def test_a_large_module_that_reads_its_data_is_run_for_real(worker):
    plan = planned(with_lengths("PackedLSTM", True, 3 << 20), registry=worker)
    assert plan.weight_bytes > 64 << 20
    assert shapes_of(plan) == {"output": "float32[B, T, 6]"}


def test_parameters_that_cannot_be_trained_are_warned_of(worker):
    analysis = analysed(direct("readers:Overwriting"), registry=worker)
    (warning,) = analysis.diagnostics
    assert warning.code is Code.NO_DERIVATIVE
    with pytest.raises(RuntimeError) as raised:
        module_of(analysis.plan)(torch.ones(2, 4)).sum().backward()
    assert str(raised.value)[:80] in warning.message


def test_a_module_that_cannot_be_traced_has_its_least_size_found(worker):
    plan = planned(with_lengths("Reads", "smoothed"), registry=worker)
    assert (shapes_of(plan), plan.constraints.describe()) == ({"output": "float32[B, 8, T - 4]"}, ["T >= 5"])
    assert module_of(plan)(torch.ones(1, 5, 8), torch.tensor([1])).shape == (1, 8, 1)
    with pytest.raises(RuntimeError):
        module_of(plan)(torch.ones(1, 4, 8), torch.tensor([1]))


@pytest.mark.parametrize(
    ("how", "longest"), [("counted", 50), ("shifted", 48), ("strided", 25), ("wrapped", None), ("clamped", None)]
)
def test_the_length_of_a_table_of_positions_is_a_constraint(worker, how, longest):
    plan = planned(direct("readers:Positioned", how, shape=[2, "T", 8]), registry=worker)
    assert plan.constraints.describe() == ([f"T <= {longest}"] if longest else [])
    model = module_of(plan)
    assert model(torch.ones(2, longest or 99, 8)).shape == (2, longest or 99, 8)
    if longest:
        with pytest.raises((IndexError, RuntimeError)):
            model(torch.ones(2, longest + 1, 8))


def test_a_fixed_length_past_the_table_is_an_error(worker):
    error = error_of(direct("readers:Positioned", "counted", shape=[2, 51, 8]), worker)
    assert error.code is Code.SHAPE_MISMATCH
