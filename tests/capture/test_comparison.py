"""The comparison of a module with a spec: it passes a right one, and finds each kind of wrong one."""

import copy
import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from modelkiln import Document, Report, TensorInfo
from modelkiln.capturing.comparison import compare
from modelkiln.capturing.comparison.sizes import other_sizes
from tests.capture.round_trip import analysed_with_report
from tests.support import module_of


class Gated(nn.Module):
    """Its branch starts closed."""

    def __init__(self, branch=F.gelu):
        super().__init__()
        self.embed, self.fc, self.branch = nn.Embedding(5, 4), nn.Linear(4, 4), branch
        nn.init.normal_(self.embed.weight, generator=torch.Generator().manual_seed(0))
        nn.init.zeros_(self.fc.weight)
        nn.init.zeros_(self.fc.bias)

    def forward(self, ids):
        x = self.embed(ids)
        return x + self.branch(self.fc(x))


def compared(model, expr, dtype=torch.float32, change=lambda nodes: None):
    spec = {
        "modelkiln": 1,
        "inputs": {"ids": {"shape": ["B", "T"], "dtype": "int64"}},
        "nodes": [
            {"id": "embed", "type": "Embedding", "params": {"num_embeddings": 5, "embedding_dim": 4}},
            {"id": "fc", "type": "Linear", "params": {"out_features": 4}},
            {"id": "sum", "expr": f"embed + {expr}"},
        ],
        "outputs": {"output": "sum"},
    }
    change(spec["nodes"])
    analysed, report = analysed_with_report(Document(json.dumps(spec)))
    assert report.valid, report.errors
    return compare(model.to(dtype), module_of(analysed.plan).to(dtype), report, {"B": 2, "T": 8})


def test_a_right_spec_matches_and_nothing_is_changed():
    model = Gated().eval()
    before = copy.deepcopy(model.state_dict())
    found = compared(model, "gelu(fc)")
    assert (found.differences, found.notes, found.sizes) == ([], [], [{"B": 1, "T": 6}, {"B": 3, "T": 13}])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not model.training and all(each.grad is None for each in model.parameters())


def test_the_generator_is_left_as_it_was():
    model, report = nn.Dropout(), Report(True, inputs=[TensorInfo("x", ["B"], "float32")])
    report.outputs.append(TensorInfo("output", ["B"], "float32"))
    before = torch.get_rng_state()
    assert compare(model, model, report, {"B": 2}).sizes
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_is_no_difference(dtype):
    assert compared(Gated(lambda x: (x + 100) - 100), "fc", dtype).differences == []


@pytest.mark.parametrize(
    ("branch", "expr", "first"),
    [
        (F.gelu, "gelu(fc, approximate='tanh')", "in eval mode at B=1, T=6: output output differs in"),
        (lambda x: x.detach(), "fc", "in eval mode at B=1, T=6: the gradient of embed.weight differs in"),
        (lambda x: x * torch.nan, "fc", "in eval mode at B=1, T=6: output output differs in"),
        (lambda x: x.abs().sqrt(), "sqrt(fc)", "in eval mode at B=1, T=6: output output differs in"),
        (lambda x: x / len(x), "fc", "in eval mode at B=3, T=13: output output differs in"),
        (nn.Dropout(0.1), "fc", "in train mode at B=1, T=6: output output differs in"),
        (lambda x: x.double(), "fc", "in eval mode at B=1, T=6: output output is float64[1, 6, 4] in the original"),
        (lambda x: x.view(-1, 8, 4).view_as(x), "fc", "the spec allows B=1, T=6, where the original fails"),
    ],
)
def test_a_wrong_spec_is_found(branch, expr, first):
    assert compared(Gated(branch), expr).differences[0].startswith(first)


@pytest.mark.parametrize("rate", [0.5, 0.4])
def test_dropout_is_compared_despite_a_draw_that_is_never_used(rate):
    class Branch(nn.Dropout):
        def forward(self, x):
            torch.rand([]), F.dropout(x, 0.5, self.training)
            return super().forward(x)

    drop = {"id": "drop", "type": "Dropout", "params": {"p": rate}}
    found = compared(Gated(Branch(0.5)), "drop", change=lambda nodes: nodes.insert(2, drop))
    assert (bool(found.differences), found.notes) == (rate != 0.5, [])


def test_keys_are_compared_with_their_kinds():
    model = Gated()
    model.fc.bias.requires_grad_(False)
    model.register_buffer("steps", torch.zeros(2))
    assert compared(model, "gelu(fc)").differences == [
        "key steps is a buffer of float32[2] in the original, and absent in the spec",
        "key fc.bias is a frozen parameter of float32[4] in the original, and a parameter of float32[4] in the spec",
    ]


@pytest.mark.parametrize(("branch", "count"), [(F.relu, 0), (lambda x: x[None], 2)])
def test_without_weights_only_types_are_compared(branch, count):
    found = compared(Gated(branch).to("meta"), "gelu(fc)")
    assert (len(found.differences), found.sizes) == (count, [])
    assert found.notes == ["values were not compared: it is on the meta device"]


@pytest.mark.parametrize(
    ("constraints", "expected"),
    [
        (["H % 32 == 0", "W % 32 == 0"], [(1, 32, 96), (3, 96, 128)]),
        (["H == W"], [(1, 48, 48), (3, 97, 97)]),
        (["B > 1", "H == 64", "W == 64"], [(3, 64, 64), (4, 64, 64)]),
        (["B == 2", "H * W == 4096", "H % 32 == 0", "H <= 64"], [(2, 32, 128)]),
    ],
)
def test_sizes_meet_the_constraints(constraints, expected):
    report = Report(True, inputs=[TensorInfo("x", ["B", 3, "H", "W"], "float32")], constraints=constraints)
    assert [tuple(each.values()) for each in other_sizes(report, {"B": 2, "H": 64, "W": 64})] == expected
