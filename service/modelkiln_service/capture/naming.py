"""Names for a spec's blocks, inputs, nodes and params: the user's own where they are free, and never one twice."""

import keyword
import re
from collections.abc import Iterable

from modelkiln_service.code import asciify
from modelkiln_service.formulas.names import BUILT_IN_NAMES
from modelkiln_service.plan.attribute_names import RESERVED

_SPOKEN_FOR = frozenset([*BUILT_IN_NAMES, *RESERVED, *keyword.kwlist, "index", "true", "false", "null", "shape"])
_LONGEST = 60


class Names:
    """Hands out distinct names within one namespace."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = set(taken)
        self._last: dict[str, int] = {}

    def is_free(self, name: str) -> bool:
        return name not in self.taken and is_plain(name)

    def new(self, suggestion: str, fallback: str) -> str:
        stem = re.sub(r"\W+", "_", asciify(suggestion.replace(".", "_"))[:_LONGEST]).strip("_") or fallback
        stem = f"{fallback}_{stem}" if stem[0].isdigit() else stem
        name = stem
        while not self.is_free(name):
            self._last[stem] = self._last.get(stem, 1) + 1
            name = f"{stem}_{self._last[stem]}"
        self.taken.add(name)
        return name


def is_plain(name: str) -> bool:
    """Whether a formula reads it as the node or input of that name, and loses nothing of its own by that."""
    return name not in _SPOKEN_FOR and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) is not None
