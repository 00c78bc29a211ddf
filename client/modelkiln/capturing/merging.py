"""Merges two runs of one module into the first, by lining up the steps that come from the same lines of code."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from difflib import SequenceMatcher
from typing import Any

import torch

from modelkiln.capturing.steps import (
    ASSUME,
    CHOICE,
    GETITEM,
    KEEP_VALUES,
    Choice,
    FollowsDtype,
    ModuleCall,
    Place,
    Step,
    Value,
    all_steps,
    mapped,
)

_CASTS = ("Tensor.to", "Tensor.type_as")
_WINDOW = 256
_LIMITS = ("min", "max", "eps", "tiny")


class _Merger(ABC):
    def __init__(self, first: ModuleCall, second: ModuleCall) -> None:
        self.same: dict[Value, Value] = {value: first.arguments[name] for name, value in second.arguments.items()}
        """For a value of the second run, the first run's."""

    def ours(self, argument: Any) -> Any:
        return self.same.get(argument, argument) if isinstance(argument, Value) else argument

    def merged(self, one: Any, other: Any) -> Any:
        if type(one) is type(other) and isinstance(one, list | tuple) and len(one) == len(other):
            return type(one)(map(self.merged, one, other))
        if type(one) is dict and type(other) is dict:
            both = {name: self.merged(one[name], other[name]) for name in one if name in other}
            return {**one, **{name: mapped(each, self.ours) for name, each in other.items()}, **both}
        if type(one) is slice and type(other) is slice:
            return slice(*map(self.merged, (one.start, one.stop, one.step), (other.start, other.stop, other.step)))
        other = mapped(other, self.ours)
        return one if are_equal(one, other) else self.differing(one, other)

    @abstractmethod
    def differing(self, one: Any, other: Any) -> Any:
        """What stands for an argument on which the runs differ."""


class _Alternatives(_Merger):
    def __init__(self, first: ModuleCall, second: ModuleCall, present: Value | None = None) -> None:
        super().__init__(first, second)
        self.present = present
        self.choices: dict[tuple[Value | None, Value | None], Value] = {}
        self.call = first

    def merge(self, first: ModuleCall, second: ModuleCall) -> None:
        caller, pairs, first.steps, self.call = self.call, list(lined_up(first, second)), [], first
        first.follows_mode &= second.follows_mode
        for one, other in pairs:
            if other is None:
                pass
            elif one is None:
                one = self.adopted(other)
            elif isinstance(one, ModuleCall):
                one.arguments = self.merged(one.arguments, other.arguments)
                self.merge(one, other)
            else:
                one.args, one.kwargs = self.merged(one.args, other.args), self.merged(one.kwargs, other.kwargs)
                one.obstacle = one.obstacle or other.obstacle
                self.same.update(zip(other.results, one.results, strict=True))
            first.steps.append(one)
        first.returns, self.call = self.merged(first.returns, second.returns), caller

    def adopted(self, step: Step | ModuleCall) -> Step | ModuleCall:
        if isinstance(step, Step):
            step.args, step.kwargs = mapped(step.args, self.ours), mapped(step.kwargs, self.ours)
        else:
            step.arguments, step.returns = mapped(step.arguments, self.ours), mapped(step.returns, self.ours)
            step.steps = list(map(self.adopted, step.steps))
            step.follows_mode &= self.present is not None
        return step

    def differing(self, one: Any, other: Any) -> Any:
        if isinstance(one, FollowsDtype) and are_equal(one.traced, other):
            return one
        tensor = next((each for each in (one, other) if isinstance(each, Value) and each.dtype), None)
        if tensor is None or not all(isinstance(each, Value | None) for each in (one, other)):
            return Choice(one, other, self.present)
        if (one, other) not in self.choices:
            step = Step(
                CHOICE, [Choice(one, other, self.present)], {}, tensor.step.place if tensor.step else self.call.place
            )
            step.results.append(self.choices.setdefault((one, other), Value(step, tensor.dtype, tensor.shape)))
            self.call.steps.append(step)
        return self.choices[one, other]


class _Dtypes(_Merger):
    def __init__(self, first: ModuleCall, second: ModuleCall, ours: torch.dtype, theirs: torch.dtype) -> None:
        super().__init__(first, second)
        self.dtypes = ours, theirs
        self.casts: dict[Value, Value] = {}
        """The result of each cast that was taken from the second run, and what it is a cast of."""
        self.unlike: list[Place] = []
        """Where the runs differ in a way that the first cannot be made to follow."""
        self.place = first.place

    def merge(self, first: ModuleCall, second: ModuleCall) -> None:
        pairs, first.steps = list(lined_up(first, second, on_any_line=True)), []
        for one, other in pairs:
            self.place = (one or other).place
            if not (one and other) and not _changes_no_value(one or other):
                self.unlike.append(self.place)
            if isinstance(one, ModuleCall) and other:
                one.arguments = self.merged(one.arguments, other.arguments)
                self.merge(one, other)
            elif one and other:
                one.args, one.kwargs = self.merged(one.args, other.args), self.merged(one.kwargs, other.kwargs)
                self.same.update(zip(other.results, one.results, strict=True))
            first.steps += filter(None, [one or self.cast(other)])
        first.returns = {name: self.merged(each, second.returns.get(name)) for name, each in first.returns.items()}

    def cast(self, step: Step | ModuleCall) -> Step | None:
        """A cast to the model's dtype that only the second run needed. It changes nothing in the first."""
        if not isinstance(step, Step) or step.name not in _CASTS or step.results[0].dtype != self.dtypes[1]:
            return None
        source = self.same.get(step.args[0])
        if source is None or source.dtype != self.dtypes[0]:
            return None
        cast = Step(
            "Tensor.to", [source, FollowsDtype("model_dtype", source.dtype)], {}, step.place, [], None, step.variable
        )
        value = self.same[step.results[0]] = Value(cast, source.dtype, source.shape)
        self.casts[value] = source
        cast.results.append(value)
        return cast

    def merged(self, one: Any, other: Any) -> Any:
        if type(one) is dict and type(other) is dict:
            other = {name: each for name, each in other.items() if name in one}
        return super().merged(one, other)

    def differing(self, one: Any, other: Any) -> Any:
        if isinstance(other, Value):
            return other if self.casts.get(other) is one else one
        if isinstance(one, torch.dtype):
            return FollowsDtype("model_dtype", one) if (one, other) == self.dtypes else one
        for limit in _LIMITS if type(one) is float else ():
            if [one, other] == [getattr(torch.finfo(dtype), limit) for dtype in self.dtypes]:
                return FollowsDtype(f"finfo_{limit}(model_dtype)", one)
        if isinstance(one, int | float):
            self.unlike.append(self.place)
        return one


def _changes_no_value(step: Step | ModuleCall) -> bool:
    return isinstance(step, Step) and (step.name in KEEP_VALUES or not any(value.dtype for value in step.results))


def merge_modes(training: ModuleCall, evaluation: ModuleCall) -> None:
    """Merges two runs, choosing by `training` where they differ. A step that only one has is kept."""
    _Alternatives(training, evaluation).merge(training, evaluation)


def merge_absent(present: ModuleCall, absent: ModuleCall, name: str) -> None:
    """Likewise for the runs with and without an optional input."""
    _Alternatives(present, absent, present.arguments[name]).merge(present, absent)


def can_merge(one: ModuleCall, other: ModuleCall) -> bool:
    """A merged trace runs the steps of both, so they must update the same statistics."""
    updates = [[step.place for step in all_steps(call) if step.name == "F.batch_norm"] for call in (one, other)]
    outputs = [{name: value.shape for name, value in call.returns.items()} for call in (one, other)]
    return updates[0] == updates[1] and outputs[0] == outputs[1]


def merge_dtypes(own: ModuleCall, other: ModuleCall, own_dtype: torch.dtype, other_dtype: torch.dtype) -> Place | None:
    """Marks the arguments that follow the model's dtype: `x.to(w.dtype)` does, and `x.to(torch.float32)` does not.

    Returns the first place at which the other dtype has other steps or numbers, if there is one.
    """
    merger = _Dtypes(own, other, own_dtype, other_dtype)
    merger.merge(own, other)
    return next(iter(merger.unlike), None)


def lined_up(first: ModuleCall, second: ModuleCall, *, on_any_line: bool = False) -> Iterator[tuple[Any, Any]]:
    """The steps of both, in an order that suits both. One with no counterpart is paired with None.

    `on_any_line` also pairs like calls from other lines, as where a dtype decides which kernel is called.
    """
    ours, theirs = list(map(_key, first.steps)), list(map(_key, second.steps))
    if ours == theirs:
        yield from zip(first.steps, second.steps, strict=True)
        return
    for verdict, start, stop, other_start, other_stop in _differences(ours, theirs):
        left, right = first.steps[start:stop], second.steps[other_start:other_stop]
        if verdict == "equal" or (on_any_line and list(map(_outline, left)) == list(map(_outline, right))):
            yield from zip(left, right, strict=True)
        else:
            yield from [*((step, None) for step in left), *((None, step) for step in right)]


def _differences(ours: list[Hashable], theirs: list[Hashable]) -> Iterator[tuple[str, int, int, int, int]]:
    """difflib's opcodes, a window at a time, since its time is cubic in the length of a loop."""
    at = other_at = 0
    while at < len(ours) or other_at < len(theirs):
        left, right = ours[at : at + _WINDOW], theirs[other_at : other_at + _WINDOW]
        found = SequenceMatcher(None, left, right, False).get_opcodes()
        if _WINDOW in (len(left), len(right)) and len(found) > 1 and found[-1][0] != "equal":
            found.pop()  # The next window may have its counterparts.
        yield from ((verdict, at + a, at + b, other_at + c, other_at + d) for verdict, a, b, c, d in found)
        at, other_at = at + found[-1][2], other_at + found[-1][4]


def are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, Value) and isinstance(other, Value):
        return one is other or (one.held is not None and one.held is other.held)
    if isinstance(one, int | float | str) and isinstance(other, int | float | str):
        return one == other or repr(one) == repr(other)
    if isinstance(one, Choice) and isinstance(other, Choice):
        return all(
            map(are_equal, (one.if_so, one.otherwise, one.present), (other.if_so, other.otherwise, other.present))
        )
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(are_equal, one, other))
    if isinstance(one, FollowsDtype | torch.dtype | slice | dict):
        return bool(one == other)
    # Other objects are a module's arguments, such as its cache, of which only the tensors that are read count.
    return one is other or type(one) is type(other)


def _outline(step: Step | ModuleCall) -> Hashable:
    return step.module if isinstance(step, ModuleCall) else (step.name, tuple(value.shape for value in step.results))


def _key(step: Step | ModuleCall) -> Hashable:
    if isinstance(step, ModuleCall):
        return step.module, step.place
    # An assumption's sign is no argument to choose between.
    detail = step.args[1] if step.name == ASSUME else len(step.args)
    if step.name == GETITEM:  # Nor is a slice against a tensor.
        detail = tuple("tensor" if getattr(each, "dtype", None) else type(each) is slice for each in step.index)
    options = frozenset(step.kwargs.keys() - {"num_batches_tracked"})
    return step.name, step.place, detail, options, tuple((value.dtype is None, value.shape) for value in step.results)
