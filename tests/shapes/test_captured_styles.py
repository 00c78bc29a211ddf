"""Windows, padding and reshapes as captured models have them. Torch says, size by size, which the model takes."""

import pytest
import torch

from modelkiln_service.shapes import evaluate
from tests.shapes.captured_styles import IMAGE, MODELS, run_in_torch, spec_of
from tests.support import planned

CONSTRAINTS = {
    "pyramid": ["H >= 16", "W >= 16"],
    "overlapping": ["H % 16 == 0", "W % 16 == 0"],
    "tiles": ["H % 8 == 0", "W % 8 == 0"],
    "valid": ["H >= 4", "H % 2 == 0", "W >= 4", "W % 2 == 0"],
}


@pytest.mark.parametrize("name", MODELS)
def test_no_constraint_is_spurious(name):
    assert planned(spec_of(*MODELS[name])).constraints.describe() == CONSTRAINTS.get(name, [])


@pytest.mark.integration
@pytest.mark.parametrize("name", MODELS)
def test_constraints_and_shapes_agree_with_torch(name):
    shape, kinds = MODELS[name]
    plan = planned(spec_of(shape, kinds))
    others = [{"B": 1, "W": 1}, {"B": 2, "W": 16}, {"B": 3, "W": 29}] if shape == IMAGE else [{"B": 1}, {"B": 3}]
    for sizes in ({shape[1]: length, **other} for length in range(1, 50) for other in others):
        try:
            actual = run_in_torch(kinds, torch.zeros([sizes.get(size, size) for size in shape])).shape
        except RuntimeError:
            actual = None
        is_allowed = all(eval(each, dict(sizes)) for each in plan.constraints.describe())
        assert actual == (tuple(evaluate(n, sizes) for n in plan.outputs["output"].shape) if is_allowed else None), (
            sizes
        )
