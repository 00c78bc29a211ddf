"""How to draw a plausible use of each catalog entry."""

import re

from tests.catalog.draws import features, images, losses, operations, sequences  # noqa: F401
from tests.catalog.draws.dice import DRAWS, Dice

__all__ = ["Dice", "draw"]


def draw(name, dice):
    """Fails for an entry that nothing here covers."""
    (function,) = [function for pattern, function in DRAWS.items() if re.fullmatch(pattern, name)]
    return function(name, dice)
