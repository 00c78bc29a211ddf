"""Params that are folded into `forward`, such as a layer's index, as attributes, so that one class serves all uses."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any

from modelkiln_service import code
from modelkiln_service.code import Expr


def split_numbers(forward: ast.FunctionDef) -> tuple[str, list[float]]:
    """The text of the code without its numbers, and those in order."""
    numbers: list[float] = []

    def take(number: ast.Constant) -> Expr:
        numbers.append(number.value)  # type: ignore[arg-type]
        return code.name(type(number.value).__name__)

    return ast.dump(_map_numbers(forward, take)), numbers


def with_numbers(forward: ast.FunctionDef, replacements: Mapping[int, Expr]) -> ast.FunctionDef:
    """A copy in which the numbers at these positions are replaced."""
    positions = count()
    replaced: ast.FunctionDef = _map_numbers(forward, lambda number: replacements.get(next(positions), number))
    return replaced


def param_positions(numbers: Sequence[Sequence[float]], params: Sequence[Mapping[str, Any]]) -> dict[int, str]:
    """For several uses of a block: the positions whose numbers differ just as a param does, with its name."""
    by_values = {repr([each.get(name) for each in params]): name for name in params[0]}
    columns = {at: repr(list(column)) for at, column in enumerate(zip(*numbers, strict=True)) if len(set(column)) > 1}
    return {at: by_values[column] for at, column in columns.items() if column in by_values}


def _map_numbers(tree: Any, change: Callable[[ast.Constant], Expr]) -> Any:
    if isinstance(tree, list):
        return [_map_numbers(item, change) for item in tree]
    if isinstance(tree, ast.Constant):
        return change(tree) if type(tree.value) in (int, float) else tree
    if isinstance(tree, ast.Name) or not isinstance(tree, ast.AST):
        return tree
    if isinstance(tree, ast.Subscript) and not isinstance(tree.value, ast.Name):
        # TorchScript takes only a literal as the index of a ModuleList or of a tuple.
        return ast.Subscript(_map_numbers(tree.value, change), tree.slice, tree.ctx)
    return type(tree)(**{key: _map_numbers(value, change) for key, value in vars(tree).items()})
