"""At every size that the spec allows, a pt2 or ONNX file is right, or it raises and the build warns of that."""

from pathlib import Path

import pytest
import sympy
import torch

from modelkiln_service.backends.export.conditions import holds, python_text, scan, where_false
from modelkiln_service.backends.onnx.decompositions import ONNX_DECOMPOSITIONS
from modelkiln_service.backends.verification.sizes import typical_sizes
from modelkiln_service.diagnostics import DiagnosticError
from modelkiln_service.registry import Registry, RegistrySettings
from modelkiln_service.shapes import Constraints
from tests.backends.support import LOADERS, assert_agrees, build, eager
from tests.support import planned

both = pytest.mark.parametrize("format_name", ["pt2", pytest.param("onnx", marks=pytest.mark.integration)])


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    settings = RegistrySettings(tmp_path_factory.mktemp("registry"), (Path(__file__).parent / "library",))
    return Registry(settings, may_import=True)


def plan_of(*nodes, **options):
    """Each node reads `x`, and is an output."""
    nodes = [
        {"id": f"n{at}"} | ({"expr": node} if isinstance(node, str) else node | {"inputs": "x"})
        for at, node in enumerate(nodes)
    ]
    outputs = {f"of_{node['id']}": node["id"] for node in nodes}
    spec = {"modelkiln": 1, "inputs": {"x": {"shape": ["B", "T", 2]}}, "nodes": nodes, "outputs": outputs}
    return planned(spec, **options)


def plugin(name):
    return {"type": "NnModule", "params": {"factory": f"branching:{name}"}}


def exported(plan, format_name, folder):
    path, warnings = build(plan, format_name, folder)
    return LOADERS[format_name](path), eager(plan, folder), [warning.message for warning in warnings]


def ramp(batch, length):
    return [torch.arange(2.0 * batch * length).sin().view(batch, length, 2)]


@both
def test_both_sides_of_a_formulas_choice_are_kept(tmp_path, format_name):
    choices = (
        *("x * 2 if T > 100 else x", "x * (T > 100)", "x > 0 if 2 < T < 101 else x < 0"),
        *("x * (2 if T > 100 and B != 2 else 0.5)", "x * (3 if not T % 101 == 0 or B < 2 else T)"),
    )
    file, model, warnings = exported(plan_of(*choices), format_name, tmp_path)
    assert warnings == []
    for sizes in (1, 1), (1, 100), (1, 101), (2, 101), (3, 202):
        assert_agrees(file, model, ramp(*sizes))


@both
def test_torchs_choice_of_a_kernel_limits_no_size(tmp_path, format_name):
    file, model, warnings = exported(plan_of("cdist(x, x[0, :1] + 3)[:, :30] * min(T, 30)"), format_name, tmp_path)
    assert warnings == []
    for length in 1, 25, 26, 31, 300:
        assert_agrees(file, model, ramp(2, length))


@pytest.mark.integration
@both
@pytest.mark.parametrize(
    "node, condition",
    [
        (plugin("PastAHundred"), "T <= 100"),
        (plugin("AfterCdist"), "T <= 100"),
        (plugin("ByFloats"), "-(-(T / 3) // 1) <= 33.5"),
        (plugin("ByArea"), "B * T <= 100"),
        (plugin("ByRemainder"), "T % 101 != 0"),
        ("scaled_dot_product_attention(x, x, x, is_causal=T > 100)", "T <= 100"),
    ],
    ids=["late-difference", "after-cdist", "floats", "two-axes", "remainder", "flag"],
)
def test_a_lost_branch_is_warned_of_and_raises(tmp_path, registry, format_name, node, condition):
    file, model, warnings = exported(plan_of(node, registry=registry), format_name, tmp_path)
    assert warnings == [
        f"model.{format_name} does not take every size that the spec allows, and raises an error at the others: "
        f"torch.export assumed {condition}"
    ]
    for length in 1, 26, 99:
        assert_agrees(file, model, ramp(1, length))
    with pytest.raises(Exception, match="this file was exported for sizes with") as caught:
        file(*ramp(1, 101))
    assert condition in str(caught.value)


def test_a_boundary_too_far_out_to_try_is_still_warned_of(tmp_path, registry):
    (warning,) = exported(plan_of(plugin("FarOut"), registry=registry), "pt2", tmp_path)[2]
    assert warning.endswith("assumed T <= 1000000000")


@both
def test_a_branch_that_the_constraints_decide_limits_nothing(tmp_path, registry, format_name):
    plan = plan_of(plugin("PastAHundred"), "x + ones([1, 64, 2])[:, :T]", registry=registry)
    assert plan.constraints.describe() == ["T <= 64"]
    file, model, warnings = exported(plan, format_name, tmp_path)
    assert warnings == []
    assert_agrees(file, model, ramp(2, 64))


@both
def test_a_harmless_shortcut_for_one_size_limits_nothing(tmp_path, registry, format_name):
    file, model, warnings = exported(plan_of(plugin("ShortcutForOne"), registry=registry), format_name, tmp_path)
    assert warnings == []
    assert_agrees(file, model, ramp(2, 1))


@pytest.mark.parametrize("name, length", [("UnclampedForOne", 1), ("AtOneFloat", 300)])
def test_a_branch_that_ordinary_samples_miss_is_warned_of_and_raises(tmp_path, registry, name, length):
    file, _, warnings = exported(plan_of(plugin(name), registry=registry), "pt2", tmp_path)
    assert len(warnings) == 1
    with pytest.raises(RuntimeError, match="this file was exported for sizes with"):
        file(*ramp(1, length))


@pytest.mark.integration
@pytest.mark.parametrize("text", ["any(x[:, 2:] > 0, 1)", "any(x[:, 2:] > 0, 1) * x[:, 1]"])
def test_a_fault_at_the_least_sizes_is_not_put_down_to_an_axis_of_one(tmp_path, monkeypatch, text):
    for function in torch.any, torch.Tensor.any:
        monkeypatch.setitem(
            ONNX_DECOMPOSITIONS, function, lambda x, dim, **_: (x.sum(dim) > 0) | (torch.ones_like(x).sum(dim) == 0)
        )
    with pytest.raises(DiagnosticError, match=r"gives other results in ONNX Runtime at B=\d, T=2"):
        build(plan_of(text), "onnx", tmp_path)


@pytest.mark.integration
@both
def test_integers_and_truths_are_exact_at_every_length(tmp_path, format_name):
    formulas = (
        *("any(x[:, 2:] > 0, 1)", "all(x[:, 2:] > 0, 1)", "div(long(x * 2e9), 10, rounding_mode='trunc')"),
        *("long(linspace(0, T - 1, T))", "linspace(-1, 1, T) >= 0", "long(linspace(0, 10, T))"),
    )
    file, model, warnings = exported(plan_of(*formulas), format_name, tmp_path)
    assert warnings == []
    for length in *range(1, 200), 4100:
        assert_agrees(file, model, ramp(1, length), tolerance=0)


def test_example_sizes_stay_small_where_one_symbol_takes_from_another():
    inputs = {"x": {"shape": ["T"]}, "y": {"shape": ["S"]}}
    nodes = [{"id": "a", "expr": "x[S:]"}, {"id": "b", "expr": "y[T:]"}]
    one, opposed = (typical_sizes(planned({"modelkiln": 1, "inputs": inputs, "nodes": nodes[:n]})) for n in (1, 2))
    assert one["S"] + 2 <= one["T"] < 20
    assert max(opposed.values()) < 40


@pytest.mark.integration
def test_onnx_resizes_as_torch_does_at_every_length(tmp_path):
    line, image = "transpose(x, 1, 2)", "x[:, None]"
    resizes = [
        *(f"interpolate({line}, size=[14], mode='{mode}')" for mode in ("nearest", "nearest-exact", "linear", "area")),
        *(f"interpolate({line}, scale_factor=1.25, mode='{mode}')" for mode in ("nearest", "nearest-exact", "linear")),
        *(f"interpolate({image}, scale_factor=1.25, mode='{mode}')" for mode in ("nearest", "bilinear", "bicubic")),
        *(f"interpolate({image}, [7, 3], mode='{mode}', antialias=True)" for mode in ("bilinear", "bicubic")),
        *(f"interpolate({line}, scale_factor=41)", f"interpolate({line}, size=[1], mode='linear')"),
    ]
    file, model, warnings = exported(plan_of(*resizes), "onnx", tmp_path)
    assert warnings == []
    for length in range(1, 130):
        assert_agrees(file, model, ramp(1, length))


@pytest.mark.integration
def test_onnx_keeps_constants_that_the_dtype_would_round(tmp_path):
    for dtype, formulas in ("float16", ["x * 1e4 * 1e-8", "x / 1e5", "abs(x)"]), ("float64", ["x * 0.1", "x * 1e-60"]):
        file, model, _ = exported(plan_of(*formulas, dtype=dtype), "onnx", tmp_path)
        (x,) = [each.to(getattr(torch, dtype)) for each in ramp(2, 3)]
        rtol = 4 * torch.finfo(x.dtype).eps
        torch.testing.assert_close(file(x), model(x), rtol=rtol, atol=rtol * torch.finfo(x.dtype).tiny)


B, T = sympy.symbols("B T", integer=True)


@pytest.mark.parametrize(
    "condition",
    [T <= 100, sympy.Ne(T, 1), sympy.Ne(T, 48), T >= 8, sympy.Ne(T % 12, 0), B * T < 90, (T <= 20) | sympy.Eq(B, 2)],
    ids=python_text,
)
def test_a_condition_has_counterexamples_just_where_counting_finds_them(condition):
    constraints = Constraints()
    axes = {each: constraints.declare(each.name) for each in (B, T)}
    assert constraints.divisible(axes[T], 8) and constraints.at_least(64, axes[T])
    allowed = [{"B": batch, "T": length} for batch in range(1, 13) for length in range(8, 65, 8)]
    broken = [sizes for sizes in allowed if not condition.subs({B: sizes["B"], T: sizes["T"]})]
    found = [part.example() for part in where_false(condition, axes, constraints)]
    scanned = [*scan(condition, axes, constraints, {"B": 3, "T": 16})]
    assert bool(found) == bool(broken)
    assert all(sizes in broken and not holds(condition, axes, sizes) for sizes in found + scanned)
