"""pt2 and ONNX: names, dynamic axes, modes, and what is said where they fall short."""

import onnx
import pytest
import torch

from modelkiln_service.backends.onnx import writer
from modelkiln_service.backends.onnx.decompositions import ONNX_DECOMPOSITIONS
from modelkiln_service.diagnostics import Code, DiagnosticError
from tests.backends.support import LOADERS, assert_agrees, build, eager, random_inputs
from tests.support import planned
from tests.weights.support import chain, linear, tied

both = pytest.mark.parametrize("format_name", ["pt2", pytest.param("onnx", marks=pytest.mark.integration)])

TWO_BY_TWO = """
modelkiln: 1
inputs:
  class: {shape: [B, T, 4]}
  scale: {shape: [B, T], optional: true}
nodes:
  - {id: fc, type: Linear, inputs: class, params: {out_features: 3}}
  - {id: scaled, expr: "fc if scale is None else fc * unsqueeze(scale, -1)"}
  - {id: twice, expr: "cat([scaled, scaled], 1)"}
outputs: {linear: twice, again: twice, scale: scaled, same: class}
"""


def check(plan, format_name, folder, *all_sizes):
    path, warnings = build(plan, format_name, folder)
    loaded, model = LOADERS[format_name](path), eager(plan, folder)
    for sizes in all_sizes:
        assert_agrees(loaded, model, random_inputs(plan, sizes))
    return path, [warning.message for warning in warnings]


def test_onnx_has_the_specs_names(tmp_path):
    path, warnings = check(planned(TWO_BY_TWO), "onnx", tmp_path, {"B": 1, "T": 1}, {"B": 6, "T": 2})
    graph = onnx.load(path).graph
    shapes = [
        (value.name, [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim])
        for value in (*graph.input, *graph.output)
    ]
    assert shapes == [
        ("class", ["B", "T", 4]),
        ("scale", ["B", "T"]),
        ("linear", ["B", "2 * T", 3]),
        ("again", ["B", "2 * T", 3]),
        ("scale_1", ["B", "T", 3]),
        ("same", ["B", "T", 4]),
    ]
    assert warnings == [
        "the optional input scale is required by model.onnx, which holds one path through the model",
        "the output scale is scale_1 in model.onnx, since an input has its name",
    ]


@both
def test_axes_stay_dynamic_under_constraints(tmp_path, format_name):
    down = {"id": "down", "type": "Conv1d", "params": {"out_channels": 2, "kernel_size": 8, "stride": 8}}
    up = {"id": "up", "type": "ConvTranspose1d", "params": {"out_channels": 3, "kernel_size": 8, "stride": 8}}
    plan = chain(down, up, {"expr": "x + up"}, shape=("B", 3, "L"))
    _, warnings = check(plan, format_name, tmp_path, {"B": 1, "L": 8}, {"B": 5, "L": 80})
    assert not warnings


@both
def test_a_tied_weight_is_stored_once(tmp_path, format_name):
    path, _ = check(tied(5000), format_name, tmp_path, {"B": 1, "T": 9})
    if format_name == "onnx":
        assert sum(sorted(each.dims) == [4, 5000] for each in onnx.load(path).graph.initializer) == 1
    else:
        state = torch.export.load(path).state_dict
        assert state["head.weight"].data_ptr() == state["embed.weight"].data_ptr()


@both
def test_the_mode_is_eval_unless_train_is_asked_for(tmp_path, format_name):
    plan, x = chain({"type": "Dropout"}), torch.ones(20, 8)
    assert LOADERS[format_name](build(plan, format_name, tmp_path).path)(x).unique().tolist() == [1]
    assert LOADERS[format_name](build(plan, format_name, tmp_path, mode="train").path)(x).unique().tolist() == [0, 2]


@pytest.mark.integration
@both
def test_batch_norm_uses_the_batchs_statistics_in_train_mode(tmp_path, format_name):
    plan = chain(
        {"id": "norm", "type": "BatchNorm1d", "init": {"weight": "normal", "bias": "normal"}}, shape=("B", 8, 2)
    )
    path, warnings = build(plan, format_name, tmp_path, mode="train")
    assert not warnings
    if format_name == "pt2":
        assert not torch.export.load(path).state_dict["norm.running_mean"].any()
    assert_agrees(LOADERS[format_name](path), eager(plan, tmp_path).train(), [torch.randn(6, 8, 2)])


@pytest.mark.integration
def test_a_dtype_that_onnx_runtime_lacks_gets_a_warning(tmp_path):
    conv = {"id": "conv", "type": "Conv1d", "params": {"out_channels": 2, "kernel_size": 1}}
    (warning,) = build(chain(conv, shape=("B", 2, "L"), dtype="float64"), "onnx", tmp_path).warnings
    assert warning.message.startswith("ONNX Runtime cannot run model.onnx on a CPU: Could not find an implementation")
    for text in "index_add(x, 1, arange(8) // 2, x)", "scatter_add(x, 1, long(x > 0), x)":
        (warning,) = build(chain({"expr": text}, dtype="float16", input_dtype="float16"), "onnx", tmp_path).warnings
        assert "MLFloat16 data type is not supported" in warning.message


@pytest.mark.integration
def test_one_tensor_can_be_clamped_twice(tmp_path):
    check(chain({"expr": "clamp(x, 0, 1) + clamp(x, 1, 2)"}), "onnx", tmp_path, {"B": 4})


def test_a_known_obstacle_is_reported_without_trying(tmp_path, monkeypatch):
    monkeypatch.delattr(torch.export, "export")
    plan = chain({"id": "lstm", "type": "LSTM", "params": {"hidden_size": 3, "proj_size": 2}})
    with pytest.raises(DiagnosticError) as caught:
        build(plan, "onnx", tmp_path)
    (error,) = caught.value.diagnostics
    assert (error.message, error.hint) == (
        "onnx cannot hold this model: node lstm (LSTM) has a proj_size, which ONNX's LSTM lacks",
        "formats that can hold it: safetensors, python, torchscript, pt2, recipe",
    )


@pytest.mark.integration
def test_a_formula_at_fault_is_named_within_its_block(tmp_path):
    inner = [{"id": "fine", "expr": "2 * x"}, {"id": "odd", "expr": "erfinv(fine)"}, {"id": "last", "expr": "odd + x"}]
    spec = {"modelkiln": 1, "inputs": {"x": {"shape": ["B"]}}, "blocks": {"Inner": {"nodes": inner}}}
    with pytest.raises(DiagnosticError) as caught:
        build(planned(spec | {"nodes": [{"id": "outer", "type": "Inner"}]}), "onnx", tmp_path)
    assert caught.value.diagnostics[0].node == "outer.odd"


@pytest.mark.integration
@both
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_recurrent_layers_length_stays_dynamic(tmp_path, format_name, kind):
    params = {"hidden_size": 3, "batch_first": True, "bidirectional": True, "num_layers": 2}
    plan = chain({"id": "rnn", "type": kind, "params": params}, shape=("B", "T", 8))
    check(plan, format_name, tmp_path, {"B": 1, "T": 1}, {"B": 2, "T": 9})


@both
def test_a_frozen_axis_is_refused_and_its_node_named(tmp_path, format_name):
    plan = chain(linear("fc", 4), {"id": "rnn", "type": "RNN", "params": {"hidden_size": 3}}, shape=("T", "B", 8))
    with pytest.raises(DiagnosticError) as caught:
        build(plan, format_name, tmp_path)
    (error,) = caught.value.diagnostics
    assert (error.code, error.node, error.message, error.hint) == (
        Code.FORMAT_UNSUPPORTED,
        "rnn",
        f"{format_name} cannot hold this model: node rnn (RNN) cannot be exported with a dynamic T (axis 0 of x)",
        "formats that can hold it: safetensors, python, torchscript, recipe",
    )


def test_large_weights_go_beside_the_graph(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_LARGEST_SINGLE_FILE_BYTES", 1000)
    path, _ = check(chain(linear("fc", 1000)), "onnx", tmp_path, {"B": 2})
    assert path.stat().st_size < 2000
    assert path.with_name("model.onnx.data").stat().st_size >= 9000 * 4


def formula(text):
    return planned({"modelkiln": 1, "inputs": {"x": {"shape": ["B", "T", 8]}}, "nodes": [{"expr": text}]})


@pytest.mark.integration
def test_onnx_floors_a_negative_size(tmp_path):
    sizes = [{"B": 2, "T": length} for length in (1, 5, 8)]
    check(formula("pad(x, [0, 0, 0, -(-T // 4) * 4 - T]) * ((T - 6) // 4)"), "onnx", tmp_path, *sizes)


@both
@pytest.mark.parametrize(
    "text", ["x * linspace(-1, 1, T)[:, None]", "scaled_dot_product_attention(x, x, x, scale=T ** -0.5)"]
)
def test_a_number_that_follows_from_a_size_is_not_frozen(text, format_name, tmp_path):
    assert not check(formula(text), format_name, tmp_path, {"B": 1, "T": 1}, {"B": 2, "T": 9})[1]


REWRITTEN_ONNX_DECOMPOSITIONS = [
    *("chunk(cat([x, 2 * x]), 2)[1]", "split(cat([x, 2 * x], 1), T, 1)[1]", "floor(long(9 * x))"),
    *(
        "cumprod(x, 1)",
        "cumprod(relu(x), -1)",
        "cumprod(long(clamp(2 * x, -3, 3)), -1)",
        "hypot(1e30 * x, relu(x)) / 1e30",
    ),
    *("lgamma(5 * x)", "digamma(abs(5 * x) + 0.1)", "logsigmoid(200 * x)", "logaddexp(200 * x, x)"),
    *("roll(x, T // 2, 1)", "roll(x, -T)", "repeat_interleave(x, T, 0)", "linspace(-1, B, T)"),
    *("long(9 * x) % T", "abs(x) ** (1 / T)", "clamp(long(9 * x), 0, T - 1)"),
    *("(x > 0) + (x < -1)", "(x > 0) * (x < 1)", "where(x > 0, x > 1, x < -1)", "masked_fill(x > 0, x < -1, True)"),
    "scatter(x, -1, argmax(x, -1, True), 2 * x)",
    "scatter_reduce(x, -1, long(x > 0), x, 'mean')",
    "scatter_reduce(x, -1, long(x > 0), x, 'mean', include_self=False)",
    "interpolate(transpose(x, 1, 2), size=3, mode='area')",
    "scaled_dot_product_attention(x, x, x, is_causal=True)",
    "scaled_dot_product_attention(x, x, x, x[..., :1] > 0)",
    "scaled_dot_product_attention(x[None, None], x[None, None], x[None, None], log(relu(x[..., :1])))",
]


@pytest.mark.integration
def test_functions_that_are_rewritten_for_onnx_agree_with_torch(tmp_path):
    nodes = [{"id": f"f{index}", "expr": text} for index, text in enumerate(REWRITTEN_ONNX_DECOMPOSITIONS)]
    outputs = {f"of_{node['id']}": node["id"] for node in nodes}
    plan = planned({"modelkiln": 1, "inputs": {"x": {"shape": ["B", "T", 8]}}, "nodes": nodes, "outputs": outputs})
    assert not check(plan, "onnx", tmp_path, {"B": 1, "T": 1}, {"B": 2, "T": 7})[1]


@pytest.mark.integration
def test_an_onnx_file_that_cannot_run_is_not_delivered(tmp_path, monkeypatch):
    monkeypatch.delitem(ONNX_DECOMPOSITIONS, torch.repeat_interleave)
    monkeypatch.delitem(ONNX_DECOMPOSITIONS, torch.Tensor.repeat_interleave)
    with pytest.raises(DiagnosticError, match="fails in ONNX Runtime"):
        build(formula("repeat_interleave(x, T, 0)"), "onnx", tmp_path)


@pytest.mark.integration
def test_a_wrong_onnx_file_is_refused_unless_rounding_could_explain_it(tmp_path, monkeypatch):
    # Wrong for negative inputs only.
    monkeypatch.setitem(ONNX_DECOMPOSITIONS, torch.sin, lambda x: x.abs().sin())
    with pytest.raises(DiagnosticError, match="gives other results in ONNX Runtime at B="):
        build(formula("sin(x)"), "onnx", tmp_path)
    (warning,) = build(formula("sin(1e7 * x)"), "onnx", tmp_path).warnings
    assert "which rounding, ties or NaNs may explain" in warning.message


def model_of(*nodes, shape):
    nodes = [{"expr": node} if isinstance(node, str) else node for node in nodes]
    return planned({"modelkiln": 1, "inputs": {"x": {"shape": shape}}, "nodes": nodes})


@pytest.mark.integration
@pytest.mark.parametrize(
    "nodes, shape, x",
    [
        (["x / (norm(x, 2, -1, True) + 1e-8)"], ["B", 2], torch.zeros(1, 2)),
        (
            [{"id": "y", "expr": "ones_like(x)"}, {"type": "BCEWithLogitsLoss", "inputs": ["x", "y"]}],
            ["B"],
            torch.tensor([-20.0]),
        ),
        (["interpolate(x, size=[14])"], ["B", 1, "L"], torch.arange(26.0)[None, None]),
    ],
    ids=["small-constant", "stable-function", "index-rounding"],
)
def test_onnx_gives_torchs_values(tmp_path, nodes, shape, x):
    plan = model_of(*nodes, shape=shape)
    path, warnings = build(plan, "onnx", tmp_path)
    assert warnings == []
    torch.testing.assert_close(LOADERS["onnx"](path)(x), eager(plan, tmp_path)(x))


def test_pt2_takes_every_size_that_the_spec_allows(tmp_path):
    codebook = {"id": "code", "type": "Parameter", "params": {"shape": [16, 8]}}
    assert not check(model_of(codebook, "cdist(x, code)", shape=["N", 8]), "pt2", tmp_path, {"N": 26})[1]


@pytest.mark.integration
def test_a_file_that_is_wrong_only_on_extreme_values_is_warned_of(tmp_path, monkeypatch):
    monkeypatch.setitem(ONNX_DECOMPOSITIONS, torch.abs, lambda x: x.abs().clamp(max=1e3))
    (warning,) = build(formula("abs(x)"), "onnx", tmp_path).warnings
    assert warning.message == "in ONNX Runtime, model.onnx gave other results for output on huge inputs"
