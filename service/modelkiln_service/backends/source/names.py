"""Names for the variables, arguments and classes of generated source."""

from __future__ import annotations

import keyword
from collections.abc import Iterable

from modelkiln_service import code
from modelkiln_service.code import Expr

# What templates use, and what TorchScript treats as a word of its own.
_RESERVED = frozenset(
    """
    F Tensor nn self torch math ops annotate unchecked_cast uninitialized CONSTANTS Ellipsis NoneType ValueError
    abs all any bool dict divmod enumerate float getattr inf int isinstance len list max min nan pow print range round
    setattr slice str sum super tuple zip
    """.split()  # noqa: SIM905
).union(keyword.kwlist)


class Namer:
    """Hands out distinct identifiers, each as near to the preferred name as it can be."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._counts: dict[str, int] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._taken

    def new(self, preferred: str, fallback: str = "value") -> str:
        stem = code.asciify(preferred)[:80] or fallback
        if stem[0].isdigit():
            stem = f"{fallback}_{stem}"
        name = stem = f"{stem}_" if stem in _RESERVED else stem
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 1) + 1
            name = f"{stem.rstrip('_')}_{self._counts[stem]}"
        self._taken.add(name)
        return name


def member(key: str, owner: Expr | None = None) -> Expr:
    """The expression for a state-dict key, as attributes of `self` or another owner."""
    result = owner or code.name("self")
    for part in key.split(".") if key else ():
        result = code.attribute(result, part)
    return result
