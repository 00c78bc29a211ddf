"""Sparse experts, sliding windows and cached decoding, beside transformers' own modules with the same weights."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.harness import EXAMPLES, Bench, Line, compared, require


def experts(bench: Bench) -> Iterator[Line]:
    """A two-layer Mixtral, which transformers runs with its default, torch's grouped_mm."""
    width, hidden, length = (32, 16, 16) if bench.small else (512, 512, 1024)
    params = {"vocab": 1000, "width": width, "hidden": hidden, "heads": 8, "n_experts": 64, "top_k": 2}
    ours = bench.kiln.load("sparse_moe", overrides=params)
    theirs = _twin(ours, "mixtral", params, num_key_value_heads=8, num_local_experts=64, rope_theta=1e4)
    name = f"a mixture with 64 experts and 2 used, on {2 * length:,} tokens"
    yield _step(bench, name, ours, theirs, torch.randint(1000, (2, length)), at_most=1.0)


def window(bench: Bench) -> Iterator[Line]:
    length, span = (64, 16) if bench.small else (8192, 512)
    ours, theirs = _mistral(bench, {"vocab": 1000, "depth": 1, "window": span})
    name = f"a layer with a window of {span}, on {length:,} tokens"
    yield _step(bench, name, ours, theirs, torch.randint(1000, (1, length)), at_most=None)


@torch.no_grad()
def decoding(bench: Bench) -> Iterator[Line]:
    depth, length = (1, 16) if bench.small else (30, 2048)
    ours, theirs = _mistral(bench, {"vocab": 49152, "depth": depth})
    prompt, token = torch.randint(1000, (1, length)), torch.tensor([[7]])
    past, cache = ours.model(prompt)[1], theirs.model(prompt, use_cache=True).cache

    def their_step() -> Any:
        logits = theirs(token, cache=cache).logits
        with bench.untimed():
            cache.crop(-1)
        return logits

    def our_step() -> Any:
        logits, new = ours(token, buffer[..., :length, :])
        buffer[..., length:, :] = new
        return logits

    buffer = torch.cat([past, past[..., :1, :]], 4)
    torch.testing.assert_close(our_step(), their_step(), rtol=1e-3, atol=1e-3)
    seconds, other = bench.medians(lambda: our_step, lambda: their_step, brief=True)
    yield compared(f"One token of llama_cached, after {length:,}", seconds, other, "transformers")


def _mistral(bench: Bench, params: dict[str, int]) -> tuple[nn.Module, Any]:
    params = {"width": 576, "hidden": 1536, "heads": 9, **params}
    ours = bench.kiln.load(EXAMPLES / "llama_cached.yaml", overrides=params)
    fields = {"num_key_value_heads": 3, "rope_theta": 1e5, "tie_word_embeddings": True}
    return ours, _twin(ours, "mistral", params, sliding_window=params.get("window"), **fields)


def _twin(ours: nn.Module, model_type: str, params: dict[str, int], **fields: object) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    names = {
        "vocab": "vocab_size",
        "width": "hidden_size",
        "hidden": "intermediate_size",
        "heads": "num_attention_heads",
    }
    sizes = {theirs: params[name] for name, theirs in names.items()} | {"num_hidden_layers": params.get("depth", 2)}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, rms_norm_eps=1e-5, **sizes, **fields))  # type: ignore[no-untyped-call]
    model.load_state_dict(ours.state_dict())
    return model


def _step(bench: Bench, name: str, ours: nn.Module, theirs: Any, tokens: torch.Tensor, at_most: float | None) -> Line:
    forwards = {ours: lambda: ours(tokens)[0], theirs: lambda: theirs(tokens, use_cache=False).logits}
    with torch.no_grad():
        # A token whose second and third experts tie may take either.
        differs = ~torch.isclose(forwards[ours](), forwards[theirs](), rtol=1e-3, atol=1e-3)
        require(differs.float().mean() < 0.002, f"{name} gives other logits than transformers")

    def step(model: nn.Module) -> None:
        model.zero_grad()
        F.cross_entropy(forwards[model]().flatten(0, 1), tokens.flatten()).backward()

    seconds, other = bench.medians(lambda: partial(step, ours), lambda: partial(step, theirs))
    return compared(f"Forward and backward of {name}", seconds, other, "transformers", at_most)
