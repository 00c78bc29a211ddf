"""The trace in memory: single-assignment values, the steps that make them, and the module calls around those."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

ASSUME = "assume"
CHOICE = "choice"
GETITEM = "getitem"
ASSIGN = "assign"
KEEP_VALUES = ("Tensor.to", "Tensor.type_as", "Tensor.float", "Tensor.contiguous", "Tensor.detach")


class Place(NamedTuple):
    file: str = ""
    line: int = 0


class Obstacle(NamedTuple):
    """Something that a spec cannot say."""

    place: Place
    message: str
    """Continues "module attn (Attention) ..."."""
    module: torch.nn.Module | None = None


@dataclass(eq=False, slots=True)
class Value:
    """A tensor, or a number if it has no dtype."""

    step: Step | None = None
    dtype: torch.dtype | None = None
    shape: tuple[int, ...] = ()
    number: int | float = 0
    """What a number is, at the sizes of this run."""
    held: torch.Tensor | None = None
    """The parameter, buffer or other tensor that was there before the run."""
    from_data: bool = False
    """Whether its elements depend on an input's, on a weight or on a random draw."""
    from_sizes: bool = False
    """Whether it, or its shape, may depend on the sizes of the inputs."""
    differentiable: bool = False
    under_no_grad: bool = False


@dataclass(eq=False, slots=True)
class Step:
    name: str
    """`F.pad`, an operator's sign, a function of numbers such as `size`, or one of this module's constants."""
    args: list[Any]
    """Values and plain data, in lists and slices."""
    kwargs: dict[str, Any]
    place: Place
    results: list[Value] = field(default_factory=list)
    function: Callable[..., Any] | None = None
    """What computes it from real tensors, without changing them."""
    variable: str = ""
    """The name that the user's code gives the result."""
    obstacle: Obstacle | None = None
    """Why no spec can say it. That matters only if its result is used."""

    def operands(self) -> Iterator[Value]:
        return values_in([self.args, self.kwargs])

    @property
    def index(self) -> tuple[Any, ...]:
        """What stands between the brackets of a GETITEM or an ASSIGN."""
        return self.args[1] if isinstance(self.args[1], tuple) else (self.args[1],)

    def paired(self, result: Any) -> Iterator[tuple[Value, Any]]:
        """Each of its results with its part of what `function` returned."""
        return zip(self.results, [result] if isinstance(result, torch.Tensor) else result, strict=True)


@dataclass(eq=False, slots=True)
class ModuleCall:
    module: torch.nn.Module
    place: Place
    arguments: dict[str, Any] = field(default_factory=dict)
    returns: dict[str, Any] = field(default_factory=dict)
    steps: list[Step | ModuleCall] = field(default_factory=list)
    follows_mode: bool = True
    """Whether `train()` and `eval()` on the whole model reach this module."""


@dataclass(frozen=True, slots=True)
class Choice:
    """An argument that differs between training and evaluation, or between the runs with and without an input."""

    if_so: Any
    otherwise: Any
    present: Value | None = None
    """The optional input."""


@dataclass(frozen=True, slots=True)
class FollowsDtype:
    """An argument that changes with the model's dtype."""

    formula: str
    traced: Any


def values_in(argument: Any) -> Iterator[Value]:
    match argument:
        case Value():
            yield argument
        case list() | tuple():
            for item in argument:
                yield from values_in(item)
        case dict():
            yield from values_in(list(argument.values()))
        case slice():
            yield from values_in([argument.start, argument.stop, argument.step])
        case Choice():
            yield from values_in([argument.if_so, argument.otherwise, argument.present])


def mapped(argument: Any, change: Callable[[Any], Any]) -> Any:
    """The argument with each leaf changed. Lists, tuples, dicts and slices keep their form."""
    if isinstance(argument, list):
        return [mapped(item, change) for item in argument]
    if isinstance(argument, tuple):
        return tuple(mapped(item, change) for item in argument)
    if type(argument) is dict:
        return {name: mapped(item, change) for name, item in argument.items()}
    if type(argument) is slice:
        return slice(*mapped([argument.start, argument.stop, argument.step], change))
    if type(argument) is Choice:
        return Choice(*mapped([argument.if_so, argument.otherwise, argument.present], change))
    return change(argument)


def all_steps(call: ModuleCall) -> Iterator[Step]:
    for step in call.steps:
        if isinstance(step, ModuleCall):
            yield from all_steps(step)
        else:
            yield step


def steps_behind(values: Iterable[Value], follow: Callable[[Value], bool] = lambda value: True) -> list[Step]:
    """The steps that these values are computed by, each after those that it reads."""
    ordered: dict[Step, None] = {}
    seen: set[Step] = set()
    stack = [(value.step, False) for value in values if value.step]
    while stack:
        step, is_ready = stack.pop()
        if is_ready:
            ordered[step] = None
        elif step not in seen:
            seen.add(step)
            stack.append((step, True))
            stack += reversed([(value.step, False) for value in step.operands() if value.step and follow(value)])
    return list(ordered)
