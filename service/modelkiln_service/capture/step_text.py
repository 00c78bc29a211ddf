"""Parses the text of a step: a formula, except that its function may still be torch's, as in `F.pad(t3, [1, 1])`."""

from __future__ import annotations

import ast
import re
from typing import Any

from modelkiln.syntax import STRING
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.formulas import parse_formula
from modelkiln_service.limits import Limits

_NAMESPACE = re.compile(r"(torch|F|Tensor|init)\.(?=\w+\()")
_VALUE_NAME = re.compile(rf"{STRING}|(?<![\w.])([tnw][0-9]+)\b(?!=[^=])")


def values_read(text: str) -> list[str]:
    """The names of the values that a step reads, without parsing it. Strings, attributes and keywords are skipped."""
    return [name for name in _VALUE_NAME.findall(text) if name]


def parse_step(text: str, limits: Limits) -> ast.expr:
    """The tree is shared, and must not be changed."""
    namespace = _NAMESPACE.match(text)
    tree = parse_formula(text[namespace.end() :] if namespace else text, limits).tree
    if namespace and isinstance(tree, ast.Call) and isinstance(tree.func, ast.Name):
        return ast.Call(ast.Attribute(ast.Name(namespace[1]), tree.func.id), tree.args, tree.keywords)
    return tree


def plain_value(text: str, limits: Limits) -> Any:
    try:
        return ast.literal_eval(parse_formula(text, limits).tree)
    except (ValueError, TypeError):
        raise Problem(Code.NOT_CAPTURABLE, f"is called with {text:.80}, which is not fixed") from None
