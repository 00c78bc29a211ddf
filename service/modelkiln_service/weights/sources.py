"""The source of each tensor's values: the checkpoint if it has them, and otherwise the tensor's initialiser."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln.weights.batches import Part
from modelkiln.weights.boxes import Box, Runs
from modelkiln.weights.elements import STORAGE, Array, Filler, decode
from modelkiln.weights.keystream import stream_key
from modelkiln.weights.recipe import RecipeTensor, Seeded, SourceFile, Stored
from modelkiln.weights.seeded import with_zero_row
from modelkiln.weights.stored import stored_filler
from modelkiln_service.catalog.initialisers import Computed, Constructed
from modelkiln_service.diagnostics import Code, Diagnostic, Problem
from modelkiln_service.plan.model import Layer, Plan, Tensor
from modelkiln_service.registry.crashes import PluginCall, calling_plugin
from modelkiln_service.shapes import DType, format_shape
from modelkiln_service.weights.checkpoint import Checkpoint, CheckpointMatch, check_ties, match, overflow_warning


class Sources:
    """The weights of one build. Ask for each tensor once, from one thread: a plugin's constructor may have to run."""

    def __init__(self, plan: Plan, seed: int, checkpoint: Checkpoint | None = None) -> None:
        self._dtype = plan.dtype
        self._seed = seed
        self._file = checkpoint and SourceFile("the checkpoint", checkpoint.digest, checkpoint.path.stat().st_size)
        self._read = partial(_read, checkpoint.path if checkpoint else Path())
        self._match = match(plan, checkpoint) if checkpoint else CheckpointMatch({}, ())
        if checkpoint:
            check_ties(checkpoint.path, self._match)
        self._overflowed: set[str] = set()
        self._constructed: dict[str, dict[str, Any]] = {}
        self._plugin_warnings: list[Diagnostic] = []
        self._awaited: defaultdict[str, set[str]] = defaultdict(set)
        for tensor in plan.tensors:
            if isinstance(tensor.weight.initialiser, Constructed) and self.source(tensor) is None:
                self._awaited[tensor.owner.key].add(tensor.weight.name)

    @property
    def warnings(self) -> tuple[Diagnostic, ...]:
        """Complete only once every tensor has been filled."""
        overflows = [overflow_warning(sorted(self._overflowed), self._dtype)] if self._overflowed else []
        return (*self._match.warnings, *self._plugin_warnings, *overflows)

    def source(self, tensor: Tensor) -> Seeded | Stored | None:
        """None for a tensor that only torch can make: by a plugin's constructor, or by computing it."""
        if self._file and (copies := self._match.found.get(tensor.name)):
            stored = next(iter(copies.values()))
            return Stored(self._file, stored.offset_bytes, stored.dtype)
        weight = tensor.weight
        if isinstance(weight.initialiser, Constructed | Computed):
            return None
        return Seeded(weight.initialiser, self._seed, _zero_row(tensor))

    def may_overflow(self, tensor: Tensor) -> bool:
        """Whether converting it from the checkpoint may make a value infinite, which only filling it will show."""
        if not isinstance(source := self.source(tensor), Stored) or source.dtype == tensor.dtype:
            return False
        return tensor.dtype.is_floating and tensor.dtype.size_bytes <= DType(source.dtype).size_bytes

    def parts(self, tensors: Iterable[Tensor]) -> Iterator[Part]:
        return (Part(Box.of(tensor.weight.shape), tensor.dtype, self._filler(tensor)) for tensor in tensors)

    def _filler(self, tensor: Tensor) -> Filler:
        if (source := self.source(tensor)) is None:
            content, row = self._make(tensor).view(np.uint8).data, _zero_row(tensor)
            filler = stored_filler(lambda start, stop: content[start:stop], 0, tensor.dtype, tensor.dtype)
            return filler if row is None else with_zero_row(filler, row, tensor.weight.shape)
        described = recipe_tensor(tensor, source)
        filler = described.filler(lambda file: self._read)
        if isinstance(source, Stored) and self.may_overflow(tensor):
            unconverted = described._replace(dtype=source.dtype).filler(lambda file: self._read)
            on_overflow = partial(self._overflowed.add, tensor.name)
            return _watched(filler, tensor.dtype, unconverted, source.dtype, on_overflow)
        return filler

    def _make(self, tensor: Tensor) -> Array:
        import torch

        from modelkiln_service.weights.computed import compute

        is_computed = isinstance(tensor.weight.initialiser, Computed)
        made = compute(tensor, self._seed_for(tensor.name)) if is_computed else self._construct(tensor)
        flat = made.detach().to("cpu", getattr(torch, tensor.dtype)).reshape(-1).contiguous()
        elements: Array = (flat.view(torch.uint16) if tensor.dtype is DType.BFLOAT16 else flat).numpy()
        return elements

    def _seed_for(self, key: str) -> int:
        return int.from_bytes(stream_key(self._seed, key)[:8], "little")

    def _construct(self, tensor: Tensor) -> Any:
        """A node is constructed for the first of its tensors, and released after the last."""
        node = tensor.owner
        assert isinstance(node.operation, Layer)
        if node.key not in self._constructed:
            seed, component = self._seed_for(node.key), node.operation.component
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
        return made


def recipe_tensor(tensor: Tensor, source: Seeded | Stored) -> RecipeTensor:
    return RecipeTensor(tensor.name, tensor.aliases, tensor.dtype.value, tensor.weight.shape, source)


def _zero_row(tensor: Tensor) -> int | None:
    return None if (row := tensor.weight.zero_row) is None else row % tensor.weight.shape[0]


def _read(path: Path, start: int, stop: int) -> bytes:
    """By plain reads: the pages of a mapped file would count towards the worker's memory."""
    with path.open("rb") as file:
        file.seek(start)
        return file.read(stop - start)


def _watched(
    filler: Filler, dtype: str, original: Filler, original_dtype: str, on_overflow: Callable[[], None]
) -> Filler:
    def fill(runs: Runs, out: Array) -> None:
        filler(runs, out)
        if (infinite := np.isinf(decode(out, dtype))).any():
            original(runs, before := np.empty(len(out), STORAGE[original_dtype]))
            if np.isfinite(decode(before, original_dtype)[infinite]).any():
                on_overflow()

    return fill
