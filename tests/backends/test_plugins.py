"""Python layers in each format: weights from their own constructors, tracing, and failures that name the node."""

from pathlib import Path

import pytest
import torch

from modelkiln import torch_compat
from modelkiln_service.diagnostics import Code, DiagnosticError
from modelkiln_service.registry import Registry, RegistrySettings
from modelkiln_service.weights.checkpoint import Checkpoint
from tests.backends.support import LOADERS, assert_agrees, build, eager, weights
from tests.weights.support import chain, linear

LIBRARY = Path(__file__).parent / "library"
LINEAR = linear("fc", 8)


@pytest.fixture(scope="module")
def plan_with(tmp_path_factory):
    settings = RegistrySettings(tmp_path_factory.mktemp("registry"), (LIBRARY,))
    registry = Registry(settings, may_import=True)

    def plan(*classes, first=LINEAR, **options):
        nodes = [
            {"id": f"own{index}", "type": "NnModule", "params": {"factory": f"awkward:{name}"}}
            for index, name in enumerate(classes)
        ]
        return chain(first, *nodes, {"type": "Dropout"}, registry=registry, **options)

    return plan


def test_a_constructor_runs_under_a_seed_for_its_node(tmp_path, plan_with):
    one, two = weights(plan_with("Remembering"), tmp_path), weights(plan_with("Remembering", "Remembering"), tmp_path)
    assert torch.equal(one["own0.linear.weight"], two["own0.linear.weight"])
    assert not torch.equal(two["own0.linear.weight"], two["own1.linear.weight"])
    reseeded = weights(plan_with("Remembering"), tmp_path, seed=1 << 40)
    assert not torch.equal(one["own0.linear.weight"], reseeded["own0.linear.weight"])
    rounded = weights(plan_with("Remembering", dtype="bfloat16"), tmp_path)
    assert torch.equal(rounded["own0.linear.weight"], one["own0.linear.weight"].bfloat16())


@pytest.mark.parametrize("format_name", ["torchscript", "pt2"])
def test_tensors_outside_the_state_dict_are_kept(tmp_path, plan_with, format_name):
    plan = plan_with("Remembering", "Listing")
    path, warnings = build(plan, format_name, tmp_path)
    assert not warnings
    assert_agrees(LOADERS[format_name](path), eager(plan, tmp_path), [torch.randn(1, 8)])


def test_what_cannot_be_scripted_is_traced_with_a_warning(tmp_path, plan_with):
    plan = plan_with("Unscriptable")
    path, (warning,) = build(plan, "torchscript", tmp_path)
    assert (warning.code, warning.node) == (Code.FORMAT_CAVEAT, "own0")
    assert warning.message == (
        "model.pt was traced, so it stays in eval mode and follows one path through the code; "
        "node own0 (NnModule) cannot be scripted: Lambda aren't supported (awkward.py:25)"
    )
    assert_agrees(torch_compat.load(path), eager(plan, tmp_path), [torch.randn(7, 8)])
    assert (torch_compat.load(build(plan, "torchscript", tmp_path, mode="train").path)(torch.randn(9, 8)) == 0).any()


@pytest.mark.parametrize(
    ("name", "format_name", "reason", "others"),
    [
        ("Looping", "torchscript", "a trace of it is wrong at other sizes, such as B=1", "pt2, onnx"),
        ("Branching", "pt2", "decides by its data what to run", "torchscript"),
        ("Untranslatable", "onnx", "cannot be translated: No ONNX function found for", "torchscript, pt2"),
    ],
)
def test_a_failure_names_the_node_and_other_formats(tmp_path, plan_with, name, format_name, reason, others):
    with pytest.raises(DiagnosticError) as caught:
        build(plan_with(name), format_name, tmp_path)
    (error,) = caught.value.diagnostics
    assert (error.code, error.node) == (Code.FORMAT_UNSUPPORTED, "own0")
    assert error.message.startswith(f"{format_name} cannot hold this model: node own0 (NnModule) ")
    assert reason in error.message
    assert error.hint.endswith(f": safetensors, python, {others}, recipe")


def test_a_trace_that_forgot_a_branch_on_the_data_is_refused(tmp_path, plan_with):
    with pytest.raises(DiagnosticError, match="a trace of it is wrong on other data"):
        build(plan_with("UnscriptablyBranching", first={"type": "Identity"}), "torchscript", tmp_path)


@pytest.mark.integration
def test_a_branch_that_is_written_with_cond_exports(tmp_path, plan_with):
    plan = plan_with("Choosing", first={"type": "Identity"})
    loaded = LOADERS["onnx"](build(plan, "onnx", tmp_path).path)
    for x, function in ((torch.rand(2, 8), torch.sin), (-torch.rand(5, 8), torch.cos)):
        torch.testing.assert_close(loaded(x), function(x))


def test_a_branch_on_a_size_is_reported(tmp_path, plan_with):
    (warning,) = build(plan_with("Bent"), "pt2", tmp_path).warnings
    assert warning.message == (
        "model.pt2 does not take every size that the spec allows, and raises an error at the others: "
        "torch.export assumed B < 10"
    )


@pytest.mark.parametrize("format_name", ["torchscript", pytest.param("onnx", marks=pytest.mark.integration)])
def test_a_layer_that_returns_a_mapping_needs_no_trace(tmp_path, plan_with, format_name):
    plan = plan_with("Quantiser")
    path, warnings = build(plan, format_name, tmp_path)
    assert not warnings
    assert_agrees(LOADERS[format_name](path), eager(plan, tmp_path), [torch.randn(30, 8)])


@pytest.mark.parametrize(("format_name", "is_trained"), [("safetensors", False), ("torchscript", True)])
def test_a_constructor_that_fails_only_in_a_build_is_named(tmp_path, plan_with, monkeypatch, format_name, is_trained):
    plan, checkpoint = plan_with("Fickle"), None
    if is_trained:
        checkpoint = Checkpoint("sha256:0", build(plan, "safetensors", tmp_path).path)
    monkeypatch.setenv("FICKLE", "1")
    with pytest.raises(DiagnosticError) as caught:
        build(plan, format_name, tmp_path, checkpoint=checkpoint)
    (error,) = caught.value.diagnostics
    assert (error.code, error.node) == (Code.PLUGIN_FAILED, "own0")
    reason = "SystemExit: no licence in licence.txt (awkward.py:71)"
    assert error.message == f"node own0 could not be made by the library {LIBRARY}: {reason}"


def test_a_pt2_file_that_would_not_load_is_not_delivered(tmp_path, plan_with):
    with pytest.raises(DiagnosticError, match=f"pt2 could not be written of this model, which uses {LIBRARY}: Syntax"):
        build(plan_with("Keyworded"), "pt2", tmp_path)


def test_a_plugin_that_model_py_would_hide_gets_a_warning(tmp_path, plan_with):
    plan = plan_with("Bent")
    vars(plan)["plugins"] = (plan.plugins[0]._replace(module="model.layers"),)
    (warning,) = build(plan, "python", tmp_path).warnings
    assert "would import itself" in warning.message
