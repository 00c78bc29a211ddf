"""The source of each tensor's values: the checkpoint if it has them, and otherwise the tensor's initialiser."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln_service.catalog.initialisers import Constant, Constructed
from modelkiln_service.diagnostics import Code, Diagnostic, Problem
from modelkiln_service.plan.model import Layer, Plan, Tensor
from modelkiln_service.registry.crashes import PluginCall, calling_plugin
from modelkiln_service.shapes import DType, format_shape
from modelkiln_service.weights import seeded
from modelkiln_service.weights.checkpoint import Checkpoint, CheckpointMatch, check_ties, match, overflow_warning
from modelkiln_service.weights.elements import STORAGE, Array, Filler, decode, encode
from modelkiln_service.weights.header import StoredTensor


class Sources:
    """The weights of one build. Ask for each tensor once, from one thread: a plugin's constructor may have to run."""

    def __init__(self, plan: Plan, seed: int, checkpoint: Checkpoint | None = None) -> None:
        self._dtype = plan.dtype
        self._seed = seed
        self._checkpoint = checkpoint
        self._match = match(plan, checkpoint) if checkpoint else CheckpointMatch({}, ())
        if checkpoint:
            check_ties(checkpoint.path, self._match)
        self._overflowed: set[str] = set()
        self._constructed: dict[str, dict[str, Any]] = {}
        self._plugin_warnings: list[Diagnostic] = []
        self._awaited: defaultdict[str, set[str]] = defaultdict(set)
        for tensor in plan.tensors:
            if isinstance(tensor.weight.initialiser, Constructed) and tensor.name not in self._match.found:
                self._awaited[tensor.owner.key].add(tensor.weight.name)

    @property
    def warnings(self) -> tuple[Diagnostic, ...]:
        """Complete only once every tensor has been filled."""
        overflows = [overflow_warning(sorted(self._overflowed), self._dtype)] if self._overflowed else []
        return (*self._match.warnings, *self._plugin_warnings, *overflows)

    def filler(self, tensor: Tensor) -> Filler:
        if self._checkpoint and (copies := self._match.found.get(tensor.name)):
            on_overflow = partial(self._overflowed.add, tensor.name)
            return _read(self._checkpoint.path, next(iter(copies.values())), tensor.dtype, on_overflow)
        match tensor.weight.initialiser:
            case Constructed():
                filler = _copy(self._construct(tensor))
            case Constant() as initialiser:
                filler = seeded.constant(initialiser, tensor.dtype)
            case initialiser:
                filler = seeded.random(initialiser, tensor, self._seed)
        row = tensor.weight.zero_row
        return filler if row is None else seeded.with_zero_row(filler, row, tensor.weight.shape)

    def _construct(self, tensor: Tensor) -> Array:
        """A node is constructed for the first of its tensors, and released after the last."""
        import torch

        node = tensor.owner
        assert isinstance(node.operation, Layer)
        if node.key not in self._constructed:
            seed = int.from_bytes(seeded.stream_key(self._seed, node.key)[:8], "little")
            component = node.operation.component
            library = plugin.library if (plugin := component.plugin()) else "torch"
            try:
                with calling_plugin(PluginCall(node.key, library, node.path)):
                    tensors, warnings = component.constructed_tensors(seed, self._dtype, self._awaited[node.key])
            except Problem as problem:
                raise problem.in_build_of(node.path, node.step.node.origin) from None
            self._constructed[node.key] = dict(tensors)
            for warning in warnings:
                self._plugin_warnings += warning.in_build_of(node.path, node.step.node.origin).diagnostics
        made = self._constructed[node.key].get(tensor.weight.name)
        self._awaited[node.key].remove(tensor.weight.name)
        if not self._awaited[node.key]:
            del self._constructed[node.key]
        if made is None or made.shape != tensor.weight.shape:
            actual = "no such tensor" if made is None else format_shape(made.shape)
            message = (
                f"had {tensor.weight.name} of shape {format_shape(tensor.weight.shape)} "
                f"when it was checked, and {actual} when it was built"
            )
            hint = "a constructor must give the same names and shapes each time"
            raise Problem(Code.PLUGIN_FAILED, message, hint).in_build_of(node.path, node.step.node.origin)
        flat = made.detach().to("cpu", getattr(torch, tensor.dtype)).reshape(-1)
        elements: Array = (flat.view(torch.uint16) if tensor.dtype is DType.BFLOAT16 else flat).numpy()
        return elements


def _copy(elements: Array) -> Filler:
    return lambda start, out: np.copyto(out, elements[start : start + len(out)])


def _read(path: Path, stored: StoredTensor, dtype: DType, on_overflow: Callable[[], None]) -> Filler:
    """By plain reads: the pages of a mapped file would count towards the worker's memory."""
    may_overflow = dtype.is_floating and dtype.size_bytes <= stored.dtype.size_bytes

    def fill(start: int, out: Array) -> None:
        offset = stored.offset_bytes + start * stored.dtype.size_bytes
        elements = np.fromfile(path, STORAGE[stored.dtype], len(out), offset=offset).reshape(out.shape)
        if stored.dtype is dtype:
            np.copyto(out, elements)
            return
        encode(values := decode(elements, stored.dtype), dtype, out)
        if may_overflow and (infinite := np.isinf(decode(out, dtype))).any() and np.isfinite(values[infinite]).any():
            on_overflow()

    return fill
