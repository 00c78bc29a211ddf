"""model.safetensors, as Hugging Face's loaders read it."""

import accelerate
import huggingface_hub
import pytest
import torch
from safetensors import safe_open


@pytest.fixture(scope="module")
def weights(kiln, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny_gpt")
    kiln.compile("tiny_gpt", output=folder, seed=1)
    return folder / "model.safetensors"


def test_safetensors_names_its_framework(weights):
    with safe_open(weights, "pt") as file:
        assert file.metadata()["format"] == "pt"


@pytest.mark.parametrize(
    "load",
    [
        lambda model, path: accelerate.load_checkpoint_in_model(model, path),
        lambda model, path: accelerate.load_checkpoint_in_model(model, path, device_map={"": "cpu"}),
        lambda model, path: model.load_state_dict(huggingface_hub.load_state_dict_from_file(path), strict=False),
    ],
    ids=["accelerate", "accelerate with a device map", "huggingface_hub"],
)
def test_a_loader_gives_every_weight(kiln, weights, load):
    model = kiln.load("tiny_gpt", seed=2)
    load(model, str(weights))
    torch.testing.assert_close(model.state_dict(), kiln.load("tiny_gpt", seed=1).state_dict(), rtol=0, atol=0)


@pytest.mark.integration
def test_transformers_takes_the_llama_preset_as_its_own(kiln, tmp_path):
    import transformers

    sizes = {"vocab": 64, "width": 32, "hidden": 48, "depth": 2, "heads": 4, "kv_heads": 2}
    manifest = kiln.compile("llama", ["safetensors", "python"], overrides=sizes, output=tmp_path).manifest
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    config.save_pretrained(tmp_path)
    theirs = transformers.LlamaForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(theirs.state_dict(), kiln.load(manifest).state_dict(), rtol=0, atol=0)
