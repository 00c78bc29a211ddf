"""What a run of the model is reduced to: how memory moves in each stretch of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple


class Span(NamedTuple):
    """A stretch of a run, in bytes above the level at its start."""

    rise: int = 0
    """The highest that it gets."""
    change: int = 0
    """Where it ends."""


def in_turn(parts: Iterable[Span | int]) -> Span:
    """The span of one part after another. A number allocates that many bytes, or if negative frees them."""
    rise = level = 0
    for part in parts:
        up, change = (part, part) if isinstance(part, int) else part
        rise, level = max(rise, level + up), level + change
    return Span(rise, level)


@dataclass(slots=True)
class Segment:
    """The run up to the first layer, one call of a layer with what leads to it, or the run after the last.

    A *layer* here is an item of an outermost ModuleList: what FSDP2 wraps, and what a pipeline deals out to stages.
    """

    layer: str = ""
    """Its module's key."""
    input_bytes: int = 0
    forward: Span = field(default_factory=Span)
    backward: Span = field(default_factory=Span)
    saved: Counter[str] = field(default_factory=Counter)
    """The bytes that autograd saves, by the path of the node that saved them first."""
    weights: set[str] = field(default_factory=set)
    """The keys of the parameters and buffers that it reads."""


@dataclass(slots=True)
class Run:
    segments: list[Segment]
    loss: Span = field(default_factory=Span)
    """From the end of the model's forward pass to the start of the backward pass."""
    trained: set[str] = field(default_factory=set)
    """The keys of the parameters that get a gradient."""
    caveats: set[str] = field(default_factory=set)
