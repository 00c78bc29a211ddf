"""The heat scale of memory. A box is coloured by its share of its panel, so that every level shows where it goes."""

from bisect import bisect_right

_THRESHOLDS = (0.02, 0.1, 0.25, 0.5)

CAPTION = "Share of its panel's memory in training:"
STEPS = [
    ("heat-0", "none"),
    ("heat-1", f"under {_THRESHOLDS[0]:.0%}"),
    *((f"heat-{step}", f"from {share:.0%}") for step, share in enumerate(_THRESHOLDS, start=2)),
]
"""Each step's CSS class, and its label in the legend."""


def heat_style(held_bytes: int, panel_bytes: int) -> str:
    return STEPS[1 + bisect_right(_THRESHOLDS, held_bytes / panel_bytes) if held_bytes else 0][0]
