"""Finds the steps of a Plan that hold tied or shared tensors, without expanding the rest."""

from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from modelkiln_service.catalog.initialisers import Weight
from modelkiln_service.plan.model import Layer, Plan, Step, join


class Holder(NamedTuple):
    """A node's use of a tensor."""

    path: str
    key: str
    layer: Layer
    weight: Weight


def joined_steps(plan: Plan) -> Iterator[tuple[str, str, Step]]:
    """Each after its path and its key."""
    keys = [key.split(".") for key in {*plan.aliases, *plan.aliases.values(), *plan.later_calls.values()}]
    return _steps(plan.root.steps, "", "", {".".join(parts[: end + 1]) for parts in keys for end in range(len(parts))})


def joined_tensors(plan: Plan) -> Iterator[tuple[Holder, Holder]]:
    """Each use of a tensor that another node owns, with the owner's."""
    holders = [
        Holder(path, join(key, weight.name), step.operation, weight)
        for path, key, step in joined_steps(plan)
        if isinstance(step.operation, Layer)
        for weight in step.operation.weights
    ]
    first = {each.key: each for each in reversed(holders)}
    yield from ((first[alias], first[owner]) for alias, owner in plan.aliases.items())
    for each in holders:
        if each is not first[each.key]:  # A later call has the owner's key, so it goes by its path.
            yield each._replace(key=join(each.path, each.weight.name)), first[plan.aliases.get(each.key, each.key)]


def _steps(steps: Sequence[Step], path: str, key: str, prefixes: Set[str]) -> Iterator[tuple[str, str, Step]]:
    """The steps whose keys are among the prefixes, each after its path and its key."""
    for step in steps:
        if (inner := join(key, step.attribute)) in prefixes:
            yield join(path, step.id), inner, step
            yield from _steps(step.contents, join(path, step.id), inner, prefixes)
