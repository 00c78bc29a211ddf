"""What a plan resolves to, and the messages for one that is wrong."""

import pytest

from modelkiln_service.analysis.tensor_parallel import parallel_plan
from modelkiln_service.backends.source import lower
from modelkiln_service.plan.digest import plan_digest
from tests.support import EXAMPLES, analysed, planned
from tests.tensor_parallel.models import WHOLE_KEYS, plan_of

ATTENTION = """
modelkiln: 1
params: {heads: 4, kv_heads: 2, width: 8}
inputs: {x: {shape: [B, T, 32]}}
blocks:
  Attention:
    inputs: {x: {shape: [B, T, 32]}}
    tensor_parallel: {q_proj: columns, kv_proj: {style: columns, parts: 2}, o_proj: rows}
    nodes:
      - {id: q_proj, type: Linear, inputs: x, params: {out_features: $(heads * width)}}
      - {id: kv_proj, type: Linear, inputs: x, params: {out_features: $(2 * kv_heads * width)}}
      - {id: q, expr: "transpose(unflatten(q_proj, -1, [-1, width]), 1, 2)"}
      - {id: kv, expr: "chunk(transpose(unflatten(kv_proj, -1, [-1, width]), 1, 2), 2, 1)"}
      - {id: attended, expr: "attention(q, kv.0, kv.1)"}
      - {id: merged, expr: "flatten(transpose(attended, 1, 2), 2)"}
      - {id: o_proj, type: Linear, params: {out_features: 32}}
nodes:
  - {id: layers, type: Attention, repeat: 2}
"""


def mlp(*nodes, plan=None, **more):
    """`nodes` go between a projection by columns and one by rows. They may read the whole Parameter `gain` too."""
    reads_gain = any("gain" in node.get("expr", "") for node in nodes)
    gain = [{"id": "gain", "type": "Parameter", "params": {"shape": [1]}}] * reads_gain
    return {
        "modelkiln": 1,
        "inputs": {"x": ["B", 8]},
        "tensor_parallel": {"up": "columns", "down": "rows"} | (plan or {}),
        "nodes": [*gain, linear("up", 12, inputs="x"), *nodes, linear("down", 8)],
        **more,
    }


def linear(name, width, **more):
    return {"id": name, "type": "Linear", "params": {"out_features": width}, **more}


def errors(spec, degree=2, **options):
    return [each for each in analysed(spec, tensor_parallel=degree, **options).diagnostics if each.is_error]


def styles(spec, **options):
    parallel = parallel_plan(planned(spec, **options))
    assert not parallel.errors, parallel.errors
    return {key: split.written() for key, split in parallel.splits.items()}


def test_a_plan_reaches_every_copy():
    parallel = parallel_plan(planned(ATTENTION, tensor_parallel=2))
    assert {key: tuple(split) for key, split in parallel.splits.items() if key.startswith("layers.1.")} == {
        "layers.1.q_proj": ("columns", (("weight", 0), ("bias", 0)), 1, True),
        "layers.1.kv_proj": ("columns", (("weight", 0), ("bias", 0)), 2, True),
        "layers.1.o_proj": ("rows", (("weight", 1),), 1, False),
    }
    assert len(parallel.splits) == 6
    assert not parallel.summed_inputs
    assert not parallel.summed_parameters


def test_a_count_that_does_not_divide_is_named():
    (error,) = errors(ATTENTION, 4)
    assert (error.code, error.line, error.hint) == ("indivisible", 13, "this model splits among 2 ranks")
    assert error.message == "2 key and value heads do not divide among 4 ranks, in node layers.0.attended"
    assert [each.message.partition(",")[0] for each in errors(ATTENTION, overrides={"heads": 9, "kv_heads": 3})] == [
        "9 heads do not divide among 2 ranks",
        "3 key and value heads do not divide among 2 ranks",
    ]
    assert [each.message for each in errors(mlp(), 8)] == ["12 output features do not divide among 8 ranks, in node up"]


def test_the_repair_that_halves_each_head_is_refused():
    spec = ATTENTION.replace("q_proj, -1, [-1, width]", "q_proj, -1, [heads, -1]")
    assert analysed(spec).valid
    (error,) = errors(spec)
    assert (error.code, error.line, error.node) == ("wrong-on-shard", 11, "layers.0.q")
    assert error.message == (
        "node layers.0.q (formula): `unflatten(q_proj, -1, [4, -1])` has the fixed size 4 where the split falls, "
        "so the ranks would divide the axis of the -1 instead"
    )
    assert error.hint.startswith("write -1 for the number of heads, as in [-1, head_dim]")
    assert error.notes == ("q_proj: float32[B, T, 32], split on axis 2",)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("flatten(transpose(attended, 1, 2), 2)", "reshape(transpose(attended, 1, 2), [B, T, 32])", "whole model's"),
        ("flatten(transpose(attended, 1, 2), 2)", "flatten(permute(attended, [0, 2, 3, 1]), 2)", "in 8 parts"),
        ("attention(q, kv.0, kv.1)", "attention(softmax(q, 1), kv.0, kv.1)", "works across axis 1 of q"),
        ("attention(q, kv.0, kv.1)", "attention(q - mean(q, 1, True), kv.0, kv.1)", "reduces axis 1 of q"),
        ("attention(q, kv.0, kv.1)", "attention(q, kv.0, kv.1, sinks=zeros([4]))", "with all 4 of"),
        ("attention(q, kv.0, kv.1)", "attention(q, kv.0[:, :1], kv.1[:, :1])", "indexes axis 1 of kv.0"),
        ("attention(q, kv.0, kv.1)", "unflatten(flatten(q, 0, 1), 0, [B, -1]) + kv.0[..., :1, :1][0, 0]", "varies"),
        ("unflatten(q_proj,", "unflatten(rms_norm(q_proj, [32]),", "normalises over axis 2 of q_proj"),
        ("unflatten(q_proj,", "unflatten(rope(q_proj),", "rotates across axis 2"),
        ("unflatten(q_proj,", "unflatten(q_proj + x,", "mixes the shard q_proj with all 32 of x"),
        ("unflatten(q_proj,", "unflatten(q_proj + kv_proj,", "are split differently"),
        ("unflatten(q_proj,", "unflatten(drop_path(q_proj, 0.1),", "is not known to be right on a shard"),
        ("{style: columns, parts: 2}", "columns", "each rank would cut up its own share"),
        (
            "attention(q, kv.0, kv.1)",
            "attention(q, kv.0, kv.1) if training else zeros([B, 4, T, 8])",
            "not split alike",
        ),
        (", o_proj: rows", "", "node layers.0.o_proj (Linear) is whole, and merged has only this rank's features"),
        ("o_proj: rows", "o_proj: columns", "needs a whole input, and merged is split on axis 2"),
        ("o_proj: rows", "o_proj: rows, merged: rows", "cannot take the style rows: it is no Linear"),
        ("o_proj: rows", "o_proj: rows, q_prj: rows", "the tensor_parallel of q_prj matches no node"),
        ("parts: 2", "parts: 3", "a size of 32 cannot be split in 3 equal parts"),
    ],
)
def test_mistakes_are_errors_only_with_a_degree(old, new, words):
    spec = ATTENTION.replace(old, new)
    assert spec != ATTENTION
    assert analysed(spec).valid
    (error,) = errors(spec)
    assert words in error.message
    assert error.line
    assert parallel_plan(planned(spec)).errors == (error,)


def test_a_llama_that_was_written_for_one_process_has_its_formulas_named():
    llama, sizes = (EXAMPLES / "llama.yaml").read_text(), {"depth": 1, "heads": 12, "kv_heads": 4}
    merged = llama.replace("flatten(transpose(attended, 1, 2), 2)", "reshape(transpose(attended, 1, 2), [B, T, D])")
    (error,) = errors(merged, overrides=sizes)
    assert "the sizes [B, T, 576], which are the whole model's" in error.message
    halved = merged.replace("q_proj, -1, [-1, D // heads]", "q_proj, -1, [heads, -1]")
    found = errors(halved.replace("[-1, D // heads]", "[kv_heads, -1]"), overrides=sizes)
    assert [(each.code, each.node[-2:]) for each in found] == [("wrong-on-shard", f".{name}") for name in "qkv"]


def test_unflatten_may_name_the_size_that_is_split():
    plain, named = (
        ATTENTION.replace("q_proj, -1, [-1, width]", f"q_proj, -1, [heads, -1]{more}") for more in ("", ", split=0")
    )
    assert lower(planned(named, tensor_parallel=2)) == lower(planned(ATTENTION))
    assert plan_digest(planned(named)) == plan_digest(planned(plain))
    assert [each.code for each in errors(named.replace("split=0", "split=1"))] == ["wrong-on-shard"]
    for wrong in named.replace("split=0", "split=2"), mlp({"expr": "unflatten(up, 0, [1, -1], split=0)"}):
        assert [each.code for each in errors(wrong, 1)] == ["invalid-formula"]


@pytest.mark.parametrize(
    ("name", "digest"), [("tiny_gpt", "998299661ef"), ("sparse_moe", "bf2ff3211bb"), ("vit", "64ee2625fef")]
)
def test_the_built_in_attention_keeps_its_released_digest(name, digest):
    """A stored build names it, and is loaded only if its spec still has the digest that it had."""
    assert plan_digest(plan_of(name)).startswith(f"sha256:{digest}")


@pytest.mark.parametrize("pattern", ["upp", "x", "**.upp", "up.inner"])
def test_an_entry_that_matches_nothing_is_reported_at_once(pattern):
    (warning,) = analysed(mlp(plan={pattern: "columns"})).diagnostics
    assert (warning.code, warning.field_path) == ("ignored-plan", f"tensor_parallel.{pattern}")
    assert [each.code for each in errors(mlp(plan={pattern: "columns"}))] == ["invalid-plan"]
    assert not analysed(ATTENTION, overrides={"tensor_parallel": {"layers.*.o_proj": "rows"}}).diagnostics


def test_what_a_family_cannot_do_is_reported_at_the_config():
    config = {"model_type": "llama", "num_hidden_layers": 1, "num_key_value_heads": 1}
    found = [
        *errors(config),
        *errors(config, overrides={"tensor_parallel": {"**.o_proj": "whole"}}),
        *errors(config, 1, sizes={"Q": 3}),
        *errors({"model_type": "mamba2", "num_hidden_layers": 1}),
    ]
    assert [each.code for each in found] == ["indivisible", "wrong-on-shard", "unknown-name", "invalid-plan"]
    assert {each.file for each in found} == {"model.yaml"}
    assert "give the key and value projections `whole`" in found[0].hint
    assert not errors(config, overrides=WHOLE_KEYS)


def test_a_shard_may_not_be_an_output():
    (error,) = errors(mlp(outputs={"y": "down", "hidden": "up"}))
    assert error.message == "node up (Linear) gives the model's output hidden, and a rank has only a shard of it"


def test_a_degree_needs_a_plan():
    for spec in (mlp() | {"tensor_parallel": None}, mlp(plan={"**": "whole"})):
        (error,) = errors(spec)
        assert error.message == "the model has no tensor-parallel plan, so it cannot be split among 2 ranks"
        assert not errors(spec, 1)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ("columns", 'tensor_parallel is "columns", which should map paths to styles'),
        ({"up": "colums"}, 'the tensor_parallel of up is "colums", which is no style'),
        ({"up": ["rows"]}, "the tensor_parallel of up is a list, which is no style"),
        ({"up": {"down": "rows"}}, "the tensor_parallel of up has no style"),
        ({" ": "rows"}, "tensor_parallel has an entry with a blank path"),
        ({"up": {"style": "columns", "axis": 1}}, "the tensor_parallel of up has axis, which is no option of columns"),
        (
            {"up": {"style": "columns", "parts": 0}},
            "the tensor_parallel of up has parts 0, which should be a whole number, 1 or more",
        ),
        ({"up": "$style"}, "tensor_parallel uses the name style, which is no param or size here"),
    ],
)
def test_a_malformed_plan_is_always_an_error(plan, message):
    assert [each.message for each in errors(mlp() | {"tensor_parallel": plan}, 1)] == [message]


def test_a_node_has_no_plan_of_its_own():
    (error,) = errors(mlp({"type": "ReLU", "tensor_parallel": "rows"}), 1)
    assert error.hint.startswith("it is a key of the block")


def test_the_outermost_entry_wins_and_then_the_last():
    assert styles(ATTENTION, overrides={"tensor_parallel": {"layers.0": None}}).keys() == {
        f"layers.1.{name}_proj" for name in ("q", "kv", "o")
    }
    plan = {"**": "whole", "layers.*.o_proj": "gathered_columns", "layers.1.@Linear": "rows"}
    assert styles(ATTENTION, overrides={"tensor_parallel": plan}) == {
        "layers.0.o_proj": "gathered_columns",
        **{f"layers.1.{name}_proj": "rows" for name in ("q", "kv", "o")},
    }
    (error,) = errors(ATTENTION, overrides={"tensor_parallel": {"layers": "rows"}})
    assert (error.message, error.hint) == ("node layers (Attention) is a repeat, and takes no style", "write layers.*")


def test_an_entry_may_be_a_value_or_name_a_node_that_is_off():
    extra = linear("extra", 8, when=False)
    spec = mlp(extra, plan={"up": "$style", "extra": "rows"}, params={"style": "columns"})
    assert styles(spec) == {"up": "columns", "down": "rows"}
    assert styles(spec, overrides={"style": "gathered_columns"})["up"] == "gathered_columns"


def test_a_plan_changes_no_digest():
    assert plan_digest(planned(mlp())) == plan_digest(planned(mlp() | {"tensor_parallel": None}))


def test_an_error_in_a_library_block_is_at_the_node_that_uses_it():
    spec = """
        modelkiln: 1
        inputs: {x: {shape: [B, T, 12]}}
        nodes:
          - {id: attn, type: causal_self_attention, params: {n_heads: 3, max_seq_len: 8}}
    """
    (error,) = errors(spec)
    assert (error.file, error.line, error.actual) == ("model.yaml", 4, "3")


def test_lora_breaks_an_inherited_plan_and_not_the_model():
    options = {"libraries": [EXAMPLES / "libraries" / "lora.yaml"], "overrides": {"**.q_proj.type": "LoRA"}}
    assert analysed(ATTENTION, **options).valid
    (error,) = errors(ATTENTION, **options)
    assert error.message.startswith("node layers.0.q_proj (LoRA) cannot take the style columns")


@pytest.mark.parametrize(
    ("nodes", "inputs", "parameters"),
    [
        ([{"expr": "up * gain"}], {}, {"gain"}),
        ([{"expr": "up * detach(gain)"}], {}, set()),
        ([{"expr": "up * ones([1])"}], {}, set()),
        ([{"expr": "up if training else up * gain"}], {}, {"gain"}),
        (
            [linear("gate", 1, inputs="x"), {"expr": "up * sigmoid(gate)"}],
            {"gate": ("input",)},
            {"gate.weight", "gate.bias"},
        ),
        (
            [{"id": "own", "type": "Identity", "inputs": "x"}, {"expr": "up * own[:, :1]"}],
            {"own": ("input",)},
            set(),
        ),
        (
            [{"expr": "unflatten(up, 1, [-1, 3])"}, {"id": "norm", "type": "LayerNorm"}, {"type": "Flatten"}],
            {},
            {"norm.weight", "norm.bias"},
        ),
    ],
)
def test_partial_gradients_are_summed_at_the_nearest_module(nodes, inputs, parameters):
    parallel = parallel_plan(planned(mlp(*nodes), tensor_parallel=2))
    assert (parallel.summed_inputs, set(parallel.summed_parameters)) == (inputs, parameters)


def test_a_gradient_that_is_partly_complete_is_refused():
    (error,) = errors(mlp({"id": "gated", "expr": "up * x[:, :1]"}))
    assert error.message == (
        "node gated (formula) gives only this rank's part of a gradient to x, which whole nodes read too"
    )
    assert "Identity" in error.hint
    (error,) = errors(mlp(linear("gate", 1, inputs="x"), {"expr": "up * gate"}, plan={"gate": "rows"}))
    assert error.message.endswith("the result of gate, which the ranks make together")


def test_what_is_one_tensor_or_module_is_split_in_one_way():
    tied = mlp(linear("twin", 12, inputs="x", tie={"weight": "up.weight"}), {"expr": "up * twin"})
    assert not errors(tied, overrides={"tensor_parallel": {"twin": "columns"}})
    for sharing in ({"tie": {"weight": "up.weight"}}, {"attribute": "up"}):
        spec = mlp(linear("twin", 12, inputs="x", **sharing), {"expr": "up * mean(twin, 1, True)"})
        spec["nodes"][0]["attribute"] = "up"
        assert {each.code for each in errors(spec)} == {"invalid-plan"}
    shared = mlp(linear("twin", 12, inputs="x", share="one"), {"expr": "up * twin"}, plan={"twin": "columns"})
    shared["nodes"][0]["share"] = "one"
    assert styles(shared) == {"up": "columns", "down": "rows"}


EXPERTS = """
modelkiln: 1
inputs: {x: {shape: [B, 8]}}
tensor_parallel: {experts: experts}
blocks:
  Experts:
    inputs: {x: {}, chosen: {}, weights: {}}
    nodes:
      - {id: up, type: Parameter, params: {shape: [6, 8, 4]}}
      - {id: down, type: Parameter, params: {shape: [6, 4, 8]}}
      - {id: routed, expr: "dispatch(x, chosen, 6)"}
      - {id: hidden, expr: "relu(grouped_mm(routed.rows, up, routed.offs))"}
      - {id: mixed, expr: "combine(grouped_mm(hidden, down, routed.offs), routed.slots, weights)"}
nodes:
  - {id: router, type: Linear, params: {out_features: 6}}
  - {id: top, expr: "topk(router, 2)"}
  - {id: experts, type: Experts, inputs: [x, top.indices, top.values]}
"""


def test_experts_are_split_and_counted():
    parallel = parallel_plan(planned(EXPERTS, tensor_parallel=3))
    assert (list(parallel.splits), parallel.expert_blocks) == (["experts.up", "experts.down"], ("experts",))
    assert (parallel.summed_inputs, parallel.summed_parameters) == ({}, ())
    assert [each.message.partition(",")[0] for each in errors(EXPERTS, 4)] == ["6 experts do not divide among 4 ranks"]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("{experts: experts}", "{experts.up: experts}", "needs down to be split by expert, and it is whole"),
        ("relu(grouped_mm(routed.rows,", "dropout(grouped_mm(routed.rows,", "draws random numbers"),
        ("relu(grouped_mm(routed.rows,", "relu(grouped_mm(cumsum(routed.rows, 0),", "works across axis 0"),
        ("routed.rows, up, routed.offs", "routed.rows, up, routed.offs + 0", "reads the offs"),
        ("routed.rows, up,", "dispatch(x, flip(chosen, 0), 6)[0], up,", "from another dispatch"),
        ("routed.rows, up,", "routed.rows, up[[1, 0, 2, 3, 4, 5]],", "looks up positions"),
    ],
)
def test_mistakes_among_experts(old, new, words):
    (error,) = errors(EXPERTS.replace(old, new))
    assert words in error.message
