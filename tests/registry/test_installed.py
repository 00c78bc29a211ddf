"""The example plugin, installed by pip, on real servers, through the command line."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

from modelkiln import Client, Input, Layer, Model, torch_compat
from tests.registry.helpers import direct, one_node, write
from tests.support import EXAMPLES

pytestmark = pytest.mark.integration

SLOTTED = """
    modelkiln: 1
    params: {activation: {role: activation, default: relu}}
    inputs: {x: {shape: [B, 4]}}
    nodes: [{type: $activation}]
"""


@contextmanager
def server(folder, *arguments):
    """Yields its address. What is installed in `folder/site` is on its path."""
    command = [sys.executable, "-m", "modelkiln_service.server", "--private", "--cache-dir", folder / "cache"]
    environment = os.environ | {"PYTHONPATH": str(folder / "site")}
    pipe = subprocess.PIPE
    with subprocess.Popen([*command, *arguments], stdin=pipe, stdout=pipe, text=True, env=environment) as process:
        yield process.stdout.readline().strip()


def modelkiln(address, *arguments):
    command = [sys.executable, "-m", "modelkiln", *map(str, arguments), "--server", address]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_example_plugin_from_pip_to_an_edit_to_a_restart(tmp_path):
    write(tmp_path / "slotted.yaml", SLOTTED)
    (tmp_path / "site").mkdir()
    source = tmp_path / "site" / "kiln_example_layers" / "__init__.py"
    imports = tmp_path / "imports.log"

    def compile_and_run(address):
        choice = "activation={name: scaled_relu, scale: 3}"
        modelkiln(address, "compile", tmp_path / "slotted.yaml", "--set", choice, "-f", "torchscript", "-o", tmp_path)
        return torch_compat.load(tmp_path / "model.pt")(torch.tensor([[-1.0, 0, 1, 2]])).tolist()

    with server(tmp_path) as address, Client(address) as kiln:
        assert "scaled_relu" not in modelkiln(address, "registry", "list", "activation")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
        copy = shutil.copytree(EXAMPLES / "plugin", tmp_path / "checkout")
        subprocess.run([*pip, "--target", tmp_path / "site", copy], check=True)

        assert "scaled_relu" in modelkiln(address, "registry", "list", "activation")
        assert "What the result is multiplied by." in modelkiln(address, "registry", "show", "scaled_relu")
        listed = kiln.get_component("scaled_relu")
        assert (listed.origin, listed.params_schema["properties"]["scale"]["default"]) == ("kiln-example-layers", 2)
        assert compile_and_run(address) == [[0, 0, 3, 6]]
        gated = json.loads(modelkiln(address, "validate", EXAMPLES / "slots.yaml", "--set", "ffn=geglu", "--json"))
        assert gated["parameter_count"] == kiln.validate(EXAMPLES / "slots.yaml").parameter_count
        assert kiln.validate(one_node("squeeze_excite", shape=["B", 8, "H", "W"])).parameter_count == 42
        kiln.compile(EXAMPLES / "mish.yaml")

        edited = source.read_text().replace("self.scale * torch.relu(x)", "self.scale + torch.relu(x)")
        source.write_text(f"{edited}\nwith open({str(imports)!r}, 'a') as log:\n    log.write('.')\n")
        assert compile_and_run(address) == [[3, 3, 4, 5]]
        assert kiln.compile(EXAMPLES / "mish.yaml").cache_hit

    imports.unlink()
    with server(tmp_path) as address, Client(address) as kiln:
        assert kiln.get_component("scaled_relu").params_schema == listed.params_schema
        assert compile_and_run(address) == [[3, 3, 4, 5]]
    assert not imports.exists()


def test_a_loaded_layer_that_holds_a_parameter_twice_has_the_builds_values_in_both(tmp_path, monkeypatch):
    source = """
        from torch import nn

        class Twice(nn.Module):
            def __init__(self):
                super().__init__()
                self.linear = nn.Linear(4, 4, bias=False)
                self.kept = [self.linear.weight]

            def forward(self, x):
                return x @ self.kept[0].T
    """
    monkeypatch.syspath_prepend(write(tmp_path / "site" / "kiln_twice.py", source))
    with server(tmp_path, "--allow-factory", "kiln_twice:Twice") as address, Client(address) as kiln:
        model = kiln.load(one_node("NnModule", {"factory": "kiln_twice:Twice"}))
    assert torch.equal(model(torch.eye(4)), model.n.linear.weight.T)


def test_a_layer_that_crashes_is_named_and_takes_down_only_its_worker(tmp_path):
    source = f"""
        import os
        from modelkiln.plugins import LayerDefinition, layer

        @layer("fatal")
        class Fatal(LayerDefinition):
            def build(self, context):
                from torch import nn
                return os._exit(3) if os.path.exists({str(tmp_path / "armed")!r}) else nn.PReLU()
    """
    folder = write(tmp_path / "library" / "fatal.py", source)
    message = f"crashed its worker (exit code 3) while it used the library {folder}"
    with server(tmp_path, "--library-folder", folder) as address, Client(address, retries=0) as kiln:
        assert kiln.validate(one_node("fatal")).valid
        (tmp_path / "armed").touch()
        (failure,) = kiln.compile(one_node("fatal"), formats=["safetensors", "python"]).failures
        assert (failure.code, failure.message) == ("plugin-failed", f"node n {message}")
        (error,) = kiln.validate(one_node("fatal", shape=["B", 5])).diagnostics
        assert (error.code, error.message) == ("plugin-failed", f"node n (fatal) {message}")


def test_a_build_follows_an_edit_of_a_librarys_data_or_of_a_folder_that_it_links_to(tmp_path):
    source = """
        from pathlib import Path
        from modelkiln.plugins import LayerDefinition, layer
        from .common import SHIFT

        @layer("tabled")
        class Tabled(LayerDefinition):
            def build(self, context):
                from torch import nn
                return nn.PReLU(init=float(Path(__file__).with_name("slope.txt").read_text()) + SHIFT)
    """
    package = write(tmp_path / "library" / "tabled" / "__init__.py", source)
    (package / "common").symlink_to(write(tmp_path / "common" / "__init__.py", "SHIFT = 0"))
    (package / "data").mkdir()
    (package / "data" / "loop").symlink_to(package)
    write(package / "slope.txt", "1")
    with server(tmp_path, "--library-folder", package.parent) as address, Client(address) as kiln:

        def slope():
            return kiln.read_tensors(kiln.compile(one_node("tabled")).manifest, "n.weight")["n.weight"].item()

        assert slope() == 1
        write(package / "slope.txt", "2")
        assert slope() == 2
        write(tmp_path / "common" / "__init__.py", "SHIFT = 10")
        assert slope() == 12
        write(package / "run.log", "a line")
        assert kiln.compile(one_node("tabled")).cache_hit


def test_a_layers_tensors_are_cast_alike_everywhere_or_it_is_refused(tmp_path, monkeypatch):
    source = """
        import numpy, torch
        from torch import nn

        class FromNumpy(nn.Module):
            def __init__(self):
                super().__init__()
                self.weight = nn.Parameter(torch.tensor(numpy.random.rand(4, 4)))
                self.register_buffer("shift", torch.tensor(numpy.ones(4)), persistent=False)

            def forward(self, x):
                return x @ self.weight + self.shift

        class Spectral(nn.Module):
            def __init__(self, stored: bool):
                super().__init__()
                self.register_buffer("turn", torch.full((3,), 1j), persistent=stored)

            def forward(self, x):
                return torch.fft.irfft(torch.fft.rfft(x) * self.turn)

        class Viewing(nn.Module):
            def __init__(self):
                super().__init__()
                self.weight = nn.Parameter(torch.randn(4))
                self.row = self.weight.detach().view(1, 4)

            def forward(self, x):
                return x * self.row
    """
    monkeypatch.syspath_prepend(folder := write(tmp_path / "library" / "kiln_casts.py", source))
    with server(tmp_path, "--library-folder", folder) as address, Client(address) as kiln:

        def refusal(spec):
            (error,) = kiln.validate(spec).errors
            return error.message

        x = torch.randn(2, 4)
        for spec in (direct("kiln_casts:FromNumpy"), direct("kiln_casts:Spectral", False)):
            kiln.compile(spec, ["torchscript"], output=tmp_path / "out")
            torch.testing.assert_close(kiln.load(spec)(x), torch_compat.load(tmp_path / "out" / "model.pt")(x))
        assert "has turn in torch.complex64, which a model cannot hold" in refusal(direct("kiln_casts:Spectral", True))
        doubled = kiln.load(direct("kiln_casts:Spectral", False, dtype="float64"), dtype="float64")
        torch.testing.assert_close(doubled(x.double()), torch.fft.irfft(torch.fft.rfft(x.double()) * 1j))
        assert "keeps random values outside its state dict" in refusal(direct("kiln_casts:Viewing"))


def test_a_plain_class_gets_each_input_and_switch_as_it_was_meant(tmp_path, monkeypatch):
    source = """
        from torch import nn
        from modelkiln.plugins import Contract, layer

        @layer("reordered", inputs=["key", "query"])
        class Reordered(nn.Module):
            def forward(self, query, key):
                return query - key

        @layer("renamed", inputs={"key": None, "bias": Contract(optional=True), "query": Contract(optional=True)})
        class Renamed(nn.Module):
            def __init__(self, negated: bool = False):
                super().__init__()

            def forward(self, k, b=None, q=None):
                return k if q is None else q - k
    """
    monkeypatch.syspath_prepend(folder := write(tmp_path / "library" / "kiln_ports.py", source))
    x = Input("x", ["B", 1])
    with server(tmp_path, "--library-folder", folder) as address, Client(address) as kiln:
        for name in ("reordered", "renamed"):
            assert kiln.load(Model(x, Layer(name)(query=x * 5, key=x)))(torch.ones(1, 1)).item() == 4
        for spec, hint in (
            (one_node("renamed", {"negated": "no"}), "write false"),
            (direct("kiln_ports:Renamed", "no"), "make negated true or false"),
        ):
            (error,) = kiln.validate(spec).errors
            assert error.message.endswith("has negated 'no', which is text")
            assert error.hint == hint
