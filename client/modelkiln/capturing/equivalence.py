"""Whether two runs at the same sizes compute the same, though they took different branches."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch

from modelkiln.capturing.merging import are_equal, lined_up
from modelkiln.capturing.steps import ASSUME, ModuleCall, Step, Value, mapped, steps_behind

# These move elements, or reduce to that where a size is degenerate, so one trial on random data speaks for all data.
_MAY_DIFFER = frozenset(
    """getitem assign pad cat concat view reshape flatten unflatten permute transpose contiguous clone to float type_as
    squeeze unsqueeze expand repeat roll narrow split interpolate scaled_dot_product_attention
    """.split()  # noqa: SIM905
)
_MOST_ELEMENTS = 1 << 24


class _DifferentError(Exception):
    pass


def are_identical(one: ModuleCall, other: ModuleCall) -> bool:
    """Whether their results come from the same steps. That holds at any sizes."""
    return _Comparison(may_try=False).holds(one, other)


def agree(one: ModuleCall, other: ModuleCall) -> bool:
    """Whether the steps that they do not share give equal tensors, when they are tried on random ones."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        return _Comparison(may_try=True).holds(one, other)


class _Comparison:
    def __init__(self, *, may_try: bool) -> None:
        self.may_try = may_try
        self.same: dict[Value, Value] = {}
        """For each value that is known to be in both runs, one name for it."""
        self.real: dict[object, Any] = {}

    def holds(self, one: ModuleCall, other: ModuleCall) -> bool:
        for ours, theirs in zip(one.arguments.values(), other.arguments.values(), strict=True):
            self.join(ours, theirs)
        for first, second in _step_pairs(one, other):
            if (
                first.name != ASSUME
                and first.obstacle == second.obstacle
                and self.equal([first.args, first.kwargs], [second.args, second.kwargs])
            ):
                for ours, theirs in zip(first.results, second.results, strict=True):
                    self.join(ours, theirs)
        return self.equal(one.returns, other.returns)

    def join(self, ours: Value, theirs: Value) -> None:
        self.same[theirs] = self.same.setdefault(ours, ours)

    def equal(self, one: Any, other: Any) -> bool:
        if isinstance(one, dict) and isinstance(other, dict):
            return one.keys() == other.keys() and all(self.equal(each, other[name]) for name, each in one.items())
        if isinstance(one, list | tuple) and isinstance(other, list | tuple):
            return len(one) == len(other) and all(map(self.equal, one, other))
        if isinstance(one, slice) and isinstance(other, slice):
            return self.equal([one.start, one.stop, one.step], [other.start, other.stop, other.step])
        if are_equal(*(self.same.get(each, each) if isinstance(each, Value) else each for each in (one, other))):
            return True
        tensors = [each for each in (one, other) if isinstance(each, Value) and each.dtype]
        if not self.may_try or len(tensors) == 1:
            return False
        if not tensors:
            return are_equal(*(each.number if isinstance(each, Value) else each for each in (one, other)))
        if (one.shape, one.dtype) != (other.shape, other.dtype) or not self.tried(one, other):
            return False
        self.same[other] = self.same.get(one, one)
        return True

    def tried(self, one: Value, other: Value) -> bool:
        try:
            return torch.allclose(self.computed(one).double(), self.computed(other).double(), rtol=1e-6, atol=1e-6)
        except (_DifferentError, RuntimeError, IndexError, ValueError):
            return False

    def is_given(self, value: Value) -> bool:
        """Data that both runs have, for which random numbers stand. What follows from sizes alone is worked out."""
        return (
            value.dtype is None
            or value.step is None
            or (value.from_data and value in self.same and value not in self.real)
        )

    def is_pending(self, value: Value) -> bool:
        """Whether a value is still to be computed. Raises at a step that may not be run, to cut a long walk short."""
        if self.is_given(value) or value in self.real:
            return False
        assert value.step
        if not value.step.function or (value.from_data and value.step.name.rpartition(".")[2] not in _MAY_DIFFER):
            raise _DifferentError
        return True

    def computed(self, value: Value) -> torch.Tensor:
        for step in steps_behind([value] if self.is_pending(value) else [], self.is_pending):
            assert step.function
            args, kwargs = mapped(step.args, self.operand), mapped(step.kwargs, self.operand)
            torch.default_generator.manual_seed(0)
            result = step.function(*args, **kwargs)
            self.real.update(step.paired(result))
        tensor: torch.Tensor = self.operand(value)
        return tensor

    def operand(self, value: Any) -> Any:
        if not isinstance(value, Value):
            return value
        if value.dtype is None or not self.is_given(value):
            return value.number if value.dtype is None else self.real[value]
        if value.held is not None and not value.from_data:
            return value.held
        key = (id(value.held) if value.held is not None else self.same.get(value, value),)
        if key not in self.real:
            if math.prod(value.shape) > _MOST_ELEMENTS:
                raise _DifferentError
            draw = torch.randn(value.shape, generator=torch.Generator().manual_seed(len(self.real)))
            self.real[key] = (draw if value.dtype.is_floating_point else draw > 0).to(value.dtype)
        return self.real[key]


def _step_pairs(one: ModuleCall, other: ModuleCall) -> Iterator[tuple[Step, Step]]:
    for ours, theirs in lined_up(one, other):
        if isinstance(ours, ModuleCall) and theirs:
            yield from _step_pairs(ours, theirs)
        elif ours and theirs:
            yield ours, theirs
