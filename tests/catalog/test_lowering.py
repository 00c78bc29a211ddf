"""Every catalog entry scripts, reloads, counts its work as torch does, and has one spelling."""

import io
import json
import os
from functools import partial
from itertools import islice

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from modelkiln import torch_compat
from modelkiln_service.catalog import LAYERS
from tests.catalog.agreement import assert_same_results, verdict
from tests.catalog.case import Case
from tests.catalog.examples import example, examples
from tests.catalog.judge import Judge
from tests.support import built, planned

SCRIPTED = max(int(os.environ.get("MODELKILN_TEST_CASES", "0")) // 40, 1)

SEQUENCE, MEMORY = [2, 3, 4], [2, 5, 4]
BIASLESS = {"d_model": 4, "nhead": 2, "dim_feedforward": 6, "bias": False, "batch_first": True}
# Each of these needs code of our own in order to script.
AWKWARD = {
    "attention without biases": Case(
        "MultiheadAttention",
        {"embed_dim": 4, "num_heads": 2, "bias": False, "is_causal": True, "batch_first": True},
        {"query": SEQUENCE},
        reads=("attn_output", "attn_output_weights"),
    ),
    "attention without biases, to keys of another width": Case(
        "MultiheadAttention",
        {"embed_dim": 4, "num_heads": 2, "bias": False, "kdim": 6, "vdim": 6},
        {"query": SEQUENCE, "key": [5, 3, 6]},
    ),
    "a Transformer without biases": Case(
        "Transformer",
        BIASLESS | {"num_encoder_layers": 1, "num_decoder_layers": 1, "src_is_causal": True, "tgt_is_causal": True},
        {"src": MEMORY, "tgt": SEQUENCE, "src_key_padding_mask": [2, 5]},
        {"src_key_padding_mask": "bool"},
    ),
    "a pool that keeps an axis": Case(
        "AdaptiveMaxPool2d", {"output_size": [None, 2]}, {"input": [2, 3, 4, 5]}, reads=("output", "indices")
    ),
    "a cumulative SyncBatchNorm": Case("SyncBatchNorm", {"num_features": 3, "momentum": None}, {"input": SEQUENCE}),
    "every result of an adaptive softmax": Case(
        "AdaptiveLogSoftmaxWithLoss",
        {"in_features": 16, "n_classes": 9, "cutoffs": [2, 5]},
        {"input": [12, 16], "target": [12]},
        {"target": "int64"},
        reads=("output", "loss", "log_prob"),
    ),
    "an embedding with max_norm": Case(
        "Embedding", {"num_embeddings": 5, "embedding_dim": 4, "max_norm": 0.5}, {"input": [2, 3]}, {"input": "int64"}
    ),
    "a long chain": Case("Subtract", {}, {str(port): [2] for port in range(40)}),
}


def assert_scripts(case):
    file = io.BytesIO()
    torch_compat.save(torch_compat.script(built(case.spec())), file)
    file.seek(0)
    state, expected = verdict(partial(Judge, case), case.tensors())
    assert_same_results(torch_compat.load(file), state, case.tensors(), expected)


@pytest.mark.parametrize("name", LAYERS)
def test_it_scripts_reloads_and_matches_the_torch_layer(name):
    for case in [example(name), *islice(examples(name), 4, 3 + SCRIPTED)]:
        assert_scripts(case)


@pytest.mark.parametrize("case", AWKWARD.values(), ids=AWKWARD)
def test_what_torch_cannot_script_is_lowered_so_that_it_can(case):
    assert_scripts(case)


# torch's counter is blind to Bilinear's kernel, and an adaptive softmax's work depends on its targets.
@pytest.mark.parametrize("name", sorted(set(LAYERS) - {"Bilinear", "AdaptiveLogSoftmaxWithLoss"}))
def test_multiply_accumulates_are_half_of_the_flops_that_torch_counts(name, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    case = example(name)
    judge = Judge(case)
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        judge(case.tensors())
    assert 2 * planned(case.spec()).root.totals.macs == counter.get_total_flops()


@pytest.mark.parametrize("name", LAYERS)
def test_resolved_params_give_the_same_layer_again(name):
    case = example(name)
    (placed,) = planned(case.spec()).walk()
    layer = placed.operation.component
    params = json.loads(json.dumps(layer.params()))
    assert dict(LAYERS[layer.type_name()].configure(params)) == dict(layer)
    (again,) = planned(case.but(type=layer.type_name(), params=params, left_out=()).spec()).walk()
    assert again.operation.component.params() == layer.params()


@pytest.mark.parametrize(
    ("shape", "spellings"),
    [
        (
            [2, 4, 8, 8],
            [
                ("Conv2d", {"out_channels": 6, "kernel_size": 3}),
                ("Conv2d", {"in_channels": 4.0, "out_channels": 6, "kernel_size": [3, 3], "padding": "valid"}),
                ("LazyConv2d", {"out_channels": 6, "kernel_size": 3.0, "stride": [1], "bias": 1}),
            ],
        ),
        ([2, 4, 8, 8], [("MaxPool2d", {"kernel_size": 2}), ("MaxPool2d", {"kernel_size": [2, 2], "stride": 2})]),
        ([2, 4, 8, 8], [("Upsample", {"scale_factor": 2}), ("UpsamplingNearest2d", {"scale_factor": [2.0, 2]})]),
        ([2, 4], [("LayerNorm", {}), ("LayerNorm", {"normalized_shape": 4}), ("LayerNorm", {"normalized_shape": [4]})]),
        ([2, 4], [("ReLU", {}), ("ReLU", {"inplace": True})]),
        ([2, 4], [("Reshape", {"shape": [-1]}), ("View", {"shape": -1})]),
    ],
)
def test_equal_spellings_resolve_to_one(shape, spellings):
    layers = [next(planned(Case(*each, {"input": shape}).spec()).walk()).operation.component for each in spellings]
    assert len({(layer.type_name(), json.dumps(layer.params())) for layer in layers}) == 1
