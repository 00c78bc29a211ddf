"""Injection-safe builders for Python ASTs: the only way that a request's content enters generated source.

Source is built as a Python AST. Its structure comes from templates, which are literals in our own code; a request
supplies only constants, and identifiers that are checked here. No text of a request is ever parsed as source.
"""

from __future__ import annotations

import ast
import keyword
import math
import re
import textwrap
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Any, LiteralString, TypeAlias

Expr: TypeAlias = ast.expr

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_NEEDS = "modelkiln_needs"


def is_identifier(text: str) -> bool:
    return _IDENTIFIER.fullmatch(text) is not None and not keyword.iskeyword(text)


def identifier(text: str) -> str:
    if not is_identifier(text):
        raise ValueError(f"{text!r} is not an ASCII identifier")
    return text


def asciify(text: str) -> str:
    """The nearest run of ASCII letters, digits and underscores, which may be empty."""
    letters = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    return re.sub(r"[^A-Za-z0-9_]+", "_", letters).strip("_")


def name(text: str) -> ast.Name:
    return ast.Name(identifier(text), ast.Load())


def is_plain_attribute(text: str) -> bool:
    """Whether it can follow a dot. Within a class, Python would mangle `__x`."""
    return is_identifier(text) and (not text.startswith("__") or text.endswith("__"))


def attribute(owner: Expr, text: str) -> Expr:
    """`owner.text`, or `getattr(owner, "0")` where that cannot be written."""
    if is_plain_attribute(text):
        return ast.Attribute(owner, text, ast.Load())
    return expr("getattr(owner, text)", owner=owner, text=text)


def literal(value: object) -> Expr:
    """Plain data as code. Code inside it stays as it is, and a DType becomes `torch.<dtype>`."""
    match value:
        case ast.expr():
            return value
        case Enum(value=str(member)):
            return attribute(name("torch"), member)
        case float() if not math.isfinite(value):
            return expr("float(text)", text=str(value))
        case int() | float() if not isinstance(value, bool) and (value < 0 or str(value) == "-0.0"):
            # Unparsed as a constant, -2 in `(-2) ** x` would lose its parentheses.
            return ast.UnaryOp(ast.USub(), ast.Constant(-value))
        case None | bool() | int() | float() | str():
            return ast.Constant(value)
        case list():
            return ast.List([literal(item) for item in value], ast.Load())
        case tuple():
            return ast.Tuple([literal(item) for item in value], ast.Load())
        case dict():
            return ast.Dict([literal(key) for key in value], [literal(item) for item in value.values()])
    raise TypeError(f"a {type(value).__name__} cannot be written as a literal")


def call(function: Expr, arguments: Sequence[object] = (), keywords: Mapping[str, object] | None = None) -> ast.Call:
    named = [ast.keyword(identifier(key), literal(value)) for key, value in (keywords or {}).items()]
    return ast.Call(function, [literal(argument) for argument in arguments], named)


def expr(template: LiteralString, /, **holes: object) -> Expr:
    """Fills the names in a template: `expr("torch.cat(parts, dim=axis)", parts=[a, b], axis=1)`.

    Generated source has `torch`, `nn` and `F` in scope.
    """
    (statement,) = statements(template, **holes)
    assert isinstance(statement, ast.Expr)
    return statement.value


def statements(template: LiteralString, /, **holes: object) -> list[ast.stmt]:
    filled: list[ast.stmt] = fill(_parse(template), {key: literal(value) for key, value in holes.items()})
    return filled


def fill(tree: Any, holes: Mapping[str, Expr]) -> Any:
    """A copy of a tree, or of a list of trees, with these names replaced."""
    if isinstance(tree, list):
        return [fill(item, holes) for item in tree]
    if isinstance(tree, ast.Name):
        return holes.get(tree.id, tree)
    if not isinstance(tree, ast.AST):
        return tree
    return type(tree)(**{key: fill(value, holes) for key, value in vars(tree).items()})


@cache
def _parse(template: str) -> list[ast.stmt]:
    return ast.parse(textwrap.dedent(template)).body


@dataclass(frozen=True, slots=True)
class Definition:
    """Something that a module must have at its top level for a name to work: an import, a function or a class."""

    name: str
    source: str
    is_import: bool = False


def helper(defined: LiteralString, source: LiteralString, *uses: Expr) -> Expr:
    """The name of a function or class of our own. Its source, comments and all, goes into each file that uses it.

    The name starts with an underscore, which keeps it apart from every name that comes from a request.
    `uses` are the other helpers that its source names.
    """
    assert defined.startswith("_")
    used = [definition for each in uses for definition in definitions(each)]
    return _needing(Definition(defined, textwrap.dedent(source).strip()), *used)


def defined(function: ast.FunctionDef) -> Expr:
    """Like `helper`, for a function that is built as a tree."""
    assert function.name.startswith("_")
    return _needing(Definition(function.name, ast.unparse(function)))


def imported(module: str, member: str) -> Expr:
    """`module.member`, with its import. The caller has checked that the operator allows it."""
    package, *inner = map(identifier, module.split("."))
    result = _needing(Definition(package, f"import {module}", is_import=True))
    for part in (*inner, identifier(member)):
        result = attribute(result, part)
    return result


def definitions(tree: ast.AST) -> Iterator[Definition]:
    return (definition for node in ast.walk(tree) for definition in getattr(node, _NEEDS, ()))


def _needing(definition: Definition, *used: Definition) -> Expr:
    node = name(definition.name)
    setattr(node, _NEEDS, (*used, definition))
    return node
