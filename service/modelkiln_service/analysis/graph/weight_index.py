"""Finds the weights of a graph by their paths, for ties."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, islice

from modelkiln_service.analysis.context import AlreadyReported
from modelkiln_service.catalog.initialisers import Weight
from modelkiln_service.plan.model import Layer, Step, join, place

_MOST_LISTED = 2000


class WeightIndex:
    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self._positions: defaultdict[str, list[int]] = defaultdict(list)
        for position, step in enumerate(steps):
            for name in {step.id, step.attribute}:
                self._positions[name].append(position)
        self._inner: dict[int, WeightIndex] = {}
        self._own: dict[int, dict[str, Weight]] = {}

    def find(self, path: str) -> tuple[str, Weight] | None:
        """The weight and its key. Each part of the path may be a step's id, or else its attribute."""
        heads = accumulate(path.split("."), "{}.{}".format)
        found = [(position, head) for head in heads for position in self._positions.get(head, ())]
        for position, head in sorted(found, key=lambda each: (each[1] != self._steps[each[0]].id, each[0])):
            step, rest = self._steps[position], path[len(head) + 1 :]
            if step.operation is None:
                raise AlreadyReported
            if isinstance(step.operation, Layer):
                if weight := self._weights_of(step.operation).get(rest):
                    return join(step.attribute, weight.name), weight
            elif inner := self._within(step).find(rest):
                return join(step.attribute, inner[0]), inner[1]
        return None

    @cached_property
    def listed(self) -> list[tuple[Step, str]]:
        """The first paths, each after its step, for a hint."""
        every = ((step, join(path, weight.name)) for step in self._steps for path, _, weight in weights_within(step))
        return list(islice(every, _MOST_LISTED))

    def _weights_of(self, layer: Layer) -> dict[str, Weight]:
        if id(layer) not in self._own:
            self._own[id(layer)] = {name: w for w in reversed(layer.weights) for name in (w.name, *w.aliases)}
        return self._own[id(layer)]

    def _within(self, step: Step) -> WeightIndex:
        if id(step.operation) not in self._inner:
            self._inner[id(step.operation)] = WeightIndex(step.contents)
        return self._inner[id(step.operation)]


def weights_within(step: Step, key: str = "") -> Iterator[tuple[str, str, Weight]]:
    """With the path and the key of the node that holds each."""
    for placed in place(step, "", key):
        for weight in placed.operation.weights if isinstance(placed.operation, Layer) else ():
            yield placed.path, placed.key, weight
