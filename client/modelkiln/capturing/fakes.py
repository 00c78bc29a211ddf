"""Runs torch calls on fake tensors, and memoises the layout of their results.

A capture makes the same call in each layer and in each of its runs, and fake tensors take a millisecond for one.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from modelkiln.torch_compat import FakeTensor, FakeTensorMode

_PLAIN = (bool, int, float, str, type(None), type(Ellipsis), torch.dtype, torch.device, torch.memory_format)
_MOST_MEMOISED = 20_000
_CPU = torch.device("cpu")


class _Layout(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int
    dtype: torch.dtype
    is_view: bool
    """Whether it shares the memory of the call's first argument."""


class _Unrepeatable(Exception):
    """More than the layouts of the arguments may decide the result."""


_RESULTS: dict[Hashable, tuple[type | None, list[_Layout]]] = {}


class Fakes:
    def __init__(self) -> None:
        self.mode = FakeTensorMode()

    def empty(self, shape: Sequence[int], dtype: torch.dtype | None) -> torch.Tensor:
        return self._faked(torch.empty(shape, dtype=dtype, device="meta"))

    def alias(self, tensor: torch.Tensor) -> torch.Tensor:
        """Another object with the same memory."""
        alias: torch.Tensor = self.call(torch.Tensor.detach, [tensor], {})
        return alias

    def call(self, function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        tensors: list[torch.Tensor] = []
        try:
            arguments = _described([args, list(kwargs.items())], tensors)
            key = function, arguments, torch.get_default_dtype(), torch.is_autocast_enabled("cpu")
        except _Unrepeatable:
            key = None
        if known := _RESULTS.get(key):
            kind, layouts = known
            made = [self._made(each, tensors) for each in layouts]
            return kind(made) if kind else made[0]
        with self.mode, torch.no_grad():
            result = function(*args, **kwargs)
        kind = type(result) if type(result) in (list, tuple) else None
        found = [_layout(each, tensors) for each in (result if kind else [result])]
        if key and all(found):
            if len(_RESULTS) >= _MOST_MEMOISED:
                _RESULTS.clear()
            _RESULTS[key] = kind, list(filter(None, found))
        return result

    def _made(self, layout: _Layout, tensors: list[torch.Tensor]) -> torch.Tensor:
        meta = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device="meta")
        if layout.is_view:
            meta.set_(tensors[0].untyped_storage(), layout.offset, layout.shape, layout.strides)
        return self._faked(meta)

    def _faked(self, meta: torch.Tensor) -> torch.Tensor:
        return FakeTensor(self.mode, meta, _CPU)


def _is_ordinary(tensor: Any) -> bool:
    """A fake tensor that is made from one number keeps it, so that it can serve as an index."""
    is_dense = type(tensor) is FakeTensor and tensor.layout is torch.strided
    return is_dense and tensor.constant is None and not tensor.requires_grad and not tensor.dtype.is_complex


def _described(argument: Any, tensors: list[torch.Tensor]) -> tuple[Any, ...]:
    """It adds the tensors that it meets to `tensors`."""
    if type(argument) in _PLAIN:
        return type(argument), argument
    if type(argument) in (list, tuple):
        return type(argument), *[_described(each, tensors) for each in argument]
    if type(argument) is slice:
        return slice, _described([argument.start, argument.stop, argument.step], tensors)
    if not _is_ordinary(argument):
        raise _Unrepeatable
    tensors.append(argument)
    return argument.shape, argument.stride(), argument.storage_offset(), argument.dtype


def _layout(result: Any, tensors: list[torch.Tensor]) -> _Layout | None:
    """None if the result is an argument, which the call may have changed, or a view of one but the first."""
    if not _is_ordinary(result) or any(result is each for each in tensors):
        return None
    shared = [result.untyped_storage() is each.untyped_storage() for each in tensors]
    if any(shared[1:]) or (result.storage_offset() and not any(shared)):
        return None
    return _Layout(result.shape, result.stride(), int(result.storage_offset()), result.dtype, any(shared))
