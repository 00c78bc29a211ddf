"""Through wrappers, broken ties and odd tensors, `fill` gives exactly the build's values or changes nothing."""

import copy
import io
import runpy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.utils import parametrizations, prune

from modelkiln import Client, InvalidRequestError, torch_compat
from tests.client.filling import as_rank, refusal, saved_build
from tests.client.helpers import chain, linear


@pytest.fixture(scope="module")
def llama(kiln, tmp_path_factory):
    return saved_build(kiln, tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def single(kiln, tmp_path_factory):
    return saved_build(kiln, tmp_path_factory.mktemp("single"), chain(linear("fc", 4)), seed=1)


def own(**modules):
    return nn.ModuleDict(modules or {"fc": nn.Linear(8, 4)})


def emptied(kiln, llama):
    model = kiln.load(llama.manifest, device="meta").to_empty(device="cpu")
    assert not is_tied(model)
    return model


def is_tied(model):
    return model.lm_head.weight is model.model.embed_tokens.weight


def test_a_tie_that_to_empty_broke_is_made_again(kiln, llama):
    with torch.device("meta"):
        imported = runpy.run_path(llama.source)["Model"]()
    for model in (emptied(kiln, llama), imported.to_empty(device="cpu")):
        llama.assert_fills(kiln.fill(model, llama.manifest))
        assert is_tied(model)
        assert sum(parameter.numel() for parameter in model.parameters()) == llama.manifest.parameter_count


def test_two_models_in_one_module_are_not_tied_to_each_other(kiln, llama):
    both = kiln.fill(own(student=emptied(kiln, llama), teacher=emptied(kiln, llama)), llama.manifest)
    assert all(map(is_tied, both.values()))
    assert set(both.student.parameters()).isdisjoint(both.teacher.parameters())
    llama.assert_fills(both.teacher)


def test_a_tie_holds_when_to_empty_follows_fsdp2_and_is_refused_when_it_comes_first(kiln, llama):
    with as_rank(1, 2):
        mesh = init_device_mesh("cpu", (2,))
        model = fully_shard(kiln.load(llama.manifest, device="meta"), mesh=mesh).to_empty(device="cpu")
        assert is_tied(kiln.fill(model, llama.manifest))
        assert torch.equal(model.lm_head.weight.to_local(), llama.stored["lm_head.weight"][32:])
        for wrapped in (fully_shard(emptied(kiln, llama), mesh=mesh), ddp(emptied(kiln, llama))):
            (reason,) = refusal(kiln, wrapped, llama.manifest)
            assert "was apart from it when DDP or FSDP2 took them" in reason


def ddp(model):
    return nn.parallel.DistributedDataParallel(model, init_sync=False)


def test_tensor_parallelism_keeps_a_tie_if_both_ends_are_sharded_alike(kiln, llama, caplog):
    head = {"lm_head": ColwiseParallel()}
    with as_rank(1, 2):
        mesh = init_device_mesh("cpu", (2,))
        for styles, tied in ((head | {"model.embed_tokens": RowwiseParallel()}, True), (head, False)):
            model = parallelize_module(kiln.load(llama.manifest, device="meta"), mesh, styles, src_data_rank=None)
            assert is_tied(kiln.fill(model, llama.manifest)) == tied
            assert torch.equal(model.lm_head.weight.to_local(), llama.stored["lm_head.weight"][32:])
            assert ("get the same values and stay apart" in caplog.text) != tied
    llama.assert_fills(model.model.embed_tokens, "model.embed_tokens.")


def test_a_tie_that_the_build_lacks_is_refused(kiln, llama):
    model = kiln.load(llama.manifest, device="meta")
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight = mlp.gate_proj.weight
    assert refusal(kiln, model, llama.manifest) == [
        "model.layers.0.mlp.up_proj.weight is tied to model.layers.0.mlp.gate_proj.weight, "
        "and the build has different weights for them"
    ]


@pytest.mark.parametrize("origin", ["load", "model.py"])
def test_checkpointing_compiling_and_ddp_around_a_stage(kiln, llama, origin):
    model = (
        runpy.run_path(llama.source)["Model"]()
        if origin == "model.py"
        else kiln.fill(emptied(kiln, llama), llama.manifest)
    )
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    layers = list(model.model.layers[2:])
    model.model.layers = nn.ModuleList(torch.compile(checkpoint_wrapper(layer), backend="eager") for layer in layers)
    model.model.norm = checkpoint_wrapper(norm := model.model.norm)
    with as_rank(0, 2):
        kiln.fill(torch.compile(ddp(model), backend="eager"), llama.manifest)
    for module, prefix in zip([*layers, norm], ["layers.2", "layers.3", "norm"], strict=True):
        llama.assert_fills(module, f"model.{prefix}.")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_is_refused(kiln, single, use_orig_params):
    with as_rank(1, 2):
        wrapped = FullyShardedDataParallel(own(), device_id=torch.device("cpu"), use_orig_params=use_orig_params)
        assert refusal(kiln, wrapped, single.manifest)[0] == (
            "it is wrapped by FSDP1, which flattens weights: fill it before wrapping it, or shard it with fully_shard"
        )
        assert refusal(kiln, wrapped.module, single.manifest)
        assert refusal(kiln, own(fc=wrapped.module.fc), single.manifest)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (parametrizations.weight_norm, "fill the module before registering a parametrization"),
        (parametrizations.spectral_norm, "fill the module before registering a parametrization"),
        (lambda fc: prune.random_unstructured(fc, "weight", 0.5), "fc computes its weight from other tensors"),
        (lambda fc: setattr(fc, "bias", nn.Parameter(torch.zeros(1).expand(4))), "fc.bias is an expanded view"),
        (
            lambda fc: setattr(fc, "bias", nn.Parameter(torch.zeros(4).char(), requires_grad=False)),
            "fc.bias is int8, which cannot hold the build's float32",
        ),
        (
            lambda fc: fc.register_state_dict_post_hook(
                lambda module, state, prefix, metadata: state.update({f"{prefix}bias": module.bias.half()})
            ),
            "fc.bias is only a copy in the state dict",
        ),
    ],
)
def test_a_weight_that_cannot_take_its_values_is_refused(kiln, single, change, reason):
    model = own()
    change(model.fc)
    assert reason in refusal(kiln, model, single.manifest)[0]


def test_an_offloaded_module_is_refused(kiln, single):
    from accelerate import cpu_offload

    assert "offloaded by accelerate" in refusal(kiln, cpu_offload(own(), "cpu"), single.manifest)[0]


def test_views_and_other_dtypes_are_filled_in_place(kiln, single):
    model, memory = own(), torch.zeros(8, dtype=torch.bfloat16)
    model.fc.weight, model.fc.bias = nn.Parameter(torch.zeros(8, 4).T), nn.Parameter(memory[::2])
    kiln.fill(model, single.manifest)
    assert torch.equal(model.fc.weight, single.stored["fc.weight"])
    assert torch.equal(memory.view(4, 2).T, torch.stack([single.stored["fc.bias"], torch.zeros(4)]).bfloat16())


def test_meta_is_no_device_to_fill_on(kiln, single):
    with pytest.raises(InvalidRequestError, match="the device meta cannot hold weights"):
        kiln.fill(own(), single.manifest, device="meta")


def test_an_unstored_buffer_that_may_have_been_wiped_is_named(kiln, single, caplog):
    model = own()
    model.fc.register_buffer("ramp", torch.arange(3.0), persistent=False)
    single.assert_fills(kiln.fill(model, single.manifest))
    assert caplog.messages == ["no build stores fc.ramp; if to_empty wiped them, give them their values again"]


PLUGIN = """
import torch
from torch import nn

class Ramp(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(8, 8)
        self.register_buffer("ramp", torch.arange(8.0), persistent=False)
        self.register_state_dict_post_hook(rename)

    def forward(self, x):
        return self.inner(x) * self.ramp

def rename(module, state, prefix, metadata):
    state[prefix + "old.kernel"] = state.pop(prefix + "inner.weight")
"""


@pytest.mark.integration
def test_a_plugins_unstored_buffers_get_their_values_back(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_ramp.py").write_text(PLUGIN)
    spec = chain({"id": "ramps", "type": "NnModule", "params": {"factory": "my_ramp:Ramp"}, "repeat": 2})
    with Client("", allow_factories=["my_ramp:Ramp"]) as kiln:
        manifest, x = kiln.compile(spec, ["python", "safetensors"]).manifest, torch.randn(2, 8)
        whole = kiln.load(manifest)
        wiped = [kiln.load(manifest, device=device).to_empty(device="cpu") for device in ("meta", "cpu")]
        for buffer in (buffer for model in wiped for buffer in model.buffers()):
            buffer.fill_(-1)
        for model in (*wiped, kiln.load(manifest).to("meta")):
            del model.ramps[0]
            assert torch.equal(kiln.fill(copy.deepcopy(model), manifest)(x), whole.ramps[1](x))

        changed = kiln.load(manifest, device="meta")
        changed.ramps[0].ramp = torch.ones(8)
        assert kiln.fill(changed, manifest).ramps[0].ramp.tolist() == [1] * 8
    assert not caplog.messages
    assert torch.equal(torch_compat.load(io.BytesIO(torch_compat.script(whole).save_to_buffer()))(x), whole(x))
