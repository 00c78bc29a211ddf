"""Generates text greedily from the public SmolLM2 checkpoint with a key/value cache, in torch and in ONNX Runtime.

Run it with `python examples/generate.py`. It needs the `onnx` and `hf` extras: transformers gives the tokenizer.
One module, and one ONNX file, take both the prompt, with an empty past, and each later token.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

from modelkiln import Client

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPEC = Path(__file__).parent / "llama_cached.yaml"
LAYERS, KV_HEADS, HEAD_DIM = 30, 3, 64


@torch.no_grad()
def generate(step, prompt, most_tokens, end):
    """`step(tokens, past)` gives the logits, and the keys and values of those tokens."""
    # The cache is made once. Each step reads a view of it, and only the new keys and values are written.
    cache = torch.empty(LAYERS, 2, 1, KV_HEADS, len(prompt) + most_tokens, HEAD_DIM)
    tokens, cached = list(prompt), 0
    for _ in range(most_tokens):
        logits, new = step(torch.tensor([tokens[cached:]]), cache[..., :cached, :])
        cache[..., cached : len(tokens), :], cached = new, len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
        if tokens[-1] == end:
            break
    return tokens[len(prompt) :]


def onnx_step(path):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return lambda tokens, past: map(
        torch.from_numpy, session.run(None, {"tokens": tokens.numpy(), "past": past.numpy()})
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="Why must a kiln cool slowly?")
    parser.add_argument("--tokens", type=int, default=40, help="the most to generate")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)
    chat = [{"role": "user", "content": arguments.question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    weights = hf_hub_download(REPOSITORY, "model.safetensors")
    with Client() as kiln, tempfile.TemporaryDirectory() as folder:
        kiln.compile(SPEC, ["onnx"], weights=weights, output=folder)
        steps = {"torch": kiln.load(SPEC, weights=weights).eval(), "onnx": onnx_step(Path(folder, "model.onnx"))}
        for name, step in steps.items():
            start = time.perf_counter()
            answer = generate(step, prompt, arguments.tokens, tokenizer.eos_token_id)
            print(f"{name}, {len(answer) / (time.perf_counter() - start):.0f} tokens a second: {answer}")
            print(tokenizer.decode(answer, skip_special_tokens=True))


if __name__ == "__main__":
    main()
