"""Concrete values for a model's symbolic sizes, at which it is captured and verified."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import TypeAlias

from modelkiln_service.plan.model import Plan
from modelkiln_service.shapes import Constraints, Symbolic, evaluate, symbol

Sizes: TypeAlias = Mapping[str, int]

_DOUBLINGS = 12


@lru_cache(maxsize=1)
def typical_sizes(plan: Plan) -> Sizes:
    """Distinct sizes at which no axis anywhere in the model is 1 by accident, since torch would broadcast it."""
    operations = {placed.operation for placed in plan.walk()}
    axes = {size for each in operations for tensor in each.outputs.values() for size in tensor.shape}
    varying = [size for size in map(plan.constraints.resolve, axes) if isinstance(size, Symbolic)]
    floors = dict.fromkeys(plan.constraints.domains, 3)
    growable = [size for size in varying if plan.constraints.bounds(size)[1] > 1]
    tried: list[tuple[int, dict[str, int]]] = []
    for _ in range(_DOUBLINGS):
        sizes = plan.constraints.example(floors)
        too_small = [size for size in growable if evaluate(size, sizes) < 2]
        tried.append((len(too_small), sizes))
        if not too_small:
            break
        floors |= {name: 2 * max(floors[name], sizes[name]) for size in too_small for name in _growing(size, sizes)}
    return min(tried, key=lambda attempt: attempt[0])[1]


def _growing(size: Symbolic, sizes: dict[str, int]) -> Iterable[str]:
    """The symbols that make a size larger: of `T - S`, only T."""
    alone = [name for name in size.symbols if evaluate(size, sizes | {name: sizes[name] << _DOUBLINGS}) >= 2]
    return alone or size.symbols


def least_sizes(constraints: Constraints) -> Sizes:
    constraints = constraints.copy()
    for name in constraints.domains:
        constraints.fix(name, constraints.bounds(symbol(name))[0])
    return constraints.example()


def largest_tensor(plan: Plan, sizes: Sizes) -> int:
    """The most elements in any input, or in any node's result."""
    results = (tensor for placed in plan.walk() for tensor in placed.operation.outputs.values())
    shapes = {tensor.shape for tensor in (*plan.inputs.values(), *results)}
    return max(math.prod(evaluate(size, sizes) for size in shape) for shape in shapes)


def spelled(sizes: Sizes) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())
