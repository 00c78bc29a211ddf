"""Tensor-parallel models on real gloo ranks, against one process. The checks themselves are in ranks.py."""

import json
from pathlib import Path

import pytest
import torch

from modelkiln import Document
from tests.client.helpers import torchrun
from tests.tensor_parallel.models import CASES, RARE_STYLES, WHOLE_KEYS, inputs_for, plan_of

pytestmark = pytest.mark.integration


def varied(name, **changes):
    source, overrides = CASES[name]
    return (source | changes, overrides) if isinstance(source, dict) else (source, overrides | changes)


MODELS = CASES | {
    "rare styles": (RARE_STYLES, {}),
    "one key head": (varied("qwen3 family", num_key_value_heads=1)[0], WHOLE_KEYS),
    "residual dropout": varied("gpt2 family", attn_pdrop=0.0),
    "jitter": varied("mixtral family", router_jitter_noise=0.3),
    "attention dropout": varied("tiny_gpt", dropout=0.3),
}
ON_TWO = {
    "filled": [*CASES, "rare styles"],
    "loaded": ["llama", "gpt_oss family", "one key head"],
    "wrapped": ["qwen3_moe family"],
    "patched": ["qwen3 family"],
    "cached_by_hand": ["llama_cached.yaml"],
    "by_hand": [
        "llama",
        "tiny_gpt",
        "tiny_reward_model",
        "moe",
        "llama family",
        "qwen3 family",
        "deepseek_v3 family",
        "qwen3_5_text family",
    ],
    "by_hand_with_the_rest": ["qwen3 family"],
    "fails_by_hand": ["olmo2 family", "gpt_oss family", "phi3 family"],
    "fused_by_hand": ["vit"],
    "one_layer": ["qwen3 family"],
    "recomputed": ["qwen3_moe family"],
    "autocast": ["phi3 family"],
    "one_expert": ["gpt_oss family"],
    "trained": ["llama"],
    "drawing": ["residual dropout", "jitter"],
    "drawing_on_shards": ["attention dropout"],
    "refusals": ["llama"],
}
ON_FOUR = {
    "trained_under_fsdp": ["gpt2 family", "qwen3_moe family"],
    "by_hand_under_fsdp": ["qwen3 family"],
    "on_all_ranks": ["rare styles", "gpt2 family"],
}


def jobs(checks):
    return [(check, name) for check, names in checks.items() for name in names]


@pytest.fixture(scope="module")
def failures(kiln, server_address, tmp_path_factory):
    """For each rank, the traceback of each job that it ran, or None."""
    folder, builds = tmp_path_factory.mktemp("ranks"), {}
    for name, (source, overrides) in MODELS.items():
        spec = Document(source) if source is RARE_STYLES else source
        manifest = kiln.compile(spec, ["python", "recipe"], overrides=overrides).manifest
        builds[name] = manifest.digest, inputs_for(plan_of(source, overrides))
    lists = [[(check, name, *builds[name]) for check, name in jobs(checks)] for checks in (ON_TWO, ON_FOUR)]
    torch.save(lists, folder / "jobs.pt")
    torchrun(Path(__file__).with_name("ranks.py"), folder, server=server_address, ranks=4)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(4)]


@pytest.mark.parametrize(("check", "name"), jobs(ON_TWO | ON_FOUR))
def test_ranks_agree_with_one_process(failures, check, name):
    results = [each[f"{check} {name}"] for each in failures if f"{check} {name}" in each]
    assert results == [None] * (2 if check in ON_TWO else 4), next(filter(None, results), "")
