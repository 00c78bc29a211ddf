"""The search for the largest batch that fits. Each try runs the model, so it interpolates."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import count

from modelkiln_service.memory.job import TrainingJob
from modelkiln_service.plan.model import Plan
from modelkiln_service.shapes import Constraints, symbol
from modelkiln_service.shapes.domains import Domain

_INTERPOLATIONS = 8
_MOST_GROWTH = 1 << 12


class _BatchRefused(Exception):
    """By a constraint that the symbol's domain cannot express, such as a large modulus."""


class Batches:
    """A request's sizes, with the batch left free: the first axis of the first input, if that is a symbol."""

    def __init__(self, plan: Plan, job: TrainingJob) -> None:
        self._constraints = plan.constraints
        self._sizes = _fixed(plan.sizes)
        first = next((each.shape for each in job.inputs(plan).values()), ())
        self.symbol = str(first[0]) if first and str(first[0]) in self._sizes else ""
        self.given = self._sizes.get(self.symbol, 0)
        self.is_searchable = True

    def sizes_at(self, batch: int) -> dict[str, int]:
        if batch == self.given:
            return self._sizes
        constraints = self._at_other_sizes.copy()
        if not constraints.fix(self.symbol, batch):
            raise _BatchRefused
        return self._sizes | _fixed(constraints)

    def largest(self, peak_at: Callable[[int], int], memory_bytes: int) -> int | None:
        if not self.symbol:
            return None
        only = self._at_other_sizes.simplify(symbol(self.symbol))
        allowed = Domain(only, only) if isinstance(only, int) else self._at_other_sizes.domains[self.symbol]
        try:
            try:
                return largest_batch(peak_at, allowed, self.given, memory_bytes)
            except ValueError:  # BatchNorm cannot train on a batch of one.
                allowed = replace(allowed, low=next(allowed.upward_from(2), allowed.low))
                return largest_batch(peak_at, allowed, self.given, memory_bytes)
        except _BatchRefused:
            self.is_searchable = False
            return None

    @cached_property
    def _at_other_sizes(self) -> Constraints:
        """Leaves free the batch, and the sizes that follow from it, as N does where N == B * T."""
        constraints, with_batch = self._constraints.copy(), self._constraints.copy()
        with_batch.fix(self.symbol, self.given)
        for name, size in self._sizes.items():
            if not isinstance(with_batch.simplify(symbol(name)), int):
                constraints.fix(name, size)
                with_batch.fix(name, size)
        return constraints


def _fixed(constraints: Constraints) -> dict[str, int]:
    sizes = {name: constraints.simplify(symbol(name)) for name in constraints.domains}
    return {name: size for name, size in sizes.items() if isinstance(size, int)}


def largest_batch(peak_at: Callable[[int], int], allowed: Domain, start: int, memory_bytes: int) -> int:
    """Zero if none fits. The peak is the highest of several straight lines in the batch, so few tries find it."""
    peaks = {start: peak_at(start)}
    for attempt in count():
        low = max((batch for batch, peak in peaks.items() if peak <= memory_bytes), default=0)
        high = min((batch for batch, peak in peaks.items() if peak > memory_bytes), default=allowed.high + 1)
        above = next(allowed.upward_from(low + 1), high)
        if above >= high:
            break
        guess = _crossing(peaks, memory_bytes) if attempt < _INTERPOLATIONS else (low + high) // 2
        guess = min(max(guess, above), high - 1, max(peaks) * _MOST_GROWTH)
        batch = next(each for each in range(guess, above - 1, -1) if each in allowed)
        peaks[batch] = peak_at(batch)
    return low


def _crossing(peaks: dict[int, int], memory_bytes: int) -> int:
    """Where a line through two tries meets the limit: the nearest two that are over it, or else two under it."""
    tries = sorted(peaks.items())
    over = [each for each in tries if each[1] > memory_bytes]
    # With one try, take all of the peak to grow with the batch.
    pair = over[:2] if len(over) > 1 else [(0, 0), *(tries[: len(tries) - len(over)] or over)][-2:]
    (first, first_peak), (second, second_peak) = pair
    if second_peak <= first_peak:
        return 0 if len(over) > 1 else second * _MOST_GROWTH
    return first + (memory_bytes - first_peak) * (second - first) // (second_peak - first_peak)
