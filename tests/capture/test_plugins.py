"""A submodule that cannot be captured is left as a plugin, and the rest is captured around it."""

import importlib
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import modelkiln
from modelkiln_service.diagnostics import Code, DiagnosticError
from modelkiln_service.registry import Registry
from modelkiln_service.registry.settings import RegistrySettings
from tests.capture.support import Net, assert_same, captured, round_trip

pytestmark = pytest.mark.integration

INPUTS = {"x": {"shape": ["B", "T", 4]}}
SOURCE = """
import torch
from torch import nn


class Settle(nn.Module):
    def __init__(self, widths, limit=1.0, *, name="$"):
        widths.append(4)
        limit *= 2
        super().__init__()
        self.fc, self.limit = nn.Linear(*widths), limit
        self.offset = nn.Buffer(torch.ones(4))

    def forward(self, x, bias=None, scale=1):
        x = self.fc(x) + self.offset if bias is None else self.fc(x) + bias
        while not x.abs().max() < self.limit:
            x = x / 2
        return {"settled": x * scale, "peak": x.amax(-1)}


class Layer(nn.Module):
    def __init__(self, limit):
        super().__init__()
        self.norm, self.settle = nn.LayerNorm(4), Settle([4], limit, name="$a")

    def forward(self, x):
        result = self.settle(self.norm(x), bias=x.sin())
        return result["settled"] * result["peak"][..., None]


def build():
    return nn.Sequential(Layer(0.1), Layer(0.2), nn.Linear(4, 2))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("settling")
    (path / "settling.py").write_text(SOURCE)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(path)
        yield path
    sys.modules.pop("settling", None)


@pytest.fixture(scope="module")
def settling(folder):
    return importlib.import_module("settling")


@pytest.fixture(scope="module")
def registry(folder):
    return Registry(RegistrySettings(cache_dir=folder, allowed_factories=("settling:Settle",)), may_import=True)


def peak(self, x):
    return self.settle(x)["peak"] + 1


@pytest.mark.parametrize("selector", ["*.settle", "Settle", "settling:Settle"])
def test_a_builder_gives_the_constructors_arguments(settling, registry, selector):
    result = captured(settling.build, INPUTS, registry, plugins=[selector])
    assert sorted(result.types) == ["Layer", "Layer", "LayerNorm", "Linear", "NnModule"]
    assert_same(settling.build(), result.text, {"x": torch.randn(1, 3, 4)}, registry=registry)


def test_a_built_module_needs_the_call_that_built_it(settling, registry):
    model = Net(peak, settle=settling.Settle([4], 0.3))
    model.settle.fc.bias.requires_grad_(False)
    round_trip(model, registry=registry, plugins={settling.Settle: modelkiln.nn_module(settling.Settle, [4], 0.3)})
    with pytest.raises(modelkiln.InvalidRequestError, match=r"module settle \(Settle\) are not known: pass a function"):
        modelkiln.capture(model, INPUTS, plugins=settling.Settle)


def test_a_selector_must_match(settling):
    with pytest.raises(modelkiln.InvalidRequestError, match="the plugin Setle matches no submodule"):
        modelkiln.capture(settling.build, INPUTS, plugins=["Setle"])


def test_an_argument_that_is_no_tensor_is_refused(settling):
    def build():
        return Net(lambda self, x: self.settle(x, scale=2), settle=settling.Settle([4]))

    with pytest.raises(modelkiln.CaptureError, match="is a plugin, and is called with scale, which is no tensor"):
        modelkiln.capture(build, INPUTS, plugins=["settle"])


@pytest.mark.parametrize(
    ("run", "widths", "message"),
    [
        (lambda self, x: peak(self, x) + self.settle.offset[0], [4], "its tensors are read outside it"),
        (peak, [4, 4], "differs in its fc.bias from what these arguments build"),
    ],
)
def test_a_plugin_must_hold_its_own_tensors(settling, registry, run, widths, message):
    model = Net(run, settle=settling.Settle([4]))
    model.settle.fc = nn.Linear(4, 4, bias=len(widths) == 1)
    with pytest.raises(DiagnosticError, match=message):
        captured(model, INPUTS, registry, plugins={"settle": modelkiln.nn_module(settling.Settle, [4])})


def test_the_server_must_allow_the_class(settling):
    with pytest.raises(DiagnosticError) as raised:
        captured(settling.build, INPUTS, plugins=["Settle"])
    assert [each.code for each in raised.value.diagnostics if each.is_error] == [Code.FACTORY_NOT_ALLOWED]


def test_the_command_leaves_a_plugin_and_compares(folder):
    options = "settling:build --input x=[B,T,4] --plugin Settle --allow-factory settling:Settle"
    environment = {**os.environ, "MODELKILN_SERVER": "", "MODELKILN_CACHE_DIR": str(folder / "cache")}
    command = [sys.executable, "-m", "modelkiln", "capture", *options.split()]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "the same results" in done.stderr
    assert "settling:Settle" in done.stdout
