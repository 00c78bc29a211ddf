"""Checks that each `trainable` decides something, and that the names of a tied or shared tensor agree on it."""

from collections.abc import Sequence

from modelkiln_service.analysis.checks.joined_steps import joined_steps
from modelkiln_service.analysis.context import AnalysisContext, PathRule
from modelkiln_service.catalog.initialisers import Weight
from modelkiln_service.diagnostics import Code
from modelkiln_service.plan.model import Layer, Plan, join


def check_trainable(context: AnalysisContext, plan: Plan) -> None:
    _warn_of_outvoted_rules(context)
    found: dict[str, tuple[str, Weight, Sequence[PathRule]]] = {
        join(key, weight.name): (path, weight, context.trainable_rules.get(step.operation, {}).get(weight.name, ()))
        for path, key, step in joined_steps(plan)
        if isinstance(step.operation, Layer)
        for weight in step.operation.weights
    }
    reported = set()
    for alias, owner in plan.aliases.items():
        (path, _, rules), (_, weight, owners_rules) = found[alias], found[owner]
        # A rule that covers both names has given way to a nearer one at the owner.
        if rules and (rule := rules[-1]).value == weight.frozen and rule not in owners_rules and rule not in reported:
            reported.add(rule)
            wish, fact = ("trains", "frozen") if rule.value else ("freezes", "trained")
            message = f"{_about(rule)} {wish} {alias}, which is one tensor with {owner}, and that is {fact}"
            hint = f"give {owner} the same setting, or keep the two apart"
            context.report(rule.origin, Code.INVALID_SHARING, message, node=path, hint=hint)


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
