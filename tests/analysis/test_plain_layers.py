"""A catalog layer with literal params and positional inputs skips resolution, and must come out as if it had not."""

import pytest

from modelkiln_service.catalog import LAYERS
from modelkiln_service.plan.digest import plan_digest
from modelkiln_service.plan.outline import outline
from tests.support import analysed

SIZES = {"kernel_size": 3, "out_features": 4, "out_channels": 4, "output_size": 2, "scale_factor": 2, "padding": 1}


def both_ways(node, **contract):
    """The analysis of the node as it is, and with a `when` that has to be resolved."""
    model = {"modelkiln": 1, "inputs": {"x": {"shape": ["B", 4, 8], **contract}}}
    return [analysed(model | {"nodes": [node | more]}) for more in ({}, {"when": "$(1 == 1)"})]


def assert_same(direct, resolved):
    assert direct.diagnostics == resolved.diagnostics
    assert list(outline(direct.plan)) == list(outline(resolved.plan))
    if direct.valid:
        assert plan_digest(direct.plan) == plan_digest(resolved.plan)


@pytest.mark.parametrize(("wires", "least"), [(1, 60), (2, 20), (3, 5)])
def test_every_layer_is_analysed_alike(wires, least):
    accepted = 0
    for name, layer in LAYERS.items():
        params = {param: SIZES[param] for param in layer.param_names() if param in SIZES}
        direct, resolved = both_ways({"type": name, "params": params, "inputs": ["x"] * wires})
        assert_same(direct, resolved)
        accepted += direct.valid
    assert accepted >= least


@pytest.mark.parametrize(
    ("params", "contract", "code"),
    [
        ({"out_features": 2}, {}, "unnamed-weights"),
        ({"out_features": "2"}, {}, "invalid-param"),
        ({"out_features": 2, "in_features": 5}, {}, "shape-mismatch"),
        ({"out_features": 2}, {"dtype": "int64"}, "dtype-mismatch"),
        ({"out_features": 2}, {"optional": True}, "wrong-inputs"),
    ],
)
def test_mistakes_are_reported_alike(params, contract, code):
    direct, resolved = both_ways({"type": "Linear", "params": params}, **contract)
    assert [each.code for each in direct.diagnostics] == [code]
    assert_same(direct, resolved)
