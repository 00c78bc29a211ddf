"""The search for the largest batch that fits. Each try runs the model, so it interpolates."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count

from modelkiln_service.shapes.domains import Domain

_INTERPOLATIONS = 8
_MOST_GROWTH = 1 << 12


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
