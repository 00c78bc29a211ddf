import random
import subprocess
import sys

import pytest

from fuzz.targets import TARGETS, check_file
from tests.spec.helpers import read
from tests.support import ROOT


@pytest.mark.parametrize("name", TARGETS)
def test_a_damaged_seed_gives_a_spec_or_a_diagnostic(name):
    rng, target = random.Random(0), TARGETS[name]
    accepted = 0
    for seed in target.seeds():
        if target.check is check_file:
            read(seed)
        for _ in range(12 if name == "capture" else 60):  # Its seeds are several, and are also compiled.
            damaged = bytearray(target.mutate(seed, rng) if target.mutate else seed)
            if rng.random() < 0.3 or not target.mutate:
                damaged[rng.randrange(len(damaged))] = rng.randrange(256)
            accepted += target.check(bytes(damaged))
    assert accepted >= 3


@pytest.mark.integration
@pytest.mark.parametrize("name", TARGETS)
def test_a_fuzz_target_runs_under_atheris(name, tmp_path):
    command = [sys.executable, "-m", "fuzz", name, "-runs=300", "-seed=1", f"-artifact_prefix={tmp_path}/"]
    # libFuzzer goes by peak memory, and a child starts with the peak of this process, which may be gigabytes.
    command += ["-rss_limit_mb=0", "-malloc_limit_mb=2048"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
    assert (result.returncode, "Done 300 runs" in result.stderr) == (0, True), result.stderr[-3000:]
