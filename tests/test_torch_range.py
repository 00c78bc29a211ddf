"""What it takes to work on every supported release of torch.

`make test-newest` names the Python of the oldest in OTHER_TORCH_PYTHON. Without that, both ends are this Python.
"""

import ast
import os
import re
import sys
import tomllib

import pytest
import torch

from modelkiln import FileError, LoadError, load_torchscript, torch_compat
from tests.backends.support import assert_agrees, build, eager
from tests.client.helpers import succeed
from tests.support import ROOT
from tests.weights.support import chain, linear

REMOVED = re.compile(r"torch\.jit\.(script|script_method|trace|trace_module|save|load|freeze|fork|wait)(\.|$)")
PRIVATE = re.compile(r"torch(\.\w+)*\._[^_]")

MAKE = """
import sys, torch, modelkiln
from pathlib import Path
from tests.backends.support import random_inputs
from tests.support import REGISTRY, planned

folder = Path(sys.argv[1])
traced = {"id": "own", "type": "NnModule", "params": {"factory": "untraceable:Near"}}
specs = {name: name for name in ("tiny_gpt", "unet", "vae", "moe", "gnn_encoder")}
specs["traced"] = {"modelkiln": 1, "inputs": {"x": {"shape": ["B", "T", 4]}}, "nodes": [traced]}
with modelkiln.Client("", cache_dir=folder / "cache", allow_factories=["untraceable:Near"]) as kiln:
    for name, spec in specs.items():
        kiln.compile(spec, ["torchscript"], mode="eval", output=folder / name)
        if name == "traced":
            inputs = [torch.randn(2, 9, 4)]
        else:
            plan = planned(REGISTRY.preset(name))
            inputs = random_inputs(plan, plan.constraints.example())
        model = kiln.load(spec, mode="eval")
        torch.manual_seed(0)
        torch.save((inputs, model(*inputs)), folder / name / "run.pt")
print(torch.__version__)
"""
RUN = """
import sys, torch, modelkiln
from pathlib import Path

files = list(Path(sys.argv[1]).glob("*/model.pt"))
for path in files:
    model, (inputs, expected) = modelkiln.load_torchscript(path), torch.load(path.with_name("run.pt"))
    for _ in range(3):  # The third call runs the optimised graph.
        torch.manual_seed(0)
        torch.testing.assert_close(model(*inputs), expected, rtol=1e-3, atol=1e-3)
print(len(files), torch.__version__)
"""


def dotted_names(tree):
    """Imports, and attributes of what was imported, by their full names."""
    imported = {}
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            imported[alias.asname or alias.name] = name
    yield from imported.values()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            yield f"{imported.get(first, first)}.{rest}"


def test_only_torch_compat_names_what_torch_keeps_private_or_has_removed():
    found = []
    for folder in ("client", "service", "examples", "benchmarks", "fuzz", "tests"):
        for path in (ROOT / folder).rglob("*.py"):
            if path.name != "torch_compat.py" and "torch" in (text := path.read_text()):
                patterns = [REMOVED] if folder in ("examples", "tests") else [REMOVED, PRIVATE]
                names = dotted_names(ast.parse(text))
                found += [f"{path.relative_to(ROOT)}: {n}" for n in names if any(each.match(n) for each in patterns)]
    assert not found


def test_this_torch_has_every_private_name():
    assert all(getattr(torch_compat, name) is not None for name in torch_compat.PLACES)


def test_a_plugin_finds_torch_jit_script_and_torch_is_left_as_it_was():
    before = dict(vars(torch.jit))
    with torch_compat.jit_script_exported(), torch_compat.jit_script_exported():
        assert vars(torch.jit)["script"] is torch_compat.script
    assert vars(torch.jit) == before


def test_the_range_is_the_same_wherever_it_is_stated():
    oldest, newest = torch_compat.SUPPORTED_RELEASES.split(" to ")
    major, minor = newest.split(".")
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert f"torch>={oldest},<{major}.{int(minor) + 1}" in extras["server"]
    assert f"torch=={oldest}.0\n" in (ROOT / "constraints.txt").read_text()
    assert f"NEWEST_TORCH := {newest}\n" in (ROOT / "Makefile").read_text()


def test_load_torchscript_gives_the_model_on_the_device_asked_for(tmp_path):
    plan = chain(linear("fc", 3))
    path = build(plan, "torchscript", tmp_path).path
    assert_agrees(load_torchscript(str(path)), eager(plan, tmp_path), [torch.randn(2, 8)])
    assert load_torchscript(path, map_location="meta").fc.weight.is_meta


def test_load_torchscript_names_the_file_that_it_cannot_load(tmp_path):
    with pytest.raises(FileError, match=r"cannot read .*absent.pt: no such file or directory"):
        load_torchscript(tmp_path / "absent.pt")
    torch.save({"weight": torch.ones(1)}, tmp_path / "weights.pt")
    with pytest.raises(LoadError, match=r"cannot load .*weights.pt as TorchScript: "):
        load_torchscript(tmp_path / "weights.pt")


@pytest.mark.integration
def test_a_torchscript_file_made_on_either_end_runs_on_the_other(tmp_path):
    other = os.environ.get("OTHER_TORCH_PYTHON", sys.executable)
    path = [str(ROOT / "tests/backends/library"), os.environ.get("PYTHONPATH", "")]
    for index, (maker, runner) in enumerate({(sys.executable, other), (other, sys.executable)}):
        folder = tmp_path / str(index)
        made_on = succeed(maker, "-c", MAKE, folder, cwd=ROOT, env={"PYTHONPATH": os.pathsep.join(path)}).strip()
        count, run_on = succeed(runner, "-c", RUN, folder).split()
        assert count == "6"
        assert (made_on == run_on) == (maker == runner)
