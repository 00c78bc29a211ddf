"""Functionalisation: follows each tensor's current value through changes in place, to it or to a view of its memory."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from modelkiln.capturing.merging import are_equal
from modelkiln.capturing.recording import Recording
from modelkiln.capturing.steps import ASSIGN, GETITEM, Value

_SAME_ELEMENTS = frozenset(
    [
        "view",
        "reshape",
        "flatten",
        "unflatten",
        "squeeze",
        "unsqueeze",
        "view_as",
        "reshape_as",
        "contiguous",
        "detach",
        "to",
        "type_as",
        "float",
        "dropout",
        "bfloat16",
        "half",
        "double",
        "long",
        "int",
        "bool",
    ]
)
_OWN_INVERSES = frozenset(["transpose", "t", "T", "mT", "swapaxes"])


@dataclass(slots=True)
class Memory:
    version: int = 0


@dataclass(eq=False, slots=True)
class Variable:
    """A tensor object of the user's, and what it holds now."""

    fake: torch.Tensor
    value: Value
    memory: Memory = field(default_factory=Memory)
    version: int = 0
    base: Variable | None = None
    view: Value | None = None
    """The value that it had when it was made from `base`, by a step whose first argument is the base's value."""


def read(variable: Variable, recording: Recording) -> Value:
    """A variable's current value. A view whose memory has changed is taken again.

    A result from under no_grad is detached where it is first read outside.
    """
    if variable.version != variable.memory.version and variable.base and variable.view and variable.view.step:
        step = variable.view.step
        args = [read(variable.base, recording), *step.args[1:]]
        again = recording.add(step.name, args, step.kwargs, step.results, step.function)
        variable.value, variable.version = again.results[step.results.index(variable.view)], variable.memory.version
        variable.value.under_no_grad = variable.view.under_no_grad or args[0].under_no_grad
    if (value := variable.value).under_no_grad and torch.is_grad_enabled():
        variable.value = recording.add("Tensor.detach", [value], like=[value], function=torch.Tensor.detach).results[0]
    return variable.value


def write(variable: Variable, value: Value, recording: Recording) -> Variable:
    """Gives it a new value, and with it each tensor that it is a view of. Returns the one that owns the memory."""
    chain = [variable]
    while chain[-1].base:
        chain.append(chain[-1].base)
    before = [read(each, recording) for each in chain]
    variable.memory.version += 1
    for each, base in zip(chain, [*before[1:], None], strict=True):
        each.value, each.version = value, variable.memory.version
        if base and each.view:
            value = _written_back(base, each.view, value, recording)
    return chain[-1]


def is_part(variable: Variable, base: Variable, index: Any) -> bool:
    """Whether it is the view `base[index]`, with the same gradient."""
    view = variable.view
    if variable.base is not base or not view or not view.step or view.under_no_grad:
        return False
    return view.step.name == GETITEM and are_equal(index, view.step.args[1])


def assigned(tensor: torch.Tensor, index: Any, value: Any) -> torch.Tensor:
    changed = tensor.clone()
    changed[index] = value
    return changed


def _written_back(base: Value, view: Value, value: Value, recording: Recording) -> Value:
    assert view.step
    step, name = view.step, view.step.name.rpartition(".")[2]
    if (index := _index_of(view, name, base)) is not None:
        return recording.add(ASSIGN, [base, index, value], like=[base], function=assigned).results[0]
    if name in _OWN_INVERSES:
        return recording.add(step.name, [value, *step.args[1:]], step.kwargs, [base], step.function).results[0]
    if name == "permute":
        given = [*step.args[1:], *step.kwargs.values()]
        axes = given[0] if isinstance(given[0], list | tuple) else given
        back = sorted(range(len(axes)), key=lambda axis: axes[axis] % len(axes))
        return recording.add("Tensor.permute", [value, back], like=[base], function=torch.Tensor.permute).results[0]
    is_undone = name in _SAME_ELEMENTS and base.differentiable == view.differentiable
    if is_undone and base.shape == view.shape and name not in ("view", "reshape"):
        return value
    undone = recording.add("Tensor.reshape_as", [value, base], like=[base], function=torch.Tensor.reshape_as)
    if not is_undone:
        undone.obstacle = recording.obstacle(f"changes a tensor in place through {name}(), and reads the tensor again")
    return undone.results[0]


def _index_of(view: Value, name: str, base: Value) -> Any:
    """The index that picks a view from its base, if it is a part."""
    step = view.step
    assert step
    if name in ("chunk", "split", "unbind") and not base.from_sizes:
        axis = step.kwargs.get("dim", [*step.args[1 if name == "unbind" else 2 :], 0][0]) % len(base.shape)
        before = step.results[: step.results.index(view)]
        start = len(before) if name == "unbind" else sum(each.shape[axis] for each in before)
        return (*[slice(None)] * axis, start if name == "unbind" else slice(start, start + view.shape[axis]))
    if step.name == GETITEM:
        return step.args[1] if step.args[1] is not None else (None,)
    match name, step.args[1:]:
        case "select", [int(axis), index]:
            return (*[slice(None)] * (axis % len(base.shape)), index)
        case "narrow", [int(axis), int(start), int(length)] if start >= 0:
            return (*[slice(None)] * (axis % len(base.shape)), slice(start, start + length))
    return None
