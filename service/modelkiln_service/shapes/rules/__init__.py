"""Shape rules that a layer and the formula function for the same op share, one module an op.

A rule reads its tensors from `checker.inputs`, adds its constraints and multiply-accumulates, and returns the output's
type. Its callers check only how their own params are spelled. Params that are at odds whatever the input are returned
as `Conflict`s, since a layer reports those even where its input is unknown.
"""

from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Conflict(NamedTuple):
    """A param whose value is at odds with the others."""

    param: str
    reason: str
    """Continues "has stride 2, ..."."""
    hint: str


def spread(value: T | tuple[T, ...], axes: int) -> tuple[T, ...]:
    """One item for each axis, from a tuple or from one item for all."""
    return value if isinstance(value, tuple) else (value,) * axes
