"""Placements: a value is whole on every rank, or each rank holds a shard of it. A rule gives a call's placement."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple, TypeAlias

from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.shapes import TensorType

GATHER_HINT = "do it before the split or after the `rows`, or make the projection `gathered_columns`"


class Content(Enum):
    FEATURES = "split"
    STACK = "split by expert"
    ROWS = "the rows of this rank's experts"
    OFFS = "the offs of this rank's experts"
    SLOTS = "the slots of this rank's experts"


class Shard(NamedTuple):
    """The axis is `parts` equal parts, and a rank holds its own slice of each. None stands for a whole value."""

    axis: int
    """From 0."""
    parts: int = 1
    content: Content = Content.FEATURES
    routing: Hashable = None
    """Which `dispatch` it comes from."""

    @property
    def is_opaque(self) -> bool:
        return self.content in (Content.OFFS, Content.SLOTS)

    def __str__(self) -> str:
        if self.content is not Content.FEATURES:
            return str(self.content.value)
        return f"split on axis {self.axis}{f' in {self.parts} parts' if self.parts > 1 else ''}"


class Value(NamedTuple):
    """A tensor, with the type that the whole of it has."""

    name: str
    type: TensorType
    shard: Shard | None = None
    has_gradient: bool = False

    def __str__(self) -> str:
        return f"{self.name}: {self.type}, {self.shard or 'whole'}"


class Flow(NamedTuple):
    """What gradient a node gives each of its whole operands. A partial one is right only once summed over the ranks."""

    inherited: frozenset[str] = frozenset()
    """These get a partial gradient if the node's whole results do."""
    partial: frozenset[str] = frozenset()
    complete: frozenset[str] = frozenset()
    is_reduced: bool = False
    """Whether a whole result comes from a collective, whose backward needs the complete gradient."""

    @staticmethod
    def union(flows: Iterable[Flow]) -> Flow:
        inherited, partial, complete, reduced = zip(Flow(), *flows, strict=True)
        none: frozenset[str] = frozenset()
        return Flow(none.union(*inherited), none.union(*partial), none.union(*complete), any(reduced))


Counts: TypeAlias = list[tuple[int, str]]
"""Numbers that the degree must divide, each with its noun."""

Axes: TypeAlias = Sequence[int | None]
"""For each axis of an argument, the axis of the result that it runs along. None for one that is needed whole."""


def wrong(message: str, hint: str = GATHER_HINT) -> Problem:
    return Problem(Code.WRONG_ON_SHARD, message, hint)


@dataclass(frozen=True)
class Call:
    """A function or a layer that is given a shard."""

    name: str
    arguments: Mapping[str, Any]
    """By name, with the defaults. A tensor is a `Value`."""
    result: TensorType
    """The first, if there are several."""
    counts: Counts = field(default_factory=list)

    @property
    def input(self) -> Value:
        return next(self.tensors())

    def tensors(self) -> Iterator[Value]:
        for argument in self.arguments.values():
            yield from (item for item in _listed(argument) if isinstance(item, Value))

    def axes(self, name: str = "dim") -> set[int]:
        """Those of the input that an argument names. None names them all."""
        rank, named = self.input.type.rank, self.arguments[name]
        return set(range(rank)) if named is None else {axis % max(rank, 1) for axis in _listed(named)}

    def aligned(self, value: Value, whole: int = 0) -> Axes:
        """As broadcasting aligns a tensor with the result, except that its last `whole` axes are needed whole."""
        axes = range(self.result.rank - value.type.rank, self.result.rank)
        return [*axes[: max(len(axes) - whole, 0)], *[None] * min(whole, len(axes))]

    def follow(self, pairs: Iterable[tuple[Value, Axes]], verb: str = "works across") -> Shard | None:
        """The result's placement, if the call is the same work at each position along the split axis."""
        listed = list(pairs)
        known = {id(value) for value, _ in listed}
        unlisted = [(value, [None] * value.type.rank) for value in self.tensors() if id(value) not in known]
        first: tuple[Value, Shard] | None = None
        for value, axes in (*listed, *unlisted):
            if value.shard is None:
                continue
            if (axis := axes[value.shard.axis]) is None:
                raise wrong(f"{verb} axis {value.shard.axis} of {value.name}, of which a rank has only its share")
            first = first or (value, value.shard._replace(axis=axis))
            if value.shard._replace(axis=axis) != first[1]:
                raise wrong(f"mixes {first[0].name} and {value.name}, which are split differently", "split them alike")
        for value, axes in listed if first else ():
            assert first
            sizes = [size for size, axis in zip(value.type.shape, axes, strict=True) if axis == first[1].axis]
            if value.shard is None and any(size != 1 for size in sizes):
                message = f"mixes the shard {first[0].name} with all {sizes[0]} of {value.name} along the split axis"
                raise wrong(message, "split that too, with `columns` on its projection or `split` on its Parameter")
            if value.shard and len(sizes) > 1:
                raise wrong(f"pairs the split axis of {value.name} with another of its axes")
        return first[1] if first else None


def _listed(argument: Any) -> Sequence[Any]:
    return argument if type(argument) in (list, tuple) else [argument]
