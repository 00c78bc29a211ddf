"""Reads the `init`, `trainable` and `tie` of a node or a block, with the overrides that set them."""

from collections.abc import Iterator, Mapping, Sequence

from modelkiln_service.analysis.context import AlreadyReported, AnalysisContext, PathRule
from modelkiln_service.analysis.resolve.initialisers import read_init
from modelkiln_service.analysis.resolve.path_rules import PathRules, matched, start
from modelkiln_service.analysis.resolve.scope import Scope
from modelkiln_service.diagnostics import NOWHERE, Code, Origin, Problem
from modelkiln_service.spec.model import Block, Node, Value
from modelkiln_service.spec.native import is_initialiser
from modelkiln_service.spec.respelling import respelling_hint

_CALLER = PathRule("caller", "", NOWHERE, None)

_Setting = tuple[Value, Origin, PathRule | None]
"""A value, its place, and the override that gave it, if one did."""


def with_settings(
    context: AnalysisContext, path_rules: PathRules, owner: Node | Block, overrides: Sequence[PathRule], scope: Scope
) -> PathRules:
    """The rules that reach the owner, followed by its own. Those that are wrong are reported, and left out."""
    if not (owner.init or overrides) and owner.trainable is None:
        return path_rules
    for setting in settings_of(context, owner, "init", overrides):
        path_rules += start(context, _init_rules(context, *setting, scope))
    for setting in settings_of(context, owner, "trainable", overrides):
        rules = list(_trainable_rules(context, *setting, scope))
        if any(not rule.key for rule in rules):
            if isinstance(owner, Node):
                path_rules += start(context, [_CALLER])
            elif matched(path_rules, "caller"):
                continue
        for rule in rules:
            context.rules.setdefault(rule, False)
        path_rules += start(context, rules)
    return path_rules


def overridden_tie(context: AnalysisContext, node: Node, overrides: Sequence[PathRule]) -> dict[str, str] | None:
    """An override adds to the node's `tie`. A null removes one entry, or all."""
    tie = dict(node.tie or {})
    for rule in (rule for rule in overrides if rule.target == "tie"):
        context.rules[rule] = True
        if rule.value is not None and not isinstance(rule.value, dict):
            message = f"has tie {rule.value!r:.80}, which should map its parameters to their targets"
            raise Problem(Code.INVALID_SHARING, message, "write {weight: other.weight}, or null for no tie", "tie")
        tie = {} if rule.value is None else tie | rule.value
    return {name: target for name, target in tie.items() if target is not None} or None


def settings_of(
    context: AnalysisContext, owner: Node | Block, key: str, overrides: Sequence[PathRule]
) -> list[_Setting]:
    """The owner's, and then the overrides'. An override that is null removes those before it."""
    written = getattr(owner, key)
    settings: list[_Setting] = [] if written is None else [(written, owner.origin.at(key), None)]
    for rule in (rule for rule in overrides if rule.target == key):
        if rule.value is None or rule.value == {}:
            context.rules[rule] = True
        settings = [] if rule.value is None else [*settings, (rule.value, rule.origin, rule)]
    return settings


def _init_rules(
    context: AnalysisContext, inits: Value, origin: Origin, override: PathRule | None, scope: Scope
) -> Iterator[PathRule]:
    if override and (is_initialiser(inits) or not isinstance(inits, dict)):
        inits = {"": inits}
    for key, written in inits.items():
        try:
            scheme = read_init(written, scope)
        except Problem as problem:
            context.report_problem(origin.at(key), problem, f"the init of {key or 'this node'}")
        except AlreadyReported:
            pass
        else:
            rule = PathRule("init", key, origin.at(key), scheme, repr(scheme), context.call_site is not None, override)
            context.rules.setdefault(rule, False)
            yield rule


def _trainable_rules(
    context: AnalysisContext, written: Value, origin: Origin, override: PathRule | None, scope: Scope
) -> Iterator[PathRule]:
    try:
        resolved = scope.resolve_fixed(written, "trainable")
    except Problem as problem:
        context.report_problem(origin, problem, "trainable")
        return
    except AlreadyReported:
        return
    flags: Mapping[str, Value] = resolved if isinstance(resolved, dict) else {"": resolved}
    for key, flag in flags.items():
        place = origin.at(key) if key else origin
        if isinstance(flag, bool):
            yield PathRule("trainable", key, place, flag, repr(flag), context.call_site is not None, override)
        elif flag is not None:
            message = f"trainable{f' of {key}' if key else ''} is {flag!r:.80}, which should be true or false"
            hint = respelling_hint(flag) or 'write false, or pick parameters by pattern: {"**.bias": false}'
            context.report(place, Code.INVALID_TRAINABLE, message, hint=hint)
