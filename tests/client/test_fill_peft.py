"""`fill` gives a model that peft has wrapped its base weights, and leaves the adapters alone."""

import peft
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.client.filling import TOKENS, as_rank, refusal, saved_build
from tests.client.helpers import LLAMA, TINY_LLAMA, chain, linear

pytestmark = pytest.mark.filterwarnings("ignore")

PROJECTIONS = ["q_proj", "down_proj"]
CONFIGS = {
    "LoRA": lambda: peft.LoraConfig(target_modules=[*PROJECTIONS, "embed_tokens"]),
    "LoRA of parameters": lambda: peft.LoraConfig(target_modules=[], target_parameters=["q_proj.weight"]),
    "modules to save": lambda: peft.LoraConfig(target_modules=PROJECTIONS, modules_to_save=["lm_head", "norm"]),
    "IA3": lambda: peft.IA3Config(target_modules=PROJECTIONS, feedforward_modules=["down_proj"]),
    "VeRA": lambda: peft.VeraConfig(target_modules=["q_proj"]),
    "norm tuning": lambda: peft.LNTuningConfig(target_modules=["norm"]),
}


@pytest.fixture(scope="module")
def llama(kiln, tmp_path_factory):
    return saved_build(kiln, tmp_path_factory.mktemp("llama"), overrides=TINY_LLAMA)


def other(kiln):
    return kiln.load(LLAMA, overrides=TINY_LLAMA, seed=9)


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_filling_then_wrapping_and_wrapping_then_filling_give_the_same_model(kiln, llama, config, caplog):
    def wrapped(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, config())

    expected, model = wrapped(kiln.load(llama.manifest)), wrapped(other(kiln))
    trained = [parameter.requires_grad for parameter in model.parameters()]
    kiln.fill(model, llama.manifest)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert [parameter.requires_grad for parameter in model.parameters()] == trained
    assert not caplog.messages


def test_a_module_of_ones_own_with_adapters_put_into_it(kiln, tmp_path):
    build = saved_build(kiln, tmp_path, chain(linear("model", 4), linear("head", 2)), seed=1)
    model = nn.ModuleDict({"model": nn.Linear(8, 4), "head": nn.Linear(4, 2)})
    wrapped = peft.get_peft_model(model, peft.LoraConfig(target_modules=["model"], modules_to_save=["head"]))
    kiln.fill(wrapped, build.manifest)
    build.assert_fills(model.model.base_layer, "model.")
    build.assert_fills(model.head.original_module, "head.")
    build.assert_fills(model.head.modules_to_save.default, "head.")


def test_what_was_trained_is_kept(kiln, llama, caplog):
    model = peft.get_peft_model(other(kiln), peft.LoraConfig(target_modules=PROJECTIONS, modules_to_save=["lm_head"]))
    trained = {
        name: nn.init.normal_(each).detach().clone() for name, each in model.named_parameters() if each.requires_grad
    }
    kiln.fill(model, llama.manifest)
    assert all(torch.equal(model.get_parameter(name), values) for name, values in trained.items())
    assert caplog.messages == [
        "fill leaves peft's copies alone where they differ from their base: "
        "base_model.model.lm_head.modules_to_save.default.weight"
    ]
    with model.disable_adapter():
        assert torch.equal(model(TOKENS), kiln.load(llama.manifest)(TOKENS))


def test_adapters_on_meta_stay_there_and_are_named(kiln, llama, caplog):
    model = peft.get_peft_model(kiln.load(llama.manifest, device="meta"), CONFIGS["modules to save"]())
    kiln.fill(model, llama.manifest)
    assert all(parameter.is_meta == ("lora_" in name) for name, parameter in model.named_parameters())
    assert caplog.messages == [
        "fill leaves adapters alone, and these are still on meta: "
        "base_model.model.model.layers.0.self_attn.q_proj.lora_A.default.weight and 7 more; initialise or load them"
    ]
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.lora_A.to_empty(device="cpu")
            layer.lora_B.to_empty(device="cpu")
            layer.reset_lora_parameters("default", True)
    assert torch.equal(model(TOKENS), kiln.load(llama.manifest)(TOKENS))


def test_a_wrapped_stage_under_fsdp2(kiln, llama):
    stage = kiln.load(llama.manifest, device="meta")
    del stage.model.layers[0]
    with as_rank(1, 2):
        model = peft.get_peft_model(stage, peft.LoraConfig(target_modules=PROJECTIONS))
        kiln.fill(fully_shard(model, mesh=init_device_mesh("cpu", (2,))), llama.manifest)
    projection = stage.model.layers[0].self_attn.q_proj
    assert torch.equal(projection.weight.to_local(), llama.stored["model.layers.1.self_attn.q_proj.weight"][16:])
    assert projection.lora_A.default.weight.is_meta


def test_base_weights_that_an_adapter_has_changed_are_refused(kiln, llama):
    split = peft.get_peft_model(other(kiln), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa"))
    assert "has the adapter default, which pissa cut out of its weights" in refusal(kiln, split, llama.manifest)[0]
    merged = peft.get_peft_model(other(kiln), peft.LoraConfig(target_modules=["q_proj"]))
    merged.merge_adapter()
    assert "q_proj has the adapter default merged into its weights" in refusal(kiln, merged, llama.manifest)[0]
