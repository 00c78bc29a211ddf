"""Warns when an `init` has no effect, because its weight is tied to or shared with another."""

from collections.abc import Iterator

from modelkiln_service.analysis.checks.joined_steps import joined_steps, joined_tensors
from modelkiln_service.analysis.context import AnalysisContext
from modelkiln_service.diagnostics import Code
from modelkiln_service.plan.model import Plan, Step


def warn_of_ignored_inits(context: AnalysisContext, plan: Plan) -> None:
    # An init on the very node that has the tie or the share was warned of where those were resolved.
    warned = {step.node.origin.at("init", name) for *_, step in joined_steps(plan) for name in _already_warned(step)}
    for (path, alias, layer, weight), owner in joined_tensors(plan):
        rule = context.init_rules.get(layer, {}).get(weight.name)
        is_other = weight.initialiser != owner.weight.initialiser
        if rule and not rule.from_registry and rule.origin not in warned and is_other:
            warned.add(rule.origin)
            about = f"the init of {rule.key or path}"
            message = f"{about} passes over {alias}, which is {owner.key} and starts as that does"
            hint = f"give {owner.key} the init, or keep {alias} out of this one"
            context.report(rule.origin, Code.SUSPICIOUS_INIT, message, node=path, hint=hint)


def _already_warned(step: Step) -> Iterator[str]:
    node = step.node
    return (name for name in node.init or () if node.share or node.attribute or name in (node.tie or ()))
