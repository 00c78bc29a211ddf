"""Warns when an `init` has no effect, because its weight is tied to or shared with another."""

from collections.abc import Iterator

from modelkiln_service.analysis.checks.joined_steps import joined_steps
from modelkiln_service.analysis.context import AnalysisContext
from modelkiln_service.diagnostics import Code
from modelkiln_service.plan.model import Layer, Plan, Step, join


def warn_of_ignored_inits(context: AnalysisContext, plan: Plan) -> None:
    steps = list(joined_steps(plan))
    found = {
        join(key, weight.name): (path, weight.initialiser, context.init_rules.get(step.operation, {}).get(weight.name))
        for path, key, step in steps
        if isinstance(step.operation, Layer)
        for weight in step.operation.weights
    }
    # An init on the very node that has the tie or the share was warned of where those were resolved.
    warned = {step.node.origin.at("init", name) for _, _, step in steps for name in _already_warned(step)}
    for alias, owner in plan.aliases.items():
        path, initialiser, rule = found[alias]
        if rule and not rule.from_registry and rule.origin not in warned and initialiser != found[owner][1]:
            warned.add(rule.origin)
            message = f"the init of {rule.key or path} passes over {alias}, which is {owner} and starts as that does"
            hint = f"give {owner} the init, or keep {alias} out of this one"
            context.report(rule.origin, Code.SUSPICIOUS_INIT, message, node=path, hint=hint)


def _already_warned(step: Step) -> Iterator[str]:
    node = step.node
    return (name for name in node.init or () if node.share or name in (node.tie or ()))
