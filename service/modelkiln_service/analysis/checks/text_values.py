"""Warnings for `None`, `no`, `off` and the like, which YAML 1.2 reads as strings, where a string is accepted."""

import ast
from collections.abc import Iterator, Mapping
from contextlib import suppress

from modelkiln_service.analysis.context import AnalysisContext
from modelkiln_service.analysis.resolve.params import kind_of
from modelkiln_service.diagnostics import Code, Origin, Problem
from modelkiln_service.formulas import names_within, parse_formula
from modelkiln_service.limits import Limits
from modelkiln_service.spec.model import Block, ModelSpec, Node, Param, Value
from modelkiln_service.spec.respelling import WORDS, respelled

Given = Mapping[str, tuple[Value, Origin]]
"""Params as they are written, each with its place."""


def check_declarations(context: AnalysisContext, block: Block) -> None:
    """The defaults of a block's params; and of a model, those of its libraries, and its overrides."""
    libraries = block.libraries if isinstance(block, ModelSpec) else ()
    for owner in (block, *libraries):
        for param in filter(_takes_any_text, owner.params):
            for text, origin in _texts(param.default, param.origin):
                default = Origin(origin.source, (*param.origin.path, "default", *origin.path[len(param.origin.path) :]))
                if not default.is_quoted:
                    _check(context, owner, param.name, text, origin, f"the param {param.name}")
    if isinstance(block, ModelSpec):
        check_given(context, block, {each.key: (each.value, each.origin) for each in block.overrides}, "")


def check_given(context: AnalysisContext, block: Block | None, given: Given, path: str) -> None:
    """The params that a block is given; or, with no block, a plugin, whose types are its own."""
    names = given if block is None else [param.name for param in block.params if _takes_any_text(param)]
    for name in filter(given.__contains__, names):
        about = f"the param {name} of {path}" if path else f"the override {name}"
        for text, origin in _texts(*given[name]):
            _check(context, block, name, text, origin, about, path)


def check_share(context: AnalysisContext, node: Node, path: str) -> None:
    spelling = WORDS.get((node.share or "").lower())
    if spelling and not (origin := node.origin.at("share")).is_quoted:
        message = f"has share {node.share}, which is read as a name: all nodes that have it are one module"
        hint = "name what they share" if spelling == "true" else "write null to share nothing, or leave it out"
        context.report_at(origin, path, Code.SUSPICIOUS_VALUE, message, hint)


def _takes_any_text(param: Param) -> bool:
    """A param that is declared as `str` means its text, and one of another type refuses it."""
    return not param.role and param.type != "str" and kind_of(param) not in ("int", "float", "bool")


def _texts(value: Value, origin: Origin) -> Iterator[tuple[str, Origin]]:
    """The texts within a value that look like something else."""
    if isinstance(value, str) and respelled(value):
        yield value, origin
    elif isinstance(value, list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, str | list | dict):
                yield from _texts(item, origin.at(key))


def _check(
    context: AnalysisContext, block: Block | None, name: str, text: str, origin: Origin, about: str, path: str = ""
) -> None:
    # `none` is a word of torch's own, as in `reduction: none`, and misleads only a condition.
    if origin.is_quoted or (text == "none" and not (block and name in _tested_names(context, block))):
        return
    declare = ", or declare the param as str" if block else ""
    hint = f"write {respelled(text)}; if text is meant, quote it in YAML{declare}"
    message = f"has {text}, which is read as text"
    context.report(origin, Code.SUSPICIOUS_VALUE, message, about=about, node=path, hint=hint)


def _tested_names(context: AnalysisContext, block: Block) -> set[str]:
    """The names that a block, or one within it, tests for truth or for null."""
    if id(block) not in context.tested_names:
        tested = {name for inner in block.blocks for name in _tested_names(context, inner)}
        for node in block.nodes:
            tested.update(names_within([node.share, node.tie, node.trainable], context.limits))
            values = _substitutions([node.type, node.params, node.repeat, node.when, node.init])
            tested.update(*(_tested_in(text, context.limits) for text in (*values, node.expr) if text))
        for text in _substitutions([param.default for param in block.params]):
            tested.update(_tested_in(text, context.limits))
        context.tested_names[id(block)] = tested
    return context.tested_names[id(block)]


def _substitutions(value: Value) -> Iterator[str]:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _substitutions(item)
    elif isinstance(value, str) and value.startswith("$("):
        yield value[1:]


def _tested_in(text: str, limits: Limits) -> set[str]:
    tests: list[ast.expr] = []
    with suppress(Problem):
        for node in ast.walk(parse_formula(text, limits).tree):
            match node:
                case ast.IfExp(test=test) | ast.UnaryOp(ast.Not(), test) | ast.Compare(test, _, [ast.Constant(None)]):
                    tests.append(test)
                case ast.BoolOp(values=values) | ast.Call(ast.Name("bool"), values):
                    tests += values
    return {test.id for test in tests if isinstance(test, ast.Name)}
