"""Every catalog entry, with valid and invalid params, shapes and dtypes, judged by real torch.

MODELKILN_TEST_CASES sets how many cases each entry gets. The long run is 320, which makes over 50,000.
A fifth of that number must be accepted, and more are drawn if need be.
"""

import os
import random
from itertools import islice

import pytest

from modelkiln_service.catalog import LAYERS
from tests.catalog.agreement import assert_agreement, holds_at, verdict
from tests.catalog.deliberate import accepted_on_purpose, refused_on_purpose
from tests.catalog.draws import Dice, draw
from tests.catalog.judge import Judge
from tests.catalog.mistakes import free_sizes, other_sizes, spoil
from tests.support import analysed

CASES = int(os.environ.get("MODELKILN_TEST_CASES", "10"))


def check(name, dice):
    """Whether the case was accepted at some sizes, and its results compared with torch's."""
    case = draw(name, dice)
    case = case.but(dtype=dice.pick("float32", "float32", "float32", "float64", "bfloat16", "float16"))
    while dice.chance(40):
        case = spoil(case, dice)
    case, sizes = free_sizes(case, dice) if dice.chance(40) else (case, {})
    print(repr(case))
    analysis, compared = analysed(case.spec(), dtype=case.dtype), False
    for values in [sizes, other_sizes(sizes, dice), other_sizes(sizes, dice)] if sizes else [{}]:
        print(f"at {values}")
        fixed, is_valid = case.at(values), analysis.valid and holds_at(analysis.plan, values)
        # A symbol is never taken to be 1, so it may be refused where a size of 1 would broadcast or be squeezed.
        if 1 in values.values() and (not is_valid or name == "Squeeze"):
            continue
        if not is_valid and refused_on_purpose(fixed):
            continue
        tensors = fixed.tensors()
        state, expected = verdict(lambda fixed=fixed: Judge(fixed), tensors)
        if state is None:
            assert not is_valid or accepted_on_purpose(fixed), f"accepted, and torch says {expected}"
        elif is_valid or not refused_on_purpose(fixed, [*state.values(), *expected]):
            reasons = [d.message for d in analysis.diagnostics if d.is_error] or analysis.plan.constraints.describe()
            assert is_valid, f"torch runs it, and it is refused: {reasons}"
            assert_agreement(analysis.plan, values, state, tensors, expected)
            compared = True
    return compared


@pytest.mark.parametrize("name", LAYERS)
def test_verdict_shapes_weights_and_values_are_those_of_torch(name):
    verdicts = (check(name, Dice(random.Random(f"{name} {seed}"))) for seed in range(5 * CASES))
    missing = CASES // 5 - sum(islice(verdicts, CASES))
    assert all(any(verdicts) for _ in range(missing)), "too few cases are accepted"
