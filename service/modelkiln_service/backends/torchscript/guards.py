"""Run-time guards for a TorchScript trace.

Under the tracer a size is a tensor. When Python reads one, as in `if T > 100` or `len(x)`, the trace keeps the answer
and forgets the question. Each such read gets a guard, which makes the file raise where the answer would differ.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from traceback import walk_stack
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from modelkiln.torch_compat import script

_COMPARISONS = {
    spelling: getattr(operator, name)
    for name in ("eq", "ne", "lt", "le", "gt", "ge")
    for spelling in (name, f"__{name}__")
}
_READS = frozenset(("__int__", "__index__", "__float__", "item", "tolist", "numpy", "__array__", "is_nonzero"))
_ROUNDING = 1e-4
"""How far a floating value that was read may move, relative to itself, as it will on another device."""


class TraceGuard(NamedTuple):
    """The range in which a trace needs a margin to stay: `T - 100` for `T > 100`, or a value less the one it read."""

    place: str
    low: float
    high: float
    allows_zero: bool

    def allows(self, margin: float) -> bool:
        return not _breaks(margin, self.low, self.high, self.allows_zero)

    def widened(self, low: float, high: float) -> Self:
        return self._replace(low=min(self.low, low), high=max(self.high, high), allows_zero=True)

    @property
    def allows_all(self) -> bool:
        return self.allows_zero and self.high == -self.low == math.inf


class GuardRecorder(TorchFunctionMode):
    """Collects the guards that a trace needs. Given those of an earlier trace of the same run, it also inserts them."""

    def __init__(self, to_insert: Sequence[TraceGuard] = ()) -> None:
        self.guards: list[TraceGuard] = []
        self.margins: list[Tensor] = []
        self._to_insert = to_insert
        self._check = _scripted_check()
        self._comparisons: dict[Tensor, tuple[Callable[[int, int], bool], Any, Any]] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            return result
        name = getattr(function, "__name__", "")
        if name in _COMPARISONS and len(args) == 2 and isinstance(result, Tensor) and result.dim() == 0:
            self._comparisons[result] = (_COMPARISONS[name], *args)
        elif name == "__bool__":
            compare, left, right = self._comparisons.get(args[0], (operator.ne, args[0], 0))
            below, at, above = (compare(sign, 0) == result for sign in (-1, 0, 1))
            self._record(_number(left) - _number(right), -math.inf if below else 0, math.inf if above else 0, at)
        for tensor in _tensors_read(name, args):
            value = _number(tensor)
            slack = _ROUNDING * abs(value.item()) if tensor.is_floating_point() else 0
            self._record(value - value.item(), -slack, slack, True)
        # The tracer does not record `no_grad`, so the file would send gradients where the model does not.
        is_new = isinstance(result, Tensor) and name != "__get__" and all(result is not each for each in args)
        return result.detach() if is_new and result.is_floating_point() and not torch.is_grad_enabled() else result

    def _record(self, margin: Tensor, low: float, high: float, allows_zero: bool) -> None:
        if self._to_insert and not (guard := self._to_insert[len(self.guards)]).allows_all:
            message = f"this file was traced, and {guard.place} would take another path for this input"
            self._check(margin, float(guard.low), float(guard.high), guard.allows_zero, ascii(message)[1:-1])
        self.guards.append(TraceGuard(_place(), low, high, allows_zero))
        self.margins.append(margin)


def _tensors_read(name: str, args: Sequence[Any]) -> Iterator[Any]:
    """The tensors and traced sizes whose values a call turns into constants."""
    if name in _READS:
        yield args[0]
    elif name == "__len__":
        yield args[0].size(0)
    elif name in ("tensor", "as_tensor") and args and isinstance(args[0], list | tuple):
        yield from (item for item in args[0] if isinstance(item, Tensor))


def _number(value: Any) -> Any:
    """A tensor of several values is guarded by their sum."""
    return value.detach().cpu().real.double().sum() if isinstance(value, Tensor) else value


def _place() -> str:
    """The line that read a value, outside torch and this file."""
    for frame, line in walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if module != __name__ and module.partition(".")[0] != "torch":
            return f"{Path(frame.f_code.co_filename).name}:{line}"
    raise AssertionError("a trace has a caller")


def _breaks(margin: float, low: float, high: float, allows_zero: bool) -> bool:
    return margin < low or margin > high or (margin == 0 and not allows_zero)


def _check(margin: Tensor, low: float, high: float, allows_zero: bool, message: str) -> Tensor:
    if _breaks(float(margin), low, high, allows_zero):
        raise ValueError(message)
    return margin


@cache
def _scripted_check() -> Any:
    return script(_check)
