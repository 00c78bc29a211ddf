from pathlib import Path

import pytest
import torch

from modelkiln.plugins import Contract, LayerDefinition, layer
from modelkiln_service.diagnostics import Code
from modelkiln_service.registry.indexer.registration import RegistrationError, describe_layers
from tests.registry.helpers import error_of, in_slot, one_node, shapes_of
from tests.support import built, module_of, planned


@pytest.mark.parametrize(("name", "gain"), [("gain", 10), ("gain@2", 2), ("activation/gain@10", 10)])
def test_versions_coexist_and_a_bare_name_is_the_newest(worker, name, gain):
    assert built(in_slot("activation", name), registry=worker)(torch.ones(1, 4))[0, 0] == gain


def test_a_version_that_is_absent_is_named_with_those_that_are_there(worker):
    error = error_of(one_node("gain@3"), worker)
    assert error.message.endswith("asks for version 3 of gain, which is not installed")
    assert error.hint == "this server has 2, 10"


def test_a_class_gets_the_role_params_that_it_names_and_an_optional_input(worker):
    spec = in_slot("attention", "masked", {"n_heads": 2, "max_seq_len": 8, "dropout": 0.0}, ["B", "T", 4])
    spec["inputs"]["mask"] = {"shape": ["B", "T"], "dtype": "int64", "optional": True}
    spec["nodes"][0]["inputs"] = ["x", "mask"]
    model, x = built(spec, registry=worker), torch.randn(2, 3, 4)
    torch.testing.assert_close(model(x), model.n.out(x))
    torch.testing.assert_close(model(x, torch.zeros(2, 3, dtype=torch.int64)), model.n.out(0 * x))


def test_a_layer_is_held_to_its_role(worker):
    assert error_of(in_slot("activation", "narrowing"), worker).code is Code.ROLE_MISMATCH
    assert error_of(in_slot("norm", "gain"), worker).code is Code.ROLE_MISMATCH


def scoring(keys):
    spec = one_node("score", inputs=["x", "k"]) | {"outputs": {"s": "n.scores", "b": "n.best"}}
    spec["inputs"]["k"] = {"shape": keys}
    return spec


def test_contracts_name_ports_and_bind_sizes(worker):
    plan = planned(scoring(["B", "K", "Width"]), registry=worker)
    assert (shapes_of(plan), plan.constraints.describe()) == ({"s": "float32[B, K]", "b": "int64[B]"}, ["Width == 4"])
    assert module_of(plan)(torch.ones(2, 4), torch.ones(2, 5, 4))[0].tolist() == [[4] * 5] * 2
    error = error_of(scoring(["B", "K", 5]), worker)
    assert error.message == "node n (score) wants [B, K, 4] for keys, and k gives float32[B, K, 5]"


@pytest.mark.parametrize(
    ("kind", "params", "result"),
    [("widen", {"width": 6}, "[B, 6]"), ("padded", {}, "[B, 4]"), ("thinned", {}, "[B, (T + 1) // 2]")],
)
def test_a_true_declaration_is_accepted(worker, kind, params, result):
    plan = planned(one_node(kind, params, ["B", "T" if kind == "thinned" else 4]), registry=worker)
    assert shapes_of(plan) == {"output": f"float32{result}"}


@pytest.mark.parametrize(
    ("kind", "params", "message"),
    [
        ("widen", {"width": 6, "error": 1}, "declares [..., 6] for output, and its module gives float32[B, 7]"),
        ("padded", {"amount": 1}, "declares [B, 5] for output, and its module gives float32[B, 6]"),
        ("thinned", {"rounding": 0}, "gives [3, 3] on float32[3, 5], and declares [3, 2]"),
    ],
)
def test_a_false_declaration_is_caught(worker, kind, params, message):
    error = error_of(one_node(kind, params, ["B", 5]), worker)
    assert (error.code, error.message) == (Code.PLUGIN_FAILED, f"node n ({kind}) {message}")


@pytest.mark.parametrize(
    ("params", "shape", "message"),
    [
        ({}, ["B", 4], "needs the param width"),
        ({"width": 1, "eror": 1}, ["B", 4], "has no param eror"),
        ({"width": 0}, ["B", 4], "has width 0, which should be greater than 0"),
        ({"width": 1}, ["B", "D"], "ValueError: the last axis of x must have a fixed size"),
    ],
)
def test_params_are_judged_by_the_definition(worker, params, shape, message):
    assert message in error_of(one_node("widen", params, shape), worker).message


def test_records_describe_themselves(worker):
    widen, masked = worker.find("widen"), worker.find("masked")
    assert widen.schema()["properties"]["width"] == {"exclusiveMinimum": 0, "title": "Width", "type": "integer"}
    assert masked.schema()["properties"] == {"d_model": {"type": "integer"}, "n_heads": {"type": "integer"}}
    assert ([port.name for port in masked.ports], masked.identity) == (["x", "attention_mask"], "attention/masked@1")
    assert worker.find("score").outputs == ("scores", "best")


def test_an_instance_is_a_node(worker):
    planned(one_node("widen", {"width": 6}), registry=worker)
    import specimens

    assert specimens.Widen(width=6).to_component() == ("widen@1", {"width": 6})


class Plain(torch.nn.Module):
    def __init__(self, in_dim):
        super().__init__()

    def forward(self, x, other):
        return x


class Defined(LayerDefinition):
    def build(self, context):
        return torch.nn.Identity()


class Unfinished(LayerDefinition):
    pass


class Reads(Defined):
    vocabulary: Path | None = None


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (Plain, {"role": "mlp"}, "must take out_dim in its constructor, for the role mlp"),
        (Plain, {"role": "activation"}, "must have forward(self, x), for the role activation"),
        (Defined, {"role": "mlp"}, "needs the field out_dim, for the role mlp"),
        (Defined, {"role": "activaton"}, "has the unknown role activaton: did you mean activation?"),
        (Defined, {"role": "norm", "inputs": ["y"]}, "declares the input y, which the role norm does not have"),
        (Defined, {"output_shape": ["$width"]}, "declares the size $width, and has no such param"),
        (Defined, {"inputs": {"x": Contract(None, "flaot32")}}, "unknown dtype flaot32: did you mean float32?"),
        (Reads, {}, "has a field that is a path or a device, which a request may not choose"),
    ],
)
def test_a_bad_layer_fails_at_registration(monkeypatch, target, options, message):
    monkeypatch.setattr(target, "__modelkiln_layers__", (), raising=False)
    with pytest.raises(RegistrationError) as caught:
        list(describe_layers(layer("bad", **options)(target)))
    assert str(caught.value).endswith(message)


def local_class():
    class Local(Defined):
        pass

    return Local


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: layer(Defined), "cannot name a layer"),
        (lambda: layer("a/b"), "cannot name a layer"),
        (lambda: layer("a", version=1), "is not a version"),
        (lambda: layer("a", output_shape="same"), "is not a shape"),
        (lambda: layer("a", inputs={"x": [0]}), "is not a size"),
        (lambda: layer("a", inputs="x"), "does not name ports"),
        (lambda: layer("a")(Unfinished), "must define build"),
        (lambda: layer("a")(local_class()), "must be at the top level"),
        (lambda: layer("a")(dict), "must be a subclass"),
        (lambda: layer("a")(torch.nn.ReLU), "register a subclass"),
        (lambda: Defined().to_component(), "decorate it with @layer"),
    ],
)
def test_the_decorator_says_how_it_was_misused(misuse, message):
    with pytest.raises((TypeError, ValueError), match=message):
        misuse()
