"""A TorchScript file that holds a plugin is right, or raises and was warned of, or is refused."""

import re
from functools import partial
from pathlib import Path

import pytest
import torch

from modelkiln import load_torchscript
from modelkiln_service.diagnostics import Code, DiagnosticError
from modelkiln_service.registry import Registry, RegistrySettings
from tests.backends.support import assert_agrees, build, eager
from tests.support import planned


@pytest.fixture(scope="module")
def plan_of(tmp_path_factory):
    settings = RegistrySettings(tmp_path_factory.mktemp("registry"), (Path(__file__).parent / "library",))
    registry = Registry(settings, may_import=True)

    def plan(name, *before, **more):
        node = {"id": "own", "type": "NnModule", "inputs": "x", "params": {"factory": f"untraceable:{name}"}}
        spec = {"modelkiln": 1, "inputs": {"x": {"shape": ["B", "T", 4]}}, "nodes": [*before, node]}
        return planned(spec | more, registry=registry)

    return plan


def x(batch, length):
    return torch.randn(batch, length, 4)


def messages(warnings):
    assert all((warning.code, warning.node) == (Code.FORMAT_CAVEAT, "own") for warning in warnings)
    return [re.sub(r"\.py:\d+", ".py", warning.message) for warning in warnings]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("WeightNormed", "fails (Parametrization is not working with scripting) when scripted, in eval mode"),
        ("SpectralNormed", "scripted"),
        ("Hooked", "cannot be scripted"),
        ("TwoFaced", "is wrong when scripted, in eval mode on ordinary data"),
        ("UnusedInTraining", "when scripted, in train mode"),
    ],
)
def test_a_delivered_torchscript_file_can_be_called(tmp_path, plan_of, name, cause):
    plan = plan_of(name)
    path, warnings = build(plan, "torchscript", tmp_path)
    (message,) = messages(warnings)
    assert message.startswith("model.pt was traced")
    assert cause in message
    assert_agrees(load_torchscript(path), eager(plan, tmp_path), [x(2, 300)])


def test_a_plugin_that_scripts_well_is_not_traced(tmp_path, plan_of):
    assert not build(plan_of("Encoder"), "torchscript", tmp_path).warnings


@pytest.mark.parametrize(
    ("name", "right", "refused", "example"),
    [
        ("Near", [(1, 1), (2, 100)], [(1, 101), (3, 9000)], "T=101"),
        ("Far", [(1, 5000)], [(1, 5001)], "T=5001"),
        ("Picky", [(1, 76), (1, 78)], [(1, 77)], "T=77"),
        ("Counting", [(1, 2), (33, 2)], [(101, 2)], "B=34"),
        ("Padding", [(1, 2), (1, 600)], [(1, 3), (1, 601)], "T=5"),
    ],
)
def test_a_trace_raises_at_the_sizes_whose_branch_it_lacks(tmp_path, plan_of, name, right, refused, example):
    plan = plan_of(name)
    path, warnings = build(plan, "torchscript", tmp_path)
    _, limit = messages(warnings)
    assert limit.startswith("model.pt raises an error at some sizes that the spec allows, such as ")
    assert re.search(rf"{example} \(.*untraceable.py", limit)
    file, model = load_torchscript(path), eager(plan, tmp_path)
    for sizes in right:
        assert_agrees(file, model, [x(*sizes)])
    for sizes in refused:
        with pytest.raises(torch.jit.Error, match=r"untraceable.py:\d+ would take another path for this input"):
            file(x(*sizes))


def test_the_constraints_decide_which_branch_is_traced(tmp_path, plan_of):
    for before, length in (([], 100), ([{"id": "check", "expr": "x[:, 200]"}], 201)):
        plan = plan_of("Near", *before)
        path, warnings = build(plan, "torchscript", tmp_path)
        assert len(warnings) == (1 if before else 2)
        assert_agrees(load_torchscript(path), eager(plan, tmp_path), [x(1, length)])


def test_a_branch_that_changes_nothing_limits_nothing(tmp_path, plan_of):
    path, (_,) = build(plan_of("Shortcut"), "torchscript", tmp_path)
    for inputs in (x(1, 1), x(2, 4000)):
        torch.testing.assert_close(load_torchscript(path)(inputs), inputs.cumsum(1))


def test_a_trace_raises_on_the_values_whose_branch_it_lacks(tmp_path, plan_of):
    path, warnings = build(plan_of("Rescaling"), "torchscript", tmp_path)
    assert messages(warnings)[1].startswith("model.pt raises an error on large values (this file was traced")
    with pytest.raises(torch.jit.Error, match="would take another path"):
        load_torchscript(path)(torch.full((1, 1, 4), 101.0))


@pytest.mark.parametrize(("name", "where"), [("Scaled", "at other sizes"), ("InitialisedByData", "on a second call")])
def test_a_trace_that_holds_for_one_call_is_refused(tmp_path, plan_of, name, where):
    with pytest.raises(DiagnosticError, match=f"a trace of it is wrong {where}"):
        build(plan_of(name), "torchscript", tmp_path)


def test_a_trace_is_not_reused_for_other_weights(tmp_path, plan_of):
    plan = plan_of("Reading")
    for seed in (0, 1):
        file = load_torchscript(build(plan, "torchscript", tmp_path, seed=seed).path)
        assert_agrees(file, eager(plan, tmp_path, seed=seed), [x(2, 2)])


def test_a_trace_stops_the_gradients_that_the_model_stops(tmp_path, plan_of):
    file, inputs = load_torchscript(build(plan_of("Stopping"), "torchscript", tmp_path).path), x(2, 3).requires_grad_()
    file(inputs).sum().backward()
    torch.testing.assert_close(inputs.grad, torch.nn.functional.softplus(inputs))


@pytest.mark.integration
def test_a_traced_file_checks_what_the_spec_requires(plan_of, tmp_path):
    inputs = {"x": ["B", "T", 4], "past": {"shape": ["P"], "optional": True}}
    plan = plan_of("Hooked", inputs=inputs, require=["T < 8 or B == 1", "P + T < 99.5"])
    loaded = partial(load_torchscript(build(plan, "torchscript", tmp_path).path), past=torch.zeros(1))
    for batch, length in (2, 7), (1, 9):
        assert loaded(x(batch, length)).shape[:2] == (batch, length)
    with pytest.raises(Exception, match="the model requires T < 8 or B == 1"):
        loaded(x(2, 9))
