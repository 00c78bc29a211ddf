"""The reference specs and the ViT, with public weights, against the implementations in transformers."""

import re

import pytest
import torch
from safetensors.torch import load_file

from tests.support import EXAMPLES, REGISTRY, built

pytestmark = pytest.mark.integration


def checkpoint(repository):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, "model.safetensors")


def renamed(tensors, rules):
    def rename(key):
        for pattern, replacement in rules:
            key = re.sub(pattern, replacement, key)
        return key

    return {rename(key): tensor for key, tensor in tensors.items()}


@torch.no_grad()
def test_llama_gives_the_logits_of_transformers(kiln):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    repository = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ours = kiln.load(EXAMPLES / "llama.yaml", weights=checkpoint(repository)).eval()
    theirs = AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32).eval()
    text = "A kiln is an oven that turns clay into pottery, and it must cool slowly. " * 4
    tokens = AutoTokenizer.from_pretrained(repository)(text, return_tensors="pt").input_ids
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits, atol=1e-3, rtol=0)


_TIMM_TO_TRANSFORMERS = [
    (r"^conv1", "resnet.embedder.embedder.convolution"),
    (r"^bn1", "resnet.embedder.embedder.normalization"),
    (r"^fc", "classifier.1"),
    (r"^layer(\d)", lambda found: f"resnet.encoder.stages.{int(found[1]) - 1}.layers"),
    (r"conv(\d)", lambda found: f"layer.{int(found[1]) - 1}.convolution"),
    (r"bn(\d)", lambda found: f"layer.{int(found[1]) - 1}.normalization"),
    (r"downsample\.0", "shortcut.convolution"),
    (r"downsample\.1", "shortcut.normalization"),
]


@torch.no_grad()
def test_resnet50_gives_the_logits_of_an_independent_one(kiln):
    from transformers import ResNetConfig, ResNetForImageClassification

    path = checkpoint("timm/resnet50.a1_in1k")
    ours = kiln.load(EXAMPLES / "resnet50.yaml", weights=path).eval()
    assert ours.state_dict().keys() == load_file(path).keys()
    theirs = ResNetForImageClassification(ResNetConfig(num_labels=1000)).eval()
    theirs.load_state_dict(renamed(load_file(path), _TIMM_TO_TRANSFORMERS))
    images = torch.randn(2, 3, 160, 203, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(ours(images), theirs(images).logits, atol=1e-4, rtol=0)


_GOOGLE_TO_OURS = [
    (r"^vit\.embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^vit\.embeddings\.position_embeddings", "pos_embed"),
    (r"^vit\.embeddings\.", ""),
    (r"^vit\.encoder\.layer", "blocks"),
    (r"^vit\.layernorm", "norm"),
    (r"^classifier", "head"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"attention\.attention", "attn"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
]


@torch.no_grad()
def test_vit_gives_the_logits_of_transformers():
    from transformers import ViTForImageClassification

    repository = "google/vit-base-patch16-224"
    tensors = renamed(load_file(checkpoint(repository)), _GOOGLE_TO_OURS)
    for key in [key for key in tensors if "query" in key]:
        parts = [tensors.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        tensors[key.replace("query", "qkv")] = torch.cat(parts)
    with torch.device("meta"):
        ours = built(REGISTRY.preset("vit"), overrides={"width": 768, "heads": 12, "eps": 1e-12})
    ours.load_state_dict(tensors, assign=True)
    images = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    expected = ViTForImageClassification.from_pretrained(repository)(images).logits
    torch.testing.assert_close(ours(images), expected, atol=1e-4, rtol=0)
