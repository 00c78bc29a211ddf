"""Normal sampling by inverse CDF, with results that are bit-identical on every CPU.

The usual methods call `log` or `exp`, whose last bit depends on the CPU and the C library, and NumPy may change its
own in any release. Here a value is the distribution's quantile at a random probability, read from a table of straight
lines. Only IEEE 754's basic operations are used, one to a NumPy call so that none can be fused, and those are exact.

A random int32 stands for the probability of a tail: its sign says which, and its magnitude over 2**32 how much. As a
float32, its upper 16 bits (sign, exponent and 7 of the mantissa) choose the line. That gives 128 lines to each halving
of the probability, so they crowd into the tails, where the quantile bends. Values are within 2e-5 standard deviations
of the true quantile, and reach 6.2 standard deviations.

Truncation is only another table, so no draw is ever rejected, however far into a tail the bounds lie.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from modelkiln.weights.elements import Array, scratch

_NEGATIVE = 0x8000
_FIRST_LINE, _LAST_LINE = 0x3F80, 0x4F00  # The upper halves of 1.0 and of 2.0**31.
_GRID_STEPS = 1 << 14
_NEGLIGIBLE = 80.0
"""Where the square of a value passes that of the likeliest by this much, the density has fallen by e**-40."""
_LN2 = 0.6931471805599453


class Quantiles(NamedTuple):
    intercepts: Array
    slopes: Array

    def draw(self, bits: Array, out: Array) -> None:
        """Writes a float32 for each random int32, and reuses the memory of those."""
        np.copyto(out, bits, casting="unsafe")
        lines = np.right_shift(out.view(np.uint32), 16, out=scratch("lines", len(out), np.intp))
        # Every line is in the table, and "wrap" is the mode that checks that fastest.
        out *= self.slopes.take(lines, out=bits.view(np.float32), mode="wrap")
        out += self.intercepts.take(lines, out=bits.view(np.float32), mode="wrap")


@lru_cache(maxsize=32)
def normal_quantiles(peak: float = 0.0, below: float = math.inf, above: float = math.inf) -> Quantiles:
    """For a standard normal cut to `[peak - below, peak + above]`, less `peak`, its likeliest value.

    Measuring from the peak keeps the precision where the bounds are far from zero.
    """
    reach = _NEGLIGIBLE / (math.sqrt(peak * peak + _NEGLIGIBLE) + abs(peak))
    low, high = -min(below, reach), min(above, reach)
    grid = low + np.arange(_GRID_STEPS + 1) * ((high - low) / _GRID_STEPS)
    middles = (grid[:-1] + grid[1:]) / 2
    masses = _exp(-middles * (middles / 2 + peak))

    lines = np.arange(_FIRST_LINE, _LAST_LINE + 1, dtype=np.uint32)
    knots = (np.append(lines, lines[-1:] + 1) << 16).view(np.float32).astype(np.float64)
    intercepts, slopes = np.zeros((2, 1 << 16), np.float32)
    # Each tail is summed from its own end, since a probability near 1 has no digits to spare.
    for sign, offset, step in ((1, 0, 1), (-1, _NEGATIVE, -1)):
        quantiles = _invert(grid[::step], masses[::step], knots / 2**32)
        slope = np.diff(quantiles) / np.diff(knots)
        slopes[lines + offset] = slope * sign
        intercepts[lines + offset] = quantiles[:-1] - slope * knots[:-1]
    # Zero has no exponent to look up, and is taken for one.
    intercepts[0] = intercepts[_FIRST_LINE] + slopes[_FIRST_LINE]
    return Quantiles(intercepts, slopes)


def _invert(grid: Array, masses: Array, probabilities: Array) -> Array:
    """Where along the grid each probability has been gathered, given the mass between each pair of its points."""
    gathered = np.append(0.0, np.cumsum(masses))
    wanted = probabilities * gathered[-1]
    step = np.searchsorted(gathered, wanted) - 1
    points: Array = grid[step] + (wanted - gathered[step]) / masses[step] * (grid[step + 1] - grid[step])
    return points


def _exp(exponents: Array) -> Array:
    twos = np.rint(exponents / _LN2)
    rest = exponents - twos * _LN2
    series = np.ones_like(rest)
    for term in range(12, 0, -1):
        series = 1 + series * rest / term
    powers: Array = np.ldexp(series, twos.astype(np.int32))
    return powers
