"""Reading through key rules: from a checkpoint's tensors to an expression for each key of the model."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from modelkiln.weights.expressions import PLAIN, Expression, MisfitError, Stored
from modelkiln_service.diagnostics import Code, Diagnostic, DiagnosticError
from modelkiln_service.spec.key_patterns import KeyPattern
from modelkiln_service.spec.key_rules import BlockSize, Conversion, Ignore, KeyRule
from modelkiln_service.weights.conversions import Fault, Table
from modelkiln_service.weights.placing import place_keys
from modelkiln_service.weights.quantised import FLOAT8, activation_scales, dequantise_usual, usual_pairs

MAX_DEPTH = 32
"""Steps within steps, on the way from a stored tensor to the model's."""


class Applied(NamedTuple):
    tensors: dict[str, Expression]
    """Each has a dtype that a model's tensor can have."""
    unusable: dict[str, Diagnostic]
    """The keys that could not be made, and why. The model has a place for none of them."""


def apply_key_rules(rules: Sequence[KeyRule], table: Mapping[str, Expression], places: Container[str]) -> Applied:
    """Also reads quantised and legacy keys. Raises `DiagnosticError` if a key in `places` cannot be made."""
    block_size = next((rule.sizes for rule in rules if isinstance(rule, BlockSize)), ())
    current = Table(dict(table), block_size)
    claimed = [rule.old[0] for rule in rules if isinstance(rule, Conversion) and rule.dequantises]
    has_changed = True
    for rule in rules:
        if isinstance(rule, Ignore):
            for key, _ in current.matching(rule.pattern):
                del current.entries[key]
        elif isinstance(rule, Conversion):
            # Before each conversion, since the one before it may have given the scales their usual name.
            if has_changed:
                _dequantise(current, places, claimed)
            has_changed = current.convert(rule)
            if rule.must_match and not has_changed:
                message = f"the key rule for {rule.old[0]!r} matches no tensor of the checkpoint"
                raise DiagnosticError(Diagnostic.at(rule.origin, Code.CHECKPOINT_MISMATCH, message))
    if has_changed:
        _dequantise(current, places, claimed)
    place_keys(current, rules, places)
    applied, errors = Applied({}, {}), dict[object, list[Diagnostic]]()
    for key, entry in current.entries.items():
        if isinstance(entry, Expression) and entry.dtype in PLAIN:
            check_cost(current, key, entry)
            applied.tensors[key] = entry
        elif key in places:
            errors.setdefault(_cause(entry), []).append(_diagnostic(key, entry))
        else:
            applied.unusable[key] = _diagnostic(key, entry)
    if errors:
        raise DiagnosticError(*map(_folded, errors.values()))
    return applied


def check_cost(table: Table, key: str, expression: Expression) -> None:
    """A recipe writes out each use of an operand, so rules that split and join in turn could make it huge."""
    level = [] if isinstance(expression.source, Stored) else [expression]
    for _ in range(MAX_DEPTH):
        if not level:
            return
        operands = [each.operands for each in level]
        table.spend(sum(map(len, operands)))
        level = [each for some in operands for each in some if not isinstance(each.source, Stored)]
    if level:
        raise DiagnosticError(
            Diagnostic(Code.LIMIT_EXCEEDED, f"the key rules take {key} through over {MAX_DEPTH} steps")
        )


def _dequantise(table: Table, places: Container[str], claimed: Sequence[KeyPattern]) -> None:
    """Leaves alone the values that a rule of its own will dequantise."""
    entries = table.entries
    table.spend(len(entries) // 4)
    tensors = {key: entry for key, entry in entries.items() if isinstance(entry, Expression)}
    for format, key, values, scales in usual_pairs(tensors, places):
        table.spend_matching([values], len(claimed))
        if any(pattern.matches(values) for pattern in claimed):
            continue
        result: Expression | Fault
        try:
            result = dequantise_usual(tensors[values], tensors[scales], format, table.block_size)
        except MisfitError as error:
            result = Fault(f"for {values}, {error}")
        for used in (values, scales, *(each for each in activation_scales(key) if each not in places)):
            entries.pop(used, None)
        table.put(key, result, values)


def _cause(entry: Expression | Fault) -> object:
    """Equal for the keys that one message covers."""
    return entry.dtype if isinstance(entry, Expression) else (entry.origin, entry.hint)


def _diagnostic(key: str, entry: Expression | Fault) -> Diagnostic:
    if isinstance(entry, Fault):
        message = f"{key} cannot be made from the checkpoint: {entry.reason}"
        return Diagnostic.at(entry.origin, Code.CHECKPOINT_MISMATCH, message, hint=entry.hint)
    if entry.dtype in FLOAT8:
        message = f"the checkpoint has {key} as {entry.dtype}, with no scale"
        hint = "name its scales in a key rule with {dequantise: fp8}, or use {cast: float32} if it needs none"
    else:
        message = f"the checkpoint's tensor {key!r:.200} has the dtype {entry.dtype!r:.20}, which cannot be read"
        hint = f"convert it to one of {', '.join(PLAIN)}"
    return Diagnostic(Code.INVALID_CHECKPOINT, message, hint=hint)


def _folded(alike: Sequence[Diagnostic]) -> Diagnostic:
    first, *others = alike
    return replace(first, message=f"{first.message} (and {len(others):,} more)") if others else first
