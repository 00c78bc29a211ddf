"""Sizes and inputs to run a model on. A recording of one run holds only for sizes like it, so they are chosen well."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import nn

from modelkiln.torch_compat import optimized_execution
from modelkiln_service.diagnostics import Code, Diagnostic
from modelkiln_service.plan.model import Plan
from modelkiln_service.shapes import Constraints, Symbolic, evaluate, symbol

Results: TypeAlias = torch.Tensor | Sequence[torch.Tensor]

_DOUBLINGS = 12
_MAGNITUDES = {"zero": 0, "tiny": 1e-12, "large": 50, "huge": 1e6}
_TOLERANCES = {2: 1e-2, 4: 1e-3, 8: 1e-3}
"""By bytes an element, and of an output's largest value. It tells another computation from another rounding."""


def typical_sizes(plan: Plan) -> dict[str, int]:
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


def least_sizes(plan: Plan) -> dict[str, int]:
    return least_within(plan.constraints)


def least_within(constraints: Constraints) -> dict[str, int]:
    constraints = constraints.copy()
    for size in map(symbol, constraints.domains):
        constraints.equal(size, constraints.bounds(size)[0])
    return constraints.example()


def largest_tensor(plan: Plan, sizes: Mapping[str, int]) -> int:
    """The most elements in any input, or in any node's result."""
    results = (tensor for placed in plan.walk() for tensor in placed.operation.outputs.values())
    shapes = {tensor.shape for tensor in (*plan.inputs.values(), *results)}
    return max(math.prod(evaluate(size, sizes) for size in shape) for shape in shapes)


def example_inputs(plan: Plan, sizes: Mapping[str, int], integer: int = 0) -> tuple[torch.Tensor, ...]:
    """Optional ones included. Floats are valid probabilities, and booleans are false, which masks nothing."""
    generator = torch.Generator().manual_seed(0)
    inputs = []
    for tensor in plan.inputs.values():
        shape = [evaluate(size, sizes) for size in tensor.shape]
        whole = integer if tensor.dtype.is_integer else 0
        values = torch.rand(shape, generator=generator) if tensor.dtype.is_floating else torch.full(shape, whole)
        inputs.append(values.to(getattr(torch, tensor.dtype)))
    return tuple(inputs)


def varied_inputs(plan: Plan, sizes: Mapping[str, int]) -> tuple[torch.Tensor, ...]:
    """Of either sign, and with masks that hide some positions, to reach what `example_inputs` does not."""
    generator = torch.Generator().manual_seed(0)
    return tuple(
        (torch.randn if each.is_floating_point() else partial(torch.randint, 2))(each.shape, generator=generator).to(
            each
        )
        for each in example_inputs(plan, sizes)
    )


def extreme_inputs(plan: Plan, sizes: Mapping[str, int]) -> dict[str, tuple[torch.Tensor, ...]]:
    """Varied inputs whose floats are zero, tiny, large or huge, by that name. A model that takes no float has none."""

    def scaled(tensor: torch.Tensor, magnitude: float) -> torch.Tensor:
        return tensor * min(magnitude, torch.finfo(tensor.dtype).max / 8) if tensor.is_floating_point() else tensor

    inputs = varied_inputs(plan, sizes)
    if not any(each.is_floating_point() for each in inputs):
        return {}
    return {kind: tuple(scaled(each, magnitude) for each in inputs) for kind, magnitude in _MAGNITUDES.items()}


def required_inputs(plan: Plan, file_name: str) -> Iterator[Diagnostic]:
    """A recording has one signature. It is made with every input, as that can do all that the model can."""
    for name, tensor in plan.inputs.items():
        if tensor.optional:
            message = f"the optional input {name} is required by {file_name}, which holds one path through the model"
            yield Diagnostic(Code.FORMAT_CAVEAT, message, hint="remove the input from the spec for a file without it")


def mismatches(actual: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """Which elements differ: all, if the shape or dtype does."""
    if (actual.shape, actual.dtype) != (wanted.shape, wanted.dtype):
        return torch.tensor(True)
    if not wanted.is_floating_point() or not wanted.numel():
        return actual != wanted
    largest = wanted.nan_to_num(0, 0, 0).abs().max().item()
    return ~torch.isclose(actual, wanted, 0, _TOLERANCES[wanted.element_size()] * largest + 1e-5, equal_nan=True)


def spelled(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def results_of(
    call: Callable[..., Results], model: nn.Module, inputs: tuple[torch.Tensor, ...], seed: int = 0
) -> Sequence[torch.Tensor]:
    """Leaves no mark on the model's running statistics, which a recording shares, and which are yet to be saved."""
    saved = [(buffer, buffer.clone()) for buffer in model.buffers()]
    with torch.no_grad(), torch.random.fork_rng(devices=[]), optimized_execution(False):
        torch.manual_seed(seed)
        try:
            results = call(*(tensor.clone() for tensor in inputs))
        finally:
            for buffer, value in saved:
                buffer.copy_(value)
    return [results] if isinstance(results, torch.Tensor) else results
