"""Published encoders and encoder-decoders, loaded from their folders as they are, against transformers."""

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from tests.families.support import draws, padded_tokens

pytestmark = pytest.mark.integration


def tokens(length, prefix=""):
    batch = padded_tokens(*draws(prefix, 1), 30_000, length, side="right")
    return {prefix + name: tensor for name, tensor in batch.items()}


INPUTS = {
    "sentence-transformers/all-MiniLM-L6-v2": lambda: tokens(40),
    "distilbert/distilbert-base-uncased": lambda: tokens(20),
    "google/vit-base-patch16-224": lambda: {"pixel_values": torch.randn(1, 3, 224, 224)},
    "facebook/dinov2-small": lambda: {"pixel_values": torch.randn(1, 3, 224, 150)},
    # Past relative_attention_max_distance, so that every bucket is used.
    "google-t5/t5-small": lambda: tokens(140) | tokens(20, "decoder_"),
    "openai/whisper-tiny": lambda: {
        "input_features": torch.randn(1, 80, 3000),
        "decoder_input_ids": torch.tensor([[50258, 50259, 50359, 50363, 440]]),
    },
}


@pytest.mark.parametrize("name", INPUTS)
def test_a_public_folder_matches(kiln, name):
    folder = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    (architecture,) = transformers.AutoConfig.from_pretrained(folder).architectures
    theirs = getattr(transformers, architecture).from_pretrained(folder)
    ours = kiln.load(folder).eval()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    torch.manual_seed(0)
    inputs = INPUTS[name]()
    with torch.no_grad():
        actual, expected = ours(**inputs), theirs(**inputs)[0]
    first = actual[0] if isinstance(actual, tuple) else actual
    torch.testing.assert_close(first, expected, rtol=0, atol=1e-4 * float(expected.abs().max()))
