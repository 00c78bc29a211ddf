"""A rewrite: one of torch's signatures, with the formulas that it stands for."""

import ast
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, TypeAlias

from modelkiln_service import code
from modelkiln_service.capture.rewrites.tidying import is_same, literal_of, tidied
from modelkiln_service.shapes import TensorType
from modelkiln_service.shapes.dtypes import DTYPE_NAMES

OPERATOR_NAMES = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div"}

TypeOf: TypeAlias = Callable[[ast.expr], TensorType | None]

Arguments: TypeAlias = SimpleNamespace
"""What is known of a call's arguments, by name, as `value_of` gives it. `name` is the function's."""

Template: TypeAlias = str | Callable[[Arguments], str]

_WRONG_KIND = (AttributeError, TypeError, ValueError, LookupError, ArithmeticError)


class Rewrite:
    """The first template that fits is used. One fits if each optional argument that it leaves out is at its default.

    In the signature, `name: ... = default` exempts an argument from that, and `*name` takes a list whole or item by
    item. `when` and a computed template may take an argument for a tensor or a number without asking, and do not
    apply where it is something else. A computed template holds no text of the call's.
    """

    def __init__(
        self, names: str, signature: str, *templates: Template, when: Callable[[Arguments], object] = lambda a: True
    ) -> None:
        self.names, self.signature, self.templates, self.when = names, signature, templates, when

    def apply(
        self, name: str, positional: list[ast.expr], keywords: list[ast.keyword], type_of: TypeOf
    ) -> ast.expr | None:
        if not (bound := _bind(_parameters(self.signature), positional, keywords)):
            return None
        arguments, changed = bound
        known = Arguments(name=name, **{key: value_of(each, type_of) for key, each in arguments.items()})
        for template in self.templates:
            try:
                text = self.when(known) and (template if isinstance(template, str) else template(known))
            except _WRONG_KIND:
                continue
            if text and isinstance(text, str):
                tree = ast.parse(text, mode="eval").body
                if changed <= set(_names(tree)):
                    formula: ast.expr = _filled(tree, arguments)
                    return formula
        return None


def value_of(argument: ast.expr, type_of: TypeOf, depth: int = 2) -> Any:
    """A tensor's type, a fixed value, a dtype or a list of those. Anything else stays a tree."""
    match argument:
        case ast.List(items) if depth:
            return [value_of(item, type_of, depth - 1) for item in items]
        case ast.Name(name) if name in DTYPE_NAMES:
            return DTYPE_NAMES[name]
    value = literal_of(argument)
    return type_of(value) or value if isinstance(value, ast.expr) else value


def is_tensor(value: object) -> bool:
    return isinstance(value, TensorType)


@lru_cache(maxsize=1024)
def _parameters(signature: str) -> ast.arguments:
    (definition,) = ast.parse(f"def f({signature}): ...").body
    assert isinstance(definition, ast.FunctionDef)
    return definition.args


def _bind(
    parameters: ast.arguments, positional: list[ast.expr], keywords: list[ast.keyword]
) -> tuple[dict[str, ast.expr], set[str]] | None:
    """Every argument by name, and the optional ones that make a difference here. None if the call does not fit."""
    count = len(parameters.args)
    given = {each.arg: value for each, value in zip(parameters.args, positional, strict=False)}
    declared = [*parameters.args, *parameters.kwonlyargs]
    defaults = [*[None] * (count - len(parameters.defaults)), *parameters.defaults, *parameters.kw_defaults]
    if parameters.vararg:
        declared.append(parameters.vararg)
        defaults.append(None)
    if rest := positional[count:]:
        if not parameters.vararg:
            return None
        given[parameters.vararg.arg] = (
            rest[0] if isinstance(rest[0], ast.List) and len(rest) == 1 else ast.List(rest, ast.Load())
        )
    for keyword in keywords:
        if keyword.arg in given or keyword.arg not in {each.arg for each in declared}:
            return None
        given[keyword.arg] = keyword.value
    changed = set()
    for each, default in zip(declared, defaults, strict=True):
        if default is None:
            if each.arg not in given:
                return None
        elif not is_same(given.setdefault(each.arg, default), literal_of(default)) and not each.annotation:
            changed.add(each.arg)
    return given, changed


def _names(tree: ast.expr) -> Iterator[str]:
    called = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
    return (node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and node not in called)


def _filled(tree: Any, arguments: dict[str, ast.expr]) -> Any:
    """Unlike `code.fill`, it leaves functions' names alone, since `size` and `dim` are also names of arguments."""
    match tree:
        case list():
            return [_filled(item, arguments) for item in tree]
        case ast.Name(name):
            return arguments.get(name, tree)
        case ast.Subscript(ast.Name(name), ast.Constant(int(position))) if isinstance(arguments.get(name), ast.List):
            items = _filled(code.name(name), arguments).elts
            return items[position]
        case ast.Call(function, positional, keywords):
            return tidied(ast.Call(function, _filled(positional, arguments), _filled(keywords, arguments)))
        case ast.AST():
            return type(tree)(**{key: _filled(value, arguments) for key, value in vars(tree).items()})
    return tree
