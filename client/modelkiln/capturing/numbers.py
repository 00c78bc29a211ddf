"""Traced numbers: what `x.shape[1]` gives in a trace. Arithmetic on one is a step, and a decision is an assumption.

They are no subclass of `int`, which Python would read with no call to them, as in `range(n)`. They subclass torch's
symbolic numbers only so that its argument parser lets them through.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable
from typing import Any, Protocol

import torch

from modelkiln.capturing.steps import Value

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FUNCTIONS: dict[str, tuple[str, Callable[..., Any]]] = {
    "neg": ("-", operator.neg),
    "abs": ("abs", abs),
    "floor": ("floor", math.floor),
    "ceil": ("ceil", math.ceil),
    "trunc": ("int", int),
    "round": ("round", round),
}


class NumberRecorder(Protocol):
    def number(self, name: str, operands: list[Any], result: float) -> TracedNumber: ...

    def decide(self, left: Any, sign: str, right: Any, holds: bool) -> bool: ...

    def assume(self, left: Any, comparison: str, right: Any, builtin: str = "") -> object:
        """`builtin` is the function of Python's that asked, if one did."""


class TracedNumber:
    def __init__(self, recorder: NumberRecorder, value: Value) -> None:
        self.recorder, self.value = recorder, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(size, int)` takes the branch that it takes in a real run."""
        return type(self.value.number)

    def pinned(self, builtin: str = "") -> Any:
        """The plain number, which is then assumed never to change."""
        self.recorder.assume(self, "==", self.value.number, builtin)
        return self.value.number

    def __index__(self) -> int:
        return operator.index(self.pinned())

    def __int__(self) -> int:
        return int(self.pinned("int"))

    def __float__(self) -> float:
        return float(self.pinned("float"))

    def __hash__(self) -> int:
        if sys._getframe(1).f_globals.get("__package__") == "einops":
            raise TypeError("a traced size is not hashable")  # It then goes without its cache, as for torch's own.
        return hash(self.pinned())

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        import numpy as np

        return np.array(self.pinned(), dtype)

    def __bool__(self) -> bool:
        return self.recorder.decide(self, "!=", 0, self.value.number != 0)

    def __pos__(self) -> TracedNumber:
        return self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return operator.floordiv(self, other), operator.mod(self, other)

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return operator.floordiv(other, self), operator.mod(other, self)

    def __deepcopy__(self, memo: object) -> TracedNumber:
        return self

    def __repr__(self) -> str:
        return repr(self.value.number)

    __str__ = __repr__

    def __format__(self, format_spec: str) -> str:
        return format(self.value.number, format_spec)

    def __getattr__(self, name: str) -> Any:
        """The methods of a plain number, such as `bit_length`."""
        if name == "node":  # Only the constructors that no mode sees ask for it.
            raise AttributeError("torch.Tensor(...) and its like cannot take a size: use torch.empty or torch.tensor")
        if name.startswith("_") or not hasattr(int, name):
            raise AttributeError(name)
        return getattr(self.pinned(), name)


def plain(argument: Any) -> Any:
    """A traced number's value in this run, with nothing assumed. Anything else is itself."""
    return argument.value.number if isinstance(argument, TracedNumber) else argument


def is_number(argument: Any) -> bool:
    return isinstance(argument, int | float)


def _binary(name: str, is_reflected: bool) -> Callable[[TracedNumber, Any], Any]:
    def method(self: TracedNumber, other: Any) -> Any:
        other = other.item() if type(other).__module__ == "numpy" and not other.shape else other
        if not is_number(other):
            return NotImplemented
        left, right = (other, self) if is_reflected else (self, other)
        if name in _ARITHMETIC:
            return self.recorder.number(
                _ARITHMETIC[name], [left, right], getattr(operator, name)(*map(plain, (left, right)))
            )
        if name not in _COMPARISONS:
            return getattr(operator, f"__{name}__")(
                *(each.pinned() if each is self else each for each in (left, right))
            )
        return self.recorder.decide(left, _COMPARISONS[name], right, getattr(operator, name)(plain(left), plain(right)))

    return method


def _unary(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: TracedNumber, *digits: Any) -> Any:
        if digits:
            return function(self.pinned(), *digits)
        return self.recorder.number(name, [self], function(self.value.number))

    return method


for _name in (*_ARITHMETIC, "and", "or", "xor", "lshift", "rshift"):
    setattr(TracedNumber, f"__{_name}__", _binary(_name, False))
    setattr(TracedNumber, f"__r{_name}__", _binary(_name, True))
for _name in _COMPARISONS:
    setattr(TracedNumber, f"__{_name}__", _binary(_name, False))
for _name, _function in _FUNCTIONS.items():
    setattr(TracedNumber, f"__{_name}__", _unary(*_function))


class TracedInt(TracedNumber, torch.SymInt):
    pass


class TracedFloat(TracedNumber, torch.SymFloat):
    pass
