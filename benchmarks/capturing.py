"""Capture beside torch.export, and a captured model's training step beside its original's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.export import Dim

import modelkiln
from benchmarks.harness import Bench, Line, compared

_TOKENS = {"input_ids": {"shape": ["B", "T"], "dtype": "int64"}}


def capture(bench: Bench) -> Iterator[Line]:
    """A 70B Llama on the meta device. torch.export gives one mode's graph, and no initialisers."""
    build = _llama(8192, 28672, 64, 1 if bench.small else 80)
    with torch.device("meta"):
        model, tokens = build(), torch.zeros(2, 12, dtype=torch.int64)

    def to_yaml(serial: int) -> object:
        return bench.kiln.convert(modelkiln.capture(build, _TOKENS, sizes={"T": 12 + serial % 100}))

    export = partial(torch.export.export, model, (tokens,), dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},), strict=False)
    ours, theirs = bench.medians(lambda: partial(to_yaml, next(bench.serials)), lambda: export)
    yield compared("Capture transformers' Llama 70B, to YAML, cold", ours, theirs, "`torch.export`")


def captured_training(bench: Bench) -> Iterator[Line]:
    width, depth, length = (32, 1, 16) if bench.small else (512, 4, 1024)
    build = _llama(width, 3 * width, 8, depth)
    theirs, tokens = build(), torch.randint(1000, (2, length))
    ours = bench.kiln.load(modelkiln.capture(build, _TOKENS), weights=theirs.state_dict())
    forwards = [lambda: ours(tokens), lambda: theirs(tokens).logits]
    torch.testing.assert_close(*(forward() for forward in forwards), rtol=1e-3, atol=1e-3)

    def step(forward: Callable[[], Any]) -> Callable[[], object]:
        return lambda: forward().square().mean().backward()

    seconds, other = bench.medians(*(partial(step, forward) for forward in forwards))
    yield compared(
        f"Forward and backward of a captured Llama, on {2 * length:,} tokens", seconds, other, "transformers"
    )


def _llama(width: int, hidden: int, heads: int, depth: int) -> Callable[[], Any]:
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_attention_heads": heads,
        "num_hidden_layers": depth,
    }
    vocabulary = 128256 if width > 4096 else 1000
    config = AutoConfig.for_model(
        "llama", vocab_size=vocabulary, num_key_value_heads=heads // 8, use_cache=False, **sizes
    )
    return partial(AutoModelForCausalLM.from_config, config)
