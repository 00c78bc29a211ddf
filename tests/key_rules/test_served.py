"""Key rules through a real server."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.key_rules.support import assert_same

NODES = [
    {"id": "q", "type": "Linear", "params": {"out_features": 3, "bias": False}},
    {"id": "k", "type": "Linear", "params": {"out_features": 4, "bias": False}},
    {"id": "LayerNorm", "type": "LayerNorm"},
]
SPEC = {"modelkiln": 1, "inputs": {"x": ["B", 4]}, "nodes": NODES}
RULES = [{"from": "q.kernel", "to": "q.weight", "steps": [{"permute": [1, 0]}, {"add": 1}]}]


def checkpoint(path):
    """Saves one that needs a rule, dequantisation and legacy keys, and gives the model's tensors."""
    kernel, gamma, beta, values = torch.randn(4, 3), torch.randn(4), torch.randn(4), torch.randn(4, 3)
    values, scales = values.to(torch.float8_e4m3fn), torch.rand(2, 1)
    stored = {"q.kernel": kernel, "k.weight": values, "k.weight_scale_inv": scales}
    legacy = {"LayerNorm.gamma": gamma, "LayerNorm.beta": beta, "attn.bias": torch.ones(1, 1, 2, 2, dtype=torch.bool)}
    save_file(stored | legacy, path)
    weights = {"q.weight": kernel.T + 1, "k.weight": values.float() * scales.repeat_interleave(2, 0)}
    return weights | {"LayerNorm.weight": gamma, "LayerNorm.bias": beta}


@pytest.mark.parametrize("upload", [False, True])
def test_a_rank_and_the_server_make_the_same_tensors(kiln, tmp_path, upload):
    expected, options = checkpoint(path := tmp_path / "old.safetensors"), {"key_rules": RULES, "dtype": "bfloat16"}
    loaded = kiln.load(SPEC, weights=path, upload=upload, **options).state_dict()
    kiln.compile(SPEC, ["safetensors"], weights=path, output=tmp_path / "out", **options)
    for tensors in (loaded, load_file(tmp_path / "out/model.safetensors")):
        assert tensors.keys() == expected.keys()
        for key, tensor in expected.items():
            assert_same(tensors[key], tensor.bfloat16())
