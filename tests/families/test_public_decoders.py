"""Public language models, from their folders as they are."""

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = pytest.mark.integration

_TEXTS = ["A kiln is an oven that turns clay into pottery, and it must cool slowly. " * 3, "Glaze melts at"]


@pytest.mark.parametrize(
    "repository", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "EleutherAI/pythia-70m"]
)
@torch.no_grad()
def test_a_folder_gives_the_logits_of_transformers(repository, kiln):
    folder = snapshot_download(repository, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    assert not kiln.validate(folder).diagnostics
    ours, theirs = kiln.load(folder).eval(), AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(_TEXTS, padding=True, return_tensors="pt", return_token_type_ids=False)
    kept = inputs.attention_mask.bool()
    torch.testing.assert_close(ours(**inputs)[kept], theirs(**inputs).logits[kept], rtol=0, atol=1e-3)
