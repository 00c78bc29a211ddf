"""Small uses of every catalog entry that torch runs, for tests that need only valid ones."""

import random
from functools import cache, partial
from itertools import islice

from tests.catalog.agreement import verdict
from tests.catalog.deliberate import refused_on_purpose
from tests.catalog.draws import Dice, draw
from tests.catalog.judge import Judge


def examples(name):
    """An endless, seeded run of cases with a batch, fixed sizes and no size of 1 on the first axis."""
    dice = Dice(random.Random(name))
    while True:
        case = draw(name, dice)
        if refused_on_purpose(case) or case.dtypes.get("0") or any(shape[:1] == [1] for shape in case.shapes.values()):
            continue
        state, results = verdict(partial(Judge, case), case.tensors())
        if state is not None and not refused_on_purpose(case, [*state.values(), *results]):
            yield case


@cache
def example(name):
    """One case: `.spec()` is its model, and `.arguments()` what that is called with."""
    return max(islice(examples(name), 4), key=lambda case: sum(map(len, case.shapes.values())))
