"""Seeded values against SciPy's exact distributions, and against what torch's own constructors draw."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from modelkiln.weights.quantiles import normal_quantiles
from tests.backends.support import weights
from tests.weights.support import chain, parameters

COUNT = 300_000  # More than one chunk.


def truncated(a, b, mean=0.0, std=1.0):
    init = {"name": "truncated_normal", "mean": mean, "std": std, "a": a, "b": b}
    return init, stats.truncnorm((a - mean) / std, (b - mean) / std, mean, std)


@pytest.mark.parametrize(
    ("init", "distribution"),
    [
        ("normal", stats.norm()),
        ({"name": "normal", "mean": -3, "std": 0.02}, stats.norm(-3, 0.02)),
        ("uniform", stats.uniform()),
        ({"name": "uniform", "a": -5, "b": 2}, stats.uniform(-5, 7)),
        truncated(-2, 2),
        truncated(-2, 2, std=0.02),
        truncated(0, 1e30, mean=1),
        truncated(40, 41),
        truncated(-9, -8, mean=1, std=0.5),
        truncated(0.001, 0.002),
    ],
)
def test_values_follow_their_distribution(tmp_path, init, distribution):
    values = weights(parameters("float64", p=([COUNT], init)), tmp_path)["p"].numpy()
    low, high = distribution.support()
    assert low <= values.min() and values.max() <= high
    assert stats.kstest(values, distribution.cdf).pvalue > 0.001
    assert abs(np.corrcoef(values[:-1], values[1:])[0, 1]) < 4 / math.sqrt(COUNT)


def drawn(bits):
    normal_quantiles().draw(bits.copy(), values := np.empty(len(bits), np.float32))
    return values


def test_the_table_gives_the_true_quantile_out_to_the_farthest_tail():
    magnitudes = np.unique(np.geomspace(1, 2**31 - 1, 200_000).astype(np.int32))
    exact = stats.norm.ppf(magnitudes / 2**32)
    assert np.abs(drawn(magnitudes) - exact).max() < 1e-5
    assert np.abs(drawn(-magnitudes) + exact).max() < 1e-5
    ends = drawn(np.array([0, -(2**31)], np.int32))
    np.testing.assert_allclose(ends, [exact[0], 0], atol=1e-5)


@pytest.mark.parametrize("init", [{"a": 1e6, "b": 2e6}, {"a": 1, "b": 2, "std": 1e-300}, {"std": 1e37}])
def test_any_truncation_gives_values_within_its_bounds(tmp_path, init):
    values = weights(parameters(p=([1000], {"name": "truncated_normal", **init})), tmp_path)["p"]
    assert values.min() >= init.get("a", -2) and values.max() <= init.get("b", 2)


@pytest.mark.parametrize(
    ("kind", "params", "shape"),
    [
        ("Linear", {"in_features": 50, "out_features": 900}, [2, 50]),
        ("Conv2d", {"in_channels": 8, "out_channels": 400, "kernel_size": 3, "groups": 2}, [2, 8, 5, 5]),
        ("ConvTranspose1d", {"in_channels": 8, "out_channels": 400, "kernel_size": 3}, [2, 8, 5]),
        ("Embedding", {"num_embeddings": 500, "embedding_dim": 16}, [2]),
        ("LSTM", {"input_size": 8, "hidden_size": 64, "proj_size": 16}, [3, 2, 8]),
        ("TransformerEncoderLayer", {"d_model": 64, "nhead": 2, "dim_feedforward": 256}, [3, 2, 64]),
        ("BatchNorm1d", {"num_features": 8}, [2, 8]),
        ("PReLU", {"num_parameters": 8}, [2, 8]),
    ],
)
def test_a_layer_starts_as_torch_would_start_it(tmp_path, kind, params, shape):
    node = {"id": "layer", "type": kind, "params": params}
    ours = weights(chain(node, shape=shape, input_dtype="int64" if kind == "Embedding" else None), tmp_path)
    torch.manual_seed(0)
    theirs = getattr(nn, kind)(**params).state_dict(prefix="layer.")
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        if expected.unique().numel() == 1:
            assert torch.equal(ours[name], expected), name
        else:
            assert stats.ks_2samp(ours[name].flatten(), expected.flatten()).pvalue > 0.0005, name


@pytest.mark.parametrize("row", [0, 262, -1])
def test_only_the_padding_row_is_zero(tmp_path, row):
    """Row 262 lies across two chunks."""
    params = {"num_embeddings": 300, "embedding_dim": 1000}
    plain, padded = (
        weights(chain({"id": "e", "type": "Embedding", "params": each}, input_dtype="int64"), tmp_path)["e.weight"]
        for each in (params, params | {"padding_idx": row})
    )
    plain[row] = 0
    assert torch.equal(padded, plain)
