"""The comparisons of sizes that a run makes, by where they are in the code. A run can be told how some come out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from modelkiln.capturing.steps import Step

Site = tuple[CodeType, int]
"""One instruction."""


class Decision(NamedTuple):
    left: Any
    """The Value of a traced number."""
    sign: str
    right: Any
    """Another, or a plain number."""
    holds: bool
    """At the run's sizes, whatever it was told."""
    outcome: bool
    assumption: Step

    @property
    def general(self) -> bool:
        """The outcome that most sizes have, which is for a size that is unequal, or larger."""
        return self.sign in ("!=", ">", ">=")


class Stopped(BaseException):
    """A run has come to the site that it was to stop at. It is no `Exception`, which the user's code might catch."""


@dataclass(slots=True)
class Decisions:
    forced: Mapping[Site, bool] = field(default_factory=dict)
    last: Site | None = None
    made: dict[Site, list[Decision]] = field(default_factory=dict)
