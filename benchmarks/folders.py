"""Benchmarks of Hugging Face folders and configs, beside transformers."""

from __future__ import annotations

import json
import math
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from torch import nn

from benchmarks.building import peak_memory
from benchmarks.harness import Bench, Line, compared, require
from benchmarks.initialising import as_rank, shard
from modelkiln import Client

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


def llama_config(*sizes: int) -> dict[str, Any]:
    return {"model_type": "llama", "num_key_value_heads": 8, **dict(zip(_SIZES, sizes, strict=True))}


_LARGE = {
    "Llama-3.1-405B": llama_config(128256, 16384, 53248, 126, 128),
    "DeepSeek-V3": {"model_type": "deepseek_v3"},  # Its sizes are the defaults.
}


def folder(bench: Bench) -> Iterator[Line]:
    transformers.logging.disable_progress_bar()
    config = llama_config(1024, 256, 512, 2, 8) if bench.small else llama_config(128256, 2048, 8192, 16, 32)
    config |= {"tie_word_embeddings": True}
    path, shard_bytes = bench.scratch / "folder", 10**6 if bench.small else 10**9
    bench.kiln.compile(config, ["huggingface"], dtype="bfloat16", output=path, max_shard_bytes=shard_bytes)

    def ours(dtype: str) -> Callable[[], nn.Module]:
        _write_unseen(bench, path / "config.json", json.loads((path / "config.json").read_text()))
        return lambda: bench.kiln.load(path, dtype=dtype)

    for dtype in ("bfloat16", "float32"):
        peer = partial(_from_pretrained, path, dtype)
        torch.testing.assert_close(ours(dtype)().state_dict(), peer().state_dict(), rtol=0, atol=0)
        seconds = bench.medians(partial(ours, dtype), lambda peer=peer: peer)
        yield compared(f"`load` of a sharded 1B folder, bfloat16 to {dtype}, cold", *seconds, "`from_pretrained`", 1.0)
    for layout, degrees in {"FSDP2": (8, 1), "tensor parallelism": (1, 8)}.items():
        ratio = _read_over_share(bench, path, degrees)
        work = f"The bytes that one rank of 8 reads from it, over its share, under {layout}"
        yield Line(work, "", "", f"{ratio:.2f}x", "at most 1.1x", ratio <= 1.1)
    yield peak_memory(bench, "That folder to one in float32", path, "--format=huggingface", "--dtype=float32")
    shutil.rmtree(path)


def configs(bench: Bench) -> Iterator[Line]:
    for name, config in _LARGE.items():
        config = config | ({"num_hidden_layers": 4} if bench.small else {})

        def ours(config: dict[str, Any] = config) -> Callable[[], int]:
            path = _write_unseen(bench, bench.scratch / "config.json", config)
            return lambda: bench.kiln.validate(path).parameter_count

        peer = partial(_count_on_meta, config)
        require(ours()() == peer(), "the counts of parameters differ")
        seconds = bench.medians(ours, lambda peer=peer: peer)
        line = compared(f"Validate the config of {name}, cold", *seconds, "transformers on the meta device")
        yield line._replace(target="under 1 s", met=seconds[0] < 1)


def _write_unseen(bench: Bench, path: Path, config: dict[str, Any]) -> Path:
    path.write_text(json.dumps(config | {"rms_norm_eps": 1e-5 + 1e-9 * next(bench.serials)}))
    return path


def _from_pretrained(path: Path, dtype: str) -> nn.Module:
    """It only maps the tensors that are stored in `dtype`, so those are copied into memory."""
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=dtype)
    files = [each.addr.split("-") for each in psutil.Process().memory_maps(False) if each.path.startswith(str(path))]
    for parameter in model.parameters():
        if any(int(start, 16) <= parameter.data_ptr() < int(stop, 16) for start, stop in files):
            parameter.data = parameter.data.clone()
    return model


def _read_over_share(bench: Bench, path: Path, degrees: tuple[int, int]) -> float:
    """All that a rank with only the digest reads, from any file, as the kernel counts it."""
    digest = bench.kiln.compile(path, ["python", "recipe"], dtype="bfloat16").manifest.digest
    with as_rank(1, math.prod(degrees)), Client(bench.address) as kiln:
        shard(model := kiln.load(digest, device="meta"), degrees)
        before = psutil.Process().io_counters().read_chars
        kiln.fill(model, digest)
        read_bytes = psutil.Process().io_counters().read_chars - before
        share_bytes = sum(each.to_local().nbytes for each in model.parameters())
    require(read_bytes >= share_bytes, "the rank did not read the files")
    return read_bytes / share_bytes


def _count_on_meta(config: dict[str, Any]) -> int:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config)
        ).num_parameters()
