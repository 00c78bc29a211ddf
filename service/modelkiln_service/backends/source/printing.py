"""The pretty-printer of a class's AST. It wraps the lines that `ast.unparse` leaves too long."""

from __future__ import annotations

import ast

_WIDTH = 120
_INDENT = "    "


def print_class(definition: ast.ClassDef) -> str:
    methods = "\n\n".join("\n".join(_lines(method, _INDENT)) for method in definition.body)
    return f"class {definition.name}(nn.Module):\n{methods}"


def _lines(statement: ast.stmt, indent: str) -> list[str]:
    if isinstance(statement, ast.FunctionDef):
        signature = f"def {statement.name}({ast.unparse(statement.args).replace('=', ' = ')})"
        heading = f"{indent}{signature} -> {ast.unparse(statement.returns or ast.Constant(None))}:"
        return [heading, *(line for inner in statement.body for line in _lines(inner, indent + _INDENT))]
    text = ast.unparse(statement)
    if len(indent + text) > _WIDTH and isinstance(statement, ast.Assign | ast.Return | ast.Expr) and statement.value:
        opening = text.removesuffix(ast.unparse(statement.value))
        if opening != text or isinstance(statement, ast.Expr):
            return _wrapped(statement.value, indent, opening, "")
    return [indent + line for line in text.split("\n")]


def _wrapped(value: ast.expr, indent: str, before: str, after: str) -> list[str]:
    """One line if it fits, and otherwise a line for each argument or item."""
    text = f"{indent}{before}{ast.unparse(value)}{after}"
    if len(text) <= _WIDTH:
        return [text]
    if isinstance(value, ast.List):
        opening, closing, parts = "[", "]", [("", item) for item in value.elts]
    elif isinstance(value, ast.Dict) and all(value.keys):
        opening, closing = "{", "}"
        parts = [(f"{ast.unparse(key)}: ", item) for key, item in zip(value.keys, value.values, strict=True) if key]
    elif isinstance(value, ast.Call) and isinstance(value.func, ast.Name | ast.Attribute):
        opening, closing = f"{ast.unparse(value.func)}(", ")"
        parts = [("", each) for each in value.args]
        parts += [(f"{each.arg}=" if each.arg else "**", each.value) for each in value.keywords]
    else:
        return [text]
    inner = [line for name, part in parts for line in _wrapped(part, indent + _INDENT, name, ",")]
    return [f"{indent}{before}{opening}", *inner, f"{indent}{closing}{after}"]
