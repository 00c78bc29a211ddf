"""Reads the `tensor_parallel` of a block or of the model into entries. `analysis/tensor_parallel` applies them."""

from collections.abc import Sequence

from modelkiln_service.analysis.context import AlreadyReported, AnalysisContext, PathRule
from modelkiln_service.analysis.resolve.scope import Scope
from modelkiln_service.analysis.resolve.weight_settings import settings_of
from modelkiln_service.diagnostics import Code, Origin, Problem, suggest
from modelkiln_service.plan.tensor_parallel import OPTIONS, Entry, Style
from modelkiln_service.spec.fields import describe
from modelkiln_service.spec.model import Block, Value

_KEY = "tensor_parallel"
_LEAST = {"parts": 1, "axis": -64}


def read_entries(
    context: AnalysisContext, block: Block, overrides: Sequence[PathRule], scope: Scope
) -> tuple[Entry, ...]:
    """The block's own, and then the overrides'. Those that are wrong are reported, and left out."""
    if block.tensor_parallel is None and not overrides:
        return ()
    entries = []
    for written, origin, override in settings_of(context, block, _KEY, overrides):
        if override:
            context.rules[override] = True
        for pattern, style in _mapping(context, written, origin, scope).items():
            try:
                entries.append(_entry(pattern, style, origin.at(pattern)))
            except Problem as problem:
                context.report_problem(origin.at(pattern), problem, f"the {_KEY} of {pattern:.80}")
    context.has_tensor_parallel |= bool(entries)
    return tuple(entries)


def _mapping(context: AnalysisContext, written: Value, origin: Origin, scope: Scope) -> dict[str, Value]:
    try:
        resolved = scope.resolve_fixed(written, _KEY)
        if isinstance(resolved, dict) and not all(pattern.strip() for pattern in resolved):
            raise Problem(Code.INVALID_PLAN, "has an entry with a blank path", "name a node of this block")
        if isinstance(resolved, dict | None):
            return resolved or {}
        message = f"is {describe(resolved)}, which should map paths to styles"
        raise Problem(Code.INVALID_PLAN, message, "write, for example, {up_proj: columns, down_proj: rows}")
    except Problem as problem:
        context.report_problem(origin, problem, _KEY)
    except AlreadyReported:
        pass
    return {}


def _entry(pattern: str, written: Value, origin: Origin) -> Entry:
    options = dict(written) if isinstance(written, dict) else {"style": written}
    if "style" not in options:
        raise Problem(Code.INVALID_PLAN, "has no style", "write {style: columns, parts: 3}; a path nests with dots")
    name = options.pop("style")
    if name is not None and name not in list(Style):
        raise Problem(Code.INVALID_PLAN, f"is {describe(name)}, which is no style", suggest(str(name)[:40], Style))
    style = Style(name or Style.WHOLE)
    for option, value in options.items():
        if option not in OPTIONS.get(style, ()):
            message = f"has {option:.40}, which is no option of {style}"
            raise Problem(Code.INVALID_PLAN, message, suggest(option[:40], OPTIONS.get(style, ())))
        if type(value) is not int or value < _LEAST[option]:
            message = f"has {option} {describe(value)}, which should be a whole number, {_LEAST[option]} or more"
            raise Problem(Code.INVALID_PLAN, message)
    return Entry(pattern, origin, style, **options)
