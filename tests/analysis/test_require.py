"""`require`, judged by Python's own evaluation of each condition at every small size."""

import io
import itertools
import math

import pytest
import torch

from modelkiln import builder, torch_compat
from modelkiln_service.backends.verification.sizes import least_sizes, typical_sizes
from modelkiln_service.diagnostics import DiagnosticError
from modelkiln_service.plan.digest import plan_digest
from modelkiln_service.plan.flatten import flatten
from modelkiln_service.spec.writing import write_spec
from tests.backends.support import LOADERS, build
from tests.builder.helpers import opened, spec_of
from tests.support import analysed, module_of, planned

CONDITIONS = [
    "T <= limit",
    "2 < T <= 9 and B >= 2",
    "T % 4 == 0",
    "not T % 3",
    "T != 1",
    "T != 3 and T != 4 and B != T",
    "T < 3 or B == 1",
    "B == 1 or T > 8",
    "B == 1 or T % (B - 1) == 0",
    "not (T > 4 and B > 2)",
    "T / 4 > 2.5",
    "T / B == 3.5",
    "int(T * 0.7) == 7",
    "ceil(T / 4) * 4 != T",
    "sqrt(T) == int(sqrt(T))",
    "T in (5, 7, 11)",
    "min(B, T) >= 2 and max(B, T, 3) <= 10",
    "abs(T - B) > 2",
    "B * T == 12",
    "T ** 2 <= 50",
    "(T - 5) // -2 < 0",
    "window is None or T <= window",
]
ANY_OF = [
    "int(T * 0.7) == 7 or sqrt(T) == int(sqrt(T)) or (abs(T - B) > 9 and T != 12) or ceil(T / 4) == B",
    "min(B, T) < 4 or max(B, T, 3) ** 2 <= 90 or (T - 5) // -2 < -3",
]
NAMES = {"limit": 8, "window": None, "ceil": math.ceil, "sqrt": math.sqrt}
SIZES = [{"B": batch, "T": length} for batch, length in itertools.product(range(1, 5), range(1, 14))]
BLOCK = """
    modelkiln: 1
    inputs: {x: {shape: [B, T, 2]}}
    blocks:
      Half:
        params: {most: 4}
        inputs: {x: {shape: [_, L, _]}}
        require: [L <= most, M != 2]
        nodes: [{expr: "x[:, ::2]", expect: [_, M, _]}]
    nodes:
      - {expr: "x[:, ::2]"}
      - {id: half, type: Half, params: {most: 6}}
"""


def requiring(*conditions, **inputs):
    nodes = [{"id": "fc", "type": "Linear", "params": {"out_features": 2}}]
    head = {"modelkiln": 1, "params": {"limit": 8, "window": None}, "inputs": {"x": ["B", "T", 2], **inputs}}
    return head | {"require": list(conditions), "nodes": nodes}


def is_true(condition, sizes):
    return bool(eval(condition, NAMES | sizes))


def takes(forward, sizes, *more):
    try:
        forward(torch.zeros(sizes["B"], sizes["T"], 2), *more)
    except Exception as error:
        assert "the model requires" in str(error) or "Guard failed" in str(error)  # pt2 checks ranges itself.
        return False
    return True


@pytest.mark.parametrize("condition", CONDITIONS)
def test_a_condition_is_reported_chosen_for_and_checked(condition):
    plan = planned(requiring(condition))
    module, flat = module_of(plan), planned(flatten(plan))
    for sizes in SIZES:
        expected = is_true(condition, sizes)
        assert all(is_true(each, sizes) for each in plan.constraints.describe()) == expected, sizes
        assert takes(module, sizes) == expected, sizes
    for sizes in SIZES[::9]:
        assert analysed(requiring(condition), sizes=sizes).valid == is_true(condition, sizes), sizes
    for sizes in typical_sizes(plan), least_sizes(plan.constraints), plan.constraints.example({"T": 500, "B": 9}):
        assert is_true(condition, sizes)
    assert min(typical_sizes(plan).values()) > 1
    assert (plan_digest(flat), flat.constraints.describe()) == (plan_digest(plan), plan.constraints.describe())


@pytest.mark.integration
@pytest.mark.parametrize("format_name", LOADERS)
def test_every_file_checks_every_kind_of_condition(format_name, tmp_path):
    for conditions in ANY_OF, ["T <= 9", "T % 2 == 1", "B < 3 or T / 2 > 3", "B == 1 or T % (B - 1) == 0"]:
        built = build(planned(requiring(*conditions)), format_name, tmp_path)
        loaded = LOADERS[format_name](built.path)
        assert not built.warnings
        for sizes in SIZES:
            assert takes(loaded, sizes) == all(is_true(each, sizes) for each in conditions), sizes


@pytest.mark.integration
def test_pt2_refuses_a_condition_that_it_could_not_load(tmp_path):
    plan = planned(requiring(" or ".join(f"(B == {n} and T > {n})" for n in range(2, 22))))
    with pytest.raises(DiagnosticError, match="would take too long to load"):
        build(plan, "pt2", tmp_path)


def test_the_error_names_the_condition_and_the_sizes():
    module = module_of(planned(requiring("T < limit or B == 1"), check_inputs=True))
    saved = io.BytesIO()
    torch_compat.save(torch_compat.script(module), saved)
    for forward in module, torch_compat.load(io.BytesIO(saved.getvalue())):
        with pytest.raises(Exception, match="the model requires T < 8 or B == 1, and T is 9, and B is 2"):
            forward(torch.zeros(2, 9, 2))


def test_a_blocks_conditions_are_on_the_sizes_that_reach_it():
    plan = planned(BLOCK)
    module = module_of(plan)
    assert [length for length in range(1, 20) if takes(module, {"B": 1, "T": length})] == [1, 2, 3, 4, 9, 10, 11, 12]
    assert plan.constraints.describe() == ["T <= 12", "(T + 3) // 4 != 2"]


def test_a_size_of_an_input_that_is_not_passed_counts_as_zero():
    optional = {"past": {"shape": ["P"], "optional": True}, "mask": {"shape": ["S"], "optional": True}}
    module = module_of(planned(requiring("P + T <= 6", "S == T", **optional)))
    assert [takes(module, {"B": 1, "T": length}) for length in (6, 7)] == [True, False]
    assert [takes(module, {"B": 1, "T": length}, torch.zeros(2)) for length in (4, 5)] == [True, False]
    assert [takes(module, {"B": 1, "T": length}, None, torch.zeros(3)) for length in (3, 4)] == [True, False]


@pytest.mark.parametrize(
    ("conditions", "message"),
    [
        (["limit > 9"], "`limit > 9`, which can never hold where limit is 8"),
        (["T <= 4", "T > 4"], "`T > 4`, which can never hold where T <= 4"),
        (["T != 4", "T == 4"], "`T != 4`, which can never hold where T == 4"),
        (["T < 3 or T > 9", "T in (4, 5)"], "`T in (4, 5)`, which can never hold where T < 3 or T > 9"),
        (["T / 4 < 0"], "`T / 4 < 0`, which can never hold"),
        (
            [f"T != {n}" for n in range(2, 103)],
            "`T != 102`, which is one of more than 100 conditions that have `or`, `!=` or floats",
        ),
        (["T + 1"], "`T + 1`, which is neither true nor false"),
        (["U > 1"], "`U > 1`, which uses the name U, which is no param or size here"),
        (["T // 0 > 1"], "`T // 0 > 1`, which divides by zero, in `T // 0`"),
        (["log(T) > 1"], "`log(T) > 1`, which cannot call log with these arguments, in `log(T)`"),
        (["T == 'a'"], "`T == 'a'`, which cannot work with 'a', in `T == 'a'`"),
    ],
)
def test_a_bad_condition_gets_one_error(conditions, message):
    assert [each.message for each in analysed(requiring(*conditions)).diagnostics] == [f"the model requires {message}"]


def test_sizes_that_break_a_condition_are_refused():
    (error,) = analysed(requiring("T < 8 or B == 1"), sizes={"B": 2, "T": 9}).diagnostics
    assert (error.code, error.message) == ("constraint-broken", "T cannot be 9: the model needs T < 8 or B == 1")


@pytest.mark.integration
def test_conditions_are_in_the_digest_and_survive_every_notation():
    spec = requiring("T <= limit", "B != 2")
    digest = plan_digest(plan := planned(spec))
    assert digest != plan_digest(planned(requiring("T <= limit"))) != plan_digest(planned(requiring()))
    assert plan_digest(planned(spec_of(model := opened(spec)))) == digest
    assert model.to_proto().version == 2
    x = builder.Input("x", shape=["B", "T", 2])
    made = builder.Model(x, builder.Layer("Linear", "fc", out_features=2)(x), require=["T <= 8", "B != 2"])
    assert plan_digest(planned(spec_of(made))) == digest
    assert plan_digest(planned(write_spec(spec_of(model), "yaml").content.decode())) == digest
    with pytest.raises(DiagnosticError, match="no conditions on sizes, and the model requires T <= 8"):
        write_spec(flatten(plan, with_shapes=True), "mlnode")
