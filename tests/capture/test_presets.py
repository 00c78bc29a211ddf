"""A module that modelkiln generated is captured as a spec with the same keys and results."""

import pytest
import torch

from modelkiln_service.example_inputs import integers_below, seeded_inputs
from modelkiln_service.registry import built_in
from tests.capture.support import assert_same, captured
from tests.presets.test_presets import SMALL
from tests.support import REGISTRY, module_of, planned

pytestmark = pytest.mark.integration

SIZES = [{"B": 1, "T": 5, "N": 6, "E": 9, "H": 48, "W": 64}, {"B": 3, "T": 19, "N": 11, "E": 4, "H": 64, "W": 48}]


def recaptured(plan, names, all_sizes=SIZES):
    torch.manual_seed(0)
    model, types = module_of(plan), {name: plan.inputs[name] for name in names}
    inputs = {
        name: {"shape": [size if isinstance(size, int) else str(size) for size in each.shape], "dtype": str(each.dtype)}
        for name, each in types.items()
    }
    result = captured(model, inputs)
    drawn = (seeded_inputs(types, sizes, booleans=integers_below(4), integers=integers_below(4)) for sizes in all_sizes)
    again = assert_same(model, result.text, *(dict(zip(types, each, strict=True)) for each in drawn), tolerance=1e-3)
    return result, again


def required(plan):
    return [name for name, each in plan.inputs.items() if not each.optional]


@pytest.mark.parametrize("name", built_in.preset_names())
def test_each_preset_with_and_without_its_optional_inputs(name):
    plan = planned(REGISTRY.preset(name), overrides=SMALL.get(name), check_inputs=True)
    for names in dict.fromkeys([tuple(required(plan)), tuple(plan.inputs)]):
        result, again = recaptured(plan, names)
        assert {*again.constraints.describe(), *result.spec.require} == set(plan.constraints.describe())
