"""An edit keeps what a node says of its place in the graph, and announces what it drops."""

import pytest

from modelkiln.builder import Block, Input, Layer, Model, formula
from modelkiln_service.plan.digest import plan_digest
from tests.builder.helpers import chain, spec_of
from tests.support import analysed, planned

OLD, NEW = Layer("Linear", "fc", out_features=4), Layer("Linear", "fc", out_features=4, bias=False)


def model(*layers, **options):
    x = Input("x", ["B", 4])
    return Model(x, chain(x, *layers), params={"wanted": False}, **options)


def digest(built):
    return plan_digest(planned(spec_of(built)))


@pytest.mark.parametrize("new", [NEW, formula("x * 2", "fc")], ids=["layer", "formula"])
@pytest.mark.parametrize(
    "setting",
    [
        lambda layer: layer.repeat(3),
        lambda layer: layer.repeat(3, chain=False),
        lambda layer: layer.when("$wanted"),
        lambda layer: lambda x: layer.outputs("left")(x).port("left"),
    ],
    ids=["repeat", "chain", "when", "outputs"],
)
def test_a_replacement_inherits(setting, new):
    assert digest(model(setting(OLD)).select("fc").replace(new)) == digest(model(setting(new)))


def test_a_replacement_is_held_to_the_contract():
    edited = model(OLD.expect(["B", 4])).select("fc").replace(NEW.with_params(out_features=5))
    assert [each.code for each in analysed(spec_of(edited)).diagnostics] == ["contract-broken"]


def test_a_replacement_can_have_settings_of_its_own_or_none():
    selection = model(OLD.repeat(3, chain=False)).select("fc")
    assert digest(selection.replace(NEW.repeat(2))) == digest(model(NEW.repeat(2)))
    assert digest(selection.replace(NEW, inherit=False)) == digest(model(NEW))


@pytest.mark.parametrize(
    ("key", "setting"),
    [
        ("share", lambda layer: layer.share("one")),
        ("tie", lambda layer: layer.tie(weight="first.weight")),
        ("init", lambda layer: layer.init(weight="zeros")),
    ],
)
def test_dropping_what_is_said_of_the_weights_is_announced(key, setting):
    first = OLD.named("first")
    selection = model(first, setting(OLD)).select("fc")
    with pytest.warns(UserWarning, match=f"replacing fc drops its {key}: set that on the new layer, or pass inherit"):
        assert digest(selection.replace(NEW)) == digest(model(first, NEW))
    assert digest(selection.replace(NEW, inherit=False)) == digest(model(first, NEW))
    assert digest(selection.replace(setting(NEW))) == digest(model(first, setting(NEW)))


def test_other_edits_keep_every_setting():
    def settled(layer):
        return layer.repeat(2).when("$(not wanted)").expect(["B", 4]).share("one").init(weight="ones")

    selection = model(settled(OLD)).select("fc")
    assert digest(selection.with_params(bias=False)) == digest(model(settled(NEW)))
    assert digest(selection.insert_after(Layer("Tanh"))) == digest(model(settled(OLD), Layer("Tanh")))


def test_a_pattern_that_misses_an_edited_block_is_announced():
    x = Input("x")
    stage = Block("Stage", x, OLD(x))
    original = model(Layer(stage, "a"), Layer(stage, "b"), init={"@Stage.fc.weight": "zeros"})
    with pytest.warns(UserWarning, match="@Stage.fc.weight does not reach the changed Stage, which is now Stage_2"):
        original.select("b.fc").with_params(bias=False).to_proto()
