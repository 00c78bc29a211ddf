"""Each case holds an MLnode spec, inputs, and what torch itself made of them."""

import json
from pathlib import Path

import pytest
import torch

from modelkiln_service.diagnostics import DiagnosticError
from tests.spec.helpers import read
from tests.support import analysed, module_of

CASES = [json.loads(line) for line in Path(__file__).with_name("torch-truth.jsonl").read_text().splitlines()]


def analysis_of(case):
    try:
        reading = read(case["spec"])
    except DiagnosticError:
        return None
    if any(diagnostic.is_error for diagnostic in reading.diagnostics):
        return None
    spec, sizes = reading.spec, {}
    for declared, given in zip(spec.inputs, case["inputs"], strict=True):
        sizes |= {
            name: size for name, size in zip(declared.shape, given["shape"], strict=True) if isinstance(name, str)
        }
    return analysed(spec, sizes=sizes)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_gets_torchs_verdict_and_shape(case):
    analysis = analysis_of(case)
    assert bool(analysis and analysis.valid) == case["valid"], analysis and analysis.diagnostics
    if case["valid"]:
        (output,) = analysis.plan.outputs.values()
        assert list(output.shape) == case["output_shape"]
        inputs = [torch.ones(each["shape"], dtype=getattr(torch, each["dtype"])) for each in case["inputs"]]
        assert list(module_of(analysis.plan)(*inputs).shape) == case["output_shape"]
