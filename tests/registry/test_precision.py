"""A plugin's tensors keep the dtypes that it needs. The judge is the module itself, cast by hand."""

import pytest
import torch

from modelkiln_service.diagnostics import Code
from tests.backends.support import LOADERS, build, eager, weights
from tests.registry.helpers import direct, dtypes_of, error_of
from tests.support import analysed, module_of, planned


def spec_of(name, **kwargs):
    return direct(f"tables:{name}", shape=["B", "T", 8], dtype="floating", **kwargs)


def rotated(linear, x):
    return linear(x) * (torch.arange(x.size(1)).float()[:, None] * 0.3 ** torch.arange(8.0)).cos().to(x.dtype)


@pytest.mark.parametrize(("name", "kwargs"), [("Rotary", {}), ("Rotary", {"persistent": True}), ("CasualRotary", {})])
def test_a_table_of_frequencies_is_not_rounded(worker, tmp_path, name, kwargs):
    analysis = analysed(spec_of(name, **kwargs), registry=worker, dtype="bfloat16")
    assert not analysis.diagnostics
    model, x = eager(analysis.plan, tmp_path), torch.randn(1, 2048, 8).bfloat16()
    assert dtypes_of(model.n) == {"linear.weight": x.dtype, "linear.bias": x.dtype, "rates": torch.float32}
    assert torch.equal(model(x), rotated(model.n.linear, x))


def test_sparing_a_table_changes_no_other_seeded_value(worker, tmp_path):
    spec = spec_of("Rotary", persistent=True)
    full, half = (weights(planned(spec, registry=worker, dtype=each), tmp_path) for each in ("float32", "bfloat16"))
    assert torch.equal(half["n.linear.weight"], full["n.linear.weight"].bfloat16())
    assert torch.equal(half["n.rates"], full["n.rates"])


@pytest.mark.integration
@pytest.mark.parametrize("format_name", LOADERS)
@pytest.mark.parametrize("persistent", [False, True])
def test_a_table_is_not_rounded_in_a_compiled_file(worker, tmp_path, format_name, persistent):
    plan = planned(spec_of("Rotary", persistent=persistent), registry=worker, dtype="float16")
    loaded, x = LOADERS[format_name](build(plan, format_name, tmp_path).path), torch.randn(1, 2048, 8).half()
    torch.testing.assert_close(loaded(x), rotated(eager(plan, tmp_path).n.linear, x), rtol=0, atol=5e-3)


def test_a_table_that_would_widen_the_results_is_rounded_with_a_warning(worker):
    analysis = analysed(spec_of("RotaryAndOffset"), registry=worker, dtype="bfloat16")
    (warning,) = analysis.diagnostics
    assert warning.code is Code.ROUNDED_TENSOR
    assert "has offset rounded to bfloat16" in warning.message
    model = module_of(analysis.plan)
    assert (model.n.rates.dtype, model.n.offset.dtype) == (torch.float32, torch.bfloat16)
    assert model(torch.ones(1, 3, 8, dtype=torch.bfloat16)).dtype is torch.bfloat16


@pytest.mark.parametrize(
    ("name", "dtype", "kept"),
    [
        ("Router", "bfloat16", {"gate.weight": torch.float32, "gate.bias": torch.float32}),
        ("Phases", "bfloat16", {"turns": torch.complex64}),
        ("Precise", "float32", {"mix": torch.float64}),
    ],
)
def test_a_module_that_needs_its_own_dtypes_has_them(worker, tmp_path, name, dtype, kept):
    model = eager(planned(spec_of(name), registry=worker, dtype=dtype), tmp_path)
    assert dtypes_of(model.n) == kept
    theirs, x = type(model.n)(), torch.randn(2, 3, 8).to(getattr(torch, dtype))
    theirs.load_state_dict(model.n.state_dict())
    assert torch.equal(model(x), theirs(x))


def test_mixed_dtypes_are_noticed_in_a_module_that_is_too_large_to_run(worker):
    plan = planned(spec_of("Wide"), registry=worker, dtype="bfloat16")
    assert {tensor.dtype for tensor in plan.tensors} == {"bfloat16"}
    spec = direct("specimens:Projection", 4, 10**8, shape=[2, 4], dtype="int64")
    assert "must have one dtype" in error_of(spec, worker).message
