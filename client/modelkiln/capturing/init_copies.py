"""Keeps fake tensors and the user's own apart: the copy that `init` runs on, and the module that is traced after."""

from __future__ import annotations

import copy
import math
from typing import Any

import torch
from torch import nn

from modelkiln import torch_compat
from modelkiln.capturing.init_tracer import InitTracer
from modelkiln.capturing.init_writer import UnknownValuesError, real_init
from modelkiln.capturing.module_tree import HeldTensor, ModuleTree
from modelkiln.capturing.steps import steps_behind

_MOST_REAL_CONSTANTS = 1 << 20
_ALREADY_INITIALISED = "_is_hf_initialized"
"""transformers skips what has this mark."""


def blank_copy(module: nn.Module, tracer: InitTracer) -> nn.Module:
    """A copy whose tensors have no memory. Each starts as the original, unless that may have been drawn or trained."""
    memo: dict[int, Any] = {}
    for key, held in ModuleTree(module).tensors.items():
        tensor = held.tensor
        blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        blank = memo[key] = nn.Parameter(blank, tensor.requires_grad) if held.kind == "parameter" else blank
        if type(tensor) is type(blank):
            vars(blank).update({name: each for name, each in vars(tensor).items() if name != _ALREADY_INITIALISED})
        try:
            tracer.originals[id(blank)] = tensor if not held.persistent or real_init(held) else None
        except UnknownValuesError:
            tracer.originals[id(blank)] = None
    copied: nn.Module = copy.deepcopy(module, dict(memo))
    for each in copied.modules():
        vars(each).pop(_ALREADY_INITIALISED, None)
    for blank in memo.values():
        tracer.variable(blank)
    return copied


def settled(root: nn.Module, tracer: InitTracer) -> nn.Module:
    """Replaces each fake tensor by one on meta, or by its values if they were real or forward may read them.

    Any other tensor may be in a module that the user still has, so it is replaced only if it changed, and in a copy.
    """
    tensors, replaced, needs_copy = ModuleTree(root).tensors, {}, False
    for key, held in tensors.items():
        value = tracer.value_of(held.tensor)
        is_ours = isinstance(held.tensor, torch_compat.FakeTensor) or key in tracer.originals
        is_as_traced = (held.tensor.shape, held.tensor.dtype) == (value.shape, value.dtype)
        if not is_ours and is_as_traced and (held.persistent or value.step in tracer.literals or value.from_data):
            continue
        is_read = not held.persistent and math.prod(value.shape) <= _MOST_REAL_CONSTANTS
        was_real = held.kind != "parameter" and not tracer.literals.keys().isdisjoint(steps_behind([value]))
        tensor = torch.empty(value.shape, dtype=value.dtype, device="meta")
        if not value.from_data and (is_read or was_real):
            tensor = tracer.recording.computed(value).detach()
        replaced[key] = nn.Parameter(tensor, held.tensor.requires_grad) if held.kind == "parameter" else tensor
        tracer.stand_for(replaced[key], held.tensor)
        needs_copy |= not is_ours
    if needs_copy:
        return copy.deepcopy(root, {key: held.tensor for key, held in tensors.items()} | replaced)
    for module in root.modules():
        # A recurrent layer lists its weights a second time.
        holders: list[Any] = [vars(module), *(each for each in vars(module).values() if isinstance(each, dict | list))]
        for holder in holders:
            entries: list[Any] = list(holder.items() if isinstance(holder, dict) else enumerate(holder))
            for name, each in entries:
                if id(each) in replaced:
                    holder[name] = replaced[id(each)]
    return root


def traceable(copied: nn.Module, original: nn.Module, tracer: InitTracer) -> nn.Module:
    """The original if `init` changed no more than values, since closures in the copy still refer to it."""
    ours, theirs = (list(ModuleTree(each).tensors.values()) for each in (copied, original))

    def layout(tensors: list[HeldTensor]) -> list[object]:
        return [(each.keys, each.tensor.shape, each.tensor.dtype, each.tensor.requires_grad) for each in tensors]

    if layout(ours) != layout(theirs):
        return copied
    for mine, other in zip(ours, theirs, strict=True):
        tracer.stand_for(other.tensor, mine.tensor)
    return original
