"""Formulas as nodes of a model: what they can reach, and that an expanded spec means the same."""

import math

import pytest
import torch

from modelkiln import torch_compat
from modelkiln_service.plan.digest import plan_digest
from modelkiln_service.plan.flatten import flatten
from modelkiln_service.shapes import evaluate
from tests.support import EXAMPLES, analysed, module_of, planned


def spec(formula):
    return {
        "modelkiln": 1,
        "params": {"lambda": 0.5},
        "inputs": {"x": {"shape": ["B", "T", 4]}, "mask": {"shape": ["B", "T"], "optional": True}},
        "nodes": [
            {"id": "layers", "type": "Linear", "inputs": "x", "repeat": 3, "params": {"out_features": 4}},
            {"id": "halves", "type": "Split", "params": {"split_size_or_sections": 2, "dim": -1}},
            {"id": "relu", "expr": "halves.0 * halves.1"},
            {"id": "entrée", "expr": formula},
        ],
    }


@pytest.mark.parametrize(
    "formula",
    [
        "relu(relu) * lambda / sqrt(T)",
        "stack(layers[:], -1)",
        "layers[:][0] - layers[:][-2] + layers.2",
        "cat(layers[:][::-2] + [x], 1)",
        "cat(halves[:], -1)",
        "x if mask is None else x * mask[..., None]",
        "zeros(B, T) + arange(T) * len(layers[:])",
        "cat(topk(x, 2), -1)",
        "tril(ones(T, T)) if mask is None else tril(ones(T, T)) * mask[:, None, None, :]",
        "mask if mask is not None else ones(1)",
        "relu[:, :1] if training else relu",
    ],
)
def test_a_formula_scripts_and_survives_expansion(formula):
    plan = planned(spec(formula))
    expanded = planned(flatten(plan))
    assert plan_digest(expanded) == plan_digest(plan)
    model, twin, inputs = module_of(plan), module_of(expanded), (torch.randn(2, 3, 4), torch.rand(2, 3))
    twin.load_state_dict(model.state_dict())
    torch.testing.assert_close(torch_compat.script(model)(*inputs), twin(*inputs))


def test_the_smaller_branch_is_expanded_to_the_larger():
    model = spec("band if mask is None else band & (mask[:, None, None, :] != 0)")
    model["nodes"].insert(0, {"id": "band", "expr": "tril(ones(T, T)) > 0"})
    plan = planned(model)
    assert plan_digest(planned(flatten(plan))) == plan_digest(plan)
    module, x, mask = torch_compat.script(module_of(plan)), torch.randn(2, 3, 4), torch.tensor([[1.0, 1, 0], [0, 1, 1]])
    band = torch.ones(3, 3, dtype=torch.bool).tril()
    torch.testing.assert_close(module(x), band.expand(2, 1, 3, 3))
    torch.testing.assert_close(module(x, mask), band & mask.bool()[:, None, None])


def with_optional_size(formula):
    inputs = {"x": {"shape": ["B", 8]}, "y": {"shape": ["B", "T"], "optional": True}}
    return {"modelkiln": 1, "inputs": inputs, "nodes": [{"expr": formula}]}


def test_a_size_of_an_optional_input_can_be_used_where_it_is_there():
    plan = planned(with_optional_size("x if y is None else x * T"))
    assert plan_digest(planned(flatten(plan))) == plan_digest(plan)
    module, x = torch_compat.script(module_of(plan)), torch.randn(2, 8)
    torch.testing.assert_close((module(x), module(x, torch.ones(2, 5))), (x, x * 5))


@pytest.mark.parametrize("formula", ["x * T", "x * T if y is None else x", "x[:, :1] if y is None else y"])
def test_a_size_of_an_optional_input_is_refused_elsewhere(formula):
    (found,) = analysed(with_optional_size(formula)).diagnostics
    assert "needs the size T, and no tensor that is sure to be there has it" in found.message


@pytest.mark.parametrize(("formula", "advice"), [("x * x.shape[0]", "size(x) or size(x, axis)"), ("x.T", "t(x)")])
def test_a_tensor_attribute_is_pointed_to_its_function(formula, advice):
    (found,) = analysed(with_optional_size(formula)).diagnostics
    assert found.hint == f"a formula has functions, and no attributes: write {advice}"


def test_a_width_that_the_heads_do_not_divide_names_both_params():
    found = analysed(EXAMPLES / "slots.yaml", overrides={"width": 66}).diagnostics[0]
    assert found.message.endswith(", where n_heads is 4 and d_model is 66")


def one_formula(text, *more_nodes, length="T"):
    inputs = {"x": {"shape": ["B", length, 4]}, "extra": {"shape": ["B", length, length], "optional": True}}
    return {"modelkiln": 1, "inputs": inputs, "nodes": [{"id": "f", "expr": text}, *more_nodes]}


TABLE = {"id": "table", "type": "Embedding", "params": {"num_embeddings": 16, "embedding_dim": 2}}


@pytest.mark.parametrize(
    ("text", "constraints"),
    [
        ("arange(T)", ["T <= 16"]),
        ("expand(arange(2, T + 2)[None, :], B, -1)", ["T <= 14"]),
        ("unsqueeze(arange(T), 0)", ["T <= 16"]),
        ("clamp(arange(T), max=15)", []),
        ("arange(T)[:8]", []),
        ("arange(T) % 16", []),
    ],
)
def test_a_table_of_positions_bounds_the_length(text, constraints):
    assert planned(one_formula(text, TABLE)).constraints.describe() == constraints


def test_positions_past_the_end_of_a_table_are_refused():
    for spec, message in [
        (
            one_formula("arange(size(x, 1))", TABLE, length=17),
            "wants positions below 16, and f gives positions up to 16",
        ),
        (one_formula("x[..., arange(5)]"), "has positions up to 4, and axis 2 has size 4"),
    ]:
        (diagnostic,) = analysed(spec).diagnostics
        assert message in diagnostic.message


@pytest.mark.parametrize("length", ["int(T * 0.75)", "int(0.25 * T)", "ceil(T / 3)", "floor(T / 1.5)", "round(T)"])
def test_a_fraction_of_a_size_is_exact(length):
    plan = planned(one_formula(f"x[:, :{length}]"))
    module = torch_compat.script(module_of(plan))
    for size in range(1, 14):
        expected = eval(length, {"T": size, "ceil": math.ceil, "floor": math.floor})
        assert (
            module(torch.ones(1, size, 4)).size(1) == evaluate(plan.outputs["output"].shape[1], {"T": size}) == expected
        )


def test_a_number_or_a_flag_may_depend_on_an_optional_input():
    text = "scaled_dot_product_attention(x, x, x, extra, is_causal=extra is None)"
    text += " * (2 if extra is None else extra[..., :1])"
    module = torch_compat.script(module_of(planned(one_formula(text))))
    x, extra, attend = torch.randn(2, 3, 4), torch.randn(2, 3, 3), torch.nn.functional.scaled_dot_product_attention
    torch.testing.assert_close(module(x), 2 * attend(x, x, x, is_causal=True))
    torch.testing.assert_close(module(x, extra), attend(x, x, x, extra) * extra[..., :1])


@pytest.mark.parametrize("p", ["1.5", "inf", "1.5 if training else 0", "0 if training else -1", "2 if training else 0"])
def test_a_probability_is_checked_on_each_side_of_a_choice(p):
    for text in (f"dropout(x, {p})", f"scaled_dot_product_attention(x, x, x, dropout_p={p})"):
        (diagnostic,) = analysed(one_formula(text)).diagnostics
        assert "which is not from 0 to 1" in diagnostic.message


def test_nan_to_num_refuses_a_number_that_an_export_would_freeze():
    (found,) = analysed(spec("nan_to_num(relu, 1 / T)")).diagnostics
    assert "wants a fixed number as nan of nan_to_num" in found.message
