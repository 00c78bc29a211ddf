"""Finds the steps of a Plan that hold tied or shared tensors, without expanding the rest."""

from collections.abc import Iterator, Sequence, Set

from modelkiln_service.plan.model import Plan, Step, join


def joined_steps(plan: Plan) -> Iterator[tuple[str, str, Step]]:
    """Each after its path and its key."""
    keys = [key.split(".") for key in {*plan.aliases, *plan.aliases.values()}]
    return _steps(plan.root.steps, "", "", {".".join(parts[: end + 1]) for parts in keys for end in range(len(parts))})


def _steps(steps: Sequence[Step], path: str, key: str, prefixes: Set[str]) -> Iterator[tuple[str, str, Step]]:
    """The steps whose keys are among the prefixes, each after its path and its key."""
    for step in steps:
        if (inner := join(key, step.attribute)) in prefixes:
            yield join(path, step.id), inner, step
            yield from _steps(step.contents, join(path, step.id), inner, prefixes)
