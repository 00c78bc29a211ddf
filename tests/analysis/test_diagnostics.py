"""Error text is product, so these compare whole messages."""

# ruff: noqa: E501

import pytest
import torch

from modelkiln_service.diagnostics import Diagnostic
from modelkiln_service.limits import Limits
from modelkiln_service.plan.outline import outline
from tests.support import EXAMPLES, analysed

HEAD = "modelkiln: 1\ninputs: {x: {shape: [B, 4]}}\n"


def findings(text, **options):
    analysis = analysed(text if "modelkiln:" in text else HEAD + text.lstrip("\n"), **options)
    list(outline(analysis.plan))
    return [f"{each.line} {each.code}: {each.message}" for each in analysis.diagnostics]


def test_a_mismatch_within_a_repeated_block_names_its_path_line_and_producer():
    text = (
        (EXAMPLES / "resnet50.yaml")
        .read_text()
        .replace("{out_channels: $width, k", "{in_channels: 64, out_channels: $width, k", 1)
    )
    assert analysed(text).diagnostics == (
        Diagnostic(
            "shape-mismatch",
            "node layer1.1.conv1 (Conv2d) wants 64 input channels, and layer1.0 gives 256",
            node="layer1.1.conv1",
            file="model.yaml",
            line=17,
            field_path="blocks.Bottleneck.nodes[0].params.in_channels",
            hint="set in_channels to 256, or leave it out",
            producer="layer1.0",
            expected="64",
            actual="256",
            notes=("layer1.0: float32[B, 256, (H + 3) // 4, (W + 3) // 4]",),
        ),
    )


def test_independent_mistakes_come_in_one_pass_and_what_follows_them_is_spared():
    assert findings("""
blocks:
  Unit: {nodes: [{type: Dropout, params: {rate: 0.5}}]}
nodes:
  - {id: a, type: Linear, params: {in_features: 5, out_features: 2}}
  - {id: b, type: Conv2d, params: {out_channels: 2, kernel_size: 3}}
  - {id: c, type: Unit, repeat: 3}
  - {id: d, type: Linaer}
  - {id: e, type: ReLU, inputs: nothing}
  - {expr: d + e}
""") == [
        "4 unknown-param: node c.0.Dropout_0 (Dropout) has no param rate",
        "6 shape-mismatch: node a (Linear) wants 5 input features, and x gives 4",
        "9 unknown-type: node d (Linaer) names the unknown type Linaer",
        "10 unknown-ref: node e reads nothing, which is no node or input here",
    ]


CASES = {
    "nodes: [{id: a, type: Add, inputs: [x, c]}, {id: b, type: ReLU}, {id: c, type: Tanh}]": (
        "3 cycle: node a is on a cycle: a -> b -> c -> a"
    ),
    "nodes: [{id: a, expr: a + x}]": "3 cycle: node a is on a cycle: a -> a",
    "nodes:\n- {id: a, type: ReLU}\n- {id: a, type: ReLU}": "5 duplicate-id: the name a is already that of a node, on line 4",
    "nodes: [{id: a, type: ReLU}, {type: Tanh, inputs: x}]": "3 unused-node: node a reaches no output",
    "nodes: [{id: a, type: ReLU}, {id: a, type: GLU}, {id: b, type: LayerNorm, params: {normalized_shape: 2}}]": (
        "3 duplicate-id: the name a is already that of a node, on line 3"
    ),
    "nodes: [{type: RELU}]": "3 type-case: node RELU_0 (ReLU) has its type written as RELU",
    "nodes: [{id: a, type: linear, params: {out_features: 2}}]": (
        "3 type-case: node a (Linear) has its type written as linear"
    ),
    "nodes: [{id: a, type: identity}]": "3 type-case: node a (Identity) has its type written as identity",
    "nodes: [{type: LayerNorm}]": "3 unnamed-weights: node LayerNorm_0 (LayerNorm) has weights and no id",
    "nodes: [{id: a, type: ReLU, inputs: [x, x]}]": "3 wrong-inputs: node a (ReLU) takes 1 input, and is given 2",
    "nodes: [{id: a, type: ReLU, inputs: {inptu: x}}]": "3 unknown-port: node a (ReLU) has no input inptu",
    "nodes: [{id: a, type: ReLU}, {id: b, type: ReLU, inputs: a.h_n}]": (
        "3 unknown-port: node b (ReLU) reads a.h_n, and a has no such output"
    ),
    "nodes: [{id: a, type: ReLU, repeat: -1}]": (
        "3 invalid-param: node a (ReLU) has repeat -1, which should be a whole number, 0 or more"
    ),
    "nodes: [{id: a, type: Linear, params: {out_features: $B}}]": (
        "3 invalid-param: node a (Linear) has out_features depend on B, which is not fixed"
    ),
    "nodes: [{id: a, type: Linear, params: {out_features: $width}}]": (
        "3 unknown-name: node a (Linear) uses the name width, which is no param or size here"
    ),
    "nodes: [{id: a, type: ReLU, expect: [B, 5]}]": (
        "3 contract-broken: node a (ReLU) gives float32[B, 4], where [B, 5] is expected: axis 1 is 4, and it should be 5"
    ),
    "nodes: [{id: a, type: ReLU}]\noutputs: {y: {value: a, dtype: integer}}": (
        "4 contract-broken: the output y is float32[B, 4], where integer is promised: its dtype is not integer"
    ),
    "blocks: {U: {inputs: {x: {shape: [..., 8]}}, nodes: [{type: ReLU}]}}\nnodes: [{id: u, type: U}]": (
        "4 contract-broken: node u (U) wants [..., 8] for x, and x gives float32[B, 4]: axis -1 is 4, and it should be 8"
    ),
    "blocks: {U: {params: {n: 2}, nodes: [{type: ReLU}]}}\nnodes: [{id: u, type: U, params: {n: two}}]": (
        "4 invalid-param: node u (U) has n 'two', which should be an integer"
    ),
    "nodes: [{id: a, type: LayerNorm, share: s}, {id: b, type: RMSNorm, share: s}]": (
        "3 invalid-sharing: node b shares s with a, and they differ in type or params"
    ),
    "nodes: [{id: a, type: LayerNorm}, {id: b, type: Linear, params: {out_features: 2}, tie: {weight: a.weight}}]": (
        "3 invalid-sharing: node b (Linear) ties weight, a [2, 4] parameter, to a.weight, a [4] parameter"
    ),
    "nodes: [{id: a, type: LayerNorm, init: {weight: xavier_uniform}}]": (
        "3 invalid-init: node a (LayerNorm) cannot initialise weight: xavier_uniform needs two or more axes"
    ),
    "nodes: [{id: a, type: LayerNorm, init: {wieght: ones}}]": "3 invalid-init: the init of wieght matches no parameter",
    "nodes: [{id: a, type: LayerNorm, init: {weight: nromal}}]": (
        "3 invalid-init: the init of weight asks for the unknown initialiser nromal"
    ),
    "blocks: {n: {role: norm, nodes: [{type: ReLU}]}}\nnodes: [{type: n}]": (
        "3 role-mismatch: the block n has the role norm, and lacks the param dim"
    ),
    "blocks: {n: {role: activation, nodes: [{expr: 'cat([x, x], -1)'}]}}\nnodes: [{type: ReLU}]": (
        "3 role-mismatch: the block n turns [N, 48] into [N, 96], and its role, activation, demands [N, 48]"
    ),
    "params: {norm: {role: norm, default: swiglu}}\nnodes: [{type: $norm}]": (
        "3 role-mismatch: the model fills a slot of the role norm with swiglu, which has the role feedforward"
    ),
    "params: {head: {role: mlp, default: {name: linear, out_dim: 3}}}\nnodes: [{id: h, type: $head}]": (
        "4 role-mismatch: node h (linear) is given out_dim by a slot's value, and that size belongs to the model"
    ),
}


@pytest.mark.parametrize("text", CASES)
def test_one_mistake_gets_one_message(text):
    assert findings(text) == [CASES[text]]


@pytest.mark.parametrize(("contract", "code"), [("$width", "block-misconfigured"), ("D", "shape-mismatch")])
def test_a_block_that_no_input_can_fit_is_told_apart_from_a_wrong_input(contract, code):
    (finding,) = findings(f"""
blocks:
  Unit:
    params: {{width: 4}}
    inputs: {{x: {{shape: [..., {contract}]}}}}
    nodes: [{{id: fc, type: Linear, params: {{in_features: 8, out_features: 2}}}}]
nodes: [{{id: unit, type: Unit}}]
""")
    assert finding == f"7 {code}: node unit.fc (Linear) wants 8 input features, and x gives 4"


@pytest.mark.parametrize(("name", "hint"), [("Lienar", "did you mean Linear?"), ("nn.ReLU", "write ReLU")])
def test_an_unknown_type_gets_a_suggestion(name, hint):
    assert [each.hint for each in analysed(f"{HEAD}nodes: [{{type: {name}}}]").diagnostics] == [hint]


def test_a_mistake_within_a_built_in_block_is_put_on_the_users_line():
    text = "modelkiln: 1\ninputs: {x: {shape: [B, T, 10]}}\nnodes:\n"
    text += "- {id: a, type: causal_self_attention, params: {n_heads: 4, max_seq_len: 8}}"
    assert {(each.file, each.line) for each in analysed(text).diagnostics} == {("model.yaml", 4)}


# Each use has other params, so that none can be answered from memory.
USES = "[{type: NEXT, params: {k: $(2 * k)}}, {type: NEXT, params: {k: $(2 * k + 1)}}]"
DOUBLING = "".join(f"  D{n}: {{params: {{k: 0}}, nodes: {USES.replace('NEXT', f'D{n + 1}')}}}\n" for n in range(30))


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("nodes: [{type: ReLU, repeat: 1000000000}]", "max_nodes"),
        ("blocks: {U: {nodes: [{type: ReLU, repeat: 999}]}}\nnodes: [{type: U, repeat: 999}]", "max_nodes"),
        (
            f"blocks:\n{DOUBLING}  D30: {{params: {{k: 0}}, nodes: [{{type: ReLU}}]}}\nnodes: [{{type: D0}}]",
            "max_nodes",
        ),
        ("blocks: {U: {nodes: [{type: U}, {type: U}]}}\nnodes: [{type: U}]", "max_nesting"),
        ("nodes: [{id: a, type: Linear, params: {out_features: 100000000}, repeat: 2}]", "max_model_bytes"),
        ("nodes: [{id: a, type: Linear, params: {out_features: 5000000}, repeat: 20}]", "max_model_bytes"),
    ],
)
def test_a_limit_is_named(text, limit):
    (finding,) = findings(text, limits=Limits())
    assert "limit-exceeded" in finding
    assert limit in finding


LINEAR = "type: Linear, params: {out_features: 4}"
WITH_HINTS = {
    f"nodes: [{{id: a, {LINEAR}, tie: {{bias: b.bias}}}}, {{id: b, {LINEAR}, tie: {{bias: a.bias}}}}]": (
        "invalid-sharing: node a is on a circle of ties: a.bias -> b.bias -> a.bias",
        "remove one of them: the target of a tie owns the tensor",
    ),
    f"nodes: [{{id: a, {LINEAR}}}, {{id: b, {LINEAR}, tie: {{bias: a.bias}}, init: {{bias: zeros}}}}]": (
        "suspicious-param: node b (Linear) has an init for bias, which is tied to a.bias and starts as that does",
        "move the init to the tie's target",
    ),
    f"nodes: [{{id: a, {LINEAR}, share: '$([1])'}}]": (
        "invalid-sharing: node a (Linear) has share [1], which should be a name, a number or null",
        "",
    ),
    f"blocks: {{A: {{params: {{f: ReLU}}, nodes: [{{id: fc, {LINEAR}}}, {{type: $f}}]}}}}\n"
    "nodes: [{id: a, type: A, share: s}, {id: b, type: A, share: s, params: {f: Tanh}}]": (
        "invalid-sharing: node b shares s with a, and they differ in type or params",
        "sizes that follow from the input must be equal too",
    ),
    "params: {width: 8}\nblocks: {A: {nodes: [{expr: x, expect: [B, width]}]}}\nnodes: [{id: a, type: A}]": (
        "suspicious-shape: node a (A) binds the size name width to 4, which hides the model's param width, 8",
        "write $width in the shape to demand the param's value, or choose another name",
    ),
    "blocks: {A: {nodes: [{expr: x / B}]}}\nnodes: [{id: a, type: A}]": (
        "unknown-name: node a.expr_0 (formula) uses B, which is not a node, an input, a param or a size",
        "each block names its own sizes: give A an input with B in its shape",
    ),
    "blocks: {A: {params: {k: 2}, blocks: {I: {nodes: [{expr: k * x}]}}, nodes: [{type: I}]}}\nnodes: [{type: A}]": (
        "unknown-name: node A_0.I_0.expr_0 (formula) uses k, which is not a node, an input, a param or a size",
        "k is a param of A: declare it in I too, and pass it on",
    ),
    "nodes: [{id: a, expr: x / K}, {id: b, type: ReLU, expect: [B, K]}]": (
        "unknown-name: node a (formula) uses K, which is not a node, an input, a param or a size",
        "the `expect` of b binds K, and that node depends on this one",
    ),
    "nodes: [{id: a, type: ReLU, when: $(x is None)}]": (
        "unknown-name: node a (ReLU) uses the name x, which is no param or size here",
        "x is a tensor, which only a formula (`expr`) can read",
    ),
    "nodes: [{id: a, expr: 'bilinear(x, x)'}]": (
        "unknown-name: node a (formula) calls bilinear, which is not a known function, in `bilinear(x, x)`",
        "Bilinear is a layer: give it a node of its own, with `type: Bilinear`",
    ),
    "params: {scale: 2}\nnodes: [{id: scale, expr: x * scale}]": (
        "cycle: node scale is on a cycle: scale -> scale",
        "in a formula, a node's id hides a param or size of the same name: give this node another id",
    ),
    "blocks: {A: {inputs: {x: {dtype: integer}}, nodes: [{expr: x}]}}\nnodes: [{id: a, type: A}]": (
        "contract-broken: node a (A) wants integer for x, and x gives float32[B, 4]: its dtype is not integer",
        "convert it in a formula, with to(..., int64), or take the dtype out of the contract",
    ),
    "params: {w: 8}\nnodes: [{id: a, type: Linear, params: {out_features: w}}]": (
        "invalid-param: node a (Linear) has out_features 'w', which should be a valid integer",
        "write $w",
    ),
    "params: {w: 8}\nnodes: [{id: a, type: ReLU, repeat: 2 * $w}]": (
        "invalid-param: node a (ReLU) has repeat '2 * $w', which should be a whole number, 0 or more",
        "write $(2 * w)",
    ),
    "params: {norm: {role: norm, default: rmsnorm}}\nnodes: [{id: a, type: norm}]": (
        "unknown-type: node a (norm) names the unknown type norm",
        "write $norm",
    ),
    "nodes: [{id: a, expr: 'x / sum(x, 1)'}]": (
        "suspicious-shape: node a (formula) broadcasts [B, 4] with [B], which needs 4 == B",
        "broadcasting lines up the last axes: index the [B] with [..., None]",
    ),
    "blocks: {step: {role: activation, nodes: [{expr: x > 0}]}}\nnodes: [{type: ReLU}]": (
        "role-mismatch: the block step turns float32 into bool, and its role, activation, demands a floating-point result",
        "end with type_as(..., x)",
    ),
    f"nodes: [{{id: a, expr: 'x[:, 4:]'}}, {{id: b, {LINEAR}}}]": (
        "shape-mismatch: node b (Linear) gets no input features from a",
        "a slice before it may be empty",
    ),
    "nodes: [{id: a, expr: None}]": (
        "wrong-inputs: the output output is a, which is always None",
        "only a block's outputs after its first may be",
    ),
}


@pytest.mark.parametrize("text", WITH_HINTS)
def test_a_hint_says_what_to_write(text):
    assert [(f"{each.code}: {each.message}", each.hint) for each in analysed(HEAD + text).diagnostics] == [
        WITH_HINTS[text]
    ]


@pytest.mark.parametrize(
    ("size", "hint"),
    [
        ("None", "name a size that varies, such as B"),
        ("'4'", "remove the quotes"),
        ("2*B", "write arithmetic as $(...)"),
    ],
)
def test_what_is_no_size_gets_a_hint_of_its_own(size, hint):
    (error,) = analysed(f"modelkiln: 1\ninputs: {{x: [{size}, 4]}}\nnodes: [{{type: ReLU}}]").diagnostics
    assert error.hint == hint


@pytest.mark.parametrize(("size", "needs"), [(0, "B >= 1"), (2**63 - 1, f"B <= {2**62}")])
def test_a_size_that_no_tensor_has_is_told_the_bound_that_it_breaks(size, needs):
    (error,) = analysed("modelkiln: 1\ninputs: {x: [B, 4]}\nnodes: [{type: ReLU}]", sizes={"B": size}).diagnostics
    assert error.message == f"B cannot be {size}: the model needs {needs}"


def test_sizes_that_leave_batch_norm_one_value_get_a_warning():
    text = "blocks: {A: {nodes: [{id: bn, type: BatchNorm1d}]}}\nnodes: [{id: a, type: A, repeat: 2}]"
    assert findings(text, sizes={"B": 2}) == []
    assert findings(text, sizes={"B": 1}) == [
        "3 suspicious-shape: node a.0.bn (BatchNorm1d) cannot train on [1, 4], which has one value in each channel"
    ]


def test_a_formula_below_a_failed_node_is_still_checked_for_unknown_names():
    assert findings("""
nodes:
  - {id: a, type: Nothing}
  - {id: b, expr: "a + sofmax(x, 1)"}
  - {id: c, expr: "b * gain"}
  - {id: d, expr: "c + (pi * B if True else unchecked)"}
""")[1:] == [
        "5 unknown-name: node b (formula) calls sofmax, which is not a known function, in `sofmax(x, 1)`",
        "6 unknown-name: node c (formula) uses gain, which is not a node, an input, a param or a size",
    ]


def test_an_override_that_reaches_into_a_slot_is_told_how_to():
    (diagnostic,) = analysed(EXAMPLES / "slots.yaml", overrides={"attention.n_heads": 2}).diagnostics
    assert diagnostic.hint == "attention is a slot, and takes its params with its name: {name: ..., n_heads: ...}"


def test_indexing_a_node_as_if_it_were_a_list_gets_a_warning():
    text = """
modelkiln: 1
inputs: {x: {shape: [B, T, 4]}}
nodes:
  - {id: attn, type: MultiheadAttention, params: {num_heads: 2, batch_first: true}}
  - {id: layers, type: ReLU, repeat: 2}
  - {id: y, expr: "x + attn[0] + layers[-1] + layers[:][0] + attn[0, :] + attn[:1] + x[0]"}
"""
    assert [(each.code, each.message, each.hint) for each in analysed(text).diagnostics] == [
        (
            "suspicious-shape",
            "node y (formula) has `attn[0]`, which takes one sample from the batch of float32[B, T, 4]",
            "attn is already the first output: write attn, or pick another by its port",
        ),
        (
            "suspicious-shape",
            "node y (formula) has `layers[-1]`, which takes one sample from the batch of float32[B, T, 4]",
            "layers is the last copy's output: pick a copy with layers.0 or layers[:][i]",
        ),
    ]


def test_a_list_of_outputs_cannot_take_the_name_of_another():
    assert findings('nodes: [{id: a, type: ReLU, repeat: 2}]\noutputs: {y: "a[:]", y_0: x}') == [
        "4 duplicate-id: the output y_0 needs the name y_0, which another output has"
    ]


def test_an_init_that_sharing_discards_gets_a_warning():
    shared = "type: Linear, params: {out_features: 4}, share: s"
    assert findings(f"nodes: [{{id: a, {shared}, repeat: 2, init: {{weight: zeros}}}}, {{id: b, {shared}}}]") == []
    assert findings(f"nodes: [{{id: a, {shared}}}, {{id: b, {shared}, init: {{weight: zeros}}}}]") == [
        "3 suspicious-param: node b has an init, and shares s with a, whose first values it takes"
    ]


def test_an_init_must_fit_the_dtype_as_in_torch():
    text = "nodes: [{id: p, type: Parameter, params: {shape: [4]}, init: -1e9}, {expr: x + p}]"
    with pytest.raises(RuntimeError, match="overflow"):
        torch.nn.init.constant_(torch.zeros(4, dtype=torch.int8), 300)
    assert findings(text.replace("Parameter, params: {", "Buffer, params: {dtype: int8, ").replace("-1e9", "300")) == [
        "3 invalid-init: node p (Buffer) cannot initialise its tensor: int8 cannot hold 300"
    ]
    assert findings(text) == []
    assert findings(text, dtype="float16") == [
        "3 invalid-init: node p (Parameter) cannot initialise its tensor: float16 cannot hold -1e+09"
    ]


@pytest.mark.parametrize(
    ("node", "hint"),
    [
        ('{expr: "to(fc, torch.float32)"}', "constants and dtypes have bare names: write float32"),
        ('{expr: "reshape(fc, [B, 4 / 2, 2])"}', "write whole numbers: `/` gives a float, and `//` an integer"),
        (
            '{expr: "fc(fc)"}',
            "fc is a node, and stands for its output: wire it with `inputs`, or reuse it with `share`",
        ),
        (
            '{type: Add, inputs: [fc, "x[:, 0]"]}',
            "a ref only names a value: compute this in a node of its own, with `expr`",
        ),
        (
            "{id: n, type: LayerNorm, init: ones}",
            "only a Parameter or Buffer takes a bare initialiser: write init: {weight: ...}",
        ),
    ],
)
def test_a_habit_from_torch_gets_a_hint_of_its_own(node, hint):
    (error,) = analysed(f"{HEAD}nodes: [{{id: fc, type: Linear, params: {{out_features: 4}}}}, {node}]").diagnostics
    assert error.hint == hint
