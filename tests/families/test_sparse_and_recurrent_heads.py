"""Every head of the sparse, recurrent and hybrid families against transformers."""

import pytest

from tests.families.sparse_configs import FAMILIES, assert_padded_batch_matches, drawn
from tests.families.support import assert_round_trip, perturbed, reference

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("number", range(1, 11))
@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_head_matches_on_random_configs(model_type, number):
    assert_padded_batch_matches(drawn(model_type, number), script=number < 3)


@pytest.mark.parametrize(
    ("model_type", "number"), [(each, n) for each, (_, heads) in FAMILIES.items() for n in range(len(heads))]
)
def test_a_folder_goes_in_and_comes_out(kiln, model_type, number, tmp_path):
    config = drawn(model_type, number)
    assert_round_trip(kiln, config, perturbed(reference(config)), tmp_path)
