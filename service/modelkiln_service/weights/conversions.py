"""Conversions: one key rule applied to a table of expressions. Reading and writing both use this."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from modelkiln.weights import expressions as ops
from modelkiln.weights.expressions import Expression, MisfitError, Shape
from modelkiln_service.diagnostics import NOWHERE, Code, Diagnostic, DiagnosticError, Origin
from modelkiln_service.spec import key_steps as steps
from modelkiln_service.spec.key_patterns import Binding, KeyPattern
from modelkiln_service.spec.key_rules import Conversion
from modelkiln_service.weights.quantised import dequantise, is_quantised

MAX_OPERATIONS = 4_000_000
"""For all the rules together. One is the making of a tensor, or as much searching of keys."""
_CHARS_PER_OPERATION = 256
MAX_KEY_CHARS = 4096

_Position: TypeAlias = tuple[str, ...]
"""The values of some indices."""
_Grid: TypeAlias = dict[_Position, list[Expression]]
"""For each position, the tensor of each pattern."""


@dataclass(frozen=True, slots=True)
class Fault:
    """Why a key has no tensor. It follows the key through later rules, and matters only if the model needs that."""

    reason: str
    origin: Origin = NOWHERE
    hint: str = ""


class _FaultError(Exception):
    def __init__(self, fault: Fault) -> None:
        self.fault = fault


@dataclass(slots=True)
class Table:
    """Tensors by key, as rules rewrite them."""

    entries: dict[str, Expression | Fault]
    block_size: Shape = ()
    _operations: int = 0
    _made_from: dict[str, str] = field(default_factory=dict)

    def put(self, key: str, entry: Expression | Fault, made_from: str, origin: Origin = NOWHERE) -> None:
        if len(key) > MAX_KEY_CHARS:
            message = f"a key rule makes a key of more than {MAX_KEY_CHARS:,} characters"
            raise DiagnosticError(Diagnostic.at(origin, Code.LIMIT_EXCEEDED, message))
        if self.entries.setdefault(key, entry) is not entry:
            reason = f"both {self._made_from.get(key, key)} and {made_from} would become it"
            self.entries[key] = Fault(reason, origin, "ignore one of the two")
        self._made_from[key] = made_from

    def spend(self, operations: int, origin: Origin = NOWHERE) -> None:
        self._operations += operations
        if self._operations > MAX_OPERATIONS:
            message = f"the key rules take more than {MAX_OPERATIONS:,} operations on tensors"
            raise DiagnosticError(Diagnostic.at(origin, Code.LIMIT_EXCEEDED, message))

    def spend_matching(self, keys: Sequence[str], patterns: int = 1) -> None:
        self.spend(patterns * sum(map(len, keys)) // _CHARS_PER_OPERATION)

    def matching(self, pattern: KeyPattern) -> Iterator[tuple[str, Binding]]:
        """The table may change meanwhile."""
        self.spend(len(self.entries) // 16)
        self.spend_matching(keys := pattern.candidates(self.entries))
        return pattern.bindings(keys)

    def convert(self, rule: Conversion) -> bool:
        """Whether the rule matched anything."""
        groups = [group for group in self._groups(rule) if not group.is_bystander()]
        for group in groups:
            for keys in group.keys:
                for key in keys.values():
                    del self.entries[key]
        for group in groups:
            made_from = next(key for keys in group.keys for key in keys.values())
            for key, entry in group.results():
                self.put(key, entry, made_from, rule.origin)
        return bool(groups)

    def _groups(self, rule: Conversion) -> list[_Group]:
        """A key belongs to the first pattern that it matches."""
        stacked = {step.index for step in rule.steps if isinstance(step, steps.Stack)}
        varying = [name for name in rule.old[0].indices if name in stacked]
        carried = [name for name in rule.old[0].indices if name not in stacked]
        groups: dict[tuple[tuple[str, ...], _Position], _Group] = {}
        taken: set[str] = set()
        for number, pattern in enumerate(rule.old):
            for key, (wildcards, indices) in self.matching(pattern):
                if key not in taken:
                    taken.add(key)
                    shared = tuple([indices[name] for name in carried])
                    if (group := groups.get((wildcards, shared))) is None:
                        fixed = dict(zip(carried, shared, strict=True))
                        group = groups[wildcards, shared] = _Group(self, rule, wildcards, fixed, varying)
                    position = tuple([indices[name] for name in varying])
                    group.keys[number][position], group.entries[key] = key, self.entries[key]
        self.spend(len(taken), rule.origin)
        return list(groups.values())


class _Group:
    """The keys that a rule converts together: those that differ only in their pattern, and in stacked indices."""

    def __init__(
        self, table: Table, rule: Conversion, wildcards: tuple[str, ...], fixed: dict[str, str], varying: list[str]
    ) -> None:
        self._table, self._rule, self._wildcards, self._fixed, self._varying = table, rule, wildcards, fixed, varying
        self.keys: list[dict[_Position, str]] = [{} for _ in rule.old]
        self.entries: dict[str, Expression | Fault] = {}

    def is_bystander(self) -> bool:
        """Whether it has nothing for a dequantising rule to do, as a norm's weight has not."""
        formats = [step.format for step in self._rule.steps if isinstance(step, steps.Dequantise)]
        return bool(formats) and not any(
            isinstance(entry, Fault) or is_quantised(entry, formats[0])
            for entry in map(self.entries.__getitem__, self.keys[0].values())
        )

    def results(self) -> Iterator[tuple[str, Expression | Fault]]:
        rule, indices = self._rule, list(self._varying)
        try:
            grid = self._grid()
            for step in rule.steps:
                grid = self._apply(step, grid, indices)
                self._table.spend(sum(map(len, grid.values())), rule.origin)
        except (_FaultError, MisfitError) as error:
            fault = error.fault if isinstance(error, _FaultError) else self._misfit(error)
            first = dict.fromkeys(rule.new[0].indices, "0") | self._fixed
            yield from ((pattern.key(self._wildcards, first), fault) for pattern in rule.new)
            return
        for position, tensors in grid.items():
            for pattern, tensor in zip(rule.new, tensors, strict=True):
                yield pattern.key(self._wildcards, self._indices(indices, position)), tensor

    def _grid(self) -> _Grid:
        """Every pattern must have a key at every position, up to the largest of each index."""
        counts = [1 + max(int(at[axis]) for keys in self.keys for at in keys) for axis in range(len(self._varying))]
        grid: _Grid = {}
        for position in _positions(counts):
            grid[position] = tensors = []
            for pattern, keys in zip(self._rule.old, self.keys, strict=True):
                if position not in keys:
                    lacked = pattern.key(self._wildcards, self._indices(self._varying, position))
                    reason = f"there is {next(iter(self.entries))}, but no {lacked}"
                    raise _FaultError(Fault(reason, self._rule.origin))
                if isinstance(entry := self.entries[keys[position]], Fault):
                    raise _FaultError(entry)
                tensors.append(entry)
        return grid

    def _apply(self, step: steps.Step, grid: _Grid, indices: list[str]) -> _Grid:
        """Updates `indices`, which name the axes of the grid."""
        if isinstance(step, steps.Stack):
            axis = indices.index(step.index)
            del indices[axis]
            rows: dict[_Position, list[list[Expression]]] = {}
            for position, tensors in grid.items():
                rows.setdefault(position[:axis] + position[axis + 1 :], []).append(tensors)
            return {at: [ops.stack(each) for each in zip(*row, strict=True)] for at, row in rows.items()}
        if isinstance(step, steps.Unstack):
            indices.append(step.index)
            return {
                (*position, str(number)): list(parts)
                for position, tensors in grid.items()
                for number, parts in enumerate(self._unstacked(tensors))
            }
        return {position: self._transformed(step, tensors) for position, tensors in grid.items()}

    def _unstacked(self, tensors: list[Expression]) -> Iterator[tuple[Expression, ...]]:
        count = tensors[0].shape[ops.axis_of(tensors[0], 0)]
        if other := next((each for each in tensors if each.shape[:1] != (count,)), None):
            raise MisfitError(f"cannot unstack {tensors[0]} and {other} together")
        self._table.spend(count * len(tensors), self._rule.origin)
        rows = ([ops.reshape(part, each.shape[1:]) for part in ops.split(each, 0, [1] * count)] for each in tensors)
        return zip(*rows, strict=True)

    def _transformed(self, step: steps.Step, tensors: list[Expression]) -> list[Expression]:
        match step:
            case steps.Concatenate(axis, count, sizes):
                joined, actual = ops.concatenate(tensors, axis), tuple(each.shape[axis] for each in tensors)
                if sizes and actual != sizes:
                    raise MisfitError(f"cannot concatenate the sizes {list(actual)} as {list(sizes)}")
                if not sizes and len(set(actual)) > 1 and not self._rule.read_only:
                    advice = f"write {{concatenate: {{axis: {axis}, sizes: {list(actual)}}}}}"
                    raise MisfitError(f"cannot concatenate unequal parts without their sizes: {advice}")
                return [joined]
            case steps.Split(axis, count, sizes):
                share, rest = divmod(tensors[0].shape[ops.axis_of(tensors[0], axis)], count)
                if rest and not sizes:
                    raise MisfitError(f"cannot split axis {axis} of {tensors[0]} into {count} equal parts")
                return ops.split(tensors[0], axis, sizes or [share] * count)
            case steps.Reshape(before, after):
                if before is not None and (odd := next((t for t in tensors if not _fits(t.shape, before)), None)):
                    raise MisfitError(f"cannot reshape {odd} from {list(before)}")
                return [ops.reshape(each, after) for each in tensors]
            case steps.Permute(axes):
                return [ops.permute(each, axes) for each in tensors]
            case steps.Cast(_, dtype):
                return [ops.cast(each, dtype) for each in tensors]
            case steps.Calculate(operator, value):
                return [ops.calculate(each, operator, value) for each in tensors]
        assert isinstance(step, steps.Dequantise)
        return [dequantise(tensors[0], tensors[1], step.format, self._table.block_size)]

    def _indices(self, names: list[str], position: _Position) -> Mapping[str, str]:
        return self._fixed | dict(zip(names, position, strict=True))

    def _misfit(self, error: MisfitError) -> Fault:
        return Fault(f"the rule for {next(iter(self.entries))} {error}", self._rule.origin)


def _positions(counts: list[int]) -> Iterator[_Position]:
    """In row-major order. Unlike `itertools.product`, it is lazy: one stray key may make a count huge."""
    if not counts:
        return iter([()])
    return ((*outer, str(index)) for outer in _positions(counts[:-1]) for index in range(counts[-1]))


def _fits(shape: Shape, stated: Shape) -> bool:
    return len(shape) == len(stated) and all(want in (size, -1) for size, want in zip(shape, stated, strict=True))
