import json

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from mlnode import MLnodeModel

from modelkiln_service.diagnostics import DiagnosticError
from modelkiln_service.plan.digest import plan_digest
from modelkiln_service.plan.flatten import flatten
from modelkiln_service.spec.model import ModelSpec, Node
from modelkiln_service.spec.writing import write_spec
from tests.spec.helpers import SEEDS, read
from tests.spec.peer import assert_same_as_mlnode
from tests.spec.test_mlnode import FILES
from tests.spec.test_torch_truth import CASES
from tests.support import EXAMPLES, module_of, planned

MODELS = [
    *(EXAMPLES / f"{name}.yaml" for name in ("llama", "mish", "resnet50", "slots")),
    *sorted(SEEDS.glob("every*")),
]
HEADER = "modelkiln: 1\ninputs: {x: [B, 6, 4]}\n"
RESIDUAL = """
    modelkiln: 1
    params: {width: 4}
    inputs: {tokens: {shape: [B, T], dtype: int64}}
    blocks:
      Residual:
        nodes:
          - {id: norm, type: LayerNorm}
          - {id: fc, type: Linear, params: {out_features: $width}}
          - {type: Subtract, inputs: [x, fc]}
    nodes:
      - {id: embed, type: Embedding, params: {num_embeddings: 10, embedding_dim: $width}}
      - {id: layers, type: Residual, repeat: 3}
      - {id: pieces, type: Split, params: {split_size_or_sections: 3, dim: -1}}
      - {id: head, type: Linear, inputs: pieces.0, params: {out_features: 2}}
    outputs: {logits: head}
"""


def converted(source, notation, expanded=False):
    spec = read(source).spec
    if expanded or notation == "mlnode":
        spec = flatten(planned(spec), with_shapes=notation == "mlnode")
    return write_spec(spec, notation, regroup=not expanded).content.decode()


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.name)
@pytest.mark.parametrize(("notation", "expanded"), [("yaml", False), ("json", False), ("json", True)])
def test_a_round_trip_keeps_the_cache_key(path, notation, expanded):
    assert plan_digest(planned(converted(path, notation, expanded))) == plan_digest(planned(path))


TRICKY = st.sampled_from(["on", "1e-5", "0o7", "010", "null", "~", "<<", "=", "$(f(a", "a: b", "#", " a", "2001-01-01"])
TEXT = st.text(max_size=8) | TRICKY
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, database=None)
@given(VALUES)
def test_any_value_survives_in_our_reader_and_in_others(value):
    spec = ModelSpec(nodes=(Node(type="A", params={"a": value}),))
    for notation, their_reader in (("yaml", yaml.safe_load), ("json", json.loads)):
        content = write_spec(spec, notation).content
        assert repr(read(content).spec.nodes[0].params["a"]) == repr(value)
        assert repr(their_reader(content)["nodes"][0]["params"]["a"]) == repr(value)


@pytest.mark.parametrize("expanded", [False, True])
@pytest.mark.parametrize("name", ["residual", *(name for name in FILES if name != "a split as the result")])
def test_mlnode_builds_what_is_written_for_it(name, expanded):
    source = FILES.get(name, RESIDUAL)
    text = converted(source, "mlnode", expanded)
    assert plan_digest(planned(text)) == plan_digest(planned(source))
    assert_same_as_mlnode(planned(source), json.loads(text))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_layer_is_either_refused_or_built_by_mlnode():
    written = 0
    for case in (case for case in CASES if case["valid"]):
        spec = {**case["spec"], "input_shape": case["inputs"][0]["shape"]}
        try:
            text = converted(spec, "mlnode")
        except DiagnosticError:
            continue
        assert_same_as_mlnode(planned(spec), json.loads(text))
        written += 1
    assert written > 40


FORMULAS = """x; x * tanh(softplus(x, 2)); x / sigmoid(x) - (x - relu(x)); gelu(x, approximate='tanh'); softmax(x, 1)
    cat([x, silu(x)]); stack([x, x], -1); flatten(x); flatten(x, 1); reshape(x, [-1, 6, 4]) + x
    permute(x, [0, 2, 1]); transpose(x, 1, 2); squeeze(unsqueeze(x, 1), 1); dropout(x, 0.2)
    leaky_relu(elu(celu(x, 2), 3), 0.3); hardtanh(log_softmax(x, -1), -2, 2); relu6(selu(mish(hardsigmoid(x))))
    logsigmoid(tanhshrink(hardswish(softsign(x))))"""
CONV = "type: Conv1d, params: {out_channels: 2, padding: same"
SAID_ANOTHER_WAY = [
    *(f'{HEADER}nodes: [{{id: a, expr: "{text.strip()}"}}]' for text in FORMULAS.replace("\n", ";").split(";")),
    f"{HEADER}nodes: [{{id: a, {CONV}, kernel_size: 3}}}}, {{id: b, {CONV}, kernel_size: 2, dilation: 2}}}}]",
    f"{HEADER}nodes: [{{type: Upsample, params: {{scale_factor: 2}}}}, {{type: GLU}}, {{id: a, type: LayerNorm}}]",
    f"{HEADER}nodes: [{{type: MaxPool1d, params: {{kernel_size: 3, ceil_mode: true}}}}]",
    f"{HEADER}blocks: {{A: {{nodes: [{{id: fc, type: LayerNorm}}]}}}}\nnodes: [{{id: values, type: A}}]",
    f"{HEADER}outputs: {{y: x}}",
    """
    modelkiln: 1
    inputs: {a: [B, 3], b: [B, 5]}
    nodes: [{id: m, type: Bilinear, inputs: [a, b], params: {out_features: 2}}]
    """,
    """
    modelkiln: 1
    inputs: {x: [B, 4]}
    blocks:
      Deep:
        params: {n: 12}
        nodes: [{id: d, type: Deep, when: $(n > 0), params: {n: $(n - 1)}}, {expr: x + tanh(d)}]
    nodes: [{id: d, type: Deep}]
    """,
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("source", SAID_ANOTHER_WAY, ids=lambda source: source.removeprefix(HEADER).strip()[:70])
def test_what_mlnode_can_say_in_another_way_is_written_and_keeps_its_cache_key(source):
    text, plan = converted(source, "mlnode"), planned(source)
    assert_same_as_mlnode(plan, json.loads(text))
    assert plan_digest(planned(text)) == plan_digest(plan)


def test_resnet50_is_written_for_mlnode():
    text = converted(EXAMPLES / "resnet50.yaml", "mlnode")
    assert MLnodeModel.from_dict(json.loads(text)).validate().valid
    assert plan_digest(planned(text)) == plan_digest(planned(EXAMPLES / "resnet50.yaml"))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"Tanh"', '"Sigmoid"'),
        ('"Tanh", "params": {}', '"Softshrink", "params": {"lambd": 0.1}'),
        ('"Tanh", "params": {}', '"Softmax", "params": {"dim": 1}'),
        ('"Multiply"', '"Concat"'),
        ('"kernel_size": 3', '"kernel_size": 1'),
    ],
)
def test_an_edit_of_a_node_that_was_written_in_another_way_counts(old, new):
    source = f"{HEADER}nodes: [{{id: a, {CONV}, kernel_size: 3}}}}, {{expr: relu(a * tanh(a))}}]"
    text = json.dumps(json.loads(converted(source, "mlnode")))
    assert old in text
    edited = json.loads(text.replace(old, new))
    assert_same_as_mlnode(planned(edited), edited)


def test_a_null_that_is_not_the_default_is_written():
    file = json.loads(converted(f"{HEADER}nodes: [{{id: a, type: BatchNorm1d, params: {{momentum: null}}}}]", "mlnode"))
    assert [module.momentum for module in MLnodeModel.from_dict(file).build()._layers.values()] == [None]


def test_an_edit_of_the_written_input_shape_counts():
    file = json.loads(converted(RESIDUAL, "mlnode"))
    (tokens,) = read({**file, "input_shape": ["B", 7]}).spec.inputs
    assert (tokens.shape, tokens.dtype) == (("B", 7), "int64")


def test_equal_blocks_become_one_mlnode_layer():
    kept, flat = (json.loads(converted(RESIDUAL, "mlnode", expanded)) for expanded in (False, True))
    assert [node["id"] for node in kept["nodes"]] == ["tokens", "embed", "layers", "pieces", "head"]
    assert len(kept["custom_layers"]) == 2
    assert "custom_layers" not in flat
    assert "layers/2/fc" in [node["id"] for node in flat["nodes"]]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("[{id: a, expr: 2 * x}]", "node a (formula): no type of node computes `2 * x`"),
        ("[{id: a, expr: relu(x + exp(x))}]", "node a (formula): no type of node computes `exp(x)`"),
        (
            "[{id: a, expr: 'dropout(x, training=True)'}]",
            "node a (formula): no type of node computes `dropout(x, training=True)`",
        ),
        ("[{id: a, expr: -x, repeat: 30}]", "node a/0 (formula): no type of node computes `-x`"),
        (
            "[{id: values, type: LayerNorm}]",
            "node values (LayerNorm): mlnode keeps its layers in a ModuleDict, which has a method of this name",
        ),
        (
            "[{id: a, type: TransformerEncoderLayer, params: {nhead: 1, is_causal: true}}]",
            "node a (TransformerEncoderLayer): the format has no is_causal",
        ),
        (
            "[{type: MaxPool1d, params: {kernel_size: 3, ceil_mode: true}}, {id: a, type: LayerNorm}]",
            "node a (LayerNorm): mlnode takes its input for [B, 6, 1], which does not fit its normalized_shape",
        ),
        ("[{id: a, type: Parameter, params: {shape: [2]}}]", "node a (Parameter): mlnode does not build this type"),
        ("[{id: a, type: LayerNorm, init: {bias: ones}}]", "node a (LayerNorm): the format has no init"),
        (
            "[{id: r, type: GRU, params: {hidden_size: 2}}, {id: a, type: Tanh, inputs: r.h_n}]",
            "node a (Tanh): the format gives only a layer's first result, and this reads r.h_n",
        ),
        (
            "[{id: fc, type: Linear, params: {out_features: 1}}, {id: a, type: Add, inputs: [x, fc]}]",
            "node a (Add): mlnode does not broadcast, and takes its operands for [B, 6, 4] and [B, 6, 1]",
        ),
        (
            "[{id: a, type: Conv1d, params: {out_channels: 1, kernel_size: 2, padding: same}}]",
            "node a (Conv1d): mlnode takes padding only as a number, and this kernel needs more of it on one side",
        ),
        ("[{id: a, type: Tanh}]\noutputs: {p: a, q: x}", "this model: the format has one output, and here are p, q"),
    ],
)
def test_what_mlnode_cannot_hold_is_refused_by_name(nodes, message):
    with pytest.raises(DiagnosticError) as caught:
        converted(f"{HEADER}nodes: {nodes}", "mlnode")
    found = [(diagnostic.code, diagnostic.message) for diagnostic in caught.value.diagnostics]
    assert found == [("format-unsupported", f"MLnode cannot hold {message}")]


def test_a_number_is_an_initialiser_in_both_directions():
    text = converted(HEADER + "nodes: [{id: p, type: Parameter, params: {shape: [4]}, init: 3}, {expr: x + p}]", "yaml")
    assert "init: 3" in text
    assert [tensor.weight.initialiser.value for tensor in planned(text).tensors] == [3]


def test_a_tied_parameter_is_written_out_in_a_form_that_reads_back():
    nodes = """nodes:
  - {id: fc, type: Linear, params: {out_features: 4}}
  - {id: w, type: Parameter, params: {shape: [4]}, tie: {weight: fc.bias}}
  - expr: fc * w
"""
    assert planned(converted(HEADER + nodes, "yaml", expanded=True)).aliases == {"w": "fc.bias"}


def test_an_expanded_spec_means_the_same_in_another_dtype():
    source = """
modelkiln: 1
inputs: {t: {shape: [B, 4], dtype: float32}}
nodes:
  - expr: "to(sin(1000 * t), model_dtype) * (2 if model_dtype in [int8, int16] else 1)"
  - {id: fc, type: Linear, params: {out_features: 4}}
"""
    plan = planned(converted(source, "yaml", expanded=True), dtype="bfloat16")
    assert plan_digest(plan) == plan_digest(planned(source, dtype="bfloat16"))
    model, t = module_of(plan), torch.randn(3, 4)
    assert torch.equal(model(t), model.fc(torch.sin(1000 * t).bfloat16()))
