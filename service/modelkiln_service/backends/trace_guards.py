"""Run-time guards for a TorchScript trace.

Under the tracer a size is a tensor. When Python reads one, as in `if T > 100` or `len(x)`, the trace keeps the answer
and forgets the question. Each such read is an assumption, and its guard makes the file raise where it does not hold.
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


class Assumption(NamedTuple):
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
    def is_void(self) -> bool:
        return self.allows_zero and self.high == -self.low == math.inf


class Recorder(TorchFunctionMode):
    """Collects a trace's assumptions. Given those of an earlier trace of the same run, it writes their guards."""

    def __init__(self, guarded: Sequence[Assumption] = ()) -> None:
        self.assumptions: list[Assumption] = []
        self.margins: list[Tensor] = []
        self._guarded = guarded
        self._guard = _scripted_guard()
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
            self._assume(_number(left) - _number(right), -math.inf if below else 0, math.inf if above else 0, at)
        for tensor in _tensors_read(name, args):
            value = _number(tensor)
            slack = _ROUNDING * abs(value.item()) if tensor.is_floating_point() else 0
            self._assume(value - value.item(), -slack, slack, True)
        # The tracer does not record `no_grad`, so the file would send gradients where the model does not.
        is_new = isinstance(result, Tensor) and name != "__get__" and all(result is not each for each in args)
        return result.detach() if is_new and result.is_floating_point() and not torch.is_grad_enabled() else result

    def _assume(self, margin: Tensor, low: float, high: float, allows_zero: bool) -> None:
        if self._guarded and not (guard := self._guarded[len(self.assumptions)]).is_void:
            message = f"this file was traced, and {guard.place} would take another path for this input"
            self._guard(margin, float(guard.low), float(guard.high), guard.allows_zero, ascii(message)[1:-1])
        self.assumptions.append(Assumption(_place(), low, high, allows_zero))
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
    """Many values are known by their sum."""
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


def _guard(margin: Tensor, low: float, high: float, allows_zero: bool, message: str) -> Tensor:
    if _breaks(float(margin), low, high, allows_zero):
        raise ValueError(message)
    return margin


@cache
def _scripted_guard() -> Any:
    return script(_guard)
