"""Which of a plugin's tensors the cast to the model's dtype must spare.

A table of rotary frequencies is useless in bfloat16, and a module that means it to be float32 casts what it computes
from it. One that simply adds its table to its input would turn float32 from there on. Only running it tells them apart.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
from torch import nn

from modelkiln_service.shapes import DType


class Tables(NamedTuple):
    """A module's parameters and buffers that a cast would change, and perhaps should not, by name."""

    complex: list[str]
    deliberate: list[str]
    """Those whose dtype does not follow torch's default dtype."""
    rounded: list[str]
    """Those that would lose precision, and are deliberate or are not stored."""


def find_tables(make: Callable[[], nn.Module], dtype: DType) -> Tables:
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
    return Tables([name for name, tensor in tensors.items() if tensor.is_complex()], deliberate, rounded)


def most_kept(names: Sequence[str], can_keep: Callable[[list[str]], bool]) -> list[str]:
    """All of them if they can be kept, or as many as can. Namesakes in numbered layers go together."""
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
