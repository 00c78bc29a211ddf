"""Reads the elements of a small tensor that was made from sizes, as traced numbers, so that those sizes stay free.

Code that was written for `torch.jit.trace` does its arithmetic on sizes so: `torch.tensor([h, w]).prod().item()`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from itertools import accumulate
from operator import add, mul
from typing import Any

import torch

from modelkiln.capturing.numbers import TracedInt, TracedNumber, plain
from modelkiln.capturing.recording import Recording
from modelkiln.capturing.steps import ASSIGN, GETITEM, Step, Value, mapped, steps_behind, values_in

_MOST_ELEMENTS = 256
_ARITHMETIC = frozenset(["+", "-", "*", "//", "%"])
_CONDITIONS = frozenset(["==", "!=", "<", "<=", ">", ">=", "&", "|"])
_MOVES = frozenset(
    [GETITEM, ASSIGN, "cat", "stack", "view", "reshape", "flatten", "squeeze", "unsqueeze", "unbind", "flip", "clone"]
)
_UNCHANGED = frozenset(["to", "long", "int", "type_as", "contiguous", "detach"])
_FROM_LISTS = frozenset(["tensor", "as_tensor", "new_tensor", "scalar_tensor"])


class _Unknown(Exception):
    """A step is none that is followed here."""


def size_elements(value: Value, recording: Recording) -> Any:
    """What `tolist` gives of a tensor that does not depend on data. If it must, this pins the sizes behind it."""
    try:
        reader = _Reader(recording)
        for step in steps_behind([value], _is_followed) if _is_followed(value) else ():
            reader.follow(step)
        return mapped(reader.positions[value].tolist(), reader.numbers.__getitem__)
    except (_Unknown, KeyError):
        return recording.computed(value).tolist()


def flattened(elements: Any) -> list[Any]:
    return [each for part in elements for each in flattened(part)] if isinstance(elements, list) else [elements]


def _is_followed(value: Value) -> bool:
    return value.dtype is not None and value.from_sizes and not value.from_data


def _check_small(value: Value) -> None:
    """Floats are left out, since a tensor rounds them otherwise than Python does."""
    if value.dtype not in (torch.int64, torch.int32, torch.bool) or math.prod(value.shape) > _MOST_ELEMENTS:
        raise _Unknown


class _Reader:
    """Each tensor is stood for by the positions of its elements in `numbers`, so torch itself can move them about."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.numbers: list[Any] = []
        self.positions: dict[Value, torch.Tensor] = {}

    def follow(self, step: Step) -> None:
        for value in step.results:
            _check_small(value)
        result = self._result(step, step.name.rpartition(".")[2])
        self.positions.update(step.paired(result))

    def _result(self, step: Step, name: str) -> Any:
        assert step.function
        first, *others = step.args or [None]
        shape = step.results[0].shape
        is_bool = step.results[0].dtype is torch.bool
        if name in _FROM_LISTS and len(step.args) > (name == "new_tensor") and not is_bool:
            return torch.tensor(mapped(step.args[name == "new_tensor"], lambda each: self._of(each).tolist()))
        if name in _UNCHANGED and not is_bool and first.dtype is not torch.bool:
            return self._of(first)
        if name in (_CONDITIONS if is_bool else _ARITHMETIC):
            operands = [self._row(self._of(each).expand(shape)) for each in step.args]
            return self._new(list(map(step.function, *operands)), shape)
        written = [self._of(others.pop())] if name == ASSIGN else []
        if any(values_in([others, step.kwargs])):
            raise _Unknown
        if name in _MOVES:
            return step.function(mapped(first, self._of), *others, *written, **step.kwargs)
        if name == "new_zeros":
            return self._new([0] * math.prod(shape), shape)
        return self._reduced(name, self._of(first), [*others, *step.kwargs.values()], shape)

    def _reduced(self, name: str, positions: torch.Tensor, options: list[Any], shape: tuple[int, ...]) -> torch.Tensor:
        folds: dict[str, Callable[[list[Any]], Any]] = {
            "sum": lambda row: reduce(add, row, 0),
            "prod": lambda row: reduce(mul, row, 1),
            **dict.fromkeys(("all", "_is_all_true"), all),
            "any": any,
        }
        match options:
            case [] if name in ("min", "max"):
                return self._new([reduce(partial(self._extreme, name), self._row(positions))], shape)
            case [] if name in folds:
                rows = positions.reshape(1, -1)
            case [int(axis)] if name in folds and positions.dim():
                rows = positions.movedim(axis, -1).reshape(-1, positions.shape[axis])
            case [0 | -1] if name == "cumsum" and positions.dim() == 1:
                return self._new(list(accumulate(self._row(positions))), shape)
            case _:
                raise _Unknown
        return self._new([folds[name](self._row(row)) for row in rows], shape)

    def _row(self, positions: torch.Tensor) -> list[Any]:
        return [self.numbers[at] for at in positions.flatten().tolist()]

    def _extreme(self, name: str, *pair: Any) -> TracedNumber:
        return self.recording.number(name, list(pair), (min if name == "min" else max)(map(plain, pair)))

    def _of(self, argument: Any) -> torch.Tensor:
        if type(argument) in (int, bool):
            return self._new([argument], ())
        if not isinstance(argument, Value) or argument.from_data:
            raise _Unknown
        if argument.dtype is None and type(argument.number) is int:
            return self._new([TracedInt(self.recording, argument)], ())
        if argument in self.positions:
            return self.positions[argument]
        _check_small(argument)
        return self._new(self.recording.computed(argument).flatten().tolist(), argument.shape)

    def _new(self, numbers: list[int | TracedNumber], shape: tuple[int, ...]) -> torch.Tensor:
        self.numbers += numbers
        return torch.arange(len(self.numbers) - len(numbers), len(self.numbers), device="cpu").view(shape)
