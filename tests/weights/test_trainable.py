"""`trainable`, and the overrides of `trainable`, `init` and `tie`. The judge is the module that model.py makes."""

import pytest
import torch

from modelkiln.builder import Block, Input, Layer, Model
from modelkiln_service.diagnostics import DiagnosticError
from modelkiln_service.plan.digest import plan_digest
from modelkiln_service.plan.flatten import flatten
from modelkiln_service.spec.writing import write_spec
from tests.backends.support import weights
from tests.builder.helpers import opened, spec_of
from tests.support import analysed, module_of, planned
from tests.weights.support import chain, linear, told

KEYS = [
    "embed.weight",
    *(f"layers.{n}.{key}" for n in (0, 1) for key in ("fc.weight", "fc.bias", "gain")),
    "head.weight",
]


def spec(model=None, block=None, **by_node):
    """`model` and `block` are their `trainable`. The others are more keys for the nodes of these ids."""

    def nodes(*listed):
        return [node | by_node.get(node.get("id"), {}) for node in listed]

    gain = {"id": "gain", "type": "Parameter", "params": {"shape": [4]}, "init": "ones"}
    return {
        "modelkiln": 1,
        "params": {"tune": False},
        "inputs": {"x": {"shape": ["B"], "dtype": "int64"}},
        "blocks": {"Step": {"trainable": block, "nodes": nodes(linear("fc", 4), gain, {"expr": "fc * gain"})}},
        "nodes": nodes(
            {"id": "embed", "type": "Embedding", "params": {"num_embeddings": 4, "embedding_dim": 4}},
            {"id": "layers", "type": "Step", "repeat": 2},
            {"id": "head", "type": "Linear", "params": {"out_features": 4, "bias": False}},
        ),
        "trainable": model,
    }


def keys(*parts):
    return {key for key in KEYS if any(part in key for part in parts)}


def trained(plan):
    return {key for key, each in module_of(plan).named_parameters(remove_duplicate=False) if each.requires_grad}


ON, OFF, TIED = {"trainable": True}, {"trainable": False}, {"tie": {"weight": "embed.weight"}}


@pytest.mark.parametrize(
    ("written", "overrides", "expected"),
    [
        (spec(False), {}, set()),
        (spec(embed=OFF), {}, keys("layers", "head")),
        (spec(block=False), {}, keys("embed", "head")),
        (spec("$tune", head=ON), {}, keys("head")),
        (spec("$tune", head=ON), {"tune": True}, keys("")),
        (spec(layers=OFF, gain=ON), {}, keys("embed", "gain", "head")),
        (spec(False, block=True), {}, keys("layers")),
        (spec(block=False, layers=ON), {}, keys("")),
        (spec(block={"fc.bias": True}, layers=OFF), {}, keys("embed", "bias", "head")),
        (spec(layers={"trainable": "$(index > 0)"}), {}, keys("embed", "layers.1", "head")),
        (spec({"**": False, "**.bias": True, "head": None}), {}, keys("bias")),
        (spec({"@Linear": False, "layers.1": True}), {}, keys("embed", "gain", "layers.1")),
        (spec(fc={"trainable": {"weight": False}}), {}, keys("embed", "bias", "gain", "head")),
        (spec(gain=ON), {"trainable": False}, keys("gain")),
        (spec(gain=ON), {"**.trainable": False}, set()),
        (spec(False), {"trainable": None}, keys("")),
        (spec(block=False), {"layers.0.trainable": True}, keys("embed", "layers.0", "head")),
        (spec(embed=OFF), {"embed.trainable": True, "@Linear.trainable": False}, keys("embed", "gain")),
        (spec(False), {"layers.*.fc.trainable": {"bias": True}}, keys("bias")),
        (spec(embed=OFF, head=TIED), {}, keys("layers")),
        (spec(False, embed=ON, head=TIED), {}, keys("embed", "head")),
        (spec(layers={"share": "one"}), {"layers.0.trainable": False}, keys("embed", "head")),
    ],
)
def test_the_nearest_setting_decides(written, overrides, expected):
    analysis = analysed(written, overrides=overrides)
    plan = analysis.plan
    assert analysis.diagnostics == ()
    assert trained(plan) == expected
    assert plan.frozen_parameter_count == sum(
        each.numel() for each in module_of(plan).parameters() if not each.requires_grad
    )
    flat = planned(flatten(plan))
    assert (trained(flat), plan_digest(flat)) == (expected, plan_digest(plan))


def test_a_block_that_contains_itself_has_its_own_setting_at_each_depth():
    inner = {"id": "inner", "type": "Wrap", "when": "$(n > 0)", "params": {"n": "$(n - 1)"}, "trainable": True}
    blocks = {
        "Tree": {"params": {"n": 1}, "trainable": False, "nodes": [linear("fc", 8), inner]},
        "Wrap": {
            "params": {"n": 1},
            "nodes": [linear("own", 8), {"id": "tree", "type": "Tree", "params": {"n": "$n"}}],
        },
    }
    model = {"modelkiln": 1, "inputs": {"x": ["B", 8]}, "blocks": blocks, "nodes": [{"id": "t", "type": "Tree"}]}
    assert trained(planned(model)) == {"t.inner.own.weight", "t.inner.own.bias"}


def test_freezing_changes_the_digest_and_no_weight(tmp_path):
    plain, frozen = planned(spec()), planned(spec(embed=OFF))
    assert plan_digest(planned(spec(True))) == plan_digest(plain) != plan_digest(frozen)
    assert plan_digest(frozen) == plan_digest(planned(spec({"embed.weight": False})))
    torch.testing.assert_close(weights(frozen, tmp_path), weights(plain, tmp_path), rtol=0, atol=0)


def test_a_missing_derivative_matters_only_before_a_trained_tensor():
    nodes = [linear("a", 8), {"id": "b", "type": "Linear", "params": {"out_features": 8, "bias": False}}]
    nodes[1] |= {"tie": {"weight": "a.weight"}}
    model = {"modelkiln": 1, "inputs": {"x": ["B", 8]}, "nodes": [*nodes, {"expr": "b // 2.5"}]}
    assert [each.code for each in analysed(model).diagnostics] == ["no-derivative"]
    assert told(model, overrides={"a.trainable": False}) == []


@pytest.mark.parametrize(
    ("written", "overrides", "expected"),
    [
        (spec("no"), {}, "invalid-trainable: trainable is 'no', which should be true or false"),
        (spec({"head": 0}), {}, "invalid-trainable: trainable of head is 0, which should be true or false"),
        (spec("$tuned"), {}, "unknown-name: trainable uses the name tuned, which is no param or size here"),
        (spec({"haed": False}), {}, "invalid-trainable: the trainable of haed matches no parameter"),
        (spec({"**.beta": False}), {}, "ignored-trainable: the trainable of **.beta matches no parameter"),
        (spec(gain={"type": "Buffer"} | ON), {}, "ignored-trainable: the trainable of this node matches no parameter"),
        (
            spec({"head": True, "**": False}),
            {},
            "ignored-trainable: trainable: {head: true} has no effect: trainable: {**: false}, on line 1, is nearer "
            "to its parameters, or later",
        ),
        (
            spec(head=TIED | OFF),
            {},
            "invalid-sharing: trainable: false freezes head.weight, which is one tensor with embed.weight, "
            "and that is trained",
        ),
        (
            spec(False, head=TIED),
            {"head.trainable": True},
            "invalid-sharing: the override head.trainable=true trains head.weight, which is one tensor with "
            "embed.weight, and that is frozen",
        ),
        (
            spec(layers={"share": "one"}),
            {"layers.1.trainable": {"gain": False}},
            "invalid-sharing: the override layers.1.trainable={gain: false} freezes layers.1.gain, which is one "
            "tensor with layers.0.gain, and that is trained",
        ),
        (spec(), {"nowhere.trainable": False}, "unmatched-override: the override nowhere.trainable matches nothing"),
        (
            spec(),
            {"head.init": {"bias": 0}},
            "unmatched-override: the override head.init, at bias, matches no parameter",
        ),
        (spec(), {"head.init": "zeros"}, "unmatched-override: the override head.init matches no parameter"),
        (
            spec(),
            {"head.init": {"weight": "zeroes"}},
            "invalid-init: the init of weight asks for the unknown initialiser zeroes",
        ),
        (
            spec(),
            {"head.tie": "embed.weight"},
            "invalid-sharing: node head (Linear) has tie 'embed.weight', which should map its parameters to "
            "their targets",
        ),
        (
            spec(),
            {"head.tie": {"weight": "embd.weight"}},
            "invalid-sharing: node head (Linear) has a tie with embd.weight, which is no parameter here",
        ),
    ],
)
def test_mistakes(written, overrides, expected):
    assert told(written, overrides=overrides) == [expected]


@pytest.mark.parametrize("key", ["head.init.weight", "head.weight.init"])
def test_an_override_that_names_a_parameter_in_its_key_gets_the_spelling(key):
    (error,) = analysed(spec(), overrides={key: "zeros"}).diagnostics
    assert error.hint == "a parameter is named in the value: head.init={weight: ...}"


@pytest.mark.parametrize(
    ("written", "overrides", "same_as"),
    [
        (spec(), {"head.tie": TIED["tie"]}, spec(head=TIED)),
        (spec(head=TIED), {"head.tie": None}, spec()),
        (spec(head=TIED), {"head.tie": {"weight": None}}, spec()),
        (spec(), {"layers.*.fc.init": {"bias": "zeros"}}, spec(fc={"init": {"bias": "zeros"}})),
        (spec(), {"**.gain.init": [1, 2, 3, 4]}, spec(gain={"init": [1, 2, 3, 4]})),
        (spec(), {"**.gain.init": None}, spec(gain={"init": "zeros"})),
        (
            spec() | {"init": {"head.weight": 1}},
            {"head.init": {"weight": "eye"}},
            spec(head={"init": {"weight": "eye"}}),
        ),
        (spec(fc={"init": {"b*": 1}}), {"init": {"**.bias": 2}}, spec(fc={"init": {"bias": 2}})),
        (spec(fc={"init": {"bias": 1}}), {"init": {"**.bias": 2}}, spec(fc={"init": {"bias": 1}})),
        (spec(), {"init": {"head.weight": 1}, "head.init": {"weight": 2}}, spec(head={"init": {"weight": 2}})),
    ],
)
def test_an_override_gives_the_model_that_could_have_been_written(written, overrides, same_as):
    assert told(written, overrides=overrides) == []
    assert plan_digest(planned(written, overrides=overrides)) == plan_digest(planned(same_as))


def test_an_override_ties_or_unties_one_copy():
    model = module_of(planned(spec(), overrides={"layers.1.tie": {"fc.weight": "layers.0.fc.weight"}}))
    assert model.layers[1].fc.weight is model.layers[0].fc.weight
    tied = spec(layers={"tie": {"fc.weight": "embed.weight"}})
    assert planned(tied, overrides={"layers.0.tie": None}).aliases == {"layers.1.fc.weight": "embed.weight"}


@pytest.mark.parametrize("key", ["act.init", "*.init", "act.params.init"])
def test_a_param_with_the_name_of_a_setting_comes_first(key):
    plan = chain(linear("fc", 8), {"id": "act", "type": "PReLU"}, overrides={key: 0.5})
    assert module_of(plan).act.weight.tolist() == [0.5]


def test_every_notation_says_the_same():
    written = spec({"**": False, "**.bias": True}, block="$tune", embed=OFF, gain={"init": [1, 2, 3, 4]} | ON)
    written["init"] = {"head.weight": {"name": "formula", "let": {"n": "arange(fan_in)"}, "expr": "outer(n, n)"}}
    x, tokens = Input("x"), Input("x", ["B"], "int64")
    fc = Layer("Linear", "fc", out_features=4)(x)
    gain = Layer("Parameter", "gain", shape=[4]).init([1, 2, 3, 4]).trainable(True)()
    embed = Layer("Embedding", "embed", num_embeddings=4, embedding_dim=4).trainable(False)(tokens)
    layers = Layer(Block("Step", x, fc * gain, trainable="$tune"), "layers").repeat(2)(embed)
    head = Layer("Linear", "head", out_features=4, bias=False)(layers)
    built = Model(tokens, head, params={"tune": False}, init=written["init"], trainable=written["trainable"])
    texts = [write_spec(spec_of(built), notation).content.decode() for notation in ("yaml", "json")]
    plans = [planned(each) for each in (written, spec_of(built), spec_of(opened(written)), *texts)]
    assert len({plan_digest(plan) for plan in plans}) == 1
    assert trained(plans[0]) == keys("gain")


def test_the_builder_freezes_a_selection_in_a_version_that_an_older_server_refuses():
    model = opened(spec())
    frozen = model.select("layers.fc").trainable(False)
    assert trained(planned(spec_of(frozen))) == keys("embed", "gain", "head")
    assert (model.to_proto().version, frozen.to_proto().version) == (1, 2)
    with pytest.warns(UserWarning, match="replacing layers.fc drops its trainable"):
        frozen.select("layers.fc").replace(Layer("Identity"))


def test_mlnode_refuses_a_frozen_layer():
    with pytest.raises(DiagnosticError, match="the format cannot freeze parameters"):
        write_spec(flatten(chain(linear("fc", 2, trainable=False)), with_shapes=True), "mlnode")


def test_a_pattern_that_finds_a_param_called_init_leaves_other_tensors_alone():
    scale = {"id": "scale", "type": "Parameter", "params": {"shape": [8]}}
    nodes = [scale, {"id": "scaled", "expr": "x * scale"}]
    for more, values in (([], [0.5]), ([{"id": "act", "type": "PReLU"}], [0, 0.5])):
        plan = chain(*nodes, *more, overrides={"*.init": 0.5})
        assert [tensor.weight.initialiser.value for tensor in plan.tensors] == values
