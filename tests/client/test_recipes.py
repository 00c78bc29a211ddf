"""Ranks make seeded weights themselves, at any size, and download what they cannot make or cannot trust."""

import json
import os
import sys
import time
from itertools import product

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from modelkiln import BuildError, Client, DeadlineError, LoadError
from modelkiln.v1 import recipe_pb2
from modelkiln.weights import quantiles, recipe, seeded
from tests.client.filling import as_rank, assert_same_bytes
from tests.client.helpers import LARGE, LLAMA, TINY_LLAMA, Proxy, chain, linear, serving, succeed

LLAMA_405B = {"vocab": 128256, "width": 16384, "hidden": 53248, "depth": 126, "heads": 128, "kv_heads": 8}
NORMAL = LARGE | {"init": {"@Linear.weight": "normal"}}


def saved(kiln, folder, spec=LARGE, **options):
    return load_file(kiln.compile(spec, output=folder, **options).paths[0])


@pytest.mark.parametrize("formats", [["recipe"], ["python", "safetensors"], ["python"]], ids="+".join)
def test_no_seeded_weight_crosses_the_network(kiln, server_address, formats, tmp_path):
    digest = kiln.compile(LARGE, formats, seed=5).manifest.digest
    with Proxy(server_address) as proxy, Client(proxy.address) as rank:
        models = rank.load(digest), rank.fill(rank.load(digest, device="meta"), digest), rank.load(LARGE, seed=5)
    assert proxy.total < 100_000
    for model in models:
        assert_same_bytes(model.state_dict(), saved(kiln, tmp_path, seed=5))


def test_a_405b_llama_validates_and_loads_on_meta_and_only_its_file_is_refused(kiln):
    report = kiln.validate(LLAMA, overrides=LLAMA_405B)
    model = kiln.load(LLAMA, overrides=LLAMA_405B, device="meta")
    assert report.valid and report.parameter_count == sum(each.numel() for each in model.parameters()) > 403e9
    with pytest.raises(BuildError) as raised:
        kiln.compile(LLAMA, overrides=LLAMA_405B)
    assert str(raised.value).splitlines()[1:] == [
        f"error[limit-exceeded]: safetensors cannot hold this model: it has {4 * report.parameter_count:,} bytes of "
        "weights, and max_artifact_bytes is 68,719,476,736; the format recipe, which load and fill use, needs no file "
        "of weights",
        "  hint: formats that can hold it: python, recipe",
    ]


def test_what_cannot_fit_in_memory_is_refused_before_anything_is_allocated(kiln):
    sizes = LLAMA_405B | {"depth": 2, "hidden": 10**8}
    with pytest.raises(LoadError, match=r'need 39\.3 TB of memory on cpu, which has .* free\n  hint: .*device="meta"'):
        kiln.load(LLAMA, overrides=sizes)
    manifest = kiln.compile(LLAMA, ["python", "recipe"], overrides=sizes).manifest
    with pytest.raises(LoadError, match=r"need 39\.3 TB"):
        kiln.fill(model := kiln.load(manifest, device="meta"), manifest)
    assert all(each.is_meta for each in model.parameters())
    with pytest.raises(LoadError, match=r"need 6\.6 TB"):
        kiln.read_tensors(manifest, ["model.layers.0.mlp.up_proj.weight"])


@pytest.mark.integration
def test_one_rank_of_1024_of_a_405b_llama_is_filled(kiln, server_address):
    digest = kiln.compile(LLAMA, ["python", "recipe"], overrides=LLAMA_405B).manifest.digest
    with as_rank(700, 1024), Proxy(server_address) as proxy, Client(proxy.address) as rank:
        model, mesh = rank.load(digest, device="meta"), init_device_mesh("cpu", (1024,))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        shard = rank.fill(model, digest).model.layers[125].mlp.down_proj.weight.to_local()
    assert proxy.total < 2_000_000
    key, rows = "model.layers.125.mlp.down_proj.weight", slice(700 * 16, 701 * 16)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("modelkiln.loading.sources.gives_known_answers", lambda tensors: False)
        assert torch.equal(shard, kiln.read_tensors(digest, {key: rows})[key])
    assert shard.std().item() == pytest.approx((3 * 53248) ** -0.5, rel=0.01)


def fused_multiply_add(self, bits, out):
    values = bits.astype(np.float32)
    lines = values.view(np.uint32) >> 16
    out[:] = values.astype(np.float64) * self.slopes[lines] + self.intercepts[lines]


def truncate_to_bfloat16(values, dtype, out):
    out[:] = values.astype(np.float32).view(np.uint32) >> 16


FAULTS = {
    "a fused multiply-add": (quantiles.Quantiles, "draw", fused_multiply_add),
    "other rounding": (seeded, "encode", truncate_to_bfloat16),
    "another key": (seeded, "stream_key", lambda seed, name: bytes(16)),
}


@pytest.mark.parametrize("formats", [["python", "recipe"], ["python", "safetensors"]], ids="+".join)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_client_whose_generator_disagrees_downloads(
    kiln, server_address, fault, formats, tmp_path, monkeypatch, caplog
):
    manifest = kiln.compile(NORMAL, formats, dtype="bfloat16").manifest
    monkeypatch.setattr(*FAULTS[fault])
    with Proxy(server_address) as proxy, Client(proxy.address) as rank:
        assert_same_bytes(rank.load(manifest).state_dict(), saved(kiln, tmp_path, NORMAL, dtype="bfloat16"))
    assert proxy.total > 2 * manifest.parameter_count
    assert caplog.messages == [
        "this machine's arithmetic does not give the recipe's known values, so weights are downloaded"
    ]


def test_so_does_one_that_flushes_subnormals_to_zero(kiln, tmp_path, caplog):
    spec = chain(linear("fc", 64), init={"fc.weight": {"name": "normal", "std": 1e-39}})
    expected = saved(kiln, tmp_path, spec)
    assert torch.set_flush_denormal(True)
    try:
        model = kiln.load(spec)
    finally:
        torch.set_flush_denormal(False)
    assert_same_bytes(model.state_dict(), expected)
    assert len(caplog.messages) == 1


def newer_version(message):
    message.recipe_version = 2


def newer_initialiser(message):
    message.initialisers[0].ClearField("kind")


@pytest.mark.parametrize("change", [newer_version, newer_initialiser])
def test_what_a_newer_recipe_says_is_downloaded(kiln, server_address, change, tmp_path, monkeypatch):
    def read_changed(content):
        change(message := recipe_pb2.Recipe.FromString(content))
        return recipe.read_recipe(message.SerializeToString())

    monkeypatch.setattr("modelkiln.loading.sources.read_recipe", read_changed)
    with Proxy(server_address) as proxy, Client(proxy.address) as rank:
        assert_same_bytes(rank.load(LARGE).state_dict(), saved(kiln, tmp_path))
    assert proxy.total > 4 << 20


def test_a_checkpoint_that_overflows_is_still_warned_of(kiln, tmp_path, caplog):
    save_file({"fc.weight": torch.full((2, 8), 1e5), "fc.bias": torch.full((2,), torch.inf)}, path := tmp_path / "c")
    assert kiln.load(chain(linear("fc", 2)), weights=path, dtype="float16").fc.weight.isinf().all()
    assert "which became infinite, in 1 tensor: fc.weight" in caplog.text


def test_a_cached_recipe_whose_checkpoint_was_evicted_gets_it_again(tmp_path):
    save_file(trained := {"fc.weight": torch.rand(2, 8), "fc.bias": torch.rand(2)}, path := tmp_path / "c")
    with serving(tmp_path / "server") as server, Client(server["address"]) as kiln:
        manifest = kiln.compile(chain(linear("fc", 2)), ["python", "recipe"], weights=path).manifest
        (blob,) = tmp_path.glob(f"server/*/blobs/{manifest.to_dict()['checkpoint']['digest'][7:]}")
        blob.unlink()
        assert_same_bytes(kiln.load(chain(linear("fc", 2)), weights=path).state_dict(), trained)


def test_a_build_in_use_is_kept_and_one_whose_manifests_were_evicted_is_still_read(tmp_path):
    save_file(trained := {"fc.weight": torch.rand(2, 8), "fc.bias": torch.rand(2)}, path := tmp_path / "c")
    spec = chain(linear("fc", 2))
    with serving(tmp_path / "server") as server, Client(server["address"]) as kiln:
        used, lost, bare = (
            kiln.compile(spec, formats, weights=path).manifest for formats in (["recipe"], ["safetensors"], ["python"])
        )
        (blobs,) = tmp_path.glob("server/*/blobs")
        kiln.read_tensors(used, list(trained))
        for kept in (paths := [blobs / each.digest[7:] for each in (used, *used.files)]):
            os.utime(kept, (0, 0))
        kiln.read_tensors(used, list(trained))
        assert all(kept.stat().st_mtime for kept in paths)

        (blobs / lost.digest[7:]).unlink()
        assert_same_bytes(kiln.read_tensors(lost, list(trained)), trained)

        kiln.read_tensors(bare, [])
        for manifest in [each for each in blobs.iterdir() if each.read_bytes().startswith(b"{")]:
            manifest.unlink()
        assert_same_bytes(kiln.read_tensors(bare, list(trained)), trained)


def test_a_tensor_whose_storage_was_freed_is_refused(kiln):
    model = kiln.load(manifest := kiln.compile(chain(linear("fc", 2)), ["python", "recipe"]).manifest)
    model.fc.weight.untyped_storage().resize_(0)
    with pytest.raises(LoadError, match=r"fc\.weight has had its storage freed"):
        kiln.fill(model, manifest)


def test_generation_reports_progress_and_stops_at_the_deadline(kiln):
    seen = []
    kiln.load(LARGE, progress=seen.append)
    assert (seen[-1].stage, seen[-1].done_bytes) == ("generating", seen[-1].total_bytes)
    manifest, waited = kiln.compile(LARGE, ["python", "recipe"]).manifest, []

    def stall(progress):
        if progress.stage == "generating":
            waited.append(time.sleep(1))

    with pytest.raises(DeadlineError):
        kiln.load(manifest, timeout=1, progress=stall)
    assert len(waited) <= 1


def test_filled_tensors_can_be_offloaded_and_autograd_sees_that_they_changed(kiln):
    manifest = kiln.compile(LLAMA, ["python", "recipe"], overrides=TINY_LLAMA).manifest
    loss = (model := kiln.load(manifest)).lm_head.weight.square().sum()
    kiln.fill(model, manifest)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert model.lm_head.weight.untyped_storage().resize_(0).nbytes() == 0
    with torch.inference_mode():
        assert kiln.load(manifest).lm_head.weight.isfinite().all()


MEASURED = """
import json, resource, sys, threading, torch
from modelkiln import Client

def load():
    threading.main_thread().join()
    with Client(sys.argv[1], threads=64) as kiln:
        manifest = kiln.compile(json.loads(sys.argv[2]), ["python", "recipe"], dtype="float64").manifest
        model = kiln.load(manifest, device="meta").to(torch.bfloat16).to_empty(device="cpu")
        model.fc.weight.detach().zero_()
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        kiln.fill(model, manifest)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before >> 10)

import modelkiln.loading.load
threading.Thread(target=load).start()
"""


@pytest.mark.integration
def test_memory_beyond_the_tensors_is_bounded_even_with_many_threads_after_the_main_one_ends(server_address):
    spec = chain(linear("fc", 16384), shape=("B", 16384), init={"fc.weight": "normal"})
    assert int(succeed(sys.executable, "-c", MEASURED, server_address, json.dumps(spec))) < 256


PLUGIN = """
import torch

class Made(torch.nn.Linear):
    def __init__(self):
        super().__init__(2048, 3)
        self.register_buffer("flags", torch.tensor([True, False, True]))
"""


@pytest.mark.integration
def test_only_what_a_plugin_made_is_stored_and_downloaded(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    (tmp_path / "my_made.py").write_text(PLUGIN)
    spec = chain(
        *LARGE["nodes"], {"id": "made", "type": "NnModule", "params": {"factory": "my_made:Made"}}, shape=("B", 1024)
    )
    with serving(tmp_path / "server", "--allow-factory=my_made:Made") as server, Client(server["address"]) as kiln:
        expected = saved(kiln, tmp_path / "file", spec)
        with_recipe = kiln.compile(spec, ["recipe"], output=tmp_path / "recipe").manifest
        assert {file.name: file.size_bytes for file in with_recipe.files}["recipe.data"] == 4 * 3 * 2049 + 3
        with_file, cache = kiln.compile(spec).manifest, tmp_path / "cache"
        with Client(server["address"], local_cache=cache) as first:
            first.load(with_file)  # The host then shares the whole file.
        for manifest, folder in product((with_recipe, with_file), (None, cache)):
            with Proxy(server["address"]) as proxy, Client(proxy.address, local_cache=folder) as rank:
                assert_same_bytes(rank.load(manifest).state_dict(), expected)
            assert proxy.total < 150_000
        with pytest.raises(LoadError, match="no weights to read, and they cannot be made again: a plugin made some"):
            kiln.load(kiln.compile(spec, ["python"]).manifest)
