"""A module that modelkiln generated is captured as a spec with the same keys and results."""

import pytest
import torch

import modelkiln
from modelkiln_service.example_inputs import integers_below, seeded_inputs
from modelkiln_service.registry import built_in
from tests.capture.support import assert_same, captured, round_trip
from tests.families.sparse_configs import drawn
from tests.presets.test_presets import SMALL
from tests.support import REGISTRY, module_of, planned

pytestmark = pytest.mark.integration

BITS = integers_below(2)
SIZES = [{"B": 1, "T": 5, "N": 6, "E": 9, "H": 48, "W": 64}, {"B": 3, "T": 19, "N": 11, "E": 4, "H": 64, "W": 48}]


def assert_recaptured(model, plan, all_sizes=SIZES, *, keep_optional=False):
    """With only its required inputs, and with all. It gives the second capture, and its Plan."""
    required = tuple(name for name, each in plan.inputs.items() if not each.optional)
    for names in dict.fromkeys([required, tuple(plan.inputs)]):
        types = {name: plan.inputs[name] for name in names}
        inputs = {
            name: {"shape": [n if isinstance(n, int) else str(n) for n in each.shape], "dtype": str(each.dtype)}
            | {"optional": keep_optional and each.optional}
            for name, each in types.items()
        }
        result = captured(model, inputs)
        tensors = (seeded_inputs(types, sizes, booleans=BITS, integers=integers_below(4)) for sizes in all_sizes)
        calls = [dict(zip(types, each, strict=True)) for each in tensors]
        calls += [{name: calls[-1][name] for name in required}] if keep_optional else []
        again = assert_same(model, result.text, *calls, tolerance=1e-3)
    return result, again


@pytest.mark.parametrize("name", built_in.preset_names())
def test_each_preset_with_and_without_its_optional_inputs(name):
    torch.manual_seed(0)
    plan = planned(REGISTRY.preset(name), overrides=SMALL.get(name), check_inputs=True)
    sizes = SIZES[:1] if name == "resnet50" else SIZES
    _, again = assert_recaptured(module_of(plan), plan, sizes, keep_optional=True)
    assert again.constraints.describe() == plan.constraints.describe()
    assert again.inputs == plan.inputs


def test_a_module_that_a_server_loaded_comes_back_through_it(kiln):
    model, tokens = kiln.load("sparse_moe"), torch.randint(256, (3, 5))
    again = kiln.load(modelkiln.capture(model, {"tokens": {"shape": ["B", "T"], "dtype": "int64"}}))
    again.load_state_dict(model.state_dict())
    torch.testing.assert_close(again(tokens), model(tokens))


@pytest.mark.parametrize(
    ("family", "function"), [("mamba2", "mamba2_scan"), ("qwen3_5_text", "gated_delta_rule"), ("gpt_oss", "attention")]
)
def test_a_helper_that_loops_is_its_formula_function_again(family, function):
    plan = planned(drawn(family, 1))
    sizes = plan.constraints.example(dict.fromkeys(plan.constraints.domains, 7) | {"B": 1})
    assert f"{function}(" in assert_recaptured(module_of(plan), plan, [sizes])[0].text


def test_requirements_and_the_dropout_of_attention_come_back():
    plan = planned(
        """
        modelkiln: 1
        inputs: {x: {shape: [B, 2, T, 4]}}
        require: [T <= 99, T % 2 == 1]
        nodes: [{id: y, expr: "drop_path(attention(x, x, x, dropout_p=0.25), 0.5)"}]
        """
    )
    result, again = assert_recaptured(module_of(plan), plan)
    assert "dropout_p=0.25" in result.text
    assert again.constraints.describe() == plan.constraints.describe()


def _rope(x, theta):
    return x * theta


def test_a_users_function_with_a_helpers_name_is_their_own():
    assert "x * 3" in round_trip(Own()).text


class Own(torch.nn.Module):
    def forward(self, x):
        return _rope(x, 3)
