"""Each tensor is declared with the distribution from which torch's own constructor draws it."""

from itertools import islice

import numpy as np
import pytest
import torch
from scipy import stats

from modelkiln_service.catalog import LAYERS
from modelkiln_service.catalog.component import Component
from modelkiln_service.catalog.initialisers import Constant, Normal, Uniform
from tests.catalog.case import Case
from tests.catalog.examples import examples
from tests.catalog.judge import Judge
from tests.support import planned

WITH_WEIGHTS = [name for name, layer in LAYERS.items() if layer.weights is not Component.weights or "Lazy" in name]
WIDE, ROW = {"d_model": 64, "nhead": 2, "dim_feedforward": 96}, [2, 64]
CHOSEN = [
    Case("TransformerEncoderLayer", WIDE, {"src": ROW}),
    Case("TransformerDecoderLayer", WIDE, {"tgt": ROW, "memory": ROW}),
    Case("TransformerEncoder", WIDE | {"num_layers": 2, "norm": True}, {"src": ROW}),
    Case("TransformerDecoder", WIDE | {"num_layers": 2, "norm": True}, {"tgt": ROW, "memory": ROW}),
    Case("Transformer", WIDE | {"num_encoder_layers": 1, "num_decoder_layers": 1}, {"src": ROW, "tgt": ROW}),
    Case(
        "MultiheadAttention",
        {"embed_dim": 8, "num_heads": 2, "add_bias_kv": True, "kdim": 3, "vdim": 3},
        {"query": [2, 8], "key": [2, 3]},
    ),
    Case("LSTM", {"input_size": 3, "hidden_size": 9, "proj_size": 4, "num_layers": 2}, {"input": [2, 3]}),
    Case(
        "ConvTranspose2d", {"in_channels": 4, "out_channels": 16, "kernel_size": 2, "groups": 2}, {"input": [4, 2, 2]}
    ),
    Case("Embedding", {"num_embeddings": 4, "embedding_dim": 8, "padding_idx": -1}, {"input": [2]}, {"input": "int64"}),
]


def fresh_state(case):
    judge = Judge(case)
    if isinstance(judge.layer, torch.nn.modules.lazy.LazyModuleMixin):
        judge.layer.initialize_parameters(case.tensors()["input"])
    return judge.state_dict()


def assert_distributions(case):
    tensors = planned(case.spec()).tensors
    random = [t.weight.shape for t in tensors if not isinstance(t.weight.initialiser, Constant)]
    # Enough that each tensor's extremes pin its bounds to within a tenth.
    rounds = -(-200 // min((np.prod(shape) for shape in random), default=200))
    torch.manual_seed(0)
    states = [fresh_state(case) for _ in range(rounds)]
    for tensor in tensors:
        drawn = np.stack([state[tensor.name].double().numpy() for state in states])
        if (row := tensor.weight.zero_row) is not None:
            assert not drawn[:, row].any()
            drawn = np.delete(drawn, row, axis=1)
        match tensor.weight.initialiser:
            case Constant(value) if tensor.name.endswith("original0"):
                assert np.sqrt(np.square(drawn).mean()) == pytest.approx(value, rel=0.1), "the typical norm of v"
            case Constant(value):
                np.testing.assert_allclose(drawn, value, rtol=1e-6, err_msg=tensor.name)
            case Uniform(low, high):
                assert low == -high
                assert 0.9 * high < abs(drawn).max() <= high * (1 + 1e-6), tensor.name
                assert stats.kstest(drawn.ravel(), stats.uniform(low, high - low).cdf).pvalue > 1e-6, tensor.name
            case Normal(mean, std) if drawn.size:
                assert drawn.std() == pytest.approx(std, rel=0.25), tensor.name
                assert stats.kstest(drawn.ravel(), stats.norm(mean, std).cdf).pvalue > 1e-6, tensor.name
            case other:
                assert isinstance(other, Normal)


@pytest.mark.parametrize("name", sorted(set(WITH_WEIGHTS) - {case.type for case in CHOSEN}))
def test_every_entry(name):
    assert_distributions(max(islice(examples(name), 4), key=lambda case: len(fresh_state(case))))


@pytest.mark.parametrize("case", CHOSEN, ids=lambda case: case.type)
def test_entries_whose_tensors_need_chosen_params(case):
    assert_distributions(case)
