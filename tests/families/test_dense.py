"""The dense families against transformers, on tiny random configs."""

import pytest
import torch

from tests.backends.support import LOADERS, assert_agrees, build, eager
from tests.families.dense_configs import ARCHITECTURES, draw_config, draw_inputs, tiny
from tests.families.support import (
    assert_matches,
    assert_round_trip,
    assert_same_distributions,
    draws,
    padded_tokens,
    perturbed,
    plan_of,
    reference,
)
from tests.support import module_of

HEADS = [(model_type, each) for model_type, names in ARCHITECTURES.items() for each in names]


def check(rng, model_type, architecture=None, script=True):
    config = draw_config(rng, model_type, architecture)
    inputs = draw_inputs(rng, config)
    assert_matches(config, inputs, kept=inputs["attention_mask"], script=script)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_a_random_language_model_matches(model_type):
    check(*draws(model_type, 1), model_type)


@pytest.mark.integration
@pytest.mark.parametrize(("model_type", "architecture"), HEADS)
def test_every_head_matches_on_random_configs(model_type, architecture):
    for number, rng in enumerate(draws(architecture, 2)):
        check(rng, model_type, architecture, script=number == 0)
