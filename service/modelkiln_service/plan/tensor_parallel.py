"""Tensor-parallel plans: the entries that a block declares, and what they come to for a whole model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from modelkiln_service.diagnostics import Diagnostic, Origin


class Style(StrEnum):
    WHOLE = "whole"
    COLUMNS = "columns"
    GATHERED_COLUMNS = "gathered_columns"
    ROWS = "rows"
    GATHERED = "gathered"
    """Of a module that runs whole between shards: its input is gathered, and its output is sliced."""
    EXPERTS = "experts"
    SPLIT = "split"
    """Of a Parameter or Buffer node, which formulas then read as this rank's shard."""


OPTIONS: Mapping[Style, tuple[str, ...]] = {
    **dict.fromkeys((Style.COLUMNS, Style.ROWS), ("parts",)),
    Style.SPLIT: ("parts", "axis"),
}


class Entry(NamedTuple):
    """One entry of a `tensor_parallel`, with its `$` values resolved."""

    pattern: str
    origin: Origin
    style: Style
    parts: int = 1
    axis: int = 0


class Split(NamedTuple):
    """How one module, or one Parameter or Buffer node, is split."""

    style: Style
    axes: tuple[tuple[str, int], ...]
    """Each tensor that is split, by its name within the module, and the axis. A node's own tensor is named ""."""
    parts: int = 1
    """How many equal parts lie along that axis. Each is split by itself."""
    whole_input: bool = True
    """False for `gathered`, and for `rows` that read a shard."""

    def written(self) -> object:
        """As the value of an entry."""
        options = {"parts": self.parts} if self.parts > 1 else {}
        options |= {"axis": axis} if (axis := dict(self.axes).get("")) else {}
        return {"style": self.style.value, **options} if options else self.style.value


class Count(NamedTuple):
    """A number that the degree must divide."""

    value: int
    noun: str
    """Such as "heads"."""
    node: str
    origin: Origin


@dataclass(frozen=True, slots=True)
class ParallelPlan:
    """By state-dict key. It is empty for a model that splits nothing, and has only `errors` if it is broken."""

    splits: Mapping[str, Split] = field(default_factory=dict)
    summed_inputs: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The ports of each module whose gradients are partial, and must be summed over the ranks. Styles sum their own."""
    summed_parameters: tuple[str, ...] = ()
    """Whole parameters whose gradients must be summed likewise."""
    expert_blocks: tuple[str, ...] = ()
    """The blocks whose `dispatch` gives only the rows of this rank's experts, and whose `combine` sums over ranks."""
    counts: tuple[Count, ...] = ()
    errors: tuple[Diagnostic, ...] = ()
