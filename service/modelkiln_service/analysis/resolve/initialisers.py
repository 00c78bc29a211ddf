"""Reads an `init` into path rules, each with a checked initialisation scheme."""

from collections.abc import Mapping

from modelkiln_service.analysis.context import AlreadyReported, AnalysisContext, PathRule
from modelkiln_service.analysis.resolve.params import read_choice
from modelkiln_service.analysis.resolve.path_rules import PathRules, start
from modelkiln_service.analysis.resolve.scope import Scope
from modelkiln_service.catalog.schemes import CHOICES, KINDS, Scheme
from modelkiln_service.diagnostics import Code, Origin, Problem, suggest
from modelkiln_service.spec.model import Value

_OTHER_NAMES = {"trunc_normal": "truncated_normal", "value": "val", "low": "a", "high": "b"}


def start_inits(context: AnalysisContext, inits: Mapping[str, Value], origin: Origin, scope: Scope) -> PathRules:
    """The rules of one `init`. Those that are wrong are reported, and left out."""
    rules = []
    for key, written in inits.items():
        try:
            scheme = read_scheme(scope.resolve_fixed(written, "init"))
        except Problem as problem:
            context.report_problem(origin.at(key), problem, f"the init of {key or 'this node'}")
        except AlreadyReported:
            pass
        else:
            rule = PathRule(
                "init", key, origin.at(key), scheme, repr(scheme), from_registry=context.call_site is not None
            )
            context.rules.setdefault(rule, False)
            rules.append(rule)
    return start(context, rules)


def read_scheme(value: Value) -> Scheme:
    if type(value) in (int, float):
        value = {"name": "constant", "val": value}
    try:
        written, given = read_choice(value, "init")
    except Problem:
        hint = "write a name, or {name: normal, std: 0.02}"
        raise _invalid(f"{value!r:.80}, which is not an initialiser", hint) from None
    name = _OTHER_NAMES.get(written.removesuffix("_"), written.removesuffix("_"))
    if name not in KINDS:
        raise _invalid(f"the unknown initialiser {written:.80}", suggest(written, KINDS))
    defaults = KINDS[name].defaults
    arguments = dict(defaults)
    for written_key, item in given.items():
        key = _OTHER_NAMES.get(written_key, written_key)
        if key not in defaults:
            raise _invalid(f"{name} with {written_key}, which it does not take", suggest(key, defaults))
        if key in CHOICES and item not in CHOICES[key]:
            raise _invalid(f"{name} with the unknown {key} {item!r:.80}", suggest(str(item), CHOICES[key]))
        if key not in CHOICES and not (type(item) in (int, float) and abs(item) < 1e38):
            raise _invalid(f"{name} with {key} {item!r:.80}, which is not a finite number")
        arguments[key] = item if key in CHOICES else float(item)
    if None in arguments.values():
        raise _invalid(f"{name} without its value", "write {name: constant, value: 0.5}")
    if arguments.get("std", 1) <= 0 or arguments.get("gain", 1) <= 0:
        raise _invalid(f"{name} with a spread that is not positive")
    if "b" in arguments and arguments["a"] >= arguments["b"]:
        raise _invalid(f"{name} whose lower end, a, is not below its upper end, b")
    return Scheme(name, {key: item for key, item in arguments.items() if item != defaults[key]})


def _invalid(what: str, hint: str = "") -> Problem:
    return Problem(Code.INVALID_INIT, f"asks for {what}", hint)
