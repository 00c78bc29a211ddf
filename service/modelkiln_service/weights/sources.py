"""The source of each tensor's values: the checkpoint if it has them, and otherwise the tensor's initialiser."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln.weights.batches import Part, batch_content, batches
from modelkiln.weights.boxes import Box
from modelkiln.weights.elements import Array, Filler
from modelkiln.weights.expressions import Expression, source_files
from modelkiln.weights.keystream import stream_key
from modelkiln.weights.overflow import watched
from modelkiln.weights.recipe import Copy, RecipeTensor, Seeded, SourceFile, Stored, recipe_source, tie_conflict
from modelkiln.weights.seeded import with_zero_row
from modelkiln.weights.stored import Read, stored_filler
from modelkiln_service.catalog.initialisers import Computed, Constructed
from modelkiln_service.diagnostics import Code, Diagnostic, DiagnosticError, Problem
from modelkiln_service.plan.model import Layer, Plan, Tensor
from modelkiln_service.registry.crashes import PluginCall, calling_plugin
from modelkiln_service.shapes import DType, format_shape
from modelkiln_service.weights.checkpoint import Checkpoint
from modelkiln_service.weights.folding import counted
from modelkiln_service.weights.matching import CheckpointMatch, match
from modelkiln_service.weights.saving import SavedTensor

_COMPARED_BYTES = 2 << 20


class Sources:
    """The weights of one build. Ask for tensors from one thread: a plugin's constructor may have to run."""

    def __init__(self, plan: Plan, seed: int, checkpoint: Checkpoint | None = None) -> None:
        self._dtype = plan.dtype
        self._seed = seed
        self._tensors = {tensor.name: tensor for tensor in plan.tensors}
        self._paths = {file.name: file.path for file in checkpoint.files if file.path} if checkpoint else {}
        self._match = match(plan, checkpoint) if checkpoint else CheckpointMatch({}, ())
        self._check_ties()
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
        overflows = [_overflow_warning(sorted(self._overflowed), self._dtype)] if self._overflowed else []
        return (*self._match.warnings, *dict.fromkeys(self._plugin_warnings), *overflows)

    def source(self, tensor: Tensor) -> Seeded | Stored | Expression | None:
        """None for a tensor that only torch can make: by a plugin's constructor, or by computing it."""
        if copies := self._copies(tensor):
            return recipe_source(copies[0].expression)
        weight = tensor.weight
        if isinstance(weight.initialiser, Constructed | Computed):
            return None
        return Seeded(weight.initialiser, self._seed, _zero_row(tensor))

    def describe(self, tensor: Tensor, source: Seeded | Stored | Expression) -> RecipeTensor:
        """A tensor's recipe, with the tied copies that are left for the reader of the files to compare."""
        copies = self._copies(tensor)
        unchecked = tuple(each for each in copies[1:] if not self._can_read(copies[0].expression, each.expression))
        return _recipe_tensor(tensor, source)._replace(copies=unchecked)

    def may_overflow(self, tensor: Tensor) -> bool:
        """Whether converting it from an upload may make a value infinite, which only filling it will show."""
        if not (copies := self._copies(tensor)) or not tensor.dtype.is_floating:
            return False
        stored = DType(copies[0].expression.dtype)
        is_narrowed = stored not in (tensor.dtype, DType.FLOAT16) and tensor.dtype.size_bytes <= stored.size_bytes
        return is_narrowed and self._can_read(copies[0].expression)

    def parts(self, tensors: Iterable[Tensor | SavedTensor]) -> Iterator[Part]:
        fillers: Mapping[str, Filler] = {}
        for tensor in tensors:
            if isinstance(tensor, SavedTensor) and not _is_whole(tensor, self._tensors[tensor.sources[0]]):
                # The parts of one tensor come in a row, so it is made once for them all.
                fillers = {name: fillers.get(name) or self._filler(self._tensors[name]) for name in tensor.sources}
                yield Part(Box.of(tensor.shape), tensor.dtype, tensor.filler(fillers.__getitem__))
            else:
                own = tensor if isinstance(tensor, Tensor) else self._tensors[tensor.sources[0]]
                yield Part(box := Box.of(own.weight.shape), own.dtype, self._filler(own, box))

    def _filler(self, tensor: Tensor, box: Box | None = None) -> Filler:
        if (source := self.source(tensor)) is None:
            content, row = self._make(tensor).view(np.uint8).data, _zero_row(tensor)
            filler = stored_filler(lambda start, stop: content[start:stop], 0, tensor.dtype, tensor.dtype)
            return filler if row is None else with_zero_row(filler, row, tensor.weight.shape)
        described = _recipe_tensor(tensor, source)
        filler = described.filler(self._reader, box)
        if not isinstance(source, Seeded) and self.may_overflow(tensor):
            unconverted = described._replace(dtype=source.dtype).filler(self._reader)
            on_overflow = partial(self._overflowed.add, tensor.name)
            return watched(filler, tensor.dtype, unconverted, source.dtype, on_overflow)
        return filler

    def _copies(self, tensor: Tensor) -> list[Copy]:
        """All that the checkpoint has for a tensor. The one under its own name is first."""
        copies = (Copy(*each) for each in self._match.found.get(tensor.name, {}).items())
        return sorted(copies, key=lambda copy: not tensor.name.endswith(copy.key))

    def _can_read(self, *expressions: Expression) -> bool:
        return all(file.name in self._paths for file in source_files(*expressions))

    def _reader(self, file: SourceFile) -> Read:
        return partial(_read, self._paths[file.name])

    def _check_ties(self) -> None:
        """Keeping one of two different tensors would silently give another model than the one that was trained."""
        conflicts = [
            tie_conflict(first.key, other.key)
            for tensor in (self._tensors[name] for name, found in self._match.found.items() if len(found) > 1)
            for first, *others in [self._copies(tensor)]
            for other in others
            if self._can_read(first.expression, other.expression) and not self._are_equal(tensor, first, other)
        ]
        if conflicts:
            raise DiagnosticError(*(Diagnostic(Code.CHECKPOINT_MISMATCH, text, hint=hint) for text, hint in conflicts))

    def _are_equal(self, tensor: Tensor, left: Copy, right: Copy) -> bool:
        """In the tensor's dtype."""

        def content(copy: Copy) -> Iterator[memoryview]:
            box = Box.of(tensor.weight.shape)
            part = Part(box, tensor.dtype, _recipe_tensor(tensor, copy.expression).filler(self._reader, box))
            return map(batch_content, batches([part], _COMPARED_BYTES))

        return all(map(np.array_equal, content(left), content(right)))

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
        self._awaited[node.key].add(tensor.weight.name)
        if tensor.weight.name not in self._constructed.get(node.key, ()):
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


def _recipe_tensor(tensor: Tensor, source: Seeded | Stored | Expression) -> RecipeTensor:
    return RecipeTensor(tensor.name, tensor.aliases, tensor.dtype.value, tensor.weight.shape, source)


def _is_whole(saved: SavedTensor, tensor: Tensor) -> bool:
    """Whether it has exactly the tensor's bytes."""
    return isinstance(saved.expression.source, Stored) and saved.size_bytes == tensor.size_bytes


def _overflow_warning(names: list[str], dtype: DType) -> Diagnostic:
    message = f"the checkpoint has values too large for {dtype}, which became infinite, in {counted(names)}"
    return Diagnostic(Code.CHECKPOINT_OVERFLOW, message, hint="compile in the checkpoint's own dtype")


def _zero_row(tensor: Tensor) -> int | None:
    return None if (row := tensor.weight.zero_row) is None else row % tensor.weight.shape[0]


def _read(path: Path, start: int, stop: int) -> bytes:
    """By plain reads: the pages of a mapped file would count towards the worker's memory."""
    with path.open("rb") as file:
        file.seek(start)
        return file.read(stop - start)
