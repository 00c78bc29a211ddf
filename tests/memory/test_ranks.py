"""Estimates against real steps on gloo ranks."""

import json

import pytest

from tests.client.helpers import torchrun
from tests.memory.cases import CASES
from tests.memory.support import assert_close

pytestmark = pytest.mark.integration

FEW_TOKENS, MANY_TOKENS = CASES["llama"].sizes
_STAGED = {"microbatches": 4, "overrides": {"depth": 4}}
JOBS = {
    2: [
        *({"name": name, "sizes": sizes, "mesh": {"dp": 2}} for name, case in CASES.items() for sizes in case.sizes),
        {"name": "llama", "sizes": FEW_TOKENS, "mesh": {"dp": 2}, "mixed_precision": "bfloat16"},
        {"name": "llama", "sizes": FEW_TOKENS, "mesh": {"dp": 2}, "microbatches": 2},
        {"name": "llama", "sizes": MANY_TOKENS, "mesh": {"dp": 2}, "recompute": "model.layers.*"},
        {"name": "llama", "sizes": MANY_TOKENS, "mesh": {"pp": 2}, **_STAGED},
        *({"name": name, "sizes": MANY_TOKENS, "mesh": {"tp": 2}} for name in ("llama", "qwen3", "gpt2")),
    ],
    4: [
        {"name": "llama", "sizes": sizes, **options}
        for sizes in (FEW_TOKENS, MANY_TOKENS)
        for options in ({"mesh": {"dp": 2, "tp": 2}}, {"mesh": {"pp": 2, "dp": 2}, **_STAGED})
    ],
}


@pytest.fixture(scope="module")
def real(server_address):
    def run(ranks):
        output = torchrun("-m", "tests.memory.ranks", json.dumps(JOBS[ranks]), server=server_address, ranks=ranks)
        return [json.loads(line) for line in output.splitlines() if line.startswith("{")]

    return {ranks: run(ranks) for ranks in JOBS}


@pytest.mark.parametrize(
    ("ranks", "number"),
    [pytest.param(ranks, number, id=str([*job.values()])) for ranks in JOBS for number, job in enumerate(JOBS[ranks])],
)
def test_a_training_step(kiln, real, ranks, number):
    job = dict(JOBS[ranks][number])
    spec, overrides, _ = CASES[job.pop("name")]
    assert_close(kiln.estimate(spec, overrides=overrides | job.pop("overrides", {}), **job), real[ranks][number])
