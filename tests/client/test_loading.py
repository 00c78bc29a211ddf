"""Loaded modules are plain modules, judged against the saved files and against torch's own tools."""

import copy
import inspect
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from modelkiln import Client, InvalidRequestError, LoadError, NotFoundError, torch_compat
from tests.client.helpers import LARGE, LLAMA, TINY_LLAMA, Proxy, chain, linear, succeed

TOKENS = torch.arange(12).reshape(2, 6)


@pytest.fixture(scope="module")
def llama(kiln):
    return kiln.compile(LLAMA, ["python", "safetensors"], overrides=TINY_LLAMA, seed=3)


@pytest.fixture(scope="module")
def stored(llama, tmp_path_factory):
    llama.save(folder := tmp_path_factory.mktemp("llama"))
    tensors = load_file(folder / "model.safetensors")
    return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}


def assert_holds(model, tensors):
    torch.testing.assert_close(model.state_dict(), tensors, rtol=0, atol=0)


def test_a_loaded_model_has_the_stored_weights_and_its_ties(kiln, stored):
    generator = torch.get_rng_state()
    model = kiln.load(LLAMA, overrides=TINY_LLAMA, seed=3)
    assert_holds(model, stored)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(torch.get_rng_state(), generator)
    assert model.training
    model(TOKENS).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_it_can_be_copied_scripted_and_compiled(kiln, llama):
    model = kiln.load(llama.manifest)
    twin = copy.deepcopy(model)
    assert twin.lm_head.weight is twin.model.embed_tokens.weight is not model.lm_head.weight
    assert inspect.getsource(type(model)).startswith("class Model(")
    for other in (twin, torch_compat.script(model), torch.compile(model, backend="eager", fullgraph=True)):
        torch.testing.assert_close(other(TOKENS), model(TOKENS))


def test_a_pickled_model_runs_in_another_process_without_a_server(kiln, llama, tmp_path):
    model = kiln.load(llama.manifest)
    torch.save((model, TOKENS, model(TOKENS)), path := tmp_path / "whole.pt")
    script = "import sys, torch; m, x, y = torch.load(sys.argv[1], weights_only=False); print(torch.allclose(m(x), y))"
    assert succeed(sys.executable, "-c", script, path) == "True\n"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_buffers_scalars_and_recurrent_weights_are_filled(kiln, dtype, tmp_path):
    spec = chain(
        {"id": "norm", "type": "BatchNorm1d"},
        {"id": "lstm", "type": "LSTM", "params": {"hidden_size": 3, "batch_first": True}},
        shape=("B", 4, 5),
    )
    model = kiln.load(spec, dtype=dtype, mode="eval")
    kiln.compile(spec, dtype=dtype, output=tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    assert_holds(model, tensors)
    lstm = torch.nn.LSTM(5, 3, batch_first=True, dtype=dtype)
    lstm.load_state_dict({key.removeprefix("lstm."): value for key, value in tensors.items() if "lstm" in key})
    x = torch.randn(2, 4, 5, dtype=dtype)
    assert not model.training
    torch.testing.assert_close(model(x), lstm(model.norm(x))[0])


def test_a_partial_load_of_a_renamed_ddp_checkpoint_logs_what_it_seeded(kiln, tmp_path, caplog):
    trained = {"module.body.weight": torch.rand(4, 8), "module.old.weight": torch.rand(2, 4)}
    save_file(trained, path := tmp_path / "ddp.safetensors")
    spec = chain(linear("body", 4, bias=False), linear("head", 2))
    model = kiln.load(spec, weights=path, renames={"module.old.": "head."}, partial=True)
    assert torch.equal(model.body.weight, trained["module.body.weight"])
    assert torch.equal(model.head.weight, trained["module.old.weight"])
    (message,) = caplog.messages
    assert "the checkpoint lacks 1 tensor: head.bias" in message


def test_a_model_without_weights_loads(kiln):
    assert kiln.load(chain({"type": "ReLU"}))(-torch.ones(1, 8)).sum() == 0


def test_meta_makes_no_weights_however_large(kiln):
    sizes = {"vocab": 32000, "width": 4096, "hidden": 11008, "depth": 32, "heads": 32, "kv_heads": 32}
    model = kiln.load(LLAMA, overrides=sizes, device="meta")
    assert all(parameter.is_meta for parameter in model.parameters())
    assert sum(parameter.numel() for parameter in model.parameters()) == 6_607_343_616


def test_fill_gives_a_meta_model_its_weights(kiln, llama, stored):
    model = kiln.fill(kiln.load(llama.manifest.digest, device="meta"), llama.manifest.digest)
    assert_holds(model, stored)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_fill_resets_a_model_in_place_through_wrappers_and_casts(kiln, llama, stored):
    model = kiln.load(LLAMA, overrides=TINY_LLAMA, seed=4).double()
    before = list(model.parameters())
    kiln.fill(torch.compile(model, backend="eager"), llama.manifest)
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))
    assert_holds(model, {key: tensor.double() for key, tensor in stored.items()})


def test_fill_sees_through_a_compiled_parallel_wrapper(kiln, llama, stored):
    model = kiln.load(LLAMA, overrides=TINY_LLAMA, seed=4)
    kiln.fill(torch.compile(torch.nn.DataParallel(model), backend="eager"), llama.manifest)
    assert_holds(model, stored)


@pytest.mark.parametrize("default", [torch.bfloat16, torch.float64], ids=str)
def test_the_programs_default_dtype_does_not_change_what_is_loaded(kiln, llama, stored, default):
    torch.set_default_dtype(default)
    try:
        models = kiln.load(llama.manifest), kiln.fill(kiln.load(llama.manifest, device="meta"), llama.manifest)
    finally:
        torch.set_default_dtype(torch.float32)
    for model in models:
        assert_holds(model, stored)
        assert model.lm_head.weight is model.model.embed_tokens.weight


def test_fill_serves_both_ends_of_a_tie_that_to_empty_undid(kiln, llama, stored):
    assert_holds(kiln.fill(kiln.load(llama.manifest, device="meta").to_empty(device="cpu"), llama.manifest), stored)


def test_a_build_pinned_without_its_source_still_loads(kiln, stored):
    assert_holds(kiln.load(kiln.compile(LLAMA, overrides=TINY_LLAMA, seed=3).manifest), stored)


def test_a_module_that_does_not_fit_is_told_every_reason(kiln):
    manifest = kiln.compile(chain(linear("fc", 3, bias=False))).manifest
    with pytest.raises(LoadError) as raised:
        kiln.fill(torch.nn.ModuleDict({"fc": torch.nn.Linear(8, 4)}), manifest)
    assert str(raised.value).splitlines() == [
        "the module does not fit the manifest",
        "  fc.weight has the shape [4, 8], and [3, 8] in the build",
        "  fc.bias is not in the build",
    ]


def test_fill_refuses_to_leave_an_unstored_buffer_without_values(kiln):
    manifest = kiln.compile(chain(linear("fc", 3))).manifest
    with torch.device("meta"):
        model = torch.nn.ModuleDict({"fc": torch.nn.Linear(8, 3)})
        model.fc.register_buffer("ramp", torch.arange(3.0), persistent=False)
    with pytest.raises(LoadError, match=r"fc\.ramp is on meta, and no build stores it"):
        kiln.fill(model, manifest)


def test_only_the_tensors_and_rows_that_are_wanted_are_fetched(kiln, server_address, tmp_path):
    checkpoint = kiln.compile(LARGE, output=tmp_path).paths[0]
    manifest, whole = kiln.compile(LARGE, weights=checkpoint).manifest, kiln.load(LARGE)
    with Proxy(server_address) as proxy, Client(proxy.address) as rank:
        stage = rank.fill(torch.nn.ModuleDict({"first": torch.nn.Linear(1024, 1024, device="meta")}), manifest)
        assert proxy.total < 1.02 * stage.first.weight.nbytes
        before = proxy.total
        parts = rank.read_tensors(manifest, {"second.weight": slice(1001, -7), "first.bias": None})
        assert proxy.total - before < 1.02 * parts["second.weight"].nbytes
    assert_holds(stage.first, whole.first.state_dict())
    assert torch.equal(parts["second.weight"], whole.second.weight[1001:-7])
    assert torch.equal(parts["first.bias"], whole.first.bias)


def test_rows_may_be_empty_or_overlap_and_must_exist(kiln, llama, stored):
    wanted = {"lm_head.weight": slice(3, 40), "model.embed_tokens.weight": slice(20), "model.norm.weight": slice(5, 5)}
    torch.testing.assert_close(
        kiln.read_tensors(llama.manifest, wanted), {key: stored[key][rows] for key, rows in wanted.items()}
    )
    with pytest.raises(NotFoundError, match=r"no tensor named head\.weight"):
        kiln.read_tensors(llama.manifest, ["head.weight"])
    for index in (slice(8, 0, -1), slice(0, 8, 0), slice(0.5), 3, (slice(1),) * 3, [slice(1)], (..., slice(1))):
        with pytest.raises(InvalidRequestError, match=r"is not a box of lm_head\.weight, whose shape is \[64, 32\]"):
            kiln.read_tensors(llama.manifest, {"lm_head.weight": index})


PLUGIN = """
import torch

class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.rand(8))
        self.register_buffer("factor", torch.full((8,), 3.0), persistent=False)
        self.register_buffer("shift", torch.ones(8))
        self.again = [self.weight, self.shift]

    def forward(self, x):
        return x * self.factor * self.again[0] + self.again[1]
"""


@pytest.mark.integration
def test_a_plugin_keeps_its_unstored_buffers_and_second_references_and_is_named_when_missing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_scale.py").write_text(PLUGIN)
    spec = chain({"id": "scale", "type": "NnModule", "params": {"factory": "my_scale:Scale"}})
    with Client("", allow_factories=["my_scale:Scale"]) as kiln:
        manifest = kiln.compile(spec, ["python", "safetensors"]).manifest
        with pytest.raises(LoadError, match="its module my_scale cannot be imported here"):
            kiln.load(manifest)

        monkeypatch.syspath_prepend(tmp_path)
        empty = kiln.load(manifest, device="meta")
        assert empty.scale.weight.is_meta
        (weight,) = kiln.read_tensors(manifest, ["scale.weight"]).values()
        for model in (kiln.load(manifest), kiln.fill(empty, manifest)):
            torch.testing.assert_close(output := model(torch.ones(1, 8))[0], 3 * weight + 1)
            output.sum().backward()
            assert model.scale.weight.grad.tolist() == [3.0] * 8
