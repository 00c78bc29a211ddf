"""What the weights depend on, and how they lie in the file."""

import hashlib
import json
import tracemalloc

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from safetensors import safe_open

from modelkiln.weights.elements import STORAGE, encode
from modelkiln_service.shapes import DType
from modelkiln_service.weights.layout import layout
from modelkiln_service.weights.sources import Sources
from modelkiln_service.weights.stream import stream
from tests.backends.support import build, weights
from tests.weights.support import chain, linear, parameters, tied

MIXED = {
    "u": ([700, 777], "uniform"),
    "n": ([300_001], "normal"),
    "t": ([5], "truncated_normal"),
    "c": ([3], {"name": "constant", "value": 0.1}),
}


def test_uniform_values_are_as_the_docs_define_them(tmp_path):
    seed, count = 2**63 + 5, 600_001
    key = hashlib.sha256(seed.to_bytes(8, "little") + b"p").digest()[:16]
    keystream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor().update(bytes(4 * count))
    expected = (np.frombuffer(keystream, "<i4") >> 8) / 2**24 + 0.5
    assert np.array_equal(weights(parameters(p=([count], "uniform")), tmp_path, seed=seed)["p"], expected)


def test_every_bit_of_the_seed_counts(tmp_path):
    plan = parameters(p=([4], "normal"))
    seeds = [0, *(1 << bit for bit in range(64))]
    assert len({tuple(weights(plan, tmp_path, seed=seed)["p"].tolist()) for seed in seeds}) == len(seeds)


def test_changing_one_layer_leaves_the_others_alone(tmp_path):
    before = weights(chain(linear("a", 8), linear("b", 8), linear("c", 3)), tmp_path)
    after = weights(
        chain(linear("new", 8), linear("a", 8), linear("b", 8, init={"weight": "normal"}), linear("c", 3)), tmp_path
    )
    assert [name for name in before if not torch.equal(before[name], after[name])] == ["b.weight"]
    assert not torch.equal(before["a.weight"], before["b.weight"])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_width_weights_are_the_float32_ones_rounded(tmp_path, dtype):
    full, half = weights(parameters(**MIXED), tmp_path), weights(parameters(dtype, **MIXED), tmp_path)
    torch.testing.assert_close(half, {k: v.to(getattr(torch, dtype)) for k, v in full.items()}, rtol=0, atol=0)


def test_float64_weights_round_to_the_float32_ones(tmp_path):
    full, double = weights(parameters(**MIXED), tmp_path), weights(parameters("float64", **MIXED), tmp_path)
    torch.testing.assert_close({k: v.float() for k, v in double.items()}, full, rtol=2**-23, atol=0)
    assert double["c"].tolist() == [0.1] * 3


@pytest.mark.parametrize("dtype", [DType.BFLOAT16, DType.FLOAT16])
def test_rounding_is_torchs_for_ties_subnormals_overflow_and_nan(dtype):
    lower_halves = np.array([0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    values = ((np.arange(1 << 16, dtype=np.uint32) << 16)[:, None] | lower_halves).ravel().view(np.float32)
    out = np.empty(len(values), STORAGE[dtype])
    encode(values, dtype, out)
    target = getattr(torch, dtype)
    expected = torch.from_numpy(values).to(target)
    torch.testing.assert_close(torch.from_numpy(out).view(target), expected, rtol=0, atol=0, equal_nan=True)


def test_values_past_a_dtypes_range_become_infinite(tmp_path):
    # Validation refuses a uniform range that is too wide, as torch does. A normal has no ends to check.
    wide = ([100], {"name": "normal", "std": 1e5})
    full, half = (weights(parameters(dtype, p=wide), tmp_path)["p"] for dtype in ("float32", "float16"))
    assert half.isposinf().any()
    assert half.isneginf().any()
    assert torch.equal(half, full.to(torch.float16))


def test_the_layout_finds_each_tensor_aligned(tmp_path):
    plan = chain(linear("a", 3), {"id": "norm", "type": "BatchNorm1d"}, linear("b", 5), dtype="float16")
    data, stored = build(plan, "safetensors", tmp_path).path.read_bytes(), weights(plan, tmp_path)
    assert stored["norm.num_batches_tracked"].dtype == torch.int64
    for tensor, offset in layout(plan).slots:
        assert offset % tensor.dtype.size_bytes == 0
        assert data[offset : offset + tensor.size_bytes] == stored.pop(tensor.name).numpy().tobytes()
    assert not stored


def test_a_tied_tensor_is_stored_once_with_its_aliases(tmp_path):
    with safe_open(build(tied(), "safetensors", tmp_path).path, "pt") as file:
        assert sorted(file.keys()) == ["embed.weight", "head.bias"]
        assert file.metadata().keys() == {"format", "modelkiln"}
        assert json.loads(file.metadata()["modelkiln"]) == {"version": 1, "aliases": {"head.weight": "embed.weight"}}


def test_a_model_without_weights_has_an_empty_file(tmp_path):
    assert weights(chain({"type": "ReLU"}), tmp_path) == {}


def test_memory_does_not_grow_with_the_model():
    plan = parameters(p=([50_000_000], "uniform"))
    tracemalloc.start()
    try:
        made = sum(len(data) for data in stream(plan.tensors, Sources(plan, 0), threads=2))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert made == 200_000_000
    assert peak < 20_000_000
