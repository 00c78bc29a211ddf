"""Checks that each `trainable` decides something, and that the names of a tied or shared tensor agree on it."""

from modelkiln_service.analysis.checks.joined_steps import joined_tensors
from modelkiln_service.analysis.context import AnalysisContext, PathRule
from modelkiln_service.diagnostics import Code
from modelkiln_service.plan.model import Plan


def check_trainable(context: AnalysisContext, plan: Plan) -> None:
    _warn_of_outvoted_rules(context)
    reported = set()
    for alias, owner in joined_tensors(plan):
        rules, owners_rules = (context.trainable_rules.get(h.layer, {}).get(h.weight.name, ()) for h in (alias, owner))
        is_opposed = rules and rules[-1].value == owner.weight.frozen
        # A rule that covers both names has given way to a nearer one at the owner.
        if is_opposed and (rule := rules[-1]) not in owners_rules and rule not in reported:
            reported.add(rule)
            wish, fact = ("trains", "frozen") if rule.value else ("freezes", "trained")
            message = f"{_about(rule)} {wish} {alias.key}, which is one tensor with {owner.key}, and that is {fact}"
            hint = f"give {owner.key} the same setting, or keep the two apart"
            context.report(rule.origin, Code.INVALID_SHARING, message, node=alias.path, hint=hint)


def _warn_of_outvoted_rules(context: AnalysisContext) -> None:
    effective: set[PathRule] = set()
    winners: dict[PathRule, PathRule] = {}
    for layer, _ in context.layers.values():
        for rules in context.trainable_rules.get(layer, {}).values():
            winner = rules[-1]
            effective.update(rule for rule in rules if rule.value == winner.value or winner.override)
            winners |= dict.fromkeys(rules, winner)
    for rule, winner in winners.items():
        if rule not in effective and (rule.override or not rule.from_registry):
            line = f", on line {winner.origin.line}," if winner.origin.line else ""
            message = f"{_about(rule)} has no effect: {_about(winner)}{line} is nearer to its parameters, or later"
            hint = "an override reaches a nearer setting by that node's path, and all of them by **.trainable"
            context.report(rule.origin, Code.IGNORED_TRAINABLE, message, hint=hint)


def _about(rule: PathRule) -> str:
    setting = f"{{{rule.key}: {str(rule.value).lower()}}}" if rule.key else str(rule.value).lower()
    return f"the override {rule.override.key}={setting}" if rule.override else f"trainable: {setting}"
