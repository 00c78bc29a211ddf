"""An earlier build's manifest as the weights of another."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from modelkiln import Client, IntegrityError, NotFoundError
from tests.client.helpers import Proxy, chain, linear, serving

# 4 MiB, so that moving them would show.
SPEC = chain(linear("first", 1024), linear("second", 3), shape=("B", 1024))
COMPUTED = chain(linear("first", 8), linear("second", 3), init={"first.weight": "orthogonal"})


def assert_equal(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def saved(kiln, spec, weights, folder, **options):
    kiln.compile(spec, weights=weights, output=folder, **options)
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("formats", [["safetensors"], ["sharded_safetensors"], ["recipe"], ["python"]])
def test_weights_that_the_server_has_or_can_make_do_not_cross_the_wire(kiln, server_address, formats):
    shards = {"max_shard_bytes": 5000} if formats == ["sharded_safetensors"] else {}
    earlier = kiln.compile(SPEC, formats, seed=7, **shards).manifest
    with Proxy(server_address) as proxy, Client(proxy.address) as client:
        later = client.compile(SPEC, ["recipe"], weights=earlier.digest, dtype="bfloat16").manifest
    assert proxy.sent + proxy.total < 200_000
    assert_equal(kiln.load(later).state_dict(), kiln.load(SPEC, seed=7).bfloat16().state_dict())


def test_the_earlier_builds_options_have_been_applied(kiln, tmp_path):
    save_file({"net.second.bias": (bias := torch.arange(3.0))}, path := tmp_path / "head.safetensors")
    expected = kiln.load(SPEC, seed=3).state_dict() | {"second.bias": bias}
    for upload in (True, False):
        options = {"renames": {"net.": ""}, "partial": True, "seed": 3, "upload": upload}
        earlier = kiln.compile(SPEC, ["recipe"], weights=path, **options).manifest
        assert_equal(kiln.load(SPEC, weights=earlier).state_dict(), expected)
        assert_equal(saved(kiln, SPEC, earlier, tmp_path / "out"), expected)


@pytest.mark.integration
def test_tensors_that_torch_made_are_taken_from_the_build(kiln, tmp_path):
    earlier = kiln.compile(COMPUTED, ["python", "recipe"], seed=5).manifest
    assert not earlier.portable
    assert_equal(saved(kiln, COMPUTED, earlier, tmp_path), kiln.load(earlier).state_dict())
    with pytest.raises(NotFoundError, match="cannot be found: it has neither safetensors nor a recipe"):
        kiln.compile(COMPUTED, weights=kiln.compile(COMPUTED, ["python"]).manifest)


@pytest.mark.integration
def test_on_another_server_the_files_beside_the_manifest_serve_if_they_are_unchanged(kiln, tmp_path):
    trained = {key: each + 1 for key, each in kiln.load(SPEC).state_dict().items()}
    saved(kiln, SPEC, trained, good := tmp_path / "good")
    save_file(kiln.load(SPEC).state_dict(), shutil.copytree(good, tmp_path / "changed") / "model.safetensors")
    (shutil.copytree(good, tmp_path / "lost") / "model.safetensors").unlink()
    with serving(tmp_path / "server") as started, Client(started["address"]) as other:
        with pytest.raises(IntegrityError, match="is not the file that the manifest beside it lists"):
            other.compile(SPEC, weights=tmp_path / "changed/manifest.json")
        with pytest.raises(NotFoundError, match=r"the weights of the build \S+ cannot be found"):
            other.compile(SPEC, weights=tmp_path / "lost/manifest.json")
        assert_equal(other.load(SPEC, weights=good / "manifest.json").state_dict(), trained)
        assert_equal(saved(other, SPEC, good / "manifest.json", tmp_path / "out"), trained)
