"""What a probe says of a module is judged by running the module."""

import re

import pytest
import torch

from modelkiln_service.catalog.component import NeedsTorch
from modelkiln_service.diagnostics import Code
from modelkiln_service.registry import Registry
from modelkiln_service.registry.python.probe.meta_device import construction_device
from modelkiln_service.shapes import DType, evaluate
from tests.backends.support import eager, weights
from tests.registry.helpers import direct, error_of, shapes_of
from tests.support import module_of, planned


@pytest.mark.parametrize(
    ("what", "shape", "result", "constraints"),
    [
        ("stem", ["B", 3, "H", 20], "[B, 4, (H - 5) // 4, 3]", ["H >= 9"]),
        ("patches", ["B", "T"], "[B, T // 4]", ["T % 4 == 0"]),
        ("upsampled", [2, 3, "T"], "[2, 3, T + T // 2]", []),
        ("clipped", ["B", "T"], "[B, min(T, 40)]", []),
        ("folded", ["B", "T", 2], "[B * T, 2]", []),
        ("stepped", ["B", "T", 2], "[B, T, 2]", []),
        ("squeezed", ["B", 1, 3], "[B, 3]", ["B >= 2"]),
        ("through_numpy", ["B", "T"], "[B, 2 * T]", []),
        ("branching", ["B", 4], "[B, 4]", []),
    ],
)
def test_sizes_that_vary_come_out_as_formulas_that_torch_agrees_with(worker, what, shape, result, constraints):
    plan = planned(direct("specimens:Does", what, shape=shape), registry=worker)
    assert shapes_of(plan) == {"output": f"float32{result}"}
    assert plan.constraints.describe() == constraints
    model = module_of(plan)
    for size in (1, 2, 3, 8, 9, 10, 12, 45, 64):
        sizes = {"B": size % 3 + 1, "T": size, "H": size}
        if all(eval(constraint, {}, sizes) for constraint in constraints):
            actual = model(torch.randn([evaluate(each, sizes) for each in plan.inputs["x"].shape]))
            assert list(actual.shape) == [evaluate(each, sizes) for each in plan.outputs["output"].shape]


@pytest.mark.parametrize(
    ("what", "shape", "message"),
    [
        ("positives", [8, 64], "gives output a size on axis 0 that depends on the data"),
        ("positives", ["B", 64], "gives output a size on axis 0 that follows no formula"),
        ("two_ways", ["B", "T"], "gives output a size on axis 1 that follows no formula"),
        ("halved_in_numpy", ["B", "T"], "gives output a size on axis 1 that follows no formula"),
        ("nothing", ["B", 4], "returns a NoneType with no tensor in it"),
    ],
)
def test_a_shape_that_cannot_be_known_is_an_error(worker, what, shape, message):
    error = error_of(direct("specimens:Does", what, shape=shape), worker)
    assert error.code is Code.PLUGIN_FAILED
    assert message in error.message


@pytest.mark.parametrize(("shape", "dtype"), [([2, 5], "float32"), (["B", 5], "float32"), ([2, 4], "int64")])
def test_an_input_that_does_not_fit_is_reported_in_torchs_words(worker, shape, dtype):
    error = error_of(direct("specimens:Projection", 4, shape=shape, dtype=dtype), worker)
    assert error.code is Code.SHAPE_MISMATCH
    assert error.message.startswith(f"node n (NnModule) fails on {dtype}[")
    assert re.search(r"RuntimeError: (addmm: )?mat1 and mat2", error.message)


def test_a_mistake_in_the_module_is_placed_in_its_source(worker):
    error = error_of(direct("specimens:Does", "misspelt"), worker)
    assert error.code is Code.PLUGIN_FAILED
    assert re.search(r"AttributeError: 'Tensor' object has no attribute 'rellu' \(specimens.py:\d+\)$", error.message)


def test_a_module_that_needs_a_long_input_gets_one(worker):
    assert planned(direct("specimens:Does", "strided", shape=["B", "T"]), registry=worker).constraints.describe() == [
        "T >= 400"
    ]


def test_inputs_that_must_agree_become_a_constraint(worker):
    spec = direct("specimens:Sum") | {"inputs": {"a": {"shape": ["B", 4]}, "b": {"shape": ["N", 4]}}}
    spec["nodes"][0]["inputs"] = {"left": "a", "right": "b"}
    assert planned(spec, registry=worker).constraints.describe() == ["N == B"]


def test_a_width_that_the_weights_fix_becomes_a_constraint(worker):
    plan = planned(direct("specimens:Projection", 37, shape=["B", "D"]), registry=worker)
    assert plan.constraints.describe() == ["D == 37"]


def test_tuples_and_mappings_become_ports(worker):
    x = torch.randn(3, 4)
    plan = planned(direct("specimens:Does", "pair") | {"outputs": {"sum": "n.output_1"}}, registry=worker)
    torch.testing.assert_close(module_of(plan)(x), x.sum(1))
    for what in ("named", "named_tuple", "fields"):
        plan = planned(direct("specimens:Does", what) | {"outputs": {"b": "n.best", "m": "n"}}, registry=worker)
        assert shapes_of(plan) == {"b": "int64[B]", "m": "float32[B]"}
        torch.testing.assert_close(module_of(plan)(x), (x.argmax(1), x.mean(1)))


def test_a_class_gets_tuples_and_keyword_only_inputs_as_it_declares_them(worker):
    spec, x = direct("specimens:Gated", [2, 3], stride=[1, 2]), torch.randn(3, 4)
    spec["nodes"][0]["inputs"] = ["x", "x"]
    torch.testing.assert_close(module_of(planned(spec, registry=worker))(x), x * x.sigmoid())


@pytest.mark.parametrize(
    ("name", "message"),
    [("RandomFeatures", "keeps random values outside its state dict"), ("Auxiliary", "other results in training")],
)
def test_a_module_that_runs_and_would_still_break_the_model_is_refused(worker, name, message):
    assert message in error_of(direct(f"specimens:{name}"), worker).message


def test_a_probe_leaves_no_fake_tensor_in_a_plugins_globals(worker, tmp_path):
    plan = planned(direct("specimens:CachesATable"), registry=worker)
    assert weights(plan, tmp_path)["n.offsets"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x[0]),
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x.unique(),
        lambda x: x[x > 0],
        lambda x: torch.equal(x, x),
        lambda x: torch.zeros(x.long()[0]),
        lambda x: x.long().repeat_interleave(x.long()),
        lambda x: x + torch.ones(3, device="cpu"),
        lambda x: torch.cat([x, torch.ones(3, device="cpu")]),
    ],
)
def test_a_constructor_that_needs_real_tensors_gets_them(use):
    assert construction_device(lambda: torch.ones(3).exp()) == "meta"
    assert construction_device(lambda: use(torch.ones(3))) == "cpu"


def test_a_module_may_be_random_when_it_runs(worker):
    assert shapes_of(planned(direct("specimens:Noisy"), registry=worker)) == {"output": "float32[B, 4]"}


@pytest.mark.parametrize(
    ("node", "shape", "macs"),
    [
        (["Projection", 4, 5], ["B", "T", 4], "20 * B * T"),
        (["Does", "attended"], ["B", 2, "T", 4], "16 * B * T * T"),
        (["Does", "stem"], [1, 3, 9, 9], "2352"),
        (["Recurrent", 4, 3], [5, "B", 4], "420 * B"),
        (["Does", "squared_by_steps"], [3, "T", 2], "0"),
    ],
)
def test_multiply_accumulates_are_counted_where_a_formula_gives_them(worker, node, shape, macs):
    name, *arguments = node
    assert str(planned(direct(f"specimens:{name}", *arguments, shape=shape), registry=worker).macs) == macs


def test_a_large_module_is_not_allocated_to_be_validated(worker):
    spec = direct("specimens:Projection", 10**6, 10**6, bias=False, shape=["B", 10**6])
    plan = planned(spec, registry=worker)
    assert (plan.parameter_count, shapes_of(plan)) == (10**12, {"output": "float32[B, 1000000]"})


def test_a_large_module_is_not_allocated_to_find_that_its_constructor_fails(worker):
    assert "negative dimension" in error_of(direct("specimens:Mismade", 10**7), worker).message


def test_weights_come_from_the_constructor_under_the_seed(worker, tmp_path):
    plan = planned(direct("specimens:Stateful", dtype="bfloat16"), registry=worker, dtype="bfloat16")
    assert {tensor.name: (tensor.dtype, tensor.aliases) for tensor in plan.tensors} == {
        "n.steps": (DType.INT64, ()),
        "n.noise": (DType.BFLOAT16, ()),
        "n.first.weight": (DType.BFLOAT16, ("n.again.weight",)),
        "n.first.bias": (DType.BFLOAT16, ("n.again.bias",)),
    }
    assert (plan.parameter_count, plan.portable) == (20, False)
    first, again, other = (weights(plan, tmp_path, seed=seed) for seed in (1, 1, 1 + 2**32))
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    assert not any(torch.equal(first[name], other[name]) for name in ("n.noise", "n.first.weight"))
    assert eager(plan, tmp_path)(torch.ones(2, 4, dtype=torch.bfloat16)).shape == (2, 4)


def test_lazy_parameters_are_refused(worker):
    assert "has the lazy parameter weight" in error_of(direct("specimens:Lazy", 3), worker).message


def test_a_process_that_may_not_import_uses_a_workers_probe_whatever_the_symbols_are_called(worker, settings):
    front = Registry(settings)
    with pytest.raises(NeedsTorch):
        planned(direct("specimens:Projection", 4, 17), registry=front)
    planned(direct("specimens:Projection", 4, 17), registry=worker)
    plan = planned(direct("specimens:Projection", 4, 17, shape=["Rows", 4]), registry=front)
    assert (shapes_of(plan), plan.parameter_count) == ({"output": "float32[Rows, 17]"}, 85)
