"""An edited model is judged against the same model written out from the start."""

import pytest

from modelkiln.builder import Block, Input, Layer, Model, formula
from modelkiln_service.plan.digest import plan_digest
from tests.builder.helpers import chain, spec_of
from tests.support import planned


def dense(id, **params):
    return Layer("Linear", id, out_features=4, **params)


def residual(*layers):
    x = Input("x")
    return Block("Residual", x, x + chain(x, *layers))


def model(first=None, second=None, last=None):
    usual = residual(dense("fc"), Layer("ReLU", "act"))
    x = Input("x", ["B", 4])
    layers = [Layer(first or usual, "first"), Layer(second or usual, "second").repeat(2), *(last or [dense("head")])]
    return Model(x, chain(x, *layers))


def assert_same(edited, written):
    assert plan_digest(planned(spec_of(edited))) == plan_digest(planned(spec_of(written)))


def test_selecting_by_path_and_type():
    assert model().select(type="Linear").paths == ("first.fc", "second.fc", "head")
    assert model().select("second.*", type="ReLU").paths == ("second.act",)
    with pytest.raises(LookupError, match=r"no node of type GELU matches '\*'; there are first, first.fc, first.act"):
        model().select(type="GELU")


def test_replacing_everywhere_keeps_one_block():
    edited, expected = model().select(type="ReLU").replace(Layer("GELU")), residual(dense("fc"), Layer("GELU"))
    assert_same(edited, model(expected, expected))
    assert [block.name for block in edited.to_proto().model.blocks] == ["Residual"]


def test_an_edit_reaches_only_the_selected_use_of_a_block():
    edited = model().select("first.fc").with_params(bias=False)
    assert_same(edited, model(first=residual(dense("fc", bias=False), Layer("ReLU"))))


def test_removing_neighbours_and_the_output():
    assert_same(model().select("second.[fa]*").remove(), model(second=residual()))
    assert_same(model().select("head").remove(), model(last=[lambda tensor: tensor]))


def test_inserting_gives_each_place_weights_of_its_own():
    expected = residual(dense("fc"), dense("extra"), Layer("ReLU"))
    edited = model().select(type="Linear").insert_after(dense("extra"))
    assert_same(edited, model(expected, expected, [dense("head"), dense("extra")]))


def test_a_formula_can_stand_in_for_a_layer_and_a_layer_for_a_formula():
    edited = model().select("first.act").replace(formula("x ** 2")).select("second.expr_0").replace(Layer("Multiply"))
    x = Input("x")
    product = Block("Product", x, Layer("Multiply")(x, chain(x, dense("fc"), Layer("ReLU"))))
    assert_same(edited, model(residual(dense("fc"), formula("x ** 2")), product))


def test_the_original_is_untouched():
    original = model()
    before = original.to_proto()
    selection = original.select(type="Linear")
    for edited in (selection.remove(), selection.with_params(bias=False), selection.insert_after(Layer("Tanh"))):
        assert edited.to_proto() != before
    assert original.to_proto() == before


def test_a_node_whose_port_is_read_cannot_be_removed():
    x = Input("x", [2, 3, 4])
    with pytest.raises(ValueError, match=r"rnn cannot be removed while rnn\.h_n is read"):
        Model(x, Layer("GRU", "rnn", hidden_size=2)(x).port("h_n")).select("rnn").remove()


def test_an_insertion_that_nothing_would_read_is_refused(kiln):
    x = Input("x", ["B", "T", 4])
    states = Layer("LSTM", "lstm", hidden_size=4, batch_first=True)(x)
    with pytest.raises(ValueError, match=r"nothing would read a layer after lstm, which is read only as lstm\.output"):
        Model(x, states.port("output")).select("lstm").insert_after(Layer("ReLU"))
    both = Model(x, {"all": states, "last": states.port("h_n")})
    assert not kiln.validate(both.select("lstm").insert_after(Layer("ReLU"))).diagnostics
