"""What each release wrote opens whole. If one of these fails, mend the code and leave the fixtures as they are."""

import json
import shutil

import onnxruntime
import pytest
import torch
from safetensors.torch import load

from modelkiln import Client, Document, Manifest, torch_compat
from modelkiln.v1 import spec_pb2
from modelkiln.version import VERSION
from modelkiln_service.server.jobs import manifests
from modelkiln_service.store.records import read_entry
from tests.release.write_fixtures import FIXTURES, SEED, example_inputs
from tests.server.harness import Server, document

RELEASES = sorted(FIXTURES.iterdir())


@pytest.fixture(scope="module", params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def server(release, tmp_path_factory):
    """Today's server, on a copy of the release's store."""
    folder = tmp_path_factory.mktemp("upgraded")
    shutil.copytree(release / "cache", folder / "cache")
    server = Server(folder)
    try:
        yield server.wait_until_listening()
    finally:
        server.stop()


@pytest.fixture(scope="module")
def kiln(server):
    with Client(server.address) as client:
        yield client


def stored(release, digest):
    (blob,) = release.glob(f"cache/*/blobs/{digest.removeprefix('sha256:')}")
    return blob.read_bytes()


def stored_weights(release, build="seeded"):
    """As safetensors itself reads them, with the other keys of tied tensors."""
    data = json.loads((release / f"{build}.manifest.json").read_bytes())
    weights = load(stored(release, next(file["digest"] for file in data["files"] if file["format"] == "safetensors")))
    return weights | {alias: weights[each["name"]] for each in data["tensors"] for alias in each["aliases"]}


def assert_released_outputs(release, outputs):
    torch.testing.assert_close(
        list(outputs), list(map(torch.tensor, json.loads((release / "outputs.json").read_text())))
    )


def assert_within(old, new):
    """`new` says all that `old` does, and may have more keys."""
    if isinstance(old, dict):
        for key in old:
            assert_within(old[key], new[key])
    elif isinstance(old, list):
        for before, after in zip(old, new, strict=True):
            assert_within(before, after)
    else:
        assert old == new


@pytest.mark.parametrize("build", ["seeded", "trained"])
def test_a_pinned_build_is_served_byte_for_byte(kiln, release, build, tmp_path):
    manifest = Manifest.read(release / f"{build}.manifest.json")
    paths = kiln.compile(manifest.digest, output=tmp_path).paths
    expected = {file.name: stored(release, file.digest) for file in manifest.files}
    assert {path.name: path.read_bytes() for path in paths} == expected | {"manifest.json": manifest.content}


@pytest.mark.parametrize("build", ["seeded", "trained"])
def test_no_field_of_a_manifest_is_lost_on_the_wire(server, release, build):
    manifest = Manifest.read(release / f"{build}.manifest.json")
    message = server.compile(manifest_digest=manifest.digest).result.manifest
    assert_within(manifest.to_dict(), manifests._plain(message))


@pytest.mark.parametrize("build", ["seeded", "trained"])
def test_load_fill_and_read_tensors_give_the_stored_weights(kiln, release, build):
    manifest, expected = Manifest.read(release / f"{build}.manifest.json"), stored_weights(release, build)
    filled = kiln.fill(kiln.load(manifest.digest, device="meta"), manifest.digest)
    for state in (kiln.load(manifest).state_dict(), filled.state_dict(), kiln.read_tensors(manifest, list(expected))):
        torch.testing.assert_close(dict(state), expected, rtol=0, atol=0)
    assert filled.c.weight is filled.a.weight


def test_the_stored_files_compute_what_they_did(kiln, release, tmp_path):
    manifest, (x, mask) = Manifest.read(release / "seeded.manifest.json"), example_inputs()
    kiln.compile(manifest, output=tmp_path)
    assert_released_outputs(release, kiln.load(manifest).eval()(x, mask))
    assert_released_outputs(release, torch_compat.load(tmp_path / "model.pt").eval()(x, mask))
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert_released_outputs(release, map(torch.from_numpy, session.run(None, {"x": x.numpy(), "mask": mask.numpy()})))


def test_every_entry_of_the_store_can_be_read(release):
    entries = [read_entry(path.read_bytes()) for path in release.glob("cache/*/entries/*")]
    builds = [Manifest.read(path) for path in release.glob("*.manifest.json")]
    named = {blob.digest for entry in entries for blob in entry.files.values()}
    assert named == {file.digest for manifest in builds for file in manifest.files}


SPECS = {
    "yaml": lambda release: release / "spec.yaml",
    "json": lambda release: release / "spec.json",
    "protobuf": lambda release: spec_pb2.ModelSpec.FromString((release / "spec.binpb").read_bytes()),
    "manifest": lambda release: Document(Manifest.read(release / "seeded.manifest.json").spec_json),
}


@pytest.mark.parametrize("notation", SPECS)
def test_a_spec_is_still_the_same_model(kiln, release, notation):
    model = kiln.load(SPECS[notation](release), seed=SEED).eval()
    torch.testing.assert_close(dict(model.state_dict()), stored_weights(release), rtol=0, atol=0)
    assert_released_outputs(release, model(*example_inputs()))


@pytest.mark.parametrize("notation", ["yaml", "json"])
def test_a_spec_loses_nothing_when_it_is_read(kiln, release, notation):
    written = kiln.convert(SPECS[notation](release), "json").text
    assert json.loads(written) == json.loads((release / "spec.json").read_text())


def test_a_protobuf_spec_has_no_field_that_is_now_unknown(release):
    spec = SPECS["protobuf"](release)
    spec.DiscardUnknownFields()
    assert spec.SerializeToString() == (release / "spec.binpb").read_bytes()


def test_a_stored_checkpoint_is_used_without_another_upload(server, release):
    manifest = Manifest.read(release / "trained.manifest.json")
    checkpoint = {"digest": manifest.to_dict()["checkpoint"]["digest"], "renames": [{"from_prefix": "net."}]}
    built = server.compile(document(manifest.spec_json), checkpoint=checkpoint)
    weights = load(bytes(built.files["model.safetensors"]))
    torch.testing.assert_close(weights, load(stored(release, manifest.file("safetensors").digest)), rtol=0, atol=0)
    assert built.result.cache_hit == (release.name == VERSION)
