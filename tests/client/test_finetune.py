"""examples/finetune.py on two ranks, judged against transformers' own model trained in one process."""

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn import functional

from tests.client.helpers import EXAMPLES, torchrun

pytestmark = pytest.mark.integration

VOCABULARY, LENGTH, STEPS, RATE = 33, 8, 3, 0.01


def test_the_folder_that_comes_back_has_the_tuned_logits(server_address, tmp_path):
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, **sizes))
    model.save_pretrained(folder := tmp_path / "base")
    tokenizer = Tokenizer(models.WordLevel({str(token): token for token in range(VOCABULARY)}, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    tokens = torch.randint(VOCABULARY, (STEPS * 4 * LENGTH + 1,))
    (text := tmp_path / "text.txt").write_text(" ".join(map(str, tokens.tolist())))

    flags = f"--output={tmp_path / 'tuned'}", f"--length={LENGTH}", f"--steps={STEPS}", f"--rate={RATE}", "--batch=2"
    torchrun(EXAMPLES / "finetune.py", folder, text, *flags, server=server_address)

    inputs, targets = tokens[:-1].view(STEPS, 4, LENGTH), tokens[1:].view(STEPS, -1)
    before, optimizer = model(inputs[0]).logits, torch.optim.AdamW(model.parameters(), lr=RATE)
    for step in range(STEPS):
        functional.cross_entropy(model(inputs[step]).logits.flatten(0, 1), targets[step]).backward()
        optimizer.step()
        optimizer.zero_grad()
    logits = AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")(inputs[0]).logits
    torch.testing.assert_close(logits, model(inputs[0]).logits, rtol=0, atol=1e-4)
    assert (logits - before).abs().max() > 0.1
    assert (tmp_path / "tuned/tokenizer.json").read_bytes() == (folder / "tokenizer.json").read_bytes()
