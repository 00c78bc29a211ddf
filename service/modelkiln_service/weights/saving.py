"""Writing through key rules: from the model's tensors to those of a checkpoint, by the inverse of each rule."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from modelkiln.weights.expressions import ELEMENT_BYTES, Expression, SourceFile, Stored, source_files
from modelkiln_service.diagnostics import Code, Diagnostic, DiagnosticError
from modelkiln_service.plan.model import Tensor
from modelkiln_service.shapes import DType
from modelkiln_service.spec import key_steps as steps
from modelkiln_service.spec.key_rules import Conversion, KeyRule
from modelkiln_service.weights.conversions import Fault, Table
from modelkiln_service.weights.key_rules import check_cost

if TYPE_CHECKING:
    from modelkiln.weights.elements import Filler


@dataclass(frozen=True, slots=True)
class SavedTensor:
    name: str
    expression: Expression
    """Each of the model's tensors is a file in it, of the tensor's name."""

    @property
    def dtype(self) -> DType:
        return DType(self.expression.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.expression.shape

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size_bytes

    @property
    def sources(self) -> tuple[str, ...]:
        """The model's tensors that it is made from."""
        return tuple(file.name for file in source_files(self.expression))

    def filler(self, filler_of: Callable[[str], Filler]) -> Filler:
        """`filler_of` gives the filler of one of the model's tensors, in that tensor's dtype."""
        from modelkiln.weights.boxes import Box
        from modelkiln.weights.derived import converted, expression_filler, shifted

        fillers = {name: filler_of(name) for name in self.sources}

        def leaf(stored: Stored, dtype: str) -> Filler:
            part = shifted(fillers[stored.file.name], stored.offset_bytes // ELEMENT_BYTES[stored.dtype])
            return converted(part, stored.dtype, dtype)

        return expression_filler(self.expression, self.expression.dtype, leaf, Box.of(self.shape))


def saved_tensors(rules: Sequence[KeyRule], tensors: Iterable[Tensor]) -> list[SavedTensor]:
    """In the order of the tensors that they are made from. Raises `DiagnosticError` if a rule cannot be undone."""
    table = Table({tensor.name: _whole(tensor) for tensor in tensors})
    order = {name: number for number, name in enumerate(table.entries)}
    written = [rule for rule in rules if isinstance(rule, Conversion) and not rule.read_only and not rule.dequantises]
    for rule in reversed(written):
        if any(any(table.matching(pattern)) for pattern in rule.new):
            table.convert(replace(rule, old=rule.new, new=rule.old, steps=tuple(_inverse_steps(rule))))
    saved = []
    for key, entry in table.entries.items():
        if isinstance(entry, Fault):
            message = f"{key} cannot be written by the key rules: {entry.reason}"
            raise DiagnosticError(Diagnostic.at(entry.origin, Code.FORMAT_UNSUPPORTED, message))
        check_cost(table, key, entry)
        saved.append(SavedTensor(key, entry))
    return sorted(saved, key=lambda each: order[each.sources[0]])


def _whole(tensor: Tensor) -> Expression:
    dtype = tensor.dtype.value
    return Expression(dtype, tensor.weight.shape, Stored(SourceFile(tensor.name, "", tensor.size_bytes), 0, dtype))


def _inverse_steps(rule: Conversion) -> Iterator[steps.Step]:
    """A cast that does not say what it is from has none: the tensor is written in the model's dtype."""
    for step in reversed(rule.steps):
        match step:
            case steps.Stack(index):
                yield steps.Unstack(index)
            case steps.Unstack(index):
                yield steps.Stack(index)
            case steps.Concatenate(axis, count, sizes):
                yield steps.Split(axis, count, sizes)
            case steps.Split(axis, count, sizes):
                yield steps.Concatenate(axis, count, sizes)
            case steps.Permute(axes):
                yield steps.Permute(tuple(map(axes.index, range(len(axes)))))
            case steps.Calculate(operator, value):
                yield steps.Calculate("add", -value) if operator == "add" else steps.Calculate("divide", value)
            case steps.Cast(str(before), after):
                yield steps.Cast(after, before)
            case steps.Reshape(tuple(before), after):
                yield steps.Reshape(after, before)
            case steps.Reshape(None, after):
                message = f"the key rule for {rule.new[0]!r} cannot be written: its reshape does not say from what"
                hint = f"write {{reshape: {{from: [...], to: {list(after)}}}}}, or make the rule read_only"
                raise DiagnosticError(Diagnostic.at(rule.origin, Code.FORMAT_UNSUPPORTED, message, hint=hint))
