import subprocess
import sys

import pytest
import torch
from google.protobuf import text_format

from modelkiln.builder import Block, Input, Layer, Model, Output, Param, formula
from modelkiln.v1 import spec_pb2
from modelkiln_service.plan.digest import plan_digest
from tests.builder.helpers import chain, spec_of
from tests.support import EXAMPLES, built, planned

MISH = """
    version: 1
    model {
      inputs { name: "features" contract { shape { dims { name: "B" } dims { size: 8 } } } }
      blocks { name: "MyMish" nodes { expr: "x * tanh(softplus(x))" } }
      nodes { id: "hidden" component { type: "Linear" params { name: "out_features" value { int_value: 16 } } } }
      nodes { component { type: "MyMish" } expect { shape { dims { name: "B" } dims { size: 16 } } } }
      nodes { id: "head" component { type: "Linear" params { name: "out_features" value { int_value: 2 } } } }
      nodes { component { type: "Softmax" params { name: "dim" value { int_value: -1 } } } }
    }
"""


def mish(width=16):
    x = Input("x")
    activation = Block("MyMish", x, formula("x * tanh(softplus(x))")(x))
    features = Input("features", ["B", 8])
    layers = [Layer("Linear", "hidden", out_features=width), Layer(activation).expect(["B", width])]
    return Model(features, chain(features, *layers, Layer("Linear", "head", out_features=2), Layer("Softmax", dim=-1)))


def test_yaml_protobuf_and_builder_get_one_cache_key(kiln):
    forms = [EXAMPLES / "mish.yaml", text_format.Parse(MISH, spec_pb2.ModelSpec()), mish()]
    results = [kiln.compile(form, seed=404) for form in [*forms, mish(width=17)]]
    assert [result.cache_hit for result in results] == [False, True, True, False]


def test_resnet50_has_the_cache_key_of_its_yaml():
    def conv(id, channels, kernel, **params):
        return Layer("Conv2d", id, out_channels=channels, kernel_size=kernel, bias=False, **params)

    def norm(id):
        return Layer("BatchNorm2d", id)

    x, relu = Input("x"), Layer("ReLU")
    shortcut = chain(x, conv("0", "$channels", 1, stride="$stride"), norm("1"))
    projection = Block("Projection", x, shortcut, params={"channels": Param("int"), "stride": 1})
    body = chain(x, conv("conv1", "$width", 1), norm("bn1"), relu)
    body = chain(body, conv("conv2", "$width", 3, stride="$stride", padding=1), norm("bn2"), relu)
    body = chain(body, conv("conv3", "$(4 * width)", 1), norm("bn3"))
    skip = Layer(projection, "downsample", channels="$(4 * width)", stride="$stride").when("$project")(x)
    params = {"width": Param("int"), "stride": 1, "project": False}
    bottleneck = Block("Bottleneck", x, formula("relu(a + b)")(a=body, b=skip), params=params)

    image = Input("image", ["B", 3, "H", "W"])
    pool = Layer("MaxPool2d", kernel_size=3, stride=2, padding=1)
    h = chain(image, conv("conv1", 64, 7, stride=2, padding=3), norm("bn1"), relu, pool)
    for stage, depth in enumerate([3, 4, 6, 3]):
        stride = "$(2 if index == 0 else 1)" if stage else 1
        layer = Layer(bottleneck, f"layer{stage + 1}", width=64 << stage, stride=stride, project="$(index == 0)")
        h = layer.repeat(depth)(h)
    h = chain(h, Layer("AdaptiveAvgPool2d", output_size=1), Layer("Flatten"), Layer("Linear", "fc", out_features=1000))
    assert plan_digest(planned(spec_of(Model(image, {"logits": h})))) == plan_digest(
        planned(EXAMPLES / "resnet50.yaml")
    )


def test_slots_ties_ports_and_initialisers_mean_what_they_do_in_yaml():
    x = Input("x")
    own = Block("twice", x, 2 * x, role="activation")
    tokens = Input("tokens", ["B", "T"], "int64")
    h = Layer("Embedding", "embed", num_embeddings=9, embedding_dim="$width").init(weight="ones")(tokens)
    state = Layer("GRU", hidden_size=4, batch_first=True)(Layer("$act")(h)).port("h_n")
    gain = Layer("Parameter", "gain", shape=[4]).init("ones")()
    logits = Layer("Linear", "head", out_features=9).tie(weight="embed.weight")(state * gain)
    params = {"width": 4, "act": Param(role="activation", default="twice")}
    model = Model(tokens, {"logits": Output(logits, [1, ..., 9]), "h": h}, params=params, blocks=[own])
    text = """
        modelkiln: 1
        inputs: {tokens: {shape: [B, T], dtype: int64}}
        nodes:
          - {id: embed, type: Embedding, params: {num_embeddings: 9, embedding_dim: 4}, init: {weight: ones}}
          - expr: 2 * embed
          - {type: GRU, params: {hidden_size: 4, batch_first: true}}
          - {id: gain, type: Parameter, params: {shape: [4]}, init: ones}
          - expr: GRU_0.h_n * gain
          - {id: head, type: Linear, params: {out_features: 9}, tie: {weight: embed.weight}}
        outputs: {logits: head, h: embed}
    """
    assert plan_digest(planned(spec_of(model))) == plan_digest(planned(text))


def test_arithmetic_on_tensors_is_torchs():
    def compute(a, b):
        return (-2 - a) ** 2 / 3 + (1 / b) * -a - (a @ b) * 0.5 + 1

    a, b = Input("a", [3, 3]), Input("b", [3, 3])
    values = torch.rand(2, 3, 3) + 1
    torch.testing.assert_close(built(spec_of(Model([a, b], compute(a, b))))(*values), compute(*values))


def test_a_layer_that_is_called_twice_has_one_set_of_weights():
    x, dense = Input("x", ["B", 4]), Layer("Linear", "fc", out_features=4)
    twice = Block("Twice", x, dense(dense(x)))
    assert planned(spec_of(Model(x, chain(x, Layer(twice, "a"), Layer(twice, "b"))))).parameter_count == 2 * 20


@pytest.mark.parametrize("count", [3, "$depth"])
def test_a_repeat_that_is_called_twice_shares_each_copy_with_its_twin_only(kiln, count):
    x, stack = Input("x", ["B", 4]), Layer("Linear", "it's", out_features=4).repeat(count)
    twice = Block("Twice", x, stack(stack(x)))
    model = kiln.load(Model(x, Layer(twice, "towers").repeat(2)(x), params={"depth": 3}))
    assert len(list(model.parameters())) == 2 * 3 * 2
    first, second = model.towers[1].children()
    assert all(one.weight is other.weight for one, other in zip(first, second, strict=True))


def test_every_copy_of_a_repeat_can_be_read():
    x = Input("x", ["B", 4])
    heads = Layer("Linear", "heads", out_features=2).repeat(3, chain=False)(x)
    assert built(spec_of(Model(x, Layer("Concat")(heads.copies()))))(torch.ones(1, 4)).shape == (1, 6)


def test_a_long_chain_needs_no_recursion():
    x = Input("x", ["B"])
    assert len(Model(x, chain(x, *(Layer("Tanh") for _ in range(3000)))).to_proto().model.nodes) == 3000


def test_a_params_later_changes_do_not_reach_the_layer():
    x, shape = Input("x", [4]), [2, 2]
    model = Model(x, Layer("Reshape", shape=shape)(x))
    shape.append(5)
    assert spec_of(model).nodes[0].params == {"shape": [2, 2]}


X = Input("x", [4])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Layer("Linear", 4), "the second argument is the layer's id, and is 4: give params by name"),
        (lambda: Layer(torch.nn.ReLU), "for a class, use nn_module"),
        (lambda: Layer("ReLU")(torch.ones(1)), "takes an Input or a layer's result, and was given Tensor"),
        (lambda: Input("x", [None]), "a size is an integer or a name, such as 'B', and this is None"),
        (lambda: Input("x", [1], torch.int64), "a dtype is given by name"),
        (lambda: Model(X, Layer("ReLU")), "an output is what a layer gives when it is called"),
        (lambda: Model(X, Input("y") + X), r"the outputs depend on Input\('y'\), which is not among the inputs"),
        (lambda: Model(X, chain(X, Layer("ReLU", "a"), Layer("Tanh", "a"))), "two layers or inputs are named 'a'"),
        (lambda: X + "1", "must be a tensor or a number"),
    ],
)
def test_a_mistake_is_refused_at_once(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def test_the_builder_imports_no_torch():
    code = "import sys, modelkiln.builder; sys.exit(bool({'torch', 'numpy', 'modelkiln_service'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_port_of_every_copy():
    x = Input("x", ["T", 4])
    states = Layer("GRU", "rnn", hidden_size=4).repeat(3)(x).copies().port("h_n")
    plan = planned(spec_of(Model(x, Layer("Concat", dim=0)(states))))
    assert plan.outputs["output"].shape == (3, 4)
