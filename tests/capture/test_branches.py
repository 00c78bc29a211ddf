"""Branches in a captured forward: on sizes, which become constraints unless one side serves, and on optional inputs."""

import itertools
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import modelkiln
from modelkiln.capturing.comparison.sizes import meets
from tests.capture.round_trip import analysed_with_report
from tests.support import module_of

pytestmark = pytest.mark.integration


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def compiled(model, inputs):
    analysed, report = analysed_with_report(modelkiln.capture(model, inputs))
    assert report.valid, report.errors
    module = module_of(analysed.plan)
    module.load_state_dict(model.state_dict())
    return module, report


def padded(x):
    if (pad := (8 - x.shape[1] % 8) % 8) > 0:
        x = F.pad(x, (0, pad))
    return x.view(len(x), -1, 8).sum(-1)


def padded_to_even(x):
    rows, columns = x.shape
    if rows % 2 == 1 or columns % 2 == 1:
        x = F.pad(x, (0, columns % 2, 0, rows % 2))
    return x[0::2, 0::2] + x[1::2, 1::2]


def causal(x):
    tokens = x[:, None, :, None] * torch.arange(1, 5)
    return F.scaled_dot_product_attention(tokens, tokens, tokens, is_causal=x.shape[1] > 1)


def both_single(x):
    one_row, one_column = x.shape[0] == 1, x.shape[1] == 1
    return x * 2 if one_row and one_column else x + 1


def cropped_twice(x):
    for bound, kept in ((13, 40), (30, 15)):
        if x.shape[1] > bound:
            x = x[:, :kept]
    return x * 2


def looped(x):
    return sum(x[:, index] * index for index in range(x.shape[1]))


# Each function, and the sizes at which its spec must run. At any other it must refuse to, or be right.
BRANCHES = {
    "pads only if it must": (padded, "True"),
    "pads if either size is odd": (padded_to_even, "True"),
    "is causal unless there is one token": (causal, "True"),
    "crops what is too long": (lambda x: x[:, :20] * 2 if x.shape[1] > 20 else x * 2, "True"),
    "keeps sizes symbolic through builtins": (
        lambda x: x[:, : min(int(x.shape[1] / 2) + 1, 9)] / float(len(x)),
        "True",
    ),
    "computes otherwise when long": (lambda x: x * 2 if x.shape[1] > 10 else x + 1, "T > 10"),
    "crops to less than its bound": (lambda x: x[:, :20] * 2 if x.shape[1] > 30 else x * 2, "T <= 30"),
    "differs only on large values": (lambda x: x.clamp(-100, 100) if x.shape[1] > 1 else x * 1, "T > 1"),
    "differs only where two sizes are 1": (both_single, "B > 1 and T > 1"),
    "differs at one length": (lambda x: -x if x.shape[1] == 7 else x * 3, "T != 7"),
    "differs at odd lengths": (lambda x: x.flip(1) if x.shape[1] % 2 else x * 3, "T % 2 == 0"),
    "differs when wider than high": (lambda x: x * 3 if x.shape[1] > x.shape[0] else -x, "T > B"),
    "has another bound in each pass of a loop": (cropped_twice, "T <= 13"),
    "loops over a size": (looped, "T == 12"),
}


@pytest.mark.parametrize(("function", "runs"), BRANCHES.values(), ids=BRANCHES)
def test_a_spec_is_right_or_refuses_at_every_size(function, runs):
    module, report = compiled(Function(function), {"x": ["B", "T"]})
    for batch, length in itertools.product([1, 2, 3, 9], range(1, 41)):
        sizes, x = {"B": batch, "T": length}, 200 * torch.randn(batch, length)
        assert meets(report.constraints, sizes) or not meets([runs], sizes)
        if meets(report.constraints, sizes):
            torch.testing.assert_close(module(x), function(x))
        else:
            with pytest.raises((ValueError, RuntimeError), match=r"\bT\b|\bB\b"):
                module(x)


def test_a_size_that_is_pinned_is_reported_with_its_line():
    _, report = compiled(Function(looped), {"x": ["B", "T"]})
    (warning,) = report.warnings
    assert (warning.code, warning.message) == ("capture-caveat", "this line ties the spec to T == 12")
    assert (warning.file, warning.line) == (__file__, looped.__code__.co_firstlineno + 1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8)

    def forward(self, x, mask=None):
        scores = self.project(x) @ x.mT
        if mask is not None:
            scores = scores.masked_fill(~mask[:, None], -1e4)
        return F.dropout(scores.softmax(-1), 0.5, self.training) @ x


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.kinds = nn.Embedding(3, 8)
        self.layers = nn.ModuleList(Attention() for _ in range(3))

    def forward(self, x, mask=None, kinds=None, gain=None):
        if kinds is not None:
            x = x + self.kinds(kinds) * (1 if gain is None else gain.tanh())
        for layer in self.layers:
            x = layer(x, mask)
        return x.mean(1) if mask is None else (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


@pytest.mark.parametrize("training", [False, True])
def test_optional_inputs_stay_optional(training):
    model = Conditioned().train(training)
    inputs = {
        "x": {"shape": ["B", "T", 8]},
        "mask": {"shape": ["B", "T"], "dtype": "bool", "optional": True},
        "kinds": {"shape": ["B", "T"], "dtype": "int64", "optional": True},
        "gain": {"shape": [8], "optional": True},
    }
    module, report = compiled(model, inputs)
    assert [each.optional for each in report.inputs] == [False, True, True, True]
    x = torch.randn(3, 5, 8)
    optional = {"mask": torch.ones(3, 5).tril(1).bool(), "kinds": torch.randint(3, (3, 5)), "gain": torch.randn(8)}
    for names in itertools.chain.from_iterable(itertools.combinations(optional, count) for count in range(4)):
        results = []
        for each in (module.train(training), model):
            torch.manual_seed(0)
            results.append(each(x, **{name: optional[name] for name in names}))
        torch.testing.assert_close(*results)


def test_an_optional_attention_mask_of_transformers():
    import transformers

    config = transformers.MPNetConfig(vocab_size=20, hidden_size=8, num_hidden_layers=2, num_attention_heads=2)
    model, ids = transformers.MPNetModel(config).eval(), {"shape": ["B", "T"], "dtype": "int64"}
    module, _ = compiled(model, {"input_ids": ids, "attention_mask": {**ids, "optional": True}})
    tokens = torch.randint(2, 20, (3, 5))
    for mask in (None, torch.ones(3, 5).tril(1).long()):
        torch.testing.assert_close(module.eval()(tokens, mask), model(tokens, mask).to_tuple())


def test_an_optional_input_with_a_size_of_its_own_becomes_required():
    class Cached(nn.Module):
        def forward(self, x, past=None):
            return (x if past is None else torch.cat([past, x], 1)).cumsum(1)

    _, report = compiled(Cached(), {"x": ["B", "T"], "past": {"shape": ["B", "P"], "optional": True}})
    assert not report.inputs[1].optional
    assert [each.message for each in report.warnings] == [
        "Cached has a size that only past gives, so the spec requires past"
    ]


def test_a_draw_from_pythons_generator_is_reported_and_undone():
    state = random.getstate()
    _, report = compiled(Function(lambda x: x * random.random()), {"x": ["B", "T"]})
    assert random.getstate() == state
    assert ["Python's or NumPy's generator" in each.message for each in report.warnings] == [True]


def test_a_path_for_export_that_computes_otherwise_is_not_taken():
    module, _ = compiled(Function(lambda x: x.tril() if torch.compiler.is_exporting() else x * 2), {"x": ["B", "T"]})
    assert torch.equal(module(torch.ones(3, 4)), torch.full((3, 4), 2.0))
