"""Reports the overrides, and the entries of `init` and `trainable`, that matched nothing."""

from modelkiln_service.analysis.context import AnalysisContext, PathRule
from modelkiln_service.diagnostics import Code
from modelkiln_service.spec.model import ModelSpec

_WEIGHT_KEYS = ("init", "tie", "trainable")


def report_unmatched_rules(context: AnalysisContext, spec: ModelSpec) -> None:
    slots = {param.name for param in spec.params if param.role}
    # These reached a node, and are judged by the entries that they gave it.
    applied = {rule.override for rule in context.rules}
    for rule, is_used in context.rules.items():
        if is_used or rule in applied or (context.rules[rule.override] if rule.override else rule.from_registry):
            continue
        if rule.kind == "override":
            message = f"the override {rule.key} matches nothing"
            context.report(rule.origin, Code.UNMATCHED_OVERRIDE, message, hint=_override_hint(rule, slots))
            continue
        about = f"the {rule.kind} of {rule.key or 'this node'}"
        if rule.kind == "init":
            code = Code.SUSPICIOUS_PARAM if rule.is_pattern else Code.INVALID_INIT
            hint = "name a parameter as the state dict does, starting from here: weight, fc.bias, @Linear.weight"
            if not rule.key:
                hint = "only a Parameter or Buffer takes a bare initialiser: write init: {weight: ...}"
        else:
            code = Code.INVALID_TRAINABLE if rule.key and not rule.is_pattern else Code.IGNORED_TRAINABLE
            hint = "name a node or a parameter, starting from here: encoder, fc.bias, **.bias, @LayerNorm"
            if not rule.key:
                if not (rule.value or rule.override):
                    continue  # What has no parameters is as good as frozen, and a slot's next layer may have some.
                hint = "a Buffer is never trained, and a formula has no weights of its own"
        if rule.override:
            code, about = Code.UNMATCHED_OVERRIDE, f"the override {rule.override.key}{rule.key and f', at {rule.key},'}"
        context.report(rule.origin, code, f"{about} matches no parameter", hint=hint)


def _override_hint(rule: PathRule, slots: set[str]) -> str:
    path, _, last = rule.key.rpartition(".")
    outer, _, inner = path.rpartition(".")
    if path in slots:
        return f"{path} is a slot, and takes its params with its name: {{name: ..., {last}: ...}}"
    if inner in _WEIGHT_KEYS:
        return f"a parameter is named in the value: {path}={{{last}: ...}}"
    if last in _WEIGHT_KEYS and inner in ("weight", "bias"):
        return f"a parameter is named in the value: {outer}.{last}={{{inner}: ...}}"
    return "a key is a node's path, then a param or `type`; a repeat's copies are id.0, id.1, ... or id.*"
