"""The formula parser: from text to a Python AST that holds only what the language allows.

Python's parser does the work. A spec's names are freer than Python's (`lambda`, `µ`, the port in `split.0`), so each is
swapped for a stand-in before parsing, and put back after.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

from modelkiln.syntax import NAME, NUMBER, STRING
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.limits import Limits

_TOKEN = re.compile(rf"(?P<string>{STRING})|(?P<number>{NUMBER})|(?P<name>{NAME})(?:\.(?P<port>(?:[0-9]+\.)?\w+))?|\s+")
_KEYWORDS = {word: word for word in ("and", "or", "not", "if", "else", "is", "in", "for", "True", "False", "None")}
_KEYWORDS |= {"true": "True", "false": "False", "null": "None"}

_MOST_OPEN_BRACKETS = 200
"""Past this, Python's tokenizer raises a plain SyntaxError."""

_ALLOWED = (
    *(ast.Constant, ast.Name, ast.Attribute, ast.List, ast.Tuple, ast.Dict, ast.Subscript, ast.Slice),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Call),
)
_REFUSED: Mapping[type[ast.AST], str] = {
    **dict.fromkeys((ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp), "a comprehension"),
    ast.Set: "a set",
    ast.NamedExpr: "an assignment",
}
_SLIPS = {
    r"\$\{": "names take no ${...} inside an expression: write the name alone",
    r"\$": "names take no $ inside an expression",
    r"\blambda\b[\w\s,]*:": "write a block, in place of a lambda",
}


@dataclass(frozen=True, slots=True, eq=False)
class ParsedFormula:
    tree: ast.expr
    names: tuple[str, ...]
    """The values that it mentions, in written order. Functions are not among them."""
    ports: Mapping[str, frozenset[str]]
    """What follows each name that is written as `node.port`."""
    first_ports: Mapping[str, str]
    """The port, or "", with which each name is first read as one value. `name[:]` reads a list, and does not count."""
    limits: Limits


@lru_cache(maxsize=4096)
def parse_formula(text: str, limits: Limits) -> ParsedFormula:
    if len(text) > limits.max_formula_chars:
        raise too_long(limits)
    originals: dict[str, str] = {}
    tree = _parse(text, originals, limits)
    names: dict[str, None] = {}
    ports: dict[str, frozenset[str]] = {}
    nodes = list(_descend(tree, limits.max_formula_depth, limits))
    for node in nodes:
        _restore(node, originals)
    callees = {node.func for node in nodes if isinstance(node, ast.Call)}
    listed = {node.value for node in nodes if isinstance(node, ast.Subscript) and listed_name(node)}
    port_of = {node.value: node.attr for node in nodes if isinstance(node, ast.Attribute)}
    first_ports: dict[str, str] = {}
    for node in nodes:
        _check(node)
        if isinstance(node, ast.Name) and node not in callees:
            names[node.id] = None
            if node not in listed:
                first_ports.setdefault(node.id, port_of.get(node, ""))
        elif isinstance(node, ast.Attribute):
            owner = node.value.id if isinstance(node.value, ast.Name) else listed_name(node.value)
            ports[owner] = ports.get(owner, frozenset()) | {node.attr}
    return ParsedFormula(tree, tuple(names), ports, first_ports, limits)


def listed_name(node: ast.expr) -> str:
    """The name in `name[:]`. It is empty for anything else."""
    match node:
        case ast.Subscript(ast.Name(name), ast.Slice(None, None, None)):
            return name
    return ""


def too_long(limits: Limits) -> Problem:
    message = f"has an expression of more than {limits.max_formula_chars} characters (max_formula_chars)"
    return Problem(Code.LIMIT_EXCEEDED, message, hint="split it over several nodes")


def quote(written: ast.AST | str) -> str:
    """Part of an expression, for a message."""
    text = " ".join(written.split()) if isinstance(written, str) else ast.unparse(written)
    return f"`{text}`" if len(text) <= 80 else f"`{text[:76]} ...`"


def _parse(text: str, originals: dict[str, str], limits: Limits) -> ast.expr:
    def stand_in(name: str) -> str:
        originals[key := f"_{len(originals)}"] = name
        return key

    # The space after each token keeps Python from reading `f"..."`, `1j` or `0x1` as one.
    def replace(token: re.Match[str]) -> str:
        if token["port"]:
            return f"{stand_in(token['name'])}.{stand_in(token['port'])} "
        if token["name"]:
            return f"{_KEYWORDS.get(token['name']) or stand_in(token['name'])} "
        if token["string"]:
            return f"{token['string'][1:-1]!r} "
        return f"{token['number'] or ''} "

    if not text.strip():
        raise Problem(Code.INVALID_FORMULA, "has an empty expression")
    try:
        return ast.parse(_TOKEN.sub(replace, text).strip(), mode="eval").body
    except (RecursionError, MemoryError):
        raise _too_deep(limits) from None
    except (SyntaxError, ValueError) as error:
        bare = _TOKEN.sub(lambda token: "" if token["string"] else token[0], text)
        if max(accumulate((char in "([{") - (char in ")]}") for char in bare), default=0) > _MOST_OPEN_BRACKETS:
            raise _too_deep(limits) from None
        reason = str(error.args[0]).split(". ")[0]
        hints = (hint for slip, hint in _SLIPS.items() if re.search(slip, bare))
        hint = next(hints, "write one expression, as in Python")
        raise Problem(Code.INVALID_FORMULA, f"cannot read {quote(text)}: {reason}", hint) from None


def _too_deep(limits: Limits) -> Problem:
    message = f"has an expression that nests more than {limits.max_formula_depth} deep (max_formula_depth)"
    return Problem(Code.LIMIT_EXCEEDED, message, hint="split it over several nodes")


def _descend(node: ast.AST, depth_left: int, limits: Limits) -> Iterator[ast.AST]:
    """Every node that has a place in the text, outer before inner and left before right."""
    if depth_left == 0:
        raise _too_deep(limits)
    yield node
    children = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr | ast.keyword)]
    for child in sorted(children, key=lambda child: child.col_offset):
        yield from _descend(child, depth_left - 1, limits)


def _restore(node: ast.AST, originals: Mapping[str, str]) -> None:
    for field in ("id", "attr", "arg"):
        if (stand_in := getattr(node, field, "")) in originals:
            setattr(node, field, originals[stand_in])


def _check(node: ast.AST) -> None:
    match node:
        case ast.Call(func=ast.Attribute(value=ast.Name(id="torch" | "F" | "math"), attr=name)):
            raise _outside(f"the call {quote(node)}", f"functions have bare names: write {name}(...)", name)
        case ast.Call(func=ast.Attribute(attr=name)):
            hint = f"methods take the tensor first: write {name}(x, ...)"
            raise _outside(f"the method call {quote(node)}", hint, name)
        case ast.Call(func=function) if not isinstance(function, ast.Name):
            raise _outside(f"the call {quote(node)}", "only a function's name can be called")
        case ast.Attribute(value=owner) if not isinstance(owner, ast.Name) and not listed_name(owner):
            raise _outside(f"the attribute {quote(node)}", "a dot picks a node's port; index a function's results")
        case ast.BinOp(op=ast.LShift() | ast.RShift()):
            raise _outside(f"the shift {quote(node)}", "multiply or divide by a power of 2")
        case ast.Starred():
            raise _outside("unpacking with *", "join lists with +, as in size(x)[:-1] + [2, 4]")
        case ast.Dict(keys) if not all(isinstance(key, ast.Constant) and isinstance(key.value, str) for key in keys):
            raise _outside(f"the dict {quote(node)}", "write each key as a string in quotes")
        case ast.keyword(arg=None):
            raise _outside("unpacking with **")
        case ast.Call(keywords=keywords) if len({keyword.arg for keyword in keywords}) < len(keywords):
            raise Problem(Code.INVALID_FORMULA, f"gives one argument twice, in {quote(node)}")
    if not isinstance(node, (*_ALLOWED, ast.keyword)):
        raise _outside(_REFUSED.get(type(node)) or quote(node))


def _outside(what: str, hint: str = "", called: str = "") -> Problem:
    message = f"has {what}, which an expression may not have"
    return Problem(Code.INVALID_FORMULA, message, hint, actual=called and f"{called}()")
