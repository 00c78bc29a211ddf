"""What a layer says of a mistake, in full."""

import pytest
import torch

from tests.catalog.case import Case
from tests.support import analysed, built

IMAGE, TEXT = ["B", 4, "H", "W"], ["B", "T", 8]


def said(name, params, dtypes=None, **shapes):
    diagnostics = analysed(Case(name, params, shapes, dtypes or {}).spec()).diagnostics
    return [(d.code, d.message.removeprefix(f"node layer ({name}) "), d.hint) for d in diagnostics]


def test_a_size_that_does_not_fit_names_the_producer_both_sizes_and_the_fix():
    case = Case("Conv2d", {"in_channels": 3, "out_channels": 6, "kernel_size": 3}, {"input": IMAGE})
    (found,) = analysed(case.spec()).diagnostics
    assert found.message == "node layer (Conv2d) wants 3 input channels, and in_input gives 4"
    assert (found.code, found.producer, found.expected, found.actual) == ("shape-mismatch", "in_input", "3", "4")
    assert found.hint == "set in_channels to 4, or leave it out"


def test_every_bad_param_is_reported_at_once():
    params = {"out_channels": "6", "kernel_size": [3, 3, 3], "stride": True, "dilation": 0, "bais": 0, "device": "cuda"}
    assert [each[1:] for each in said("Conv2d", params, input=IMAGE)] == [
        ("has out_channels '6', which should be a valid integer", "remove the quotes"),
        (
            "has kernel_size [3, 3, 3], which should be one number, or a list of 2",
            "make kernel_size one number, or a list of 2",
        ),
        ("has stride True, which should be an integer, or a list of them", "make stride an integer, or a list of them"),
        ("has dilation 0, which should be at least 1", "make dilation at least 1"),
        ("has no param bais", "did you mean bias?"),
        ("has no param device", "choose the device when you load the model"),
    ]


def test_a_kernel_that_does_not_fit():
    assert said("Conv2d", {"out_channels": 6, "kernel_size": 13}, input=["B", 4, 11, 9]) == [
        (
            "shape-mismatch",
            "wants a size of at least 13 on axis 2, and in_input gives 11",
            "use a smaller kernel, more padding or a larger input",
        )
    ]


def test_a_wrong_dtype():
    assert said("Linear", {"out_features": 6}, {"input": "int64"}, input=TEXT) == [
        (
            "dtype-mismatch",
            "wants float32, and in_input gives int64",
            "make it float32 at its source, or cast it with the formula to(in_input, float32)",
        )
    ]


def test_keys_of_another_width_need_kdim_once_embed_dim_is_given():
    params = {"num_heads": 2, "batch_first": True}
    assert said("MultiheadAttention", params, query=TEXT, key=["B", "S", 6]) == []
    assert said("MultiheadAttention", params | {"embed_dim": 8}, query=TEXT, key=["B", "S", 6]) == [
        ("shape-mismatch", "wants 8 key features, and in_key gives 6", "set kdim to the width of the key")
    ]


@pytest.mark.parametrize(
    ("name", "params", "port"),
    [
        ("LSTM", {"hidden_size": 4}, "input"),
        ("MultiheadAttention", {"num_heads": 2}, "query"),
        ("TransformerEncoder", {"nhead": 2}, "src"),
    ],
)
def test_reading_the_batch_as_time_is_a_warning(name, params, port):
    message = "reads the batch axis B of [B, T, 8] as time, so samples of a batch affect each other"
    assert said(name, params, **{port: TEXT}) == [("batch-first", message, "set batch_first to true")]
    assert said(name, params | {"batch_first": True}, **{port: TEXT}) == []
    assert said(name, params, **{port: ["T", "B", 8]}) == []


def test_what_is_legal_and_probably_wrong_is_a_warning():
    assert said("Softmax", {}, input=TEXT) == [
        ("suspicious-param", "has no dim, so it works along axis 0, as torch would", "set dim, often to -1")
    ]
    assert said("MSELoss", {}, input=["B", 1], target=["B"]) == [
        ("suspicious-shape", "broadcasts [B, 1] against a target of [B]", "give both the same shape")
    ]


@pytest.mark.parametrize(
    ("name", "params", "shapes", "code"),
    [
        ("LSTM", {"hidden_size": 1, "num_layers": 10**9}, {"input": [2, 3]}, "invalid-param"),
        ("TransformerEncoder", {"nhead": 1, "num_layers": 10**9}, {"src": [2, 3]}, "invalid-param"),
        ("Linear", {"in_features": 10**9, "out_features": 10**9}, {"input": [10**9]}, "limit-exceeded"),
        ("Split", {"split_size_or_sections": 1}, {"input": [10**12]}, "shape-mismatch"),
        ("Upsample", {"scale_factor": 1e300}, {"input": [1, 1, 4]}, "invalid-param"),
        ("ELU", {"alpha": 1e300}, {"input": [4]}, "invalid-param"),
        (
            "AdaptiveLogSoftmaxWithLoss",
            {"n_classes": 9, "cutoffs": [1, 2], "div_value": 1e-30},
            {"input": [8], "target": []},
            "invalid-param",
        ),
    ],
)
def test_huge_params_are_refused_without_working_through_them(name, params, shapes, code):
    assert [each[0] for each in said(name, params, **shapes)] == [code]


@pytest.mark.parametrize(
    ("name", "params", "shape", "hint"),
    [
        ("Conv2d", {"out_channels": 6, "kernel_size": 1}, ["B", 1, "T"], "for a batch, use Conv1d, or add the channel"),
        ("Conv1d", {"out_channels": 6, "kernel_size": 1}, ["B", "T"], "[C, L]: for a batch, add the channel axis"),
        ("Linear", {"out_features": 6}, ["B", 8, "T"], "Transpose the features there, or pool that axis away"),
        ("Linear", {"out_features": 6}, ["B", "D"], "set in_features, or fix the input's size"),
        ("Linear", {"out_features": 6, "bias": "no"}, TEXT, "write false"),
        ("BatchNorm2d", {"momentum": "None"}, IMAGE, "write null"),
        ("Conv2d", {"out_channels": 6, "kernel": 3}, IMAGE, "did you mean kernel_size?"),
        ("Reshape", {"shape": ["B", 2, 4]}, ["B", 8], "write -1 for one size that varies, or use a formula"),
    ],
)
def test_a_common_slip_is_one_error_whose_hint_mends_it(name, params, shape, hint):
    ((_, _, given),) = said(name, params, input=shape)
    assert hint in given


def test_named_pieces_of_an_axis_that_varies_are_a_constraint_on_it():
    nodes = [{"id": "s", "type": "Split", "outputs": ["p", "q"]}, {"type": "Concat", "inputs": ["s.p", "s.q"]}]
    nodes[1]["params"] = {"dim": 0}
    model = built({"modelkiln": 1, "inputs": {"x": {"shape": ["B", 8]}}, "nodes": nodes})
    x = torch.randn(4, 8)
    torch.testing.assert_close(model(x), x)


def test_a_norm_adds_no_constraint_on_sizes_that_are_sure_to_give_it_several_values():
    nodes = [
        {"id": "conv", "type": "Conv1d", "params": {"out_channels": 4, "kernel_size": 3, "stride": 2}},
        {"id": "again", "type": "Conv1d", "params": {"out_channels": 4, "kernel_size": 3, "stride": 2}},
        {"id": "norm", "type": "GroupNorm", "params": {"num_groups": 2}},
    ]
    spec = {"modelkiln": 1, "inputs": {"x": {"shape": ["B", 1, "T"]}}, "nodes": nodes}
    assert analysed(spec).plan.constraints.describe() == ["T >= 7"]
    assert built(spec)(torch.randn(1, 1, 7)).shape == (1, 4, 1)


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("GRU", {"hidden_size": 2}),
        ("Conv1d", {"out_channels": 2, "kernel_size": 3, "padding": 2}),
        ("AdaptiveMaxPool1d", {"output_size": 2}),
    ],
)
def test_a_layer_that_cannot_take_an_empty_slice_says_how_long_its_input_must_be(name, params):
    cut = "x[2:]" if name == "GRU" else "permute(x[2:], 1, 2, 0)"
    nodes = [{"expr": cut}, {"id": "layer", "type": name, "params": params}]
    spec = {"modelkiln": 1, "inputs": {"x": {"shape": ["T", 2, 4]}}, "nodes": nodes}
    assert analysed(spec).plan.constraints.describe() == ["T >= 3"]
    model = built(spec)
    model(torch.randn(3, 2, 4))
    with pytest.raises(RuntimeError):
        model(torch.randn(2, 2, 4))
