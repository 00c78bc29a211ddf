"""Has the running version write a store, its manifests and its specs into fixtures/VERSION, for later ones to open."""

import json
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from modelkiln import Client, Document
from modelkiln.builder import open_model

FIXTURES = Path(__file__).with_name("fixtures")
SPEC = Path(__file__).parents[2] / "fuzz/seeds/everything.yaml"
SEED = 7


def example_inputs():
    return torch.linspace(-2, 2, 48).reshape(2, 3, 8), torch.ones(2, 3, dtype=torch.bool)


def write(kiln, folder, scratch):
    spec = Document(SPEC.read_text(), SPEC.name)
    (folder / "spec.yaml").write_text(kiln.convert(spec, "yaml").text)
    (folder / "spec.json").write_text(kiln.convert(spec, "json").text)
    (folder / "spec.binpb").write_bytes(open_model(kiln, spec).to_proto().SerializeToString())

    seeded = kiln.compile(spec, kiln.server_info().formats, seed=SEED, output=scratch)
    assert not seeded.failures
    (folder / "seeded.manifest.json").write_bytes(seeded.manifest.content)
    model = kiln.load(seeded.manifest).eval()
    (folder / "outputs.json").write_text(json.dumps([each.tolist() for each in model(*example_inputs())]) + "\n")

    trained = {f"net.{key}": value + 1 for key, value in load_file(scratch / "model.safetensors").items()}
    save_file(trained, scratch / "trained.safetensors")
    options = {"weights": scratch / "trained.safetensors", "renames": {"net.": ""}}
    manifest = kiln.compile(spec, ["safetensors", "python"], **options).manifest
    (folder / "trained.manifest.json").write_bytes(manifest.content)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        with Client("", cache_dir=scratch) as kiln:
            folder = FIXTURES / kiln.server_info().versions["modelkiln"]
            folder.mkdir(parents=True)  # A release's fixtures are written once.
            write(kiln, folder, Path(scratch, "out"))
        (store,) = Path(scratch).glob("store-*")
        shutil.copytree(store, folder / "cache" / store.name, ignore=shutil.ignore_patterns("staging"))


if __name__ == "__main__":
    main()
