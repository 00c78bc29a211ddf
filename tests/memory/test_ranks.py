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
def results(kiln, server_address):
    """By the number of ranks, each job's estimate and real figures."""

    def estimate(name, overrides=None, **job):
        return kiln.estimate(CASES[name].spec, overrides=CASES[name].overrides | (overrides or {}), **job)

    def run(ranks):
        estimates = [estimate(**job) for job in JOBS[ranks]]
        jobs = [job | {"expected_peak": each.peak_bytes} for job, each in zip(JOBS[ranks], estimates, strict=True)]
        output = torchrun("-m", "tests.memory.ranks", json.dumps(jobs), server=server_address, ranks=ranks)
        real = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
        return list(zip(estimates, real, strict=True))

    return {ranks: run(ranks) for ranks in JOBS}


@pytest.mark.parametrize(
    ("ranks", "number"),
    [pytest.param(ranks, number, id=str([*job.values()])) for ranks in JOBS for number, job in enumerate(JOBS[ranks])],
)
def test_a_training_step(results, ranks, number):
    assert_close(*results[ranks][number])
