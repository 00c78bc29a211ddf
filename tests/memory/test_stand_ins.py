"""An estimate does not depend on the profiles that earlier requests left in the worker."""

import pytest

from modelkiln_service.memory import stand_ins
from modelkiln_service.memory.estimate import estimate
from modelkiln_service.memory.job import TrainingJob
from modelkiln_service.shapes import DType
from tests.support import planned

pytestmark = pytest.mark.integration


def linear(name, features=64, **keys):
    return {"id": name, "type": "Linear", "params": {"out_features": features}, **keys}


def repeated(*nodes, before=()):
    return {
        "modelkiln": 1,
        "inputs": {"x": {"shape": ["B", 64]}},
        "blocks": {"Step": {"nodes": list(nodes)}},
        "nodes": [*before, {"id": "steps", "type": "Step", "repeat": 2}, linear("head", 4096)],
    }


WIDE_STEM = repeated(linear("a"), before=[linear("up", 4096), linear("down")])
PAIRS = {
    "ties": (*(repeated(linear("a"), linear("b", tie={name: f"a.{name}"})) for name in ("bias", "weight")), None),
    "ids": (*(repeated(linear("a"), {"id": name, "expr": "sin(a)"}) for name in ("s-1", "s_1")), None),
    "autocast's cache": (WIDE_STEM, WIDE_STEM, DType.BFLOAT16),
}


@pytest.mark.parametrize("name", PAIRS)
def test_an_earlier_request_changes_nothing(name):
    earlier, spec, half = PAIRS[name]

    def last_of(*specs):
        stand_ins._PROFILES.clear()
        job = TrainingJob(mixed_precision=half)
        return [estimate(planned(each, sizes={"B": 8}), job, every_node=True) for each in specs][-1]

    assert last_of(earlier, spec) == last_of(spec)
