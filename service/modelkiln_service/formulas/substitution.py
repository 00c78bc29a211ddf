"""Substitution of `$name` and `$(...)` in the values of a spec."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from types import EllipsisType

from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.formulas.evaluator import Evaluator
from modelkiln_service.formulas.grammar import parse_formula, quote
from modelkiln_service.limits import Limits
from modelkiln_service.spec.respelling import as_substitution


def resolve_value(value: object, lookup: Callable[[str], object], limits: Limits) -> object:
    """The value with each string that starts with `$` replaced. A leading `$$` is a literal `$`."""
    if isinstance(value, list | tuple | dict) or (isinstance(value, str) and value.startswith("$")):
        return _resolve(value, Evaluator(lookup, limits))
    return value


def names_within(value: object, limits: Limits) -> Iterator[str]:
    """The names that `resolve_value` may look up. What cannot be read has none."""
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from names_within(item, limits)
    elif isinstance(value, str) and value.startswith("$") and not value.startswith("$$"):
        with suppress(Problem):
            yield from parse_formula(value[1:], limits).names


def _resolve(value: object, evaluator: Evaluator) -> object:
    if isinstance(value, list | tuple):
        return [_resolve(item, evaluator) for item in value]
    if isinstance(value, dict):
        return {key: _resolve(item, evaluator) for key, item in value.items()}
    if not isinstance(value, str) or not value.startswith("$"):
        return value
    text = value[1:]
    if text.startswith("$"):
        return text
    if text.isidentifier():
        return evaluator.bounded(evaluator.lookup(text))
    if not text.startswith("("):
        raise Problem(Code.INVALID_FORMULA, f"cannot read {quote(value)}", _spelling_hint(value, evaluator.limits))
    result = evaluator.visit(parse_formula(text, evaluator.limits).tree)
    if _has_ellipsis(result):
        raise Problem(Code.INVALID_FORMULA, f"has a bare ... in {quote(value)}", hint="put it in quotes")
    return result


def _spelling_hint(value: str, limits: Limits) -> str:
    """For `${width}` and `$width * 2`."""
    with suppress(Problem):
        if len(value) <= 200 and not parse_formula((fixed := as_substitution(value))[1:], limits).ports:
            return f"write {fixed}"
    return "write $name or $(expression), or $$ for a literal $"


def _has_ellipsis(value: object) -> bool:
    if not isinstance(value, list):
        return value is ...
    return not {list, EllipsisType}.isdisjoint(map(type, value)) and any(map(_has_ellipsis, value))
