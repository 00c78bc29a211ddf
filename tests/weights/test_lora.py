"""examples/libraries/lora.yaml, put into a preset by overrides, beside the preset itself and beside peft."""

import pytest
import torch

from modelkiln_service.limits import Limits
from modelkiln_service.spec.reading import read_library
from modelkiln_service.weights.checkpoint import Checkpoint
from tests.backends.support import LOADERS, assert_agrees, build, eager, weights
from tests.support import EXAMPLES, REGISTRY, analysed, document, planned

TARGETS = ["q_proj", "v_proj", "head"]
# The base has layers with a bias and without, with torch's initialisers and with the spec's.
BASE = {"vocab": 11, "width": 16, "heads": 2, "**.q_proj.bias": True, "init": {"**.v_proj.weight": "normal"}}
TOKENS = torch.arange(12).view(2, 6) % 11


def plans(**params):
    """The preset, and the preset with LoRA."""
    base, library = REGISTRY.preset("tiny_gpt"), read_library(document(EXAMPLES / "libraries/lora.yaml"), Limits())
    overrides = {f"**.{name}.{key}": value for name in TARGETS for key, value in {"type": "LoRA", **params}.items()}
    analysis = analysed(
        base.model_copy(update={"libraries": (library,)}), overrides=BASE | {"trainable": False} | overrides
    )
    assert analysis.diagnostics == ()
    return planned(base, overrides=BASE), analysis.plan


def test_it_trains_only_the_adapters_and_starts_as_the_base(tmp_path):
    base, lora = plans(rank=2)
    plain, adapted = eager(base, tmp_path), eager(lora, tmp_path)
    frozen = {key: each for key, each in adapted.named_parameters() if not each.requires_grad}
    torch.testing.assert_close(frozen, dict(plain.named_parameters()), rtol=0, atol=0)
    assert lora.frozen_parameter_count == base.parameter_count
    assert lora.parameter_count - base.parameter_count == 4 * 2 * (16 + 16) + 2 * (16 + 11)
    assert torch.equal(adapted(TOKENS), plain(TOKENS))


def test_the_bases_checkpoint_loads_partially(tmp_path):
    base, lora = plans()
    checkpoint = Checkpoint("sha256:0", build(base, "safetensors", tmp_path, seed=7).path, partial=True)
    (warning,) = build(lora, "safetensors", tmp_path, checkpoint=checkpoint).warnings
    lacking = warning.message.partition(": ")[2].split(", ")
    assert warning.message.startswith("the checkpoint lacks 10 tensors: layers.{0,1}.")
    assert all(".lora_" in key for key in lacking)
    expected = weights(lora, tmp_path) | weights(base, tmp_path, seed=7)
    torch.testing.assert_close(weights(lora, tmp_path, checkpoint=checkpoint), expected, rtol=0, atol=0)


def trained_a_little(plan, folder):
    model = eager(plan, folder)
    for key, each in model.named_parameters():
        if "lora_B" in key:
            torch.nn.init.normal_(each, std=0.1)
    return model


@pytest.mark.integration
@pytest.mark.parametrize(("rank", "alpha", "dropout"), [(1, 1, 0.0), (4, 32, 0.25)])
def test_it_matches_peft_in_values_and_gradients(tmp_path, rank, alpha, dropout):
    import peft

    base, lora = plans(rank=rank, alpha=alpha, dropout=dropout)
    ours = trained_a_little(lora, tmp_path)
    config = peft.LoraConfig(r=rank, lora_alpha=alpha, lora_dropout=dropout, target_modules=TARGETS)
    theirs = peft.inject_adapter_in_model(config, eager(base, tmp_path))
    adapters = {key: each for key, each in ours.state_dict().items() if "lora_" in key}
    assert not peft.set_peft_model_state_dict(theirs, adapters).unexpected_keys
    results = []
    for model in (ours, theirs):
        torch.manual_seed(0)
        logits = model.train()(TOKENS)
        logits.square().sum().backward()
        trained = {
            key.replace(".default", ""): each.grad for key, each in model.named_parameters() if each.requires_grad
        }
        results.append((logits, trained))
    assert results[0][1].keys() == adapters.keys()
    torch.testing.assert_close(*results)


@pytest.mark.integration
@pytest.mark.parametrize("format_name", LOADERS)
def test_it_is_held_by_every_format(tmp_path, format_name):
    from safetensors.torch import save_file

    _, lora = plans(dropout=0.1)
    model = trained_a_little(lora, tmp_path)
    save_file(model.state_dict(), tmp_path / "trained.safetensors")
    built = build(lora, format_name, tmp_path, checkpoint=Checkpoint("sha256:0", tmp_path / "trained.safetensors"))
    assert_agrees(LOADERS[format_name](built.path), model, [TOKENS, torch.ones_like(TOKENS)])
