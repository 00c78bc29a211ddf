"""Every layer after a slice that leaves an axis empty: what is accepted runs, with the shapes that were inferred."""

import re

import pytest

from modelkiln_service.catalog import LAYERS
from tests.catalog.case import Case
from tests.catalog.examples import example
from tests.catalog.judge import run_both_ways
from tests.support import analysed, module_of

NEVER_EMPTY = re.compile(
    r"(Lazy)?InstanceNorm.d|EmbeddingBag|ConvTranspose3d|MaxUnpool[12]d|Parameter|Buffer|Pixel.*|Fold"
    r"|MultiheadAttention|Transformer.*|(RNN|GRU|LSTM)(Cell)?|AdaptiveLogSoftmaxWithLoss"
    r"|(MSE|HingeEmbedding|Multi(Label)?Margin|CTC|CosineEmbedding|TripletMargin)Loss"
)
"""The layers whose example takes no empty axis. Every other must take one."""


def sliced(case, port, axis):
    """The case's spec, with this axis emptied, and any of the other inputs' axes that have its size."""
    spec, size, slices = case.spec(), case.shapes[port][axis], []
    for name, shape in case.shapes.items():
        keys = [":0" if n == size and (name != port or at == axis) else ":" for at, n in enumerate(shape)]
        slices.append({"id": f"cut_{name}", "expr": f"in_{name}[{', '.join(keys) or '...'}]"})
    return spec | {"nodes": [*slices, case.node("layer", {name: f"cut_{name}" for name in case.shapes})]}


def check(case):
    assert analysed(case.spec()).valid
    accepted = 0
    for port, shape in list(case.shapes.items())[:2]:
        for axis in range(len(shape)):
            analysis = analysed(sliced(case, port, axis))
            if analysis.valid:
                accepted += 1
                results = run_both_ways(module_of(analysis.plan), lambda m, x: m(*x.values()), case.tensors())
                assert [result.shape for result in results] == [t.shape for t in analysis.plan.outputs.values()] * 2
    assert accepted or NEVER_EMPTY.fullmatch(case.type)


@pytest.mark.integration
@pytest.mark.parametrize("name", LAYERS)
def test_every_layer(name):
    check(example(name))


@pytest.mark.parametrize(
    "case",
    [
        Case("PixelShuffle", {"upscale_factor": 2}, {"input": [2, 4, 3, 5]}),
        Case("PixelUnshuffle", {"downscale_factor": 2}, {"input": [3, 1, 2, 4]}),
        Case("ChannelShuffle", {"groups": 2}, {"input": [3, 4, 5]}),
        Case("NLLLoss", {}, {"input": [3, 4], "target": [3]}, {"target": "int64"}),
        Case("PairwiseDistance", {"p": -1}, {"x1": [3, 4], "x2": [3, 4]}),
        Case("TripletMarginLoss", {"p": -1}, dict.fromkeys(("anchor", "positive", "negative"), (3, 4))),
    ],
    ids=lambda case: case.type,
)
def test_layers_that_take_any_rank(case):
    check(case)


def test_an_empty_product_of_sizes_is_a_constraint():
    nodes = [{"expr": "flatten(x[:, :, 1:], 2)"}, {"type": "AdaptiveMaxPool1d", "params": {"output_size": 1}}]
    spec = {"modelkiln": 1, "inputs": {"x": {"shape": ["B", 2, "H", "W"]}}, "nodes": nodes}
    assert [analysed(spec, sizes={"B": 1, "H": height, "W": 3}).valid for height in (1, 2)] == [False, True]
