"""Key rules: how a checkpoint's tensors map to a model's. This is their data model and their reader."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from modelkiln.text import plural
from modelkiln.weights.expressions import Shape
from modelkiln_service.diagnostics import NOWHERE, Code, DiagnosticError, Origin, Source
from modelkiln_service.limits import Limits
from modelkiln_service.spec.document import Document
from modelkiln_service.spec.fields import Fields, Mapping, describe
from modelkiln_service.spec.key_patterns import KeyPattern, key_pattern
from modelkiln_service.spec.key_steps import MAX_PATTERNS, MAX_STEPS, Dequantise, Step, StepReader, read_integers
from modelkiln_service.spec.model import WrittenRule
from modelkiln_service.spec.syntax import parse

MAX_RULES = 1024
"""In one list, which may have twice as many patterns."""


@dataclass(frozen=True, slots=True)
class Ignore:
    pattern: KeyPattern


@dataclass(frozen=True, slots=True)
class AllowUnused:
    pattern: KeyPattern


@dataclass(frozen=True, slots=True)
class OptionalPrefix:
    prefix: str
    """With its dot."""


@dataclass(frozen=True, slots=True)
class BlockSize:
    """The blocks that FP8 scales apply to, on the last axes."""

    sizes: Shape


@dataclass(frozen=True, slots=True)
class Conversion:
    """Makes tensors under new keys from those under old ones. With no steps, it is a rename."""

    old: tuple[KeyPattern, ...]
    new: tuple[KeyPattern, ...]
    steps: tuple[Step, ...] = ()
    read_only: bool = False
    must_match: bool = False
    origin: Origin = field(default=NOWHERE, compare=False, repr=False)

    @property
    def dequantises(self) -> bool:
        return any(isinstance(step, Dequantise) for step in self.steps)


KeyRule: TypeAlias = Ignore | AllowUnused | OptionalPrefix | BlockSize | Conversion
"""Hashable, with a `repr` that is fit for a cache key."""

_KEYS = {
    "from": ("to", "steps", "read_only"),
    "ignore": (),
    "allow_unused": (),
    "optional_prefix": (),
    "block_size": (),
}
"""The key that tells each kind of rule, and the others that it may have."""


def read_key_rules(data: Any, origin: Origin = NOWHERE) -> tuple[KeyRule, ...]:
    """From a list whose `$` values are resolved. Raises `DiagnosticError` with every mistake."""
    return _Reader(Limits()).rules(data, origin)


def read_resolved_rules(rules: Sequence[WrittenRule]) -> tuple[KeyRule, ...]:
    """A spec's rules, each of which has its own place, since a family's come from several files."""
    return _Reader(Limits()).placed_rules(rules, rules[0].origin) if rules else ()


def read_key_rules_file(document: Document, limits: Limits) -> tuple[KeyRule, ...]:
    """From a list, or a mapping that has one under `key_rules`. These describe one checkpoint, so none is written."""
    reader = _Reader(limits)
    data, origin = parse(document, reader)
    if isinstance(data, dict) and data.keys() == {"key_rules"}:
        data, origin = data["key_rules"], origin.at("key_rules")
    # Where a rule keeps its keys, no missing key would show a mistake in its pattern.
    return tuple(
        replace(rule, read_only=True, must_match=rule.old == rule.new) if isinstance(rule, Conversion) else rule
        for rule in reader.rules(data, origin)
    )


def ignore_rules(patterns: Sequence[str]) -> tuple[KeyRule, ...]:
    """The rules of `--ignore`."""
    return read_key_rules([{"ignore": pattern} for pattern in patterns], Origin(Source("--ignore")))


class _Reader(Fields):
    _pattern_count = 0

    def rules(self, data: Any, origin: Origin) -> tuple[KeyRule, ...]:
        if not isinstance(data, list | tuple):
            self.wrong(data, origin, "a list of key rules")
            data = []
        return self.placed_rules([WrittenRule(entry, origin.at(number)) for number, entry in enumerate(data)], origin)

    def placed_rules(self, written: Sequence[WrittenRule], origin: Origin) -> tuple[KeyRule, ...]:
        self._check_count(len(written), origin)
        rules = tuple(rule for each in written for rule in self._rule(*each))
        if self.errors:
            raise DiagnosticError(*self.diagnostics)
        return rules

    def _rule(self, entry: Any, origin: Origin) -> Sequence[KeyRule]:
        if not isinstance(entry, dict):
            message = f"a key rule must be a mapping, such as {{from: old.*, to: new.*}}, and is {describe(entry)}"
            self.add(origin, Code.INVALID_VALUE, message)
            return ()
        if (kind := next((key for key in _KEYS if key in entry), None)) is None:
            errors = self.errors
            self.known_keys(entry, origin, "a key rule", (*_KEYS, *_KEYS["from"], "when"))
            if self.errors == errors:
                self.add(origin, Code.MISSING_KEY, f"a key rule needs one of {', '.join(_KEYS)}")
            return ()
        entry = self.known_keys(entry, origin, f"a key rule with {kind}", (kind, *_KEYS[kind], "when"))
        if not self.flag(entry, "when", origin, True):
            return ()
        value, at = entry[kind], origin.at(kind)
        match kind:
            case "from":
                return self._conversion(entry, origin)
            case "block_size":
                return () if value is None else [BlockSize(read_integers(self, value, at, 1, 2))]
            case "optional_prefix":
                return [OptionalPrefix(f"{self.as_name(value, at).removesuffix('.')}.")]
        return [(Ignore if kind == "ignore" else AllowUnused)(pattern) for pattern in self._patterns(value, at)]

    def _conversion(self, entry: Mapping, origin: Origin) -> Sequence[KeyRule]:
        errors = self.errors
        old = self._patterns(entry["from"], origin.at("from"))
        new = old if entry.get("to") is None else self._patterns(entry["to"], origin.at("to"))
        written = self.sequence(entry, "steps", origin)
        if len(written) > MAX_STEPS:
            self.add(origin.at("steps"), Code.LIMIT_EXCEEDED, f"a key rule may have {MAX_STEPS} steps")
        if entry.get("to") is None and not written and self.errors == errors:
            self.add(origin, Code.MISSING_KEY, "a key rule with from needs to, or steps")
        if self.errors > errors:
            return ()
        reader = StepReader(self, len(old), old[0].indices, len(new))
        steps = [step for number, each in enumerate(written) if (step := reader.read(each, origin.at("steps", number)))]
        if self.errors == errors and (mistake := _mistake(old, new, reader)):
            self.add(origin, Code.INVALID_VALUE, mistake[0], hint=mistake[1])
        return [Conversion(old, new, tuple(steps), self.flag(entry, "read_only", origin, False), origin=origin)]

    def _patterns(self, value: Any, origin: Origin) -> tuple[KeyPattern, ...]:
        texts = [value] if isinstance(value, str) else value
        is_list = isinstance(texts, list | tuple) and 0 < len(texts) <= MAX_PATTERNS
        if not is_list or not all(isinstance(text, str) for text in texts):
            self.wrong(value, origin, f"a pattern, or a list of 1 to {MAX_PATTERNS}", "put each pattern in quotes")
            return ()
        self._pattern_count += len(texts)
        self._check_count(self._pattern_count // 2, origin)
        patterns = []
        for text in texts:
            try:
                patterns.append(key_pattern(text))
            except ValueError as error:
                self.add(origin, Code.INVALID_VALUE, f"the pattern {describe(text)} {error}")
        return tuple(patterns)

    def _check_count(self, count: int, origin: Origin) -> None:
        if count > MAX_RULES:
            message = f"a list of key rules may have {MAX_RULES:,} rules, and {2 * MAX_RULES:,} patterns"
            raise self.fatal(origin, Code.LIMIT_EXCEEDED, message)


def _mistake(old: Sequence[KeyPattern], new: Sequence[KeyPattern], steps: StepReader) -> tuple[str, str] | None:
    """A message and a hint, if the patterns and steps do not fit each other."""
    first = old[0]
    for pattern in (*old, *new):
        if pattern.wildcards != first.wildcards:
            return f"{pattern!r} and {first!r} have different wildcards", "each is carried over, in order"
    for patterns, indices in ((old, first.indices), (new, steps.indices)):
        for pattern in patterns:
            if absent := [name for name in indices if name not in pattern.indices]:
                return f"{pattern!r} lacks the index {{{absent[0]}}}", "add it, or stack over it"
            if unknown := [name for name in pattern.indices if name not in indices]:
                return f"nothing gives the index {{{unknown[0]}}} of {pattern!r}", "add it to from, or unstack it"
        if len(set(patterns)) < len(patterns):
            return "a key rule has one pattern twice", ""
    if steps.count != len(new):
        message = f"a key rule makes {plural(steps.count, 'tensor')}, and its to has {plural(len(new), 'pattern')}"
        return message, "concatenate and split change the number"
    return None
