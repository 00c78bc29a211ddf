"""The distribution as a user installs it: in a new environment, away from the checkout."""

import json
import re
import sys
import tomllib
from pathlib import Path

import pytest
import torch

from tests.backends.support import LOADERS, assert_agrees
from tests.client.helpers import MISH, ROOT, run, serving, succeed
from tests.weights import test_golden

pytestmark = pytest.mark.integration

GIT_URL = ROOT.as_uri().replace("file://", "git+file://localhost")  # Older releases of pip want a host.
PLUGGED = {
    "hf": {
        "modelkiln": 1,
        "inputs": {"x": {"shape": ["B", "T"], "dtype": "int64"}},
        "nodes": [{"type": "hf_causal_lm", "params": {"config": "GPT2Config", "n_layer": 1, "n_embd": 12}}],
    },
    "pyg": {
        "modelkiln": 1,
        "inputs": {"x": {"shape": ["N", 4]}, "edges": {"shape": [2, "E"], "dtype": "int64"}},
        "nodes": [{"type": "pyg_gcn", "params": {"out_dim": 3}, "inputs": ["x", "edges"]}],
    },
}
FOLLOW_THE_RECIPE = """
from pathlib import Path
from modelkiln.weights import batches, boxes, recipe
tensors = dict.fromkeys(recipe.read_recipe(Path("recipe.binpb").read_bytes()).values())
parts = [batches.Part(boxes.Box.of(each.shape), each.dtype, each.filler()) for each in tensors]
made = b"".join(map(batches.batch_content, batches.batches(parts, 1 << 20)))
assert made and recipe.gives_known_answers(tensors) and Path("model.safetensors").read_bytes().endswith(made)
"""


@pytest.fixture(autouse=True)
def _keep_bytecode(monkeypatch):
    """pip compiles nothing here, so without this each process would compile all that it imports, torch included."""
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    succeed(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    (path,) = folder.iterdir()
    return path.as_uri()


class Environment:
    def __init__(self, folder):
        succeed(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
        self.folder = folder
        self.python, self.modelkiln = folder / "venv" / "bin" / "python", folder / "venv" / "bin" / "modelkiln"
        (folder / "mish.yaml").write_bytes(MISH.read_bytes())
        (folder / "golden.yaml").write_text(test_golden.SPEC)

    def pip(self, *arguments):
        return succeed(sys.executable, "-m", "pip", "--python", self.python, *arguments, timeout=900)

    def install(self, *requirements):
        self.pip("install", "--no-compile", *requirements)

    def versions(self):
        return {each["name"].lower(): each["version"] for each in json.loads(self.pip("list", "--format=json"))}

    def compiled_weights(self, *flags):
        succeed(
            self.modelkiln, "compile", "mish.yaml", "-f", "safetensors", "-f", "torchscript", *flags, cwd=self.folder
        )
        return (self.folder / "out" / "model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def weights(kiln, tmp_path_factory):
    return kiln.compile(MISH, output=tmp_path_factory.mktemp("out")).paths[0].read_bytes()


def test_the_thin_client_needs_no_torch_and_works_on_old_and_new_protobuf(wheel, server_address, weights, tmp_path):
    thin = Environment(tmp_path)
    thin.install(f"modelkiln @ {wheel}", "protobuf==5.26.1", "grpcio==1.74.0", "typer==0.16.0", "numpy==1.26.0")
    assert not {"torch", "pydantic"} & thin.versions().keys()
    assert thin.compiled_weights("--server", server_address) == weights

    formats = ["-f", "recipe", "-f", "safetensors", "--server", server_address]
    for dtype in ("float32", "bfloat16", "float16", "float64"):
        succeed(thin.modelkiln, "compile", "golden.yaml", *formats, "--dtype", dtype, "-o", "both", cwd=tmp_path)
        succeed(thin.python, "-c", FOLLOW_THE_RECIPE, cwd=tmp_path / "both")

    thin.install("--upgrade", "--force-reinstall", f"modelkiln @ {GIT_URL}")
    assert int(thin.versions()["protobuf"].partition(".")[0]) > 5
    assert thin.compiled_weights("--server", server_address) == weights

    for command in (["validate", "mish.yaml"], ["serve"]):
        refused = run(thin.modelkiln, *command, cwd=tmp_path)
        assert refused.returncode == 3
        assert "install modelkiln[server]" in refused.stderr
    script = f"import modelkiln; modelkiln.Client({server_address!r}).load('mish.yaml')"
    assert "LoadError: loading a model needs PyTorch" in run(thin.python, "-c", script, cwd=tmp_path).stderr


def test_the_server_extra_compiles_from_a_wheel_and_from_git(wheel, weights, tmp_path):
    full = Environment(tmp_path)
    # This release of torch, in the build that is here: left to itself, pip would fetch gigabytes of CUDA.
    full.install(f"torch=={torch.__version__.partition('+')[0]}", f"modelkiln[server] @ {wheel}")
    assert full.compiled_weights("--cache-dir", "from-wheel") == weights
    estimate = succeed(full.modelkiln, "estimate", "tiny_gpt", "--size=B=1,T=8", "--mesh=tp=2", "--json", cwd=tmp_path)
    assert json.loads(estimate)["peak_bytes"] > json.loads(estimate)["parameter_bytes"] > 0

    full.pip("uninstall", "--yes", "modelkiln")
    full.install(f"modelkiln[server] @ {GIT_URL}")
    assert full.compiled_weights("--cache-dir", "from-git") == weights


def declared_floors():
    """The least release of each package that a server with every extra allows."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for name, listed in project["optional-dependencies"].items() if name != "dev" for each in listed]
    others = [each for each in (*project["dependencies"], *extras) if not each.startswith("modelkiln")]
    return dict(re.match(r"([\w-]+)>=([\d.]+)", each).groups() for each in others)


def test_the_declared_floors_compile_every_format(wheel, weights, tmp_path):
    oldest, floors = Environment(tmp_path), declared_floors()
    # This torch, by links, since a copy is most of a gigabyte. constraints.txt keeps it at its floor.
    floors["torch"] = torch.__version__
    (packages,), ours = tmp_path.glob("venv/lib/*/site-packages"), Path(torch.__file__).parents[1]
    for folder in (ours / "torch", ours / "torchgen", ours / "functorch", *ours.glob("torch-*.dist-info")):
        (packages / folder.name).symlink_to(folder)
    oldest.install(f"modelkiln[onnx,hf,pyg] @ {wheel}", *(f"{name}=={floor}" for name, floor in floors.items()))

    others = ["-f", "python", "-f", "pt2", "-f", "onnx"]
    assert oldest.compiled_weights(*others, "--cache-dir", "cache") == weights
    assert {path.suffix for path in tmp_path.glob("out/model.*")} == {".safetensors", ".py", ".pt", ".pt2", ".onnx"}
    inputs, model = torch.randn(3, 8), LOADERS["torchscript"](tmp_path / "out/model.pt")
    for name in ("pt2", "onnx"):
        assert_agrees(LOADERS[name](tmp_path / f"out/model.{name}"), model, [inputs])

    for name, spec in PLUGGED.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(spec))
        succeed(oldest.modelkiln, "compile", f"{name}.json", "-o", name, "--cache-dir", "cache", cwd=tmp_path)
    succeed(oldest.modelkiln, "show", "mish.yaml", "-o", "mish.svg", "--cache-dir", "cache", cwd=tmp_path)
    with serving(tmp_path / "server", python=oldest.python) as server:
        assert oldest.compiled_weights("--server", server["address"]) == weights
