"""Sample inputs on which a model is captured and its file is verified."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from modelkiln.torch_compat import optimized_execution
from modelkiln_service.backends.verification.sizes import Sizes
from modelkiln_service.example_inputs import UNIFORM, constant, seeded_inputs
from modelkiln_service.plan.model import Plan

Forward: TypeAlias = Callable[..., Tensor | Sequence[Tensor]]
"""The eager model, or a file that has been loaded."""

_MAGNITUDES = {"zero": 0, "tiny": 1e-12, "large": 50, "huge": 1e6}


class SampleKind(Enum):
    """What a sample varies."""

    DATA = auto()
    EXTREME = auto()
    OPTIONAL = auto()
    SIZE = auto()


class Sample(NamedTuple):
    kind: SampleKind
    sizes: Sizes
    inputs: Sequence[Tensor | None]
    where: str
    """Continues "the file is wrong ..."."""
    symbol: str = ""
    """The symbol that was moved from its typical size."""
    calls: int = 1

    def arguments(self) -> tuple[Any, ...]:
        """Copies, since a model may write to its inputs."""
        return tuple(None if tensor is None else tensor.clone() for tensor in self.inputs)

    def run(self, forward: Forward, model: nn.Module, seed: int = 0) -> Sequence[Tensor]:
        """Restores the buffers afterwards: an exported program shares the model's, and is yet to be saved."""
        owner = forward if isinstance(forward, torch.jit.ScriptModule) else model
        saved = [(buffer, buffer.clone()) for buffer in owner.buffers()]
        with torch.no_grad(), torch.random.fork_rng(devices=[]), optimized_execution(False):
            torch.manual_seed(seed)
            try:
                *_, results = [forward(*self.arguments()) for _ in range(self.calls)]
            finally:
                for buffer, value in saved:
                    buffer.copy_(value)
        return [results] if isinstance(results, Tensor) else results


def ordinary_sample(plan: Plan, sizes: Sizes, integer: int = 0) -> Sample:
    """Floats are valid probabilities, and booleans are false, which masks nothing. Optional inputs are included."""
    inputs = seeded_inputs(plan.inputs, sizes, UNIFORM, constant(0), constant(integer))
    return Sample(SampleKind.DATA, sizes, inputs, "on ordinary data")


def varied_sample(plan: Plan, sizes: Sizes) -> Sample:
    """Floats of either sign, and masks that hide some positions, to reach what an ordinary sample does not."""
    return Sample(SampleKind.DATA, sizes, seeded_inputs(plan.inputs, sizes), "on other data")


def extreme_samples(plan: Plan, sizes: Sizes) -> dict[str, Sample]:
    """Varied samples whose floats are zero, tiny, large or huge, by that name. A model that takes no float has none."""
    inputs = seeded_inputs(plan.inputs, sizes)

    def scaled(tensor: Tensor, magnitude: float) -> Tensor:
        return tensor * min(magnitude, torch.finfo(tensor.dtype).max / 8) if tensor.is_floating_point() else tensor

    return {
        name: Sample(SampleKind.EXTREME, sizes, [scaled(each, magnitude) for each in inputs], f"on {name} values")
        for name, magnitude in _MAGNITUDES.items()
        if any(each.is_floating_point() for each in inputs)
    }
