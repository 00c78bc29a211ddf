"""Conversion between formulas and MLnode nodes: `relu(a + b)` is an Add and a ReLU.

The written nodes are marked, and the reader joins marked nodes into a formula again, so a round trip keeps the cache
key. The formula is rebuilt from the nodes themselves, so an edit of one of them counts.
"""

import ast
import json
import textwrap
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from typing import Any

from modelkiln_service.spec.literals import unique_name
from modelkiln_service.spec.mlnode.vocabulary import OPS
from modelkiln_service.spec.model import Node, Wire

WHOLE, PART = "whole", "part"
"""The marks: a formula's last node, and a node within it."""

_OPERATORS = {"Add": ast.Add, "Subtract": ast.Sub, "Multiply": ast.Mult, "Divide": ast.Div}
_PLAIN = "ReLU ReLU6 SELU SiLU Mish Sigmoid Hardsigmoid LogSigmoid Tanh Tanhshrink Hardswish Softsign"
_PARAMS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_PLAIN.split(), ()),
    **dict.fromkeys(("ELU", "CELU"), ("alpha",)),
    **dict.fromkeys(("Softmax", "LogSoftmax"), ("dim",)),
    "GELU": ("approximate",),
    "LeakyReLU": ("negative_slope",),
    "Hardtanh": ("min_val", "max_val"),
    "Softplus": ("beta", "threshold"),
    "Dropout": ("p",),
    # Not `view`: ours is a reshape, and mlnode's fails on some strides.
    **{kind: params for kind, params in OPS.items() if kind not in ("View", "Split", *_OPERATORS)},
}
"""The node types that are functions, with their params in the order of the function's arguments."""
_FUNCTIONS = {kind: kind.lower() for kind in _PARAMS}
_FUNCTIONS |= {"LeakyReLU": "leaky_relu", "LogSoftmax": "log_softmax", "Concat": "cat"}
_DEFAULTS = {"Concat": {"dim": 0}, "Flatten": {"start_dim": 0}}
"""The function's, where the node has others."""
_TAKE_A_LIST = ("Concat", "Stack")
_TYPE_OF_OPERATOR: dict[type[ast.operator], str] = {operator: kind for kind, operator in _OPERATORS.items()}
_TYPE_OF_FUNCTION = {function: kind for kind, function in _FUNCTIONS.items()}


class NoSuchNode(Exception):
    """Its argument is the part of a formula that no MLnode node computes."""


def split_formula(formula: Node, taken: Container[str]) -> list[Node]:
    """The nodes of a formula from a flat spec, in running order. The last has the formula's id."""
    refs = {wire.port: wire.ref for wire in formula.inputs or ()}
    nodes: list[Node] = []

    def add(tree: ast.expr, name: str | None = None) -> str:
        if isinstance(tree, ast.Name) and tree.id in refs and name is None:
            return refs[tree.id]
        try:
            kind, params, operands = _as_node(tree, refs)
        except ValueError:
            raise NoSuchNode(_quoted(tree, refs)) from None
        wires = tuple(Wire(add(operand)) for operand in operands)
        name = name or unique_name(f"{formula.id}_{kind.lower()}{len(nodes)}", taken)
        nodes.append(Node(id=name, type=kind, params=params, inputs=wires, origin=formula.origin))
        return name

    add(ast.parse(formula.expr or "", mode="eval").body, formula.id)
    return nodes


def _as_node(tree: ast.expr, tensors: Container[str | None]) -> tuple[str, dict[str, Any], list[ast.expr]]:
    """Its type, params and operands. Raises ValueError if there is no such node."""
    match tree:
        case ast.Name(id=name) if name in tensors:
            return "Identity", {}, [tree]
        case ast.BinOp(left, operator, right) if type(operator) in _TYPE_OF_OPERATOR:
            if not any(isinstance(operand, ast.Constant) for operand in (left, right)):
                return _TYPE_OF_OPERATOR[type(operator)], {}, [left, right]
        case ast.Call(ast.Name(id=name), [first, *rest], keywords) if name in _TYPE_OF_FUNCTION:
            kind = _TYPE_OF_FUNCTION[name]
            given = dict(zip(_PARAMS[kind], rest, strict=False)) | {each.arg: each.value for each in keywords}
            params = _DEFAULTS.get(kind, {}) | {str(key): ast.literal_eval(value) for key, value in given.items()}
            is_known = len(rest) <= len(_PARAMS[kind]) and params.keys() <= {*_PARAMS[kind]}
            if is_known and (params or kind != "Squeeze"):  # With no dim, mlnode drops a batch of one too.
                return kind, params, first.elts if isinstance(first, ast.List) else [first]
    raise ValueError


def _quoted(tree: ast.expr, refs: Mapping[str | None, str]) -> str:
    for name in ast.walk(tree):
        if isinstance(name, ast.Name):
            name.id = refs.get(name.id, name.id).rpartition("/")[2]
    return textwrap.shorten(ast.unparse(tree), 80, placeholder=" ...")


def join_formulas(nodes: list[Node], marks: Mapping[str | None, object], output: str, max_depth: int) -> list[Node]:
    """The nodes, with each marked one as a formula, or as part of the one formula that reads it."""
    reads = Counter([output, *(wire.ref for node in nodes for wire in node.inputs or ())])
    marked = [node for node in nodes if marks.get(node.id) in (WHOLE, PART) and _is_function(node)]
    depths: dict[str | None, int] = {}
    parts: dict[str | None, Node] = {}
    by_id = {node.id: node for node in marked}
    for node in marked:
        private = (ref for ref, _ in node.inputs or () if marks.get(ref) == PART and reads[ref] == 1)
        inner = [ref for ref in private if 0 < depths.get(ref, 0) < max_depth]
        parts |= {ref: by_id[ref] for ref in inner}
        depths[node.id] = 1 + max((depths[ref] for ref in inner), default=0)
    return [_joined(node, parts) if node.id in by_id else node for node in nodes if node.id not in parts]


def _is_function(node: Node) -> bool:
    """Whether the node, which may have been edited, still says something that its function can."""
    count = len(node.inputs or ())
    if node.outputs or node.share or any(wire.port for wire in node.inputs or ()):
        return False
    if node.type in _OPERATORS or node.type == "Identity":
        return not node.params and count == (1 if node.type == "Identity" else 2)
    return (
        node.type in _PARAMS
        and (count == 1 or (count > 1 and node.type in _TAKE_A_LIST))
        and _DEFAULTS.get(node.type, {}).keys() <= node.params.keys() <= {*_PARAMS[node.type]}
        and "$" not in json.dumps(node.params)
    )


def _joined(whole: Node, parts: Mapping[str | None, Node]) -> Node:
    names: dict[str, str] = {}

    def operands(node: Node) -> Iterator[ast.expr]:
        for ref, _ in node.inputs or ():
            yield tree(parts[ref]) if ref in parts else ast.Name(names.setdefault(ref, f"x{len(names)}"))

    def tree(node: Node) -> ast.expr:
        first, *others = operands(node)
        if node.type == "Identity":
            return first
        if node.type in _OPERATORS:
            return ast.BinOp(first, _OPERATORS[node.type](), others[0])
        keywords = [ast.keyword(name, ast.Constant(value)) for name, value in node.params.items()]
        argument = ast.List([first, *others]) if node.type in _TAKE_A_LIST else first
        return ast.Call(ast.Name(_FUNCTIONS[str(node.type)]), [argument], keywords)

    text = ast.unparse(tree(whole))
    return Node(id=whole.id, expr=text, inputs=tuple(Wire(*named) for named in names.items()), origin=whole.origin)
