"""A user's program, which makes the main calls with whichever client is on the path, against MODELKILN_SERVER.

It writes in the working directory, and prints the folder of its client and the version of its server.
"""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import modelkiln
from modelkiln import AsyncClient, Client, Input, InvalidSpecError, Layer, Model, NotFoundError
from modelkiln.builder import open_model
from modelkiln.drawing import to_html, to_svg
from tests.release.write_fixtures import FIXTURES, SEED, example_inputs

SPEC = FIXTURES / "0.1.0/spec.yaml"
OUTPUTS = list(map(torch.tensor, json.loads((FIXTURES / "0.1.0/outputs.json").read_text())))
PLUGIN = "tests.release.plugin:Net"
BROKEN = {"modelkiln": 1, "inputs": {"x": {"shape": ["B", 8]}}, "nodes": [{"type": "Lineer"}]}


def assert_right(model):
    torch.testing.assert_close(list(model.eval()(*example_inputs())), OUTPUTS)


def questions(kiln):
    report = kiln.validate(SPEC, sizes={"B": 2, "T": 3})
    assert (report.valid, report.parameter_count, report.outputs[0].shape) == (True, 568, [2, 3, 4])
    assert "attend" in [node.path for node in report.nodes]
    assert "attend" in to_svg(report) and "attend" in to_html(report)
    assert [error.code for error in kiln.validate(BROKEN).errors] == ["unknown-type"]
    with pytest.raises(InvalidSpecError, match="did you mean Linear"):
        kiln.compile(BROKEN)
    assert "Linear" in [component.name for component in kiln.list_components().components]
    assert "out_features" in kiln.get_component("Linear").params_schema["properties"]
    with pytest.raises(NotFoundError):
        kiln.get_component("Lineer")
    assert {"safetensors", "python"} <= set(kiln.server_info().formats)


def builds(kiln):
    manifest = kiln.compile(SPEC, ["safetensors", "python"], seed=SEED, output="out").manifest
    weights = load_file("out/model.safetensors")
    assert_right(kiln.load(SPEC, seed=SEED))
    assert_right(kiln.fill(kiln.load(manifest.digest, device="meta"), manifest.digest))
    assert torch.equal(kiln.read_tensors(manifest, {"a.weight": slice(1, 3)})["a.weight"], weights["a.weight"][1:3])
    save_file({f"net.{key}": value for key, value in weights.items()}, "trained.safetensors")
    assert_right(kiln.load(SPEC, weights="trained.safetensors", renames={"net.": ""}))
    assert kiln.load("tiny_gpt")(torch.zeros(1, 2, dtype=torch.int64)).isfinite().all()


def plugins(kiln):
    spec = BROKEN | {"nodes": [{"id": "net", "type": "NnModule", "params": {"factory": PLUGIN}}]}
    for dtype in (torch.float32, torch.bfloat16):
        model, x = kiln.load(spec, dtype=dtype), torch.ones(2, 8, dtype=dtype)
        torch.testing.assert_close(model(x), 2 * torch.nn.functional.linear(x, model.net.weight, model.net.bias))


def specs(kiln):
    for notation in ("yaml", "json"):
        assert_right(kiln.load(modelkiln.Document(kiln.convert(SPEC, notation).text), seed=SEED))
    assert_right(kiln.load(open_model(kiln, SPEC), seed=SEED))
    assert_right(kiln.load(open_model(kiln, SPEC).select("c").insert_after(Layer("Identity")), seed=SEED))
    x = Input("x", ["B", 8])
    assert kiln.validate(Model(x, Layer("Linear", out_features=2)(x) * 2)).parameter_count == 18


async def in_asyncio():
    async with AsyncClient() as kiln:
        assert (await kiln.compile(SPEC, ["safetensors", "python"], seed=SEED)).cache_hit


def command(*arguments, status=0):
    done = subprocess.run([sys.executable, "-m", "modelkiln", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stdout


def commands():
    assert "valid, 568 parameters" in command("validate", SPEC)
    for arguments, code in [(["absent.yaml"], "unreadable-file"), (["a\nb"], "invalid-request")]:
        assert json.loads(command("validate", *arguments, "--json", status=1))["diagnostics"][0]["code"] == code
    assert json.loads(command("compile", SPEC, "--seed", SEED, "-o", "again", "--json"))["ok"]
    assert Path("again/model.safetensors").read_bytes() == Path("out/model.safetensors").read_bytes()
    assert json.loads(command("convert", SPEC, "--to", "json"))["name"] == "everything"
    assert "attend" in command("show", SPEC)
    assert "out_features" in command("registry", "show", "Linear")


if __name__ == "__main__":
    with Client() as kiln:
        questions(kiln)
        builds(kiln)
        plugins(kiln)
        specs(kiln)
        asyncio.run(in_asyncio())
        commands()
        torch.save(kiln.load(SPEC, seed=SEED), "module.pickle")
        print(Path(modelkiln.__file__).parents[2], kiln.server_info().versions["modelkiln"])
