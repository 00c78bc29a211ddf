"""Key rules on headers alone: which keys they give, and what they refuse."""

from types import SimpleNamespace

import pytest

from modelkiln.v1 import recipe_pb2
from modelkiln.weights.recipe import Copy, RecipeTensor, read_recipe, write_recipe
from modelkiln_service.diagnostics import DiagnosticError
from modelkiln_service.shapes import DType
from modelkiln_service.weights import conversions
from modelkiln_service.weights.key_rules import apply_key_rules
from modelkiln_service.weights.saving import saved_tensors
from tests.key_rules.support import Everywhere, errors, header, rules_of
from tests.key_rules.test_reading import from_file

EXPERTS = """
- {from: ["**.experts.{e}.gate_proj.weight", "**.experts.{e}.up_proj.weight"], to: "**.experts.gate_up_proj",
   steps: [{stack: e}, {concatenate: 1}]}
- {from: "**.experts.{e}.down_proj.weight", to: "**.experts.down_proj", steps: [{stack: e}]}
"""


def table(shapes):
    return {key: header("float32", *shape, name=key) for key, shape in shapes.items()}


def origins(rules, keys, places):
    """For each key that results, the checkpoint's key."""
    shapes = keys if isinstance(keys, dict) else dict.fromkeys(keys, (2,))
    tensors = apply_key_rules(rules_of(rules), table(shapes), places).tensors
    return {key: each.source.file.name for key, each in tensors.items()}


def test_rules_apply_in_order_and_one_rule_can_swap_keys():
    rules = "[{ignore: x*}, {from: [a, b], to: [b, a]}, {from: a, to: c}]"
    assert origins(rules, ["a", "b", "x.y"], ()) == {"b": "a", "c": "b"}


def test_an_optional_prefix_is_added_or_removed_only_to_find_an_empty_place():
    found = origins("[{optional_prefix: m}]", ["a", "m.b", "c", "m.c", "d"], {"m.a", "b", "m.c"})
    assert found == {"m.a": "a", "b": "m.b", "m.c": "m.c", "c": "c", "d": "d"}


def test_a_key_that_may_be_unused_is_kept_where_it_has_a_place():
    assert origins("[{allow_unused: head.*}]", ["head.a", "head.b"], {"head.a"}) == {"head.a": "head.a"}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("LayerNorm.gamma", "LayerNorm.weight"),
        ("a.norm.beta", "a.norm.bias"),
        ("conv.weight_g", "conv.parametrizations.weight.original0"),
        ("conv.weight_v", "conv.parametrizations.weight.original1"),
        ("conv.parametrizations.weight.original0", "conv.weight_g"),
        ("conv.parametrizations.weight.original1", "conv.weight_v"),
    ],
)
def test_a_legacy_name_is_read_only_where_the_key_has_no_place(old, new):
    assert origins([], [old], {new}) == {new: old}
    assert origins("[{optional_prefix: m}]", [old], {f"m.{new}"}) == {f"m.{new}": old}
    assert origins([], [old], {old, new}) == origins([], [old], ()) == {old: old}
    assert origins([], [old, new], {new}) == {old: old, new: new}


def test_legacy_buffers_are_dropped_only_where_they_have_no_place():
    shapes = {"e.position_ids": (1, 8), "h.0.attn.bias": (1, 1, 8, 8), "h.0.attention.masked_bias": ()}
    shapes |= {"position_ids": (8,), "h.0.rotary_emb.inv_freq": (4,)}
    assert origins([], shapes, ()) == {}
    assert origins([], shapes, shapes).keys() == shapes.keys()


def test_a_learned_bias_is_not_taken_for_a_mask():
    shapes = {"attn.bias": (8,), "c_attn.bias": (8, 8), "my_position_ids": (8,)}
    assert origins([], shapes, ()).keys() == shapes.keys()


def test_a_tensor_that_is_not_used_is_not_judged():
    tensors = {"a": header("C64", 2), "b": header("C64", 2), "e.1": header("float32", 2)}
    applied = apply_key_rules(rules_of("[{ignore: a}, {from: 'e.{e}', to: e, steps: [{stack: e}]}]"), tensors, ())
    assert (applied.tensors, list(applied.unusable)) == ({}, ["b", "e"])


STACK = "{from: 'a.{e}', to: c, steps: [{stack: e}]}"
JOIN = "{from: [a, b], to: c, steps: [{concatenate: 0}]}"


@pytest.mark.parametrize(
    ("rule", "shapes", "reason"),
    [
        (STACK, {"a.0": [2], "a.999999999": [2]}, "there is a.0, but no a.1"),
        (STACK, {"a.0": [2], "a.1": [3]}, "the rule for a.0 cannot stack float32[2] and float32[3]"),
        (JOIN, {"b": [2]}, "there is b, but no a"),
        (JOIN, {"a": [2, 3], "b": [2]}, "the rule for a cannot concatenate float32[2, 3] and float32[2] on axis 0"),
        (
            JOIN,
            {"a": [2], "b": [3]},
            "the rule for a cannot concatenate unequal parts without their sizes: "
            "write {concatenate: {axis: 0, sizes: [2, 3]}}",
        ),
        ("{from: a, to: c}", {"a": [], "c": []}, "both c and a would become it | ignore one of the two"),
        (
            "{from: a, to: [c, d], steps: [{split: 0}]}",
            {"a": [3]},
            "the rule for a cannot split axis 0 of float32[3] into 2 equal parts",
        ),
        ("{from: c, steps: [{split: 1}]}", {"c": [3]}, "the rule for c cannot find axis 1 in float32[3]"),
        ("{from: c, steps: [{reshape: [2, -1]}]}", {"c": [3]}, "the rule for c cannot reshape float32[3] to [2, -1]"),
        ("{from: c, steps: [{permute: [1, 0]}]}", {"c": [3]}, "the rule for c cannot permute float32[3] by [1, 0]"),
    ],
)
def test_a_tensor_that_cannot_be_made(rule, shapes, reason):
    told = errors(apply_key_rules, rules_of(f"[{rule}]"), table(shapes), {"c"})
    assert told == [f"c cannot be made from the checkpoint: {reason}"]


def test_a_files_rule_that_keeps_its_keys_must_match():
    rules = from_file("[{from: absent, to: other}, {from: '*.nrom', steps: [{add: 1}]}]")
    told = errors(apply_key_rules, rules, table({"a.norm": [2]}), {"a.norm"})
    assert told == ["the key rule for '*.nrom' matches no tensor of the checkpoint"]


def test_a_misfit_is_reported_at_its_rule_and_another_rule_may_match_nothing():
    text = "- {from: absent, to: other}\n- {from: a, to: b, steps: [{reshape: [3]}]}"
    assert origins(text, ["c"], {"c"}) == {"c": "c"}
    with pytest.raises(DiagnosticError) as raised:
        apply_key_rules(from_file(text), table({"a": [2]}), {"b"})
    assert [(each.file, each.line) for each in raised.value.diagnostics] == [("rules.yaml", 2)]


def test_writing_needs_to_know_what_a_reshape_is_from():
    tensors = [SimpleNamespace(name="b", dtype=DType("float32"), size_bytes=8, weight=SimpleNamespace(shape=(2,)))]
    rule = {"from": "a", "to": "b", "steps": [{"reshape": [2]}]}
    assert errors(saved_tensors, rules_of([rule]), tensors) == [
        "the key rule for 'b' cannot be written: its reshape does not say from what | "
        "write {reshape: {from: [...], to: [2]}}, or make the rule read_only"
    ]
    assert [each.name for each in saved_tensors(rules_of([rule | {"read_only": True}]), tensors)] == ["b"]


TOO_MUCH = "the key rules take more than 10,000 operations on tensors"
SHUFFLE = {"from": "a", "steps": [{"split": {"sizes": [1, 1]}}, {"concatenate": 0}] * 8}


@pytest.mark.parametrize(
    ("rules", "shapes", "message"),
    [
        ([{"from": "a", "to": "a.{i}", "steps": [{"unstack": "i"}]}], {"a": [2**40, 0]}, TOO_MUCH),
        ([SHUFFLE] * 8, {"a": [2]}, TOO_MUCH),
        ([{"ignore": "b"}] * 1000, {f"a{number}": [] for number in range(1000)}, TOO_MUCH),
        ([{"allow_unused": "*b"}] * 1000, {"a" * 4000: []}, TOO_MUCH),
        ([{"from": "a", "steps": [{"add": 1}] * 11}] * 3, {"a": []}, "the key rules take a through over 32 steps"),
        (
            [{"from": "*", "to": "*" + "a" * 200}] * 30,
            {"a": []},
            "a key rule makes a key of more than 4,096 characters",
        ),
    ],
)
def test_rules_that_cost_too_much_are_refused(rules, shapes, message, monkeypatch):
    monkeypatch.setattr(conversions, "MAX_OPERATIONS", 10_000)
    assert errors(apply_key_rules, rules_of(rules), table(shapes), ()) == [message]


def test_a_recipe_leaves_out_a_tensor_that_needs_a_newer_release():
    turned = apply_key_rules(rules_of("[{from: a, steps: [{permute: [1, 0]}]}]"), table({"a": (2, 2)}), ()).tensors["a"]
    tensors = [
        RecipeTensor("own", (), "float32", (2, 2), turned),
        RecipeTensor("copied", (), "float32", (2, 2), turned, (Copy("head", turned),)),
        known := RecipeTensor("known", (), "float32", (2, 2), turned, (Copy("head", turned),)),
    ]
    message = recipe_pb2.Recipe.FromString(write_recipe(tensors, 0))
    assert message.tensors[0].WhichOneof("source") == "expression"
    message.tensors[0].expression.operands[0].ClearField("kind")
    message.tensors[1].copies[0].expression.ClearField("kind")
    assert read_recipe(message.SerializeToString()) == {"known": known}


@pytest.mark.integration
def test_a_checkpoint_of_the_size_of_deepseek_v3_is_within_the_limits():
    tensors = {
        f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj.{ending}": stored
        for ending, stored in [
            ("weight", header("float8_e4m3fn", 2048, 7168)),
            ("weight_scale_inv", header("float32", 16, 56)),
        ]
        for layer in range(3, 62)
        for expert in range(256)
        for name in ("gate", "up", "down")
    }
    applied = apply_key_rules(rules_of(EXPERTS), tensors, Everywhere()).tensors
    assert (len(tensors), len(applied)) == (90_624, 118)
    assert applied["model.layers.3.mlp.experts.gate_up_proj"].shape == (256, 4096, 7168)
    recipe = write_recipe([RecipeTensor(key, (), "bfloat16", each.shape, each) for key, each in applied.items()], 0)
    assert len(recipe) < 6 << 20
