"""`torch.vmap` in a trace. A function of scalars, as a mask's is of its indices, is mapped by broadcasting."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from modelkiln.capturing.recording import Recording
from modelkiln.capturing.steps import GETITEM, ModuleCall, Step, Value

_ELEMENTWISE = re.compile(
    r"[^\w@]+|\w+\.(abs|where|logical_\w+|clamp\w*|minimum|maximum|to|contiguous|long|int|bool|float|exp|tanh)"
)


@contextmanager
def broadcasting_vmap(recording: Recording, value_of: Callable[[Any], Any]) -> Iterator[None]:
    vmap = partial(_Mapped, recording, value_of)
    with patch.object(torch, "vmap", vmap), patch.object(torch.func, "vmap", vmap):
        yield


@dataclass(frozen=True)
class _Mapped:
    recording: Recording
    value_of: Callable[[Any], Any]
    func: Any
    in_dims: Any = 0
    out_dims: Any = 0
    randomness: str = "error"
    chunk_size: int | None = None

    def __call__(self, *args: Any) -> torch.Tensor:
        levels = [self]
        while isinstance(levels[-1].func, _Mapped):
            levels.append(levels[-1].func)
        spread, sizes = list(args), []
        for depth, level in enumerate(levels):
            dims = level.in_dims if isinstance(level.in_dims, tuple) else [level.in_dims] * len(args)
            chosen = [at for at, dim in enumerate(dims) if dim is not None]
            self._require(level.out_dims == 0 and all(spread[at] is args[at] and args[at].dim() == 1 for at in chosen))
            sizes.append(args[chosen[0]].shape[0])
            for at in chosen:
                spread[at] = args[at][tuple(slice(None) if each == depth else None for each in range(len(levels)))]
        varying = {self.value_of(new) for new, old in zip(spread, args, strict=True) if new is not old}
        steps = self.recording.calls[-1].steps
        first = len(steps)
        result = levels[-1].func(*spread)
        for step in steps[first:]:
            self._require(not isinstance(step, ModuleCall))
            if isinstance(step, Step) and not varying.isdisjoint(step.operands()):
                self._require(_is_of_scalars(step, varying))
                varying.update(step.results)
        self._require(isinstance(result, torch.Tensor) and (self.value_of(result) in varying or not result.dim()))
        expanded: torch.Tensor = result.expand(sizes)
        return expanded

    def _require(self, condition: bool) -> None:
        if not condition:
            self.recording.obstacles.append(self.recording.obstacle("uses vmap on a function that is not of scalars"))
            raise NotImplementedError("the rest of the module cannot be traced")


def _is_of_scalars(step: Step, varying: set[Value]) -> bool:
    """Whether it takes scalars, or picks one from a table, and so does for each element what it would do for one."""
    if step.name == GETITEM:
        table, index = step.args[0], step.index
        is_scalar = (
            type(each) is int or (isinstance(each, Value) and (each in varying or not each.shape)) for each in index
        )
        return table not in varying and len(index) == len(table.shape) and all(is_scalar)
    if step.name in ("Tensor.new_ones", "Tensor.new_zeros"):
        return not step.results[0].shape
    return bool(_ELEMENTWISE.fullmatch(step.name)) and all(
        each in varying or not each.shape for each in step.operands()
    )
