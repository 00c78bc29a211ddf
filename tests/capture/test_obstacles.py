"""What cannot be captured is reported all at once, each at the user's own line."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import modelkiln
from modelkiln_service.diagnostics import DiagnosticError
from tests.capture.support import Net
from tests.support import read

pytestmark = pytest.mark.integration


@torch.library.custom_op("capture_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()  # once bound: runs an autograd Function

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


REVERSE = Reversal.apply


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = nn.Buffer(torch.zeros(4))

    def forward(self, x):
        if x.sum() > 0:  # obstacle: decides by a tensor's values
            x = x + 1
        x = x + x[x > 0].sum()  # obstacle: indexes by a mask
        x = x * x.max().item()  # obstacle: takes a Python number
        x = twice(x)  # obstacle: calls the custom op capture_tests.twice
        x = Reversal.apply(x)  # obstacle: calls Reversal, which has a backward of its own
        x = x + float(x.detach().numpy().sum())  # obstacle: computes with NumPy
        x.register_hook(print)  # obstacle: registers a hook
        self.total += x.detach().sum(0)  # obstacle: changes 1.total in place
        return x + torch.linalg.svdvals(x).sum()  # on the server: calls torch.linalg_svdvals


def marked(mark):
    lines = enumerate(Path(__file__).read_text().splitlines(), start=1)
    return {number: found[1] for number, line in lines if (found := re.search(f"  # {mark}: (.*)", line))}


def assert_reported(diagnostics, expected):
    assert [(each.file, each.line) for each in diagnostics] == [(__file__, line) for line in expected], diagnostics
    for each in diagnostics:
        assert f"module 1 (Awkward) {expected[each.line]}" in each.message
        assert "plugin" in each.hint


def test_each_obstacle_is_reported_at_its_line():
    with pytest.raises(modelkiln.CaptureError) as raised:
        modelkiln.capture(nn.Sequential(nn.Linear(4, 4), Awkward()), {"x": {"shape": ["B", 4]}})
    assert_reported(raised.value.diagnostics, marked("obstacle"))
    with pytest.raises(DiagnosticError) as refused:
        read(raised.value.capture.content)
    errors = [each for each in refused.value.diagnostics if each.is_error]
    assert_reported(errors[-1:], marked("on the server"))


def test_a_function_whose_apply_was_bound_beforehand_is_found_too():
    with pytest.raises(modelkiln.CaptureError) as raised:
        modelkiln.capture(Net(lambda self, x: REVERSE(x) + x), {"x": {"shape": ["B", 4]}})
    ((line, message),) = marked("once bound").items()
    assert [(each.line, message in each.message) for each in raised.value.diagnostics] == [(line, True)]
