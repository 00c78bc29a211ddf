"""Hints for a formula that calls an unknown function, or names a node whose id is no identifier."""

import json
from collections.abc import Iterable

from modelkiln_service.catalog import LAYERS
from modelkiln_service.code import asciify
from modelkiln_service.diagnostics import either, suggest
from modelkiln_service.formulas.evaluator import NUMBER_FUNCTIONS
from modelkiln_service.formulas.functions import ALIASES, FUNCTIONS
from modelkiln_service.spelling import same_names


def function_hint(called: str) -> str:
    """Empty where a spelling correction, or nothing, is all that can be suggested."""
    if (plain := called.removesuffix("_")) != called and ALIASES.get(plain, plain) in FUNCTIONS:
        return f"a formula changes no tensor in place: use {plain}, which gives a new one"
    if called.islower() and same_names(called, FUNCTIONS):
        return ""
    match same_names(called, LAYERS):
        case []:
            return ""
        case [layer]:
            return f"{layer} is a layer: give it a node of its own, with `type: {layer}`"
        case layers:
            return f"a layer does this: give it a node of its own, of the type {either(layers)}"


def qualified_call_hint(called: str) -> str:
    """For `F.name(x)` or `x.name()`, where the bare name would not do either."""
    if called in FUNCTIONS or called in ALIASES or called in NUMBER_FUNCTIONS:
        return ""
    return function_hint(called) or suggest(called, FUNCTIONS) or f"formulas have no function {called}"


def local_name_hint(name: str) -> str:
    """For a formula that needs a node or input whose name is no identifier."""
    local = asciify(name)
    local = local if local.isidentifier() else f"node_{local}"
    return f"a formula cannot spell {name}: add `inputs: {{{local}: {json.dumps(name)}}}`, and write {local}"


def unspellable_in(text: str, names: Iterable[str]) -> list[str]:
    """The names in a formula's text, such as `stem/fc` or `1st`, that are not identifiers. The longest is first."""
    return sorted((name for name in names if not name.isidentifier() and name in text), key=len, reverse=True)
