"""A layer and the formula function for the same operation have one verdict, type and set of sizes, and torch's."""

import random
from itertools import product

import pytest
import torch

from modelkiln_service.shapes import evaluate
from tests.catalog.agreement import holds_at
from tests.formulas import oracle
from tests.support import analysed, module_of


def window(dice, **more):
    choices = {"kernel_size": [1, 2, 3], "stride": [1, 2, 3], "padding": [0, 0, 1], **more}
    return {name: dice.choice(values) for name, values in choices.items()}


def keywords(params):
    return ", ".join(f"{name}={value!r}" for name, value in params.items())


def convolution(dice, axes):
    params = window(dice, padding=[0, 1, 2, "same", "valid"], dilation=[1, 2])
    weight = f"ones([3, 2] + [{params['kernel_size']}] * {axes})"
    rest = keywords({name: value for name, value in params.items() if name != "kernel_size"})
    return f"Conv{axes}d", params | {"in_channels": 2, "out_channels": 3}, f"conv{axes}d(x, {weight}, {rest})"


def transposed(dice, axes):
    params = window(dice, output_padding=[0, 0, 1], dilation=[1, 2], groups=[1, 2])
    weight = f"ones([2, {4 // params['groups']}] + [{params['kernel_size']}] * {axes})"
    rest = keywords({name: value for name, value in params.items() if name != "kernel_size"})
    text = f"conv_transpose{axes}d(x, {weight}, {rest})"
    return f"ConvTranspose{axes}d", params | {"in_channels": 2, "out_channels": 4}, text


def adaptive(dice, axes):
    kind, size = dice.choice(["Avg", "Max"]), dice.choice([1, 3, [2] * axes, [None, 3][:axes], [1] * axes])
    return f"Adaptive{kind}Pool{axes}d", {"output_size": size}, f"adaptive_{kind.lower()}_pool{axes}d(x, {size})"


def normalisation(dice, axes):
    if groups := dice.choice([0, 0, 1, 2]):
        return "GroupNorm", {"num_groups": groups, "num_channels": 2, "affine": False}, f"group_norm(x, {groups})"
    return "SyncBatchNorm", {"affine": False, "track_running_stats": False}, "batch_norm(x, None, None)"


def maximum(dice, axes):
    params = window(dice, dilation=[1, 2], ceil_mode=[False, True])
    return f"MaxPool{axes}d", params, f"max_pool{axes}d(x, {keywords(params)})"


def average(dice, axes):
    params = window(dice, ceil_mode=[False, True], count_include_pad=[False, True])
    return f"AvgPool{axes}d", params, f"avg_pool{axes}d(x, {keywords(params)})"


def padding(dice, axes):
    modes = {"Zero": "constant", "Reflection": "reflect", "Replication": "replicate", "Circular": "circular"}
    kind, amounts = dice.choice(list(modes)), [dice.choice([0, 1, 2, -1]) for _ in range(2 * axes)]
    return f"{kind}Pad{axes}d", {"padding": amounts}, f"pad(x, {amounts}, {modes[kind]!r})"


def resizing(dice, axes):
    params = dice.choice([{"size": 3}, *({"scale_factor": factor} for factor in (0.7, 0.5, 1 / 3, 1.1, 2))])
    params["mode"] = dice.choice(["nearest", "nearest-exact", "area", "linear", "bilinear", "bicubic"])
    return "Upsample", params, f"interpolate(x, {keywords(params)})"


def others(dice, axes):
    return dice.choice(OTHERS)


OTHERS = [
    *((kind, {}, f"{kind.lower()}(x)") for kind in "ReLU ReLU6 Softsign Tanhshrink Hardtanh GELU SiLU GLU".split()),  # noqa: SIM905
    *((kind, {}, f"{kind.lower()}(x)") for kind in "Sigmoid Tanh Mish ELU Softplus Hardswish Softshrink".split()),  # noqa: SIM905
    ("Threshold", {"threshold": 1, "value": 2}, "threshold(x, 1, 2)"),
    ("Softmax", {"dim": -1}, "softmax(x, -1)"),
    ("LayerNorm", {"normalized_shape": 2, "elementwise_affine": False}, "layer_norm(x, [2])"),
    ("RMSNorm", {"normalized_shape": 2, "elementwise_affine": False}, "rms_norm(x, [2])"),
    ("PixelShuffle", {"upscale_factor": 1}, "pixel_shuffle(x, 1)"),
    ("PixelUnshuffle", {"downscale_factor": 2}, "pixel_unshuffle(x, 2)"),
    ("Flatten", {}, "flatten(x, 1)"),
    ("Reshape", {"shape": [-1, 4]}, "reshape(x, [-1, 4])"),
    ("Unflatten", {"dim": -1, "unflattened_size": [2, -1]}, "unflatten(x, -1, [2, -1])"),
    ("Concat", {"dim": 2}, "cat([x], 2)"),
    ("Stack", {"dim": 3}, "stack([x], 3)"),
]


def check(family, dice):
    axes = dice.choice([1, 2])
    kind, params, text = family(dice, axes)
    shape = [*dice.choice([["B"], ["B"], []]), 2, "L", *[4] * (axes - 1)]
    dtype = dice.choice(["float32"] * 4 + ["float64", "bfloat16", "float16", "int64", "uint8", "bool"])
    cut = dice.choice(["...", "1:", ":, 1:", "..., 1:"])
    return compare(kind, params, text, shape, dtype, cut)


def compare(kind, params, text, shape, dtype="float32", cut="..."):
    """Whether both were accepted at some sizes, and so judged by torch."""
    start = {"modelkiln": 1, "inputs": {"given": {"shape": shape, "dtype": dtype}}}
    layer, function = (
        analysed(start | {"nodes": [{"id": "x", "expr": f"given[{cut}]"}, node]})
        for node in ({"id": "y", "type": kind, "params": params}, {"expr": text})
    )
    about = f"{text} on {dtype}{shape}[{cut}]"
    assert layer.valid == function.valid, about
    if not layer.valid:
        return False
    assert {each.code for each in layer.diagnostics} == {each.code for each in function.diagnostics}, about
    module, judged = module_of(function.plan), False
    for batch, length in product((1, 2), (1, 2, 3, 4, 7)):
        sizes = {"B": batch, "L": length}
        assert holds_at(layer.plan, sizes) == holds_at(function.plan, sizes), (about, sizes)
        if holds_at(layer.plan, sizes):
            judged = True
            given = (torch.rand([sizes.get(size, size) for size in shape]) * 4).to(getattr(torch, dtype))
            expected = oracle.evaluate(text, {"x": oracle.evaluate(f"given[{cut}]", {"given": given})})
            torch.testing.assert_close(module(given), expected, equal_nan=True)
            for (tensor,) in (layer.plan.outputs.values(), function.plan.outputs.values()):
                inferred = [evaluate(size, sizes) for size in tensor.shape], f"torch.{tensor.dtype}"
                assert inferred == (list(expected.shape), str(expected.dtype)), (about, sizes)
    return judged


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("count", [20, pytest.param(150, marks=pytest.mark.integration)])
@pytest.mark.parametrize(
    "family", [convolution, transposed, maximum, average, adaptive, normalisation, padding, resizing, others]
)
def test_a_layer_and_its_function_agree(family, count):
    dice = random.Random(count)
    assert sum(check(family, dice) for _ in range(count)) >= count // 4


@pytest.mark.parametrize(("kind", "params", "text"), OTHERS)
def test_each_of_the_others_is_accepted_in_a_plain_use(kind, params, text):
    assert compare(kind, params, text, ["B", 2, "L"])


@pytest.mark.parametrize("node", [{"type": "Upsample", "params": {"scale_factor": 0.7}}, "interpolate(x, None, 0.7)"])
def test_a_factor_just_under_its_ratio_is_warned_of(node):
    nodes = [{"expr": node} if isinstance(node, str) else node]
    (warning,) = analysed({"modelkiln": 1, "inputs": {"x": {"shape": ["B", 4, "L"]}}, "nodes": nodes}).diagnostics
    assert warning.message.endswith("which is just under 7/10 as a float: some sizes come out 1 smaller")


@pytest.mark.parametrize("arguments", ["w", "w, w", "None, w", "half(w), half(w)"])
def test_half_precision_is_normalised_with_float32_weights(arguments):
    inputs = {"x": {"shape": ["B", 4], "dtype": "float16"}, "w": {"shape": [4]}}
    plan = analysed({"modelkiln": 1, "inputs": inputs, "nodes": [{"expr": f"layer_norm(x, [4], {arguments})"}]}).plan
    assert module_of(plan)(torch.randn(2, 4).half(), torch.ones(4)).dtype is torch.float16
