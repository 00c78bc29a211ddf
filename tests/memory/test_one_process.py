"""Estimates against real steps in this process."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from modelkiln_service.registry import built_in
from tests.memory import real_steps
from tests.memory.cases import CASES, PRESETS
from tests.memory.support import assert_close
from tests.support import EXAMPLES

pytestmark = pytest.mark.integration

LLAMA = CASES["llama"]


def measured(model, estimate, optimizer=torch.optim.AdamW, **options):
    real = real_steps.training_step(model, real_steps.passes(model, estimate.report, **options), optimizer)
    inputs = real_steps.inputs_for(estimate.report, options.get("given", ()))
    return real | {"activation_bytes": real_steps.saved_bytes(model, inputs, options.get("context"))}


def test_every_preset_has_a_case():
    assert sorted(PRESETS) == sorted(built_in.preset_names())


@pytest.mark.parametrize("name", CASES)
def test_a_training_step(kiln, name):
    spec, overrides, both_sizes = CASES[name]
    model = kiln.load(spec, overrides=overrides).train()
    for sizes in both_sizes:
        estimate = kiln.estimate(spec, overrides=overrides, sizes=sizes)
        assert_close(estimate, measured(model, estimate))


@pytest.mark.parametrize("name", ["llama", "sparse_moe", "gnn_encoder", "gemma2", "mamba2"])
@pytest.mark.parametrize("half", [None, "bfloat16"])
def test_inference(kiln, name, half):
    spec, overrides, (_, sizes) = CASES[name]
    estimate = kiln.estimate(spec, overrides=overrides, sizes=sizes, mixed_precision=half)
    context = partial(torch.autocast, "cpu", enabled=bool(half))
    peak = real_steps.inference_peak(kiln.load(spec, overrides=overrides), estimate.report, context)
    assert_close(estimate.inference, {"peak_bytes": peak, "gradient_bytes": 0, "activation_bytes": 0})


@pytest.mark.parametrize("sizes", LLAMA.sizes, ids=str)
@pytest.mark.parametrize(
    ("asked", "done"),
    [
        ({"loss": "cross_entropy"}, {"loss": "cross_entropy"}),
        ({"microbatches": 3}, {"microbatches": 3}),
        ({"mixed_precision": "bfloat16"}, {"context": partial(torch.autocast, "cpu")}),
        ({"dtype": "bfloat16"}, {}),
    ],
    ids=["loss", "microbatches", "autocast", "bfloat16"],
)
def test_options(kiln, sizes, asked, done):
    estimate = kiln.estimate("llama", overrides=LLAMA.overrides, sizes=sizes, **asked)
    model = kiln.load("llama", overrides=LLAMA.overrides, dtype=asked.get("dtype")).train()
    assert_close(estimate, measured(model, estimate, **done))


OPTIMIZERS = {
    "adamw_foreach": partial(torch.optim.AdamW, foreach=True),
    "adamw_fused": partial(torch.optim.AdamW, fused=True),
    "adam": torch.optim.Adam,
    "sgd": torch.optim.SGD,
    "sgd_momentum": partial(torch.optim.SGD, momentum=0.5),
    "rmsprop": torch.optim.RMSprop,
    "adagrad": torch.optim.Adagrad,
    "adafactor": torch.optim.Adafactor,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers(kiln, name):
    estimate = kiln.estimate("vae", sizes={"B": 1}, optimizer=name)
    assert_close(estimate, measured(kiln.load("vae").train(), estimate, OPTIMIZERS[name]))


@pytest.mark.parametrize("half", [None, "bfloat16"])
@pytest.mark.parametrize(
    ("pattern", "keys"),
    [
        ("model.layers.*", [f"model.layers.{n}" for n in range(3)]),
        ("model.layers", [f"model.layers.{n}" for n in range(3)]),
        ("model.layers.1", ["model.layers.1"]),
        ("@GatedMLP", [f"model.layers.{n}.mlp" for n in range(3)]),
        ("model", ["model"]),
    ],
)
def test_recomputing(kiln, pattern, keys, half):
    options = {"overrides": LLAMA.overrides, "sizes": LLAMA.sizes[1], "mixed_precision": half}
    estimate = kiln.estimate("llama", recompute=pattern, **options)
    model = kiln.load("llama", overrides=LLAMA.overrides).train()
    for module in map(model.get_submodule, keys):
        module.forward = partial(checkpoint, module.forward, use_reentrant=False)
    context = partial(torch.autocast, "cpu", enabled=bool(half))
    assert_close(estimate, real_steps.training_step(model, real_steps.passes(model, estimate.report, context=context)))
    assert estimate.activation_bytes < 0.8 * kiln.estimate("llama", **options).activation_bytes


def chain(*nodes):
    numbered = [node | {"id": f"n{at}"} for at, node in enumerate(nodes)]
    return {"modelkiln": 1, "inputs": {"x": {"shape": ["B", "T", 64]}}, "nodes": numbered}


LINEAR = {"type": "Linear", "params": {"out_features": 64}}
LORA = {"trainable": False, "**.q_proj.type": "LoRA", "**.q_proj.rank": 4}
GPT2 = {"config": "GPT2Config", "n_layer": 3, "n_embd": 64, "n_head": 4, "vocab_size": 100, "n_positions": 64}
SIDE_OUTPUT = {
    "nodes": [LINEAR | {"id": "fc"}, {"id": "side", "type": "Linear", "params": {"out_features": 1024}}],
    "outputs": {"x": "fc", "side": "side"},
}
TWO_LANES = {
    "inputs": {"x": {}, "v": {}},
    "nodes": [LINEAR | {"id": "of_x", "inputs": ["x"]}, LINEAR | {"id": "of_v", "inputs": ["v"]}],
    "outputs": {"x": "of_x", "v": "of_v"},
}
OTHERS = {
    "an output that nothing uses": (chain({"type": "A", "repeat": 3}) | {"blocks": {"A": SIDE_OUTPUT}}, {}),
    "a carried output that nothing uses": (
        chain(LINEAR, {"type": "A", "repeat": 4, "inputs": ["n0", "n0"]}) | {"blocks": {"A": TWO_LANES}},
        {},
    ),
    "a repeat of layers": (chain(LINEAR | {"repeat": 5}, {"type": "ReLU"}), {}),
    "one module, repeated": (chain(LINEAR | {"repeat": 5, "share": "all"}), {}),
    "repeats with no weights": (chain(LINEAR, {"type": "Dropout", "repeat": 2}, {"type": "Identity", "repeat": 2}), {}),
    "torch's encoder": (
        chain({"type": "TransformerEncoderLayer", "repeat": 2, "params": {"nhead": 4, "batch_first": True}}),
        {},
    ),
    "a GRU": (chain({"type": "GRU", "params": {"hidden_size": 128, "batch_first": True}}), {}),
    "computed buffers": (EXAMPLES / "computed_weights.yaml", {}),
    "LoRA": ("tiny_gpt", {"overrides": LORA, "libraries": [EXAMPLES / "libraries" / "lora.yaml"]}),
    "frozen first layers": ("tiny_gpt", {"overrides": {"embed.trainable": False, "layers.0.trainable": False}}),
    "experts too narrow for torch's kernel": ("sparse_moe", {"overrides": {"hidden": 33}}),
    "a plugin": (
        {
            "modelkiln": 1,
            "inputs": {"x": {"shape": ["B", "T"], "dtype": "int64"}},
            "nodes": [{"id": "gpt", "type": "hf_config", "params": GPT2}],
        },
        {},
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_kinds_of_model(kiln, name):
    spec, options = OTHERS[name]
    estimate = kiln.estimate(spec, sizes={"B": 8, "T": 24}, **options)
    assert_close(estimate, measured(kiln.load(spec, **options).train(), estimate))


GATE = {"nodes": [*(LINEAR | {"id": name, "inputs": ["x"]} for name in "ab"), {"id": "y", "expr": "a * b + x"}]}


@pytest.mark.parametrize(
    ("spec", "batch"),
    [
        (chain(LINEAR, LINEAR | {"repeat": 6, "share": "all"}), 1),
        (chain({"type": "LayerNorm"}, {"type": "Gate", "repeat": 3}) | {"blocks": {"Gate": GATE}}, 64),
    ],
    ids=["a shared weight is cast once", "an input is cast for each use"],
)
def test_autocast(kiln, spec, batch):
    estimate = kiln.estimate(spec, sizes={"B": batch, "T": 8}, mixed_precision="bfloat16")
    assert_close(estimate, measured(kiln.load(spec).train(), estimate, context=partial(torch.autocast, "cpu")))


def test_recomputing_a_layer_that_takes_keywords(kiln):
    spec = chain({"type": "MultiheadAttention", "params": {"num_heads": 4}, "inputs": ["x", "x", "x"]})
    estimate = kiln.estimate(spec, sizes={"B": 8, "T": 24}, recompute="*")
    model = kiln.load(spec).train()
    model.n0.forward = partial(checkpoint, model.n0.forward, use_reentrant=False)
    assert_close(estimate, measured(model, estimate))


def test_layers_with_two_methods(kiln):
    nodes = [LINEAR | {"id": "fc"}, {"id": "y", "expr": "sin(fc) if wavy else relu(fc)"}]
    passes = [{"type": "A", "repeat": 6, "attribute": "layers", "params": {"wavy": each}} for each in (False, True)]
    spec = chain(*passes) | {"blocks": {"A": {"params": {"wavy": False}, "nodes": nodes}}}
    estimate, model = kiln.estimate(spec, sizes={"B": 1, "T": 2}, optimizer="sgd"), kiln.load(spec).train()
    assert hasattr(model.layers[0], "forward_2")
    assert_close(estimate, measured(model, estimate, torch.optim.SGD))


def test_an_lstm_follows_torchs_own_loop_and_says_so(kiln):
    spec = chain({"type": "LSTM", "params": {"hidden_size": 128, "batch_first": True}})
    estimate = kiln.estimate(spec, sizes={"B": 8, "T": 24})
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert_close(estimate, measured(kiln.load(spec).train(), estimate))
    assert any("LSTM" in each for each in estimate.assumptions)


def test_an_optional_input(kiln):
    estimate = kiln.estimate("tiny_gpt", sizes={"B": 4, "T": 256}, optional_inputs="attention_mask")
    assert_close(estimate, measured(kiln.load("tiny_gpt").train(), estimate, given=["attention_mask"]))
    assert estimate.activation_bytes > 1.1 * kiln.estimate("tiny_gpt", sizes={"B": 4, "T": 256}).activation_bytes
