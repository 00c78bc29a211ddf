"""Hints that need the block around a node, which the rule that found the mistake does not see."""

from __future__ import annotations

from modelkiln_service.analysis.contracts import size_names
from modelkiln_service.analysis.definitions import Namespace
from modelkiln_service.analysis.run import Run
from modelkiln_service.analysis.scope import Scope
from modelkiln_service.analysis.wiring import inputs_of
from modelkiln_service.catalog import LAYERS
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.spec.model import Node


def hint_for(problem: Problem, node: Node, run: Run, namespace: Namespace, scope: Scope) -> str:
    """A better hint than the problem's own, or that one."""
    if problem.code is Code.UNKNOWN_NAME:
        return _whereabouts(run, namespace, problem.actual) or problem.hint
    written = None
    if problem.code is Code.UNKNOWN_TYPE:
        written = node.type
    elif problem.code is Code.INVALID_PARAM:
        written = {"repeat": node.repeat, "when": node.when, **node.params}.get(problem.param)
    if isinstance(written, str) and not written.startswith("$"):
        if written in scope.names():
            return f"write ${written}"
        if "$" in written:
            return f"write $({written.replace('$', ''):.80})"
    return problem.hint


def _whereabouts(run: Run, namespace: Namespace, name: str) -> str:
    """Where a name that is not defined here is defined, if anywhere."""
    block = namespace.block
    if name == "index":
        return "index counts the copies of a node with `repeat`; hand it to a block as a param"
    if name.endswith("()"):
        called = name.removesuffix("()")
        if run.can_search(len(block.nodes)) and any(called == node.id for node in block.nodes):
            return f"{called} is a node, and stands for its output: wire it with `inputs`, or reuse it with `share`"
        folded = called.replace("_", "").casefold()
        layer = next((each for each in LAYERS if each.casefold() == folded), None)
        return f"{layer} is a layer: give it a node of its own, with `type: {layer}`" if layer else ""
    if not run.can_search(len(block.nodes)):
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
