"""Decoding with a key/value cache, in every format."""

import re
import subprocess
import sys

import pytest
import torch

from tests.backends.support import LOADERS, build
from tests.decoders.support import FORMATS, give_weights, opened
from tests.support import EXAMPLES, planned

SPEC = EXAMPLES / "llama_cached.yaml"
SMALL = {"vocab": 50, "width": 32, "hidden": 24, "depth": 2, "heads": 4, "kv_heads": 2}


def mistral(plan, window):
    from transformers import MistralConfig, MistralForCausalLM

    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": window}
    config = MistralConfig(**sizes, **heads, rope_theta=1e5, rms_norm_eps=1e-5, tie_word_embeddings=True)
    return give_weights(MistralForCausalLM(config), plan).eval()


@torch.no_grad()
@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("window", [None, 3])
def test_one_file_takes_the_first_step_and_the_later_ones(format_name, window, tmp_path):
    plan = planned(SPEC, overrides=SMALL | {"window": window})
    ours, theirs = opened(plan, format_name, tmp_path), mistral(plan, window)
    torch.manual_seed(0)
    for batch, steps in ((1, [1, 1, 1]), (3, [20, 1, 4, 18, 1])):
        tokens, past, logits = torch.randint(50, (batch, sum(steps))), torch.empty(2, 2, batch, 2, 0, 8), []
        for part in tokens.split(steps, 1):
            found, new = ours(part.contiguous(), past)
            past = torch.cat([past, new], 4)
            logits.append(found)
        torch.testing.assert_close(torch.cat(logits, 1), theirs(tokens).logits, rtol=1e-4, atol=1e-5)


def test_it_has_the_weights_of_the_llama_without_a_cache():
    cached, plain = (planned(EXAMPLES / name).tensors for name in ("llama_cached.yaml", "llama.yaml"))
    assert [(t.name, t.aliases, t.weight) for t in cached] == [(t.name, t.aliases, t.weight) for t in plain]


@torch.no_grad()
def test_a_step_does_not_copy_the_cache(tmp_path):
    model = opened(planned(SPEC, overrides=SMALL | {"head_dim": 128}), "python", tmp_path)
    past = torch.zeros(2, 2, 1, 2, 5000, 128)[..., :4096, :]
    with torch.profiler.profile(profile_memory=True) as profile:
        model(torch.tensor([[7]]), past)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert 0 < allocated < past.nbytes / 8


def with_past(text):
    inputs = {"x": {"shape": ["B", "T", 4]}, "past": {"shape": ["B", "P", 4], "optional": True}}
    return planned({"modelkiln": 1, "inputs": inputs, "nodes": [{"id": "y", "expr": text}]})


@pytest.mark.integration
@pytest.mark.parametrize("format_name", ["pt2", "onnx"])
class TestAnEmptyInput:
    def test_stands_for_none_after_a_cat(self, format_name, tmp_path):
        file = opened(with_past("cumsum(x if past is None else cat([past, x], 1), 1)"), format_name, tmp_path)
        for x in (torch.randn(1, 1, 4), torch.randn(2, 5, 4)):
            torch.testing.assert_close(file(x, x[:, :0]), x.cumsum(1))

    def test_is_not_offered_where_it_means_something_else(self, format_name, tmp_path):
        _, warnings = build(with_past("x + (1 if past is None else sum(past))"), format_name, tmp_path)
        assert [each.message.partition(" by ")[0] for each in warnings] == ["the optional input past is required"]

    def test_raises_where_the_file_would_be_wrong_for_it(self, format_name, tmp_path):
        attend = "scaled_dot_product_attention(x, x, x, is_causal=True)"
        text = f"{attend} if past is None else {attend.replace('True', 'P < 1')}"
        path, warnings = build(with_past(text), format_name, tmp_path)
        assert [each.message.partition(" by ")[0] for each in warnings] == ["the optional input past is required"]
        with pytest.raises(Exception, match="exported for sizes with P >= 1"):
            LOADERS[format_name](path)(torch.randn(2, 3, 4), torch.empty(2, 0, 4))


@pytest.mark.integration
def test_the_example_generates_the_tokens_of_transformers():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    repository, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is a kiln used for?"
    command = [sys.executable, EXAMPLES / "generate.py", question, "--tokens", "24"]
    printed = subprocess.check_output(command, text=True)
    chat = [{"role": "user", "content": question}]
    prompt = AutoTokenizer.from_pretrained(repository).apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    expected = model.generate(**prompt, max_new_tokens=24, do_sample=False)[0, prompt["input_ids"].size(1) :].tolist()
    assert len(expected) > 10
    assert re.findall(r"(?m)^(\w+), \d+ tokens a second: (.*)", printed) == [
        (name, str(expected)) for name in ("torch", "onnx")
    ]
