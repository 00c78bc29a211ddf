"""A limit on the solver's work for a spec that is already known to be invalid."""

from dataclasses import dataclass, field

STEPS = 10_000


class BudgetSpent(Exception):
    """The constraint at hand is left undecided."""


@dataclass(slots=True)
class SearchBudget:
    """A step is a guess, or a relation that is read or rewritten."""

    is_enforced: bool = False
    steps_left: int = field(default_factory=lambda: STEPS)

    def spend(self, steps: int = 1) -> None:
        if self.is_enforced:
            self.steps_left -= steps
            if self.steps_left < 0:
                raise BudgetSpent
