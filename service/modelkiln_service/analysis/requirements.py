"""`require`: turns each block's conditions into constraints on the model's symbols, and checks that all can hold."""

import operator
from bisect import bisect_left
from collections.abc import Callable, Sequence, Set
from functools import partial

from modelkiln_service.analysis.context import AlreadyReported, AnalysisContext, Requirement
from modelkiln_service.analysis.resolve.contracts import size_names
from modelkiln_service.analysis.resolve.scope import Scope
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.formulas import names_within
from modelkiln_service.formulas.grammar import quote
from modelkiln_service.formulas.requirements import read_condition
from modelkiln_service.plan.model import Graph
from modelkiln_service.shapes import Constraints
from modelkiln_service.shapes.condition_solver import can_hold, impose
from modelkiln_service.shapes.conditions import Tree, parts_of, symbols_of
from modelkiln_service.shapes.sizes import symbols_in
from modelkiln_service.spec.model import Block

_MOST_SEARCHED = 100


def meet_requirements(context: AnalysisContext, block: Block, scope: Scope, path: str) -> list[Callable[[], None]]:
    """Returns what is left for after the block's nodes: the conditions on sizes that those bind."""
    of_inputs = {name for each in block.inputs for name in size_names(each)}
    expected = {name for node in block.nodes if node.expect for name in size_names(node.expect)}
    expected = expected.union(*map(size_names, block.outputs))
    late = expected - scope.sizes.keys() - scope.params.keys()
    about = f"node {path} ({block.name})" if path else "the model"
    waiting: list[Callable[[], None]] = []
    for index, text in enumerate(block.require):
        context.spend(origin := block.origin.at("require", index), path)
        requirement = Requirement(f"{about} requires {quote(text)}", context.call_site or origin, path)
        meet = partial(_meet, context, text, requirement, scope, of_inputs | expected)
        if late.isdisjoint(names_within(f"$({text})", context.limits)):
            meet()
        else:
            waiting.append(meet)
    return waiting


def _meet(context: AnalysisContext, text: str, requirement: Requirement, scope: Scope, declared: Set[str]) -> None:
    values: dict[str, object] = {}

    def lookup(name: str) -> object:
        """A size is not resolved, so that `B == 1` is still checked once B is known to be 1."""
        if name in scope.params or name in scope.unknown_sizes or name not in declared | scope.sizes.keys():
            values[name] = scope.require(name)
        else:
            values[name] = scope.sizes.get(name, 0)
        return values[name]

    try:
        for condition in parts_of(read_condition(text, lookup, context.limits), operator.and_):
            is_held = impose(context.constraints, condition)
            if is_held is False and not _rests_on_absent(values, scope, declared):
                raise _never_holds(context.constraints, condition, values)
            if not isinstance(condition, bool) and is_held is not False:
                context.requirements.setdefault(condition, requirement._replace(is_held=bool(is_held)))
    except Problem as problem:
        if not _rests_on_absent(values, scope, declared) or problem.code is not Code.INVALID_FORMULA:
            _report(context, requirement, problem)
    except AlreadyReported:
        pass


def _rests_on_absent(values: dict[str, object], scope: Scope, declared: Set[str]) -> bool:
    """Whether it has read a size of an optional input that is not wired, which counts as 0."""
    return any(name in declared and name not in scope.sizes and name not in scope.params for name in values)


def _never_holds(constraints: Constraints, condition: Tree, values: dict[str, object]) -> Problem:
    facts = [f"{name} is {value!r:.80}" for name, value in values.items() if str(value) != name]
    facts += constraints.describe_on(symbols_of(condition))
    return Problem(Code.CONTRACT_BROKEN, f"can never hold{' where ' if facts else ''}{' and '.join(facts[:8])}")


def _report(context: AnalysisContext, requirement: Requirement, problem: Problem) -> None:
    context.report_problem(requirement.origin, problem, f"{requirement.about}, which", node=requirement.path)


def settle_requirements(context: AnalysisContext, root: Graph) -> tuple[Tree, ...]:
    """The conditions to check at run time. Those that the solver could not hold become its `conditions`."""
    constraints = context.constraints
    measurable = symbols_in(size for tensor in root.inputs.values() for size in tensor.shape)
    for condition, requirement in context.requirements.items():
        if hidden := [name for name in symbols_of(condition) if name not in measurable and not root.failed]:
            message = f"depends on {hidden[0]}, a size that only the data decides"
            _report(context, requirement, Problem(Code.INVALID_FORMULA, message))
    loose = [condition for condition, requirement in context.requirements.items() if not requirement.is_held]
    if len(loose) > _MOST_SEARCHED:
        message = f"is one of more than {_MOST_SEARCHED} conditions that have `or`, `!=` or floats"
        _report(context, context.requirements[loose[_MOST_SEARCHED]], Problem(Code.LIMIT_EXCEEDED, message))
    elif culprit := _first_impossible(constraints, loose):
        _report(context, context.requirements[culprit], _never_holds(constraints, culprit, {}))
    return tuple(context.requirements)


def _first_impossible(constraints: Constraints, loose: Sequence[Tree]) -> Tree | None:
    """The solver gets the conditions that it contradicts, or all of them if there is none."""
    if alone := next((condition for condition in loose if not can_hold(constraints, condition)), None):
        return alone
    count = len(loose)
    if count > 1 and not can_hold(constraints, *loose):
        count = bisect_left(range(count - 1), True, key=lambda last: not can_hold(constraints, *loose[: last + 1]))
    constraints.conditions = tuple(loose[:count])
    return loose[count] if count < len(loose) else None
