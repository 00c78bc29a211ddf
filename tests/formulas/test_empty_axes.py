"""Every function on tensors with an empty axis: what is accepted runs, with the shape that was inferred."""

import re

import pytest
import torch

from modelkiln_service.diagnostics import Problem
from tests.formulas import families
from tests.formulas.cases import TEMPLATES, fill, tensors_like
from tests.formulas.test_against_torch import block_of, run
from tests.support import analysed

MORE = [
    *(f"pad(x, {amounts}, '{mode}')" for mode in ("reflect", "replicate", "circular") for amounts in ([1, 1], [1] * 4)),
    *("gumbel_softmax(x, hard=True)", "cdist(x, y, inf)", "norm(x, -1, -1)", "normalize(x, inf)"),
    *("scaled_dot_product_attention(x[:1], y[:1], z)", "interpolate(x, scale_factor=2, mode='area')"),
    *("avg_pool2d(x[:, None], 2)", "max_pool2d(x[:, None], 2)", "gather(x, 0, ones([1, 1, 1], dtype=int64))"),
]
NEVER_EMPTY = {
    *("reshape_as", "view_as", "meshgrid", "conv1d", "conv2d", "conv3d"),
    *("pixel_shuffle", "pixel_unshuffle", "gather(x, 0, ones([1, 1, 1], dtype=int64))"),
    *(f"pad(x, [1, 1, 1, 1], '{mode}')" for mode in ("reflect", "replicate")),
    *families.gathered("NEVER_EMPTY"),
}
"""The functions and formulas that take no empty axis here. Every other must take one."""


def check(text):
    """The number of axes that may be empty, after running the formula with each."""
    accepted = 0
    for axis in range(3):
        whole = tensors_like([[4, 6, 4]] * 5, [torch.float32] * 3)
        tensors = {
            name: (tensor.narrow(axis, 0, 0) if name in "xyzmi" else tensor).requires_grad_(name in "xyz")
            for name, tensor in whole.items()
            if name == "x" or re.search(rf"\b{name}\b", text)
        }
        block = block_of(tensors, symbolic=False)
        try:
            formula = block.bind(text)
        except Problem:
            continue
        accepted += 1
        result = run(block.module(formula), *(tensors[name] for name in formula.operands))
        assert text.startswith("with_self_loops") or result.shape == formula.type.shape, (text, axis)
        if result.requires_grad and not any(gap for _, gap in formula.flows[0]):
            result.sum().backward()
    return accepted


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_function(name):
    accepted = sum(check(fill(template, lambda pool: pool[0])) for template in TEMPLATES[name])
    assert bool(accepted) == (name not in NEVER_EMPTY)


@pytest.mark.parametrize("text", MORE)
def test_modes_that_refuse_more(text):
    assert bool(check(text)) == (text not in NEVER_EMPTY)


@pytest.mark.parametrize(
    ("text", "constraints"),
    [
        ("pad(x[:, 1:], [1, 1], 'reflect')", ["T >= 2"]),
        ("pad(x[1:], [1, 1], 'reflect')", []),
        ("pad(x[:, 1:], [1, 1], 'circular')", []),
        ("pixel_shuffle(x[:, 1:], 1)", ["T >= 2"]),
        ("index_select(x[:, 1:], 1, zeros([3], dtype=int64))", ["T >= 2"]),
        ("gather(x[:, 1:], 1, long(x[:, 1:] * 0))", []),
        ("embedding(arange(T), ones([16, 2]))", ["T <= 16"]),
        ("one_hot(arange(T), 16)", ["T <= 16"]),
        ("index_select(x, 2, arange(T))", ["T <= 8"]),
    ],
)
def test_what_an_axis_must_hold_is_a_constraint(text, constraints):
    analysis = analysed({"modelkiln": 1, "inputs": {"x": {"shape": ["B", "T", 8]}}, "nodes": [{"expr": text}]})
    assert analysis.valid
    assert analysis.plan.constraints.describe() == constraints
