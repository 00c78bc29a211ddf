"""The functions that a formula may call, gathered from their families."""

import ast
from collections.abc import Mapping
from typing import Any

from modelkiln_service.formulas.functions import (
    arithmetic,
    attention,
    creation,
    experts,
    float_limits,
    grids,
    joining,
    layout,
    losses,
    neural,
    normalisation,
    ordering,
    pointwise,
    products,
    recurrences,
    reductions,
    rotary,
    selection,
    spectra,
    windows,
)
from modelkiln_service.formulas.functions.declaration import Overload, resolve
from modelkiln_service.shapes.checker import Checker

FAMILIES = (
    *(arithmetic.FAMILY, pointwise.MATHS, pointwise.ACTIVATIONS, pointwise.DTYPES, reductions.FAMILY, layout.FAMILY),
    *(joining.FAMILY, creation.FAMILY, selection.FAMILY, products.FAMILY, neural.FAMILY, attention.FAMILY),
    *(rotary.FAMILY, experts.FAMILY, recurrences.FAMILY, normalisation.FAMILY, windows.FAMILY, grids.FAMILY),
    *(spectra.FAMILY, selection.GRAPHS, ordering.FAMILY, losses.FAMILY, float_limits.FAMILY),
)

FUNCTIONS: dict[str, list[Overload]] = {}
for _family in FAMILIES:
    for _function in _family.functions:
        FUNCTIONS.setdefault(_function.name, []).append(_function)

ALIASES = {
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    "absolute": "abs",
    "negative": "neg",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "greater": "gt",
    "greater_equal": "ge",
    "less": "lt",
    "less_equal": "le",
    "not_equal": "ne",
    "concatenate": "cat",
    "moveaxis": "movedim",
    "swapdims": "transpose",
    "type": "to",
}
"""torch's other names for these functions."""

OPERATOR_FUNCTIONS: Mapping[type[ast.AST], str] = {
    **{operator.syntax: name for name, operator in arithmetic.BINARY.items()},
    ast.MatMult: "matmul",
    ast.USub: "neg",
    ast.Invert: "bitwise_not",
}


def apply(name: str, arguments: list[Any], keywords: Mapping[str, Any], checker: Checker) -> Any:
    return resolve(FUNCTIONS[name], arguments, keywords, checker).run()
