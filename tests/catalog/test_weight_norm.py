"""`weight_norm` on dense and convolution layers, judged by torch's parametrization."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from modelkiln import torch_compat
from tests.backends.support import LOADERS, build, eager
from tests.support import analysed, built, planned

G, V = "parametrizations.weight.original0", "parametrizations.weight.original1"
VOCODER = """
modelkiln: 1
inputs:
  x: {shape: [B, 4, T]}
nodes:
  - id: position
    type: Conv1d
    params: {out_channels: 4, kernel_size: 3, padding: 1, groups: 2, weight_norm: true, weight_norm_dim: 2}
  - {id: up, type: ConvTranspose1d, params: {out_channels: 3, kernel_size: 4, stride: 2, weight_norm: true}}
  - expr: transpose(up, 1, 2)
  - {id: head, type: Linear, params: {out_features: 2, bias: false, weight_norm: true, weight_norm_dim: null}}
init: {"**.original0": {name: uniform, a: 0.5, b: 2}}
"""


class Vocoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.position = weight_norm(nn.Conv1d(4, 4, 3, padding=1, groups=2), dim=2)
        self.up = weight_norm(nn.ConvTranspose1d(4, 3, 4, 2))
        self.head = weight_norm(nn.Linear(3, 2, bias=False), dim=None)

    def forward(self, x):
        return self.head(self.up(self.position(x)).transpose(1, 2))


def gradients(module, x):
    weights = dict(module.named_parameters())
    return dict(zip(weights, torch.autograd.grad(module(x).sin().sum(), list(weights.values())), strict=True))


def linear(**params):
    node = {"id": "fc", "type": "Linear", "params": {"out_features": 64, **params}}
    return {"modelkiln": 1, "inputs": {"x": {"shape": ["B", 512]}}, "nodes": [node]}


@pytest.mark.parametrize(
    "format_name", ["python", "torchscript", *(pytest.param(n, marks=pytest.mark.integration) for n in ("pt2", "onnx"))]
)
def test_keys_values_and_gradients_are_torchs(tmp_path, format_name):
    plan, theirs = planned(VOCODER), Vocoder()
    file = model = eager(plan, tmp_path)
    assert list(model.state_dict()) == list(theirs.state_dict())
    theirs.load_state_dict(model.state_dict())
    if format_name != "python":
        path, warnings = build(plan, format_name, tmp_path)
        assert not warnings
        file = LOADERS[format_name](path)
    for x in (torch.randn(1, 4, 1), torch.randn(3, 4, 17)):
        torch.testing.assert_close(file(x), theirs(x))
        if format_name != "onnx":
            torch.testing.assert_close(gradients(file, x), gradients(theirs, x), atol=1e-3, rtol=1e-4)


def test_g_starts_near_the_norm_of_v(tmp_path):
    spec = linear(weight_norm=True)
    seeded, constructed = eager(planned(spec), tmp_path).fc, built(spec).fc
    torch.testing.assert_close(constructed.get_parameter(G), seeded.get_parameter(G))
    torch.testing.assert_close(seeded.weight, seeded.get_parameter(V), rtol=0.1, atol=0)


def test_the_module_can_be_copied_pickled_and_cast():
    model, x = built(VOCODER), torch.randn(2, 4, 3)
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(x), model(x))
    torch.testing.assert_close(copy.deepcopy(model).double()(x.double()).float(), model(x))
    with torch.autocast("cpu"):
        assert model(x).dtype is torch.bfloat16


def test_a_scripted_model_reads_its_dtype_from_such_a_layer():
    conv = {"id": "conv", "type": "Conv1d", "params": {"out_channels": 2, "kernel_size": 1, "weight_norm": True}}
    nodes = [conv, {"expr": "to(double(conv), model_dtype)"}]
    scripted = torch_compat.script(built({"modelkiln": 1, "inputs": {"x": {"shape": [3, 4]}}, "nodes": nodes}))
    assert scripted.half()(torch.ones(3, 4).half()).dtype is torch.float16


@pytest.mark.integration
def test_fill_gives_it_and_torchs_own_the_same_weights(kiln, tmp_path):
    (path := tmp_path / "vocoder.yaml").write_text(VOCODER)
    result = kiln.compile(path, ["python", "recipe"])
    expected = eager(planned(VOCODER), tmp_path).state_dict()
    for module in (kiln.load(path, device="meta").to_empty(device="cpu"), Vocoder()):
        kiln.fill(module, result.manifest)
        torch.testing.assert_close(module.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"weight_norm_dim": 1}, "has weight_norm_dim 1, and no weight_norm"),
        ({"weight_norm": True, "weight_norm_dim": 2}, "has weight_norm_dim 2, and its weight has 2 axes"),
    ],
)
def test_a_wrong_dim_is_reported(params, message):
    (error,) = analysed(linear(**params)).diagnostics
    assert error.message == f"node fc (Linear) {message}"
