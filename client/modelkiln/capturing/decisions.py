"""The comparisons of sizes that a run makes, by where they are in the code. A run can be told how some come out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from modelkiln.capturing.steps import Step, Value

Site = tuple[CodeType, int]
"""One instruction."""


class Decision(NamedTuple):
    left: Value
    sign: str
    right: Any
    """A Value, or a plain number."""
    holds: bool
    """At the run's sizes, whatever it was told."""
    outcome: bool
    assumption: Step

    @property
    def numbers(self) -> list[float]:
        return [each.number if isinstance(each, Value) else each for each in (self.left, self.right)]

    @property
    def general(self) -> bool:
        """The outcome for a size that is unequal, or larger; or that is odd, since that is when code pads."""
        step = self.left.step
        is_odd = step and step.name == "%" and step.args[1] == 2 and self.right == 1 and self.sign in ("==", "!=")
        return self.sign == "==" if is_odd else self.sign in ("!=", ">", ">=")

    @property
    def depth(self) -> float:
        """For the special outcome: how far it is from the last size that has it, which is the edge."""
        left, right = self.numbers
        return 0 if self.sign in ("==", "!=") else right - (self.sign in ("<", ">=")) - left


class Stopped(BaseException):
    """A run has come to the site that it was to stop at. It is no `Exception`, which the user's code might catch."""


@dataclass(slots=True)
class Decisions:
    forced: Mapping[Site, bool] = field(default_factory=dict)
    last: Site | None = None
    made: dict[Site, list[Decision]] = field(default_factory=dict)
