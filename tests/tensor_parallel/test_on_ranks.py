"""Tensor-parallel models on real gloo ranks, against one process. The checks themselves are in ranks.py."""

import json
from pathlib import Path

import pytest
import torch

from modelkiln import Document
from tests.client.helpers import torchrun
from tests.tensor_parallel.models import CASES, RARE_STYLES, inputs_for, plan_of

pytestmark = pytest.mark.integration


def varied(name, **changes):
    source, overrides = CASES[name]
    return (source | changes, overrides) if isinstance(source, dict) else (source, overrides | changes)


MODELS = CASES | {
    "rare styles": (RARE_STYLES, {}),
    "residual dropout": varied("gpt2 family", attn_pdrop=0.0),
    "jitter": varied("mixtral family", router_jitter_noise=0.3),
    "attention dropout": varied("tiny_gpt", dropout=0.3),
}
ON_TWO = {
    "filled": list(CASES),
    "loaded": [*CASES, "rare styles"],
    "by_hand": [
        "llama",
        "tiny_gpt",
        "moe",
        "llama family",
        "qwen3 family",
        "deepseek_v3 family",
        "qwen3_5_text family",
    ],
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
UNDER_FSDP = {"trained": ["llama", "gpt2 family", "qwen3_moe family"]}


def jobs(checks):
    return [(check, name) for check, names in checks.items() for name in names]


def run_on_ranks(kiln, server, folder, checks, ranks):
    """Each rank's traceback for each job, or None."""
    builds = {}
    for name in dict.fromkeys(name for _, name in jobs(checks)):
        source, overrides = MODELS[name]
        spec = Document(source) if source is RARE_STYLES else source
        manifest = kiln.compile(spec, ["python", "recipe"], overrides=overrides).manifest
        builds[name] = manifest.digest, inputs_for(plan_of(source, overrides))
    torch.save({f"{check} {name}": (check, *builds[name]) for check, name in jobs(checks)}, folder / "jobs.pt")
    torchrun(Path(__file__).with_name("ranks.py"), folder, 2, server=server, ranks=ranks)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


@pytest.fixture(scope="module")
def two_ranks(kiln, server_address, tmp_path_factory):
    return run_on_ranks(kiln, server_address, tmp_path_factory.mktemp("two"), ON_TWO, ranks=2)


@pytest.fixture(scope="module")
def four_ranks(kiln, server_address, tmp_path_factory):
    return run_on_ranks(kiln, server_address, tmp_path_factory.mktemp("four"), UNDER_FSDP, ranks=4)


@pytest.mark.parametrize(("check", "name"), jobs(ON_TWO))
def test_two_ranks_agree_with_one_process(two_ranks, check, name):
    for failures in two_ranks:
        assert not failures[f"{check} {name}"], failures[f"{check} {name}"]


@pytest.mark.parametrize(("check", "name"), jobs(UNDER_FSDP))
def test_fsdp_over_tensor_parallelism_agrees_with_one_process(four_ranks, check, name):
    for failures in four_ranks:
        assert not failures[f"{check} {name}"], failures[f"{check} {name}"]
