"""Training-step benchmarks of the chunked recurrences, beside transformers' CPU modules with the same weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.harness import EXAMPLES, Bench, Line, compared

_CHUNK_SIZE = 64
"""Ours by default. transformers' Mamba-2 has 256, and is faster on a CPU with this."""


def recurrences(bench: Bench) -> Iterator[Line]:
    length = 96 if bench.small else 4096
    yield _mamba2(bench, length)
    yield _gated_delta_net(bench, length)


def _mamba2(bench: Bench, length: int) -> Line:
    """Some of mamba2-130m's 24 layers, and as large a share of its vocabulary, so that the head weighs as it does."""
    from transformers import Mamba2Config, Mamba2ForCausalLM

    depth = 1 if bench.small else 4
    vocab = 50288 * depth // 24
    ours = bench.kiln.load(EXAMPLES / "mamba2.yaml", overrides={"depth": depth, "vocab": vocab})
    sizes = {"hidden_size": 768, "num_heads": 24, "n_groups": 1, "num_hidden_layers": depth, "vocab_size": vocab}
    theirs = Mamba2ForCausalLM(Mamba2Config(**sizes, chunk_size=_CHUNK_SIZE, tie_word_embeddings=True, use_cache=False))
    name = f"{depth} of mamba2-130m's layers at {length:,} tokens"
    return _step(bench, name, ours, theirs, torch.randint(vocab, (1, length)), lambda result: result.logits)


def _gated_delta_net(bench: Bench, length: int) -> Line:
    from transformers import Qwen3NextConfig
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

    config = Qwen3NextConfig()
    ours, theirs = bench.kiln.load(EXAMPLES / "gated_delta_net.yaml"), Qwen3NextGatedDeltaNet(config, layer_idx=0)
    name = f"Qwen3-Next's gated delta net at {length:,} tokens"
    return _step(bench, name, ours, theirs, torch.randn(1, length, config.hidden_size), lambda result: result)


def _step(
    bench: Bench, name: str, ours: nn.Module, theirs: nn.Module, x: Tensor, their_output: Callable[[Any], Tensor]
) -> Line:
    theirs.load_state_dict(ours.state_dict())

    def step(model: nn.Module, output_of: Callable[[Any], Tensor]) -> Tensor:
        model.zero_grad()
        output = output_of(model(x))
        output.square().mean().backward()
        return output.detach()

    steps = partial(step, ours.train(), lambda results: results[0]), partial(step, theirs.train(), their_output)
    torch.testing.assert_close(steps[0](), steps[1](), rtol=1e-3, atol=1e-3)
    for key, weight in theirs.named_parameters():
        assert weight.grad is not None
        tolerance = 1e-3 * weight.grad.abs().max().item()
        torch.testing.assert_close(ours.get_parameter(key).grad, weight.grad, rtol=0, atol=tolerance)
    our_time, their_time = bench.medians(lambda: steps[0], lambda: steps[1])
    return compared(f"Forward and backward of {name}", our_time, their_time, "transformers", 1.0)
