"""Adds a hint to a node's error, from the block around the node, which the check that failed does not see."""

import ast
import re

from modelkiln_service.analysis.checks.formula_hints import function_hint, local_name_hint, unspellable_in
from modelkiln_service.analysis.context import AlreadyReported, AnalysisContext, Params
from modelkiln_service.analysis.resolve.contracts import inputs_of, size_names
from modelkiln_service.analysis.resolve.definitions import Namespace
from modelkiln_service.analysis.resolve.scope import Scope
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.formulas import parse_formula
from modelkiln_service.shapes.checks import FLOATING
from modelkiln_service.spec.model import Node, Value
from modelkiln_service.spec.respelling import as_substitution, respelled, respelling_hint
from modelkiln_service.spelling import likely_names


def hint_for(
    problem: Problem, node: Node, overrides: Params, context: AnalysisContext, namespace: Namespace, scope: Scope
) -> str:
    """A better hint than the problem's own, or that one."""
    is_in_formula = problem.code in (Code.UNKNOWN_NAME, Code.INVALID_FORMULA) and not problem.param
    if node.expr and is_in_formula and (name := _unspellable_name(context, namespace, node.expr, problem)):
        return local_name_hint(name)
    if problem.code is Code.UNKNOWN_NAME:
        return _undefined_name_hint(context, namespace, problem.actual) or problem.hint
    has_xor = " ^ " in problem.subexpression and set("&|~").isdisjoint(problem.subexpression)
    if problem.code is Code.DTYPE_MISMATCH and problem.actual in FLOATING and has_xor:
        return "^ is exclusive or: write ** for a power"
    written = {"type": node.type, "repeat": node.repeat, "when": node.when, **node.params, **overrides}
    if problem.code is Code.UNKNOWN_TYPE:
        kind = written["type"]
        is_name = isinstance(kind, str) and (kind in scope.names() or "$" in kind[1:])
        return (_substitution_hint(str(kind), scope) if is_name else "") or problem.hint
    if problem.code is Code.INVALID_PARAM and problem.param in written:
        if problem.param == "when" and respelled(str(written["when"])) == "null":
            return "write false to skip the node, or leave `when` out"
        return _value_hint(written[problem.param], scope) or problem.hint
    return problem.hint


def _value_hint(written: Value, scope: Scope) -> str:
    """For a value that was refused, if it was meant as another."""
    if isinstance(written, list):
        hints = ((item, _value_hint(item, scope)) for item in written if isinstance(item, str))
        return next((f"for {item}, {hint}" for item, hint in hints if hint), "")
    if not isinstance(written, str):
        return ""
    if not written.startswith("$"):
        return (written not in scope.names() and respelling_hint(written)) or _substitution_hint(written, scope)
    hint = respelling_hint(scope.find(written[1:])) if written[1:] in scope.names() else ""
    return hint and f"where {written[1:]} is set, {hint}"


def _substitution_hint(text: str, scope: Scope) -> str:
    """For `width` or `2 * $width`, if it can be worked out as a `$` value."""
    fixed = as_substitution(text)
    try:
        scope.resolve_fixed(fixed, "")
        tree = parse_formula(fixed[1:], scope.limits).tree
    except (Problem, AlreadyReported):
        return ""
    # Whoever writes 2^10 means a power.
    return "" if any(isinstance(node, ast.BitXor) for node in ast.walk(tree)) else f"write {fixed}"


def _unspellable_name(context: AnalysisContext, namespace: Namespace, formula: str, problem: Problem) -> str:
    """The node or input, such as `stem/fc`, that a formula fails to name because it is no identifier."""
    block = namespace.block
    if not context.can_search(len(block.nodes)):
        return ""
    names = [*(each.name for each in inputs_of(block)), *(node.id for node in block.nodes if node.id)]
    odd = {name for name in names if not name.isidentifier() and not name.isdecimal()}
    for name in filter(odd.__contains__, unspellable_in(formula, names)):
        if problem.actual in re.findall(r"\w+", name) if problem.actual else problem.ref.startswith(name):
            return name
    likely = likely_names(problem.actual, names) if odd and problem.actual else []
    return likely[0] if likely and set(likely) <= odd else ""


def _undefined_name_hint(context: AnalysisContext, namespace: Namespace, name: str) -> str:
    """Where a name that is not defined here is defined, if anywhere."""
    block = namespace.block
    if name == "index":
        return "index counts the copies of a node with `repeat`; hand it to a block as a param"
    if name.endswith("()"):
        called = name.removesuffix("()")
        if context.can_search(len(block.nodes)) and any(called == node.id for node in block.nodes):
            return f"{called} is a node, and stands for its output: wire it with `inputs`, or reuse it with `share`"
        return function_hint(called)
    if spelling := respelled(name):
        return f"write {spelling}" + (", or put it in quotes if it is text" if name.isidentifier() else "")
    if not context.can_search(len(block.nodes)):
        return ""
    if any(name == each.name for each in inputs_of(block)) or any(name == node.id for node in block.nodes):
        return f"{name} is a tensor, which only a formula (`expr`) can read"
    for node in block.nodes:
        if node.expect and name in size_names(node.expect):
            return f"the `expect` of {node.id or 'a later node'} binds {name}, and that node depends on this one"
    if any(name in size_names(each) for each in block.outputs):
        return f"the outputs bind {name} only after every node: name it in an input's shape, or in an `expect`"
    outer = namespace.parent
    while outer:
        if any(name == param.name for param in outer.block.params):
            return f"{name} is a param of {outer.block.name}: declare it in {block.name} too, and pass it on"
        if any(name in size_names(each) for each in outer.block.inputs):
            return f"each block names its own sizes: give {block.name} an input with {name} in its shape"
        outer = outer.parent
    return ""
