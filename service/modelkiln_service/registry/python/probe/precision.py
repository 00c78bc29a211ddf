"""Mixed precision: which of a plugin's tensors are left out of the cast to the model's dtype.

A table of rotary frequencies is useless in bfloat16. A module that wants it in float32 casts what it computes from it,
while one that simply adds the table to its input would produce float32 from there on. Only a run tells them apart.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
from torch import nn

from modelkiln_service.shapes import DType


class CastExceptions(NamedTuple):
    """The names of the parameters and buffers that perhaps should not be cast."""

    complex: list[str]
    deliberate: list[str]
    """Those whose dtype does not follow torch's default dtype."""
    rounded: list[str]
    """Those that would lose precision, and are deliberate or are non-persistent buffers."""


def find_cast_exceptions(make: Callable[[], nn.Module], dtype: DType) -> CastExceptions:
    """`make` gives a new module that has not been cast."""
    target, module = getattr(torch, dtype), make()
    tensors, stored = named_tensors(module), module.state_dict().keys()
    floats = {name: tensor.dtype for name, tensor in tensors.items() if tensor.is_floating_point()}
    deliberate = []
    # Some constructors cannot run in half precision. What stays float32 under float64 is deliberate too.
    for default in (target, torch.float64):
        with suppress(Exception), _default_dtype(default):
            again = tensors if default is torch.float32 else named_tensors(make())
            deliberate = [name for name, own in floats.items() if own is not target and again[name].dtype is own]
            break
    unrounded = {*deliberate, *(floats.keys() - stored)}
    rounded = [name for name, own in floats.items() if name in unrounded and own.itemsize > target.itemsize]
    return CastExceptions([name for name, tensor in tensors.items() if tensor.is_complex()], deliberate, rounded)


def largest_keepable(names: Sequence[str], can_keep: Callable[[list[str]], bool]) -> list[str]:
    """All the names, or else a greedy subset. Names that differ only in a layer's number are kept together."""
    if not names or can_keep(list(names)):
        return list(names)
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(re.sub(r"\d+", "", name), []).append(name)
    kept: list[str] = []
    for group in groups.values() if len(groups) > 1 else ():
        if can_keep(kept + group):
            kept += group
    return kept


def named_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    return dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
