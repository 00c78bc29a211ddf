"""The steps of a key rule, and the reader of a list of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from modelkiln.text import plural
from modelkiln.weights.expressions import PLAIN, Operator, Shape
from modelkiln_service.diagnostics import Code, Origin, either, suggest
from modelkiln_service.spec.fields import INT64_LIMIT, Fields, Mapping

MAX_STEPS = 16
MAX_RANK = 16
MAX_PATTERNS = 64
"""In a rule's `from`, or its `to`."""


@dataclass(frozen=True, slots=True)
class Stack:
    index: str


@dataclass(frozen=True, slots=True)
class Unstack:
    index: str


@dataclass(frozen=True, slots=True)
class Concatenate:
    axis: int
    count: int
    sizes: Shape | None
    """None for equal parts."""


@dataclass(frozen=True, slots=True)
class Split:
    axis: int
    count: int
    sizes: Shape | None


@dataclass(frozen=True, slots=True)
class Reshape:
    before: Shape | None
    """Only writing needs it."""
    after: Shape


@dataclass(frozen=True, slots=True)
class Permute:
    axes: Shape


@dataclass(frozen=True, slots=True)
class Cast:
    before: str | None
    after: str


@dataclass(frozen=True, slots=True)
class Calculate:
    operator: Operator
    value: float


@dataclass(frozen=True, slots=True)
class Dequantise:
    format: str


Step: TypeAlias = Stack | Unstack | Concatenate | Split | Reshape | Permute | Cast | Calculate | Dequantise


class StepReader:
    """Reads one rule's steps, and follows the number of tensors and the indices that each leaves."""

    def __init__(self, fields: Fields, count: int, indices: list[str], final_count: int) -> None:
        self.count, self.indices = count, list(indices)
        self._fields, self._final_count = fields, final_count
        self._shape: Shape | None = None
        """The tensors' shape, where an earlier step has stated it."""

    def read(self, data: Any, origin: Origin) -> Step | None:
        """None, with an error, if it is no step."""
        readers: dict[str, Callable[[Any, Origin], Step]] = {
            "stack": self._stack,
            "unstack": self._unstack,
            "concatenate": self._concatenate,
            "split": self._split,
            "reshape": self._reshape,
            "permute": self._permute,
            "cast": self._cast,
            "add": lambda value, at: Calculate("add", self._number(value, at)),
            "scale": self._scale,
            "dequantise": self._dequantise,
        }
        if not isinstance(data, dict) or len(data) != 1:
            self._fields.wrong(data, origin, "one step, such as {split: 0}")
            return None
        ((name, value),) = data.items()
        if name not in readers:
            message = f"{name:.60} is not a step of a key rule"
            self._fields.add(origin.at(name), Code.UNKNOWN_KEY, message, hint=suggest(name[:60], readers))
            return None
        step = readers[name](value, origin.at(name))
        if not isinstance(step, Reshape | Permute | Cast | Calculate):
            self._shape = None
        return step

    def _stack(self, index: Any, origin: Origin) -> Step:
        if index in self.indices:
            self.indices.remove(index)
        else:
            self._fields.wrong(index, origin, "the name of an index in from, such as e for {e}")
        return Stack(index)

    def _unstack(self, index: Any, origin: Origin) -> Step:
        if isinstance(index, str) and index not in self.indices:
            self.indices.append(index)
        else:
            self._fields.wrong(index, origin, "the name of a new index, such as e for {e}")
        return Unstack(index)

    def _concatenate(self, value: Any, origin: Origin) -> Step:
        axis, sizes = self._axis_and_sizes(value, origin)
        count, self.count = self.count, 1
        if sizes is not None and len(sizes) != count:
            self._error(origin, f"concatenate has {plural(len(sizes), 'size')} for {plural(count, 'tensor')}")
        return Concatenate(axis, count, sizes)

    def _split(self, value: Any, origin: Origin) -> Step:
        axis, sizes = self._axis_and_sizes(value, origin)
        if self.count != 1:
            self._error(origin, f"split takes one tensor, and is given {self.count}")
        self.count = len(sizes) if sizes else self._final_count
        return Split(axis, self.count, sizes)

    def _reshape(self, value: Any, origin: Origin) -> Step:
        def shape(sizes: Any, at: Origin) -> Shape:
            found = read_integers(self._fields, sizes, at, -1, MAX_RANK)
            if found.count(-1) > 1:
                self._error(at, "a shape may have only one -1")
            return found

        before, after = self._before_and_after(value, origin, shape)
        step, self._shape = Reshape(self._shape if before is None else before, after), after
        return step

    def _permute(self, value: Any, origin: Origin) -> Step:
        axes = read_integers(self._fields, value, origin, 0, MAX_RANK)
        if sorted(axes) != list(range(len(axes))):
            self._error(origin, f"permute must name each axis from 0 to {len(axes) - 1} once, and is {list(axes)}")
        elif self._shape is not None and len(self._shape) != len(axes):
            self._error(origin, f"permute names {len(axes)} axes, and the reshape before it gives {len(self._shape)}")
        elif self._shape is not None:
            self._shape = tuple(self._shape[axis] for axis in axes)
        return Permute(axes)

    def _cast(self, value: Any, origin: Origin) -> Step:
        return Cast(*self._before_and_after(value, origin, lambda dtype, at: self._choice(dtype, at, PLAIN)))

    def _scale(self, value: Any, origin: Origin) -> Step:
        if not (factor := self._number(value, origin)):
            self._error(origin, "a scale of 0 would erase the tensor")
        return Calculate("multiply", factor)

    def _dequantise(self, value: Any, origin: Origin) -> Step:
        if self.count != 2:
            self._error(origin, f"dequantise takes two tensors, values and scales, and is given {self.count}")
        self.count = 1
        return Dequantise(self._choice(value, origin, ("fp8", "mxfp4")))

    def _axis_and_sizes(self, value: Any, origin: Origin) -> tuple[int, Shape | None]:
        sizes = None
        if isinstance(value, dict):
            entry = self._entry(value, origin, "axis", "sizes")
            if entry.get("sizes") is not None:
                sizes = read_integers(self._fields, entry["sizes"], origin.at("sizes"), 0, MAX_PATTERNS)
            value, origin = entry.get("axis", 0), origin.at("axis")
        if _is_whole(value, -MAX_RANK, MAX_RANK):
            return int(value), sizes
        self._fields.wrong(value, origin, "an axis")
        return 0, sizes

    def _before_and_after(self, value: Any, origin: Origin, read: Callable[[Any, Origin], Any]) -> tuple[Any, Any]:
        if not isinstance(value, dict):
            return None, read(value, origin)
        entry = self._entry(value, origin, "to", "from")
        before = None if entry.get("from") is None else read(entry["from"], origin.at("from"))
        return before, read(entry.get("to"), origin.at("to"))

    def _entry(self, value: Mapping, origin: Origin, *keys: str) -> Mapping:
        return self._fields.known_keys(value, origin, str(origin.path[-1]), keys)

    def _number(self, value: Any, origin: Origin) -> float:
        if (type(value) is int and abs(value) < INT64_LIMIT) or (type(value) is float and math.isfinite(value)):
            return float(value)
        self._fields.wrong(value, origin, "a finite number")
        return 1.0

    def _choice(self, value: Any, origin: Origin, choices: tuple[str, ...]) -> str:
        if value not in choices:
            self._fields.wrong(value, origin, either(choices))
        return str(value)

    def _error(self, origin: Origin, message: str) -> None:
        self._fields.add(origin, Code.INVALID_VALUE, message)


def read_integers(fields: Fields, value: Any, origin: Origin, least: int, most_items: int) -> Shape:
    if not isinstance(value, list | tuple):
        fields.wrong(value, origin, "a list of integers")
        return ()
    if len(value) > most_items:
        message = f"this list may have {most_items} integers, and has {len(value):,}"
        fields.add(origin, Code.INVALID_VALUE, message)
        return ()
    for number, item in enumerate(value):
        if not _is_whole(item, least, INT64_LIMIT):
            fields.wrong(item, origin.at(number), f"an integer of {least} or more")
            return ()
    return tuple(map(int, value))


def _is_whole(value: Any, start: int, stop: int) -> bool:
    """2.0 is, since a formula's division gives it."""
    return type(value) in (int, float) and start <= value < stop and value % 1 == 0
