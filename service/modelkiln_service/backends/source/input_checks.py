"""The input checks at the start of `forward`, by which a wrong call names the input and the size."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from itertools import dropwhile

from modelkiln_service import code
from modelkiln_service.backends.source.names import Namer
from modelkiln_service.code import Expr
from modelkiln_service.plan.model import Plan
from modelkiln_service.shapes import Size, Symbolic, TensorType, format_shape


def write_input_checks(plan: Plan, arguments: Mapping[str, str], namer: Namer) -> list[ast.stmt]:
    statements: list[ast.stmt] = []
    symbols: dict[str, Expr] = {}
    constraints = [ast.parse(text, mode="eval").body for text in plan.constraints.describe_solved()]
    for name, tensor in sorted(plan.root.inputs.items(), key=lambda pair: pair[1].optional):
        # What an optional input binds is known only where it is not None.
        known = dict(symbols) if tensor.optional else symbols
        value = code.name(arguments[name])
        checks = _check_input(name, tensor, value, known, namer)
        for constraint in constraints:
            names = _symbols_in(constraint)
            if names <= known.keys() and any(str(size) in names for size in tensor.shape):
                checks.append(_check_constraint(name, constraint, known))
        if tensor.optional:
            checks = [ast.If(code.expr("value is not None", value=value), checks, [])]
        else:
            constraints = [constraint for constraint in constraints if not _symbols_in(constraint) <= known.keys()]
        statements += checks
    return statements


def default_late_inputs(forward: ast.FunctionDef, inputs: Mapping[str, TensorType]) -> None:
    """Lets a call leave out an optional input that a required one follows. Python wants a default for both."""
    arguments = zip(inputs.items(), forward.args.args[1:], strict=False)
    late = list(dropwhile(lambda pair: not pair[0][1].optional, arguments))
    checks = []
    for (name, tensor), argument in late:
        if not tensor.optional:
            argument.annotation = code.expr("Tensor | None")
            is_missing = code.expr("value is None", value=code.name(argument.arg))
            checks.append(raise_if(is_missing, f"input {name} is required"))
    if checks:
        forward.args.defaults = [code.literal(None) for _ in late]
        forward.body[:0] = checks


def _check_input(name: str, tensor: TensorType, value: Expr, symbols: dict[str, Expr], namer: Namer) -> list[ast.stmt]:
    should = f"input {name} should have the shape {format_shape(tensor.shape)}"
    wrong_rank = code.expr("value.dim() != rank", value=value, rank=tensor.rank)
    checks = [raise_if(wrong_rank, f"{should}, and its number of axes is ", code.expr("value.dim()", value=value))]
    # Any floating dtype passes, since the module may have been cast.
    if tensor.dtype.is_floating:
        checks.append(
            raise_if(code.expr("not value.is_floating_point()", value=value), f"input {name} should be floating")
        )
    else:
        wrong_dtype = code.expr("value.dtype != dtype", value=value, dtype=tensor.dtype)
        checks.append(raise_if(wrong_dtype, f"input {name} should be {tensor.dtype}"))
    for axis, size in sorted(enumerate(tensor.shape), key=lambda pair: not str(pair[1]).isidentifier()):
        actual = code.expr("value.size(axis)", value=value, axis=axis)
        if str(size).isidentifier() and str(size) not in symbols:
            symbols[str(size)] = code.name(namer.new(str(size), "size"))
            checks.append(ast.Assign([symbols[str(size)]], actual, lineno=0))
        elif isinstance(size, int) or size.symbols <= symbols.keys():
            expected = _size(size, symbols)
            where: list[str | Expr] = [f" where {size} is ", expected] if isinstance(size, Symbolic) else []
            differs = code.expr("actual != expected", actual=actual, expected=expected)
            checks.append(raise_if(differs, f"{should}, and its axis {axis} is ", actual, *where))
    return checks


def _check_constraint(name: str, constraint: Expr, symbols: Mapping[str, Expr]) -> ast.stmt:
    parts: list[str | Expr] = [f"input {name} should have {ast.unparse(constraint)}"]
    for symbol in sorted(_symbols_in(constraint)):
        parts += [f", and {symbol} is ", symbols[symbol]]
    return raise_if(code.expr("not holds", holds=code.fill(constraint, symbols)), *parts)


def _size(size: Size, symbols: Mapping[str, Expr]) -> Expr:
    # The text is our own arithmetic over checked names, and every name in it is replaced.
    filled: Expr = code.fill(ast.parse(str(size), mode="eval").body, symbols)
    return filled


def _symbols_in(tree: Expr) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - {"min", "max"}


def raise_if(condition: Expr, first: str | Expr, *parts: str | Expr) -> ast.stmt:
    # TorchScript's files hold ASCII only.
    message = code.literal(str(first).encode("ascii", "backslashreplace").decode())
    for part in parts:
        text = (
            part.encode("ascii", "backslashreplace").decode() if isinstance(part, str) else code.expr("str(n)", n=part)
        )
        message = code.expr("message + text", message=message, text=text)
    (statement,) = code.statements("if condition:\n    raise ValueError(message)", condition=condition, message=message)
    return statement
