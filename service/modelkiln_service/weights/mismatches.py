"""Diagnostics for a checkpoint that does not fit its model, with hints at the likely cure."""

from __future__ import annotations

import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from modelkiln.weights.expressions import Expression, Shape
from modelkiln_service.diagnostics import Code, Diagnostic, DiagnosticError
from modelkiln_service.plan.model import Tensor
from modelkiln_service.shapes import DType, TensorType
from modelkiln_service.spec.key_patterns import key_pattern
from modelkiln_service.weights.folding import counted, folded, shortened, without_indices
from modelkiln_service.weights.held import Held

_MOST_PATTERNS = 4
_MOST_KEY_CHARS = 1000
_RANDOM = "not loaded: the model has untrained values there, as in a new random layer"


@dataclass(frozen=True, slots=True)
class Mismatches:
    misfits: Sequence[tuple[Tensor, Expression]]
    missing: Sequence[Tensor]
    extra: Mapping[str, Shape | None]
    """The keys that have no place."""
    held: Held

    def refuse(self) -> None:
        """Raises `DiagnosticError` if there is any. A pattern that matched nothing may be why, so it is noted."""
        if errors := [error for error, _ in self._each()]:
            notes = tuple(f"{warning.message}; {warning.hint}" for warning in self.held.warnings)
            raise DiagnosticError(*errors[:-1], replace(errors[-1], notes=notes))

    def warnings(self) -> Iterator[Diagnostic]:
        """The mismatches as warnings, for a partial load."""
        return (replace(error, code=Code.CHECKPOINT_PARTIAL, hint=outcome) for error, outcome in self._each())

    def _each(self) -> Iterator[tuple[Diagnostic, str]]:
        """Each as an error, and what a partial load does about it."""
        for misfit in _misfits(self.misfits):
            yield misfit, _RANDOM
        if self.missing:
            message = f"the checkpoint lacks {counted([tensor.name for tensor in self.missing])}"
            hint = "only for layers that are meant to be new, use --partial, which leaves them random"
            yield Diagnostic(Code.CHECKPOINT_MISMATCH, message, hint=hint), _RANDOM
        if self.extra:
            message = f"the model has no place for {counted(self.extra)}"
            hint = _likely_rename(self.missing, self.extra) or _how_to_ignore(self.extra, self.held.tensors)
            yield Diagnostic(Code.CHECKPOINT_MISMATCH, message, hint=hint), "they were ignored"


def _misfits(misfits: Iterable[tuple[Tensor, Expression]]) -> Iterator[Diagnostic]:
    """One for all the tensors that differ only in their indices."""
    alike: defaultdict[tuple[str, TensorType, TensorType], list[Tensor]] = defaultdict(list)
    for tensor, stored in misfits:
        expected, actual = TensorType(tensor.weight.shape, tensor.dtype), TensorType(stored.shape, DType(stored.dtype))
        alike[without_indices(tensor.name), expected, actual].append(tensor)
    for (_, expected, actual), tensors in alike.items():
        message = (
            f"{folded([each.name for each in tensors])} is {expected} in the model, and {actual} in the checkpoint"
        )
        transposed = len(actual.shape) == 2 and actual.shape != expected.shape == actual.shape[::-1]
        hint = "the checkpoint has it transposed" if transposed else ""
        yield Diagnostic(Code.CHECKPOINT_MISMATCH, message, tensors[0].owner.path, hint=hint)


def _how_to_ignore(extra: Collection[str], keys: Collection[str]) -> str:
    """Names the patterns, if a few match all the extra keys and no others."""
    kept = [key for key in keys if key not in extra]
    shared = {prefix for key in kept for prefix in _prefixes(key)}
    branches = [next((f"{prefix}*" for prefix in _prefixes(key) if prefix not in shared), key) for key in extra]
    for texts in (dict.fromkeys(branches), dict.fromkeys(map(without_indices, branches))):
        if len(texts) <= _MOST_PATTERNS and all(key in keys for key in extra) and _select(texts, extra, kept):
            return f"if they are not needed, use {' '.join(f'--ignore {shlex.quote(text)}' for text in texts)}"
    return "if they are not needed, drop them with --ignore PATTERN"


def _select(texts: Iterable[str], wanted: Iterable[str], others: Iterable[str]) -> bool:
    try:
        patterns = list(map(key_pattern, texts))
    except ValueError:  # A key has what a pattern cannot say.
        return False

    def matches(key: str) -> bool:
        return any(pattern.matches(key) for pattern in patterns)

    return all(map(matches, wanted)) and not any(map(matches, others))


def _likely_rename(missing: Sequence[Tensor], extra: Mapping[str, Shape | None]) -> str | None:
    """The change of prefix that would give the most extra keys the name of a missing tensor of their shape."""
    by_ending: dict[tuple[str, Shape | None], str] = {
        (tensor.name.removeprefix(prefix), tensor.weight.shape): tensor.name
        for tensor in reversed(missing)
        for prefix in ("", *_prefixes(tensor.name))
    }
    votes: dict[tuple[str, str], list[str]] = {}
    for key, shape in extra.items() if missing else ():
        for prefix in ("", *_prefixes(key)):
            if name := by_ending.get((ending := key.removeprefix(prefix), shape)):
                votes.setdefault((prefix, name.removesuffix(ending)), []).append(key)
                break
    if not votes:
        return None
    (old, new), (key, *_) = max(votes.items(), key=lambda vote: len(vote[1]))
    return f"if {shortened(key)} is {new}{key.removeprefix(old)}, rename the prefix {old!r} to {new!r}"


def _prefixes(key: str) -> Iterator[str]:
    """From the shortest, each with its dot."""
    return (key[: dot.end()] for dot in re.finditer(r"\.", key[:_MOST_KEY_CHARS]))
