import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.integration
def test_every_row_of_the_benchmark_runs():
    command = [sys.executable, "-m", "benchmarks", "--small", "--repeats", "1"]
    table = [line for line in subprocess.check_output(command, cwd=ROOT, text=True).splitlines() if line[:2] == "| "]
    assert len(table) == 1 + 72
    assert {line.count("|") for line in table} == {7}
