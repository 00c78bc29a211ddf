"""Shortens a call of a formula function, by leaving out the arguments that say nothing."""

import ast
from typing import Any

from modelkiln_service.formulas.functions import FUNCTIONS

_INERT = {
    **dict.fromkeys(("out", "dtype", "generator", "names", "indexing", "stable")),
    **dict.fromkeys(("return_indices", "sparse_grad"), False),
    "compute_mode": "use_mm_for_euclid_dist_if_necessary",
}
"""Keywords of torch's, each with the value that means the same as leaving it out."""
_WITHOUT_EFFECT = ("_stacklevel", "inplace", "cudnn_enable", "cudnn_enabled")
_IN_THE_MODEL_DTYPE = ("zeros", "ones", "rand", "randn", "eye", "linspace", "hann_window", "hamming_window")
_PER_AXIS = ("stride", "padding", "dilation", "output_padding", "kernel_size")


def literal_of(argument: ast.expr) -> Any:
    """The value of a constant, and otherwise the tree itself."""
    match argument:
        case ast.Constant(value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as value)):
            return -value
    return argument


def is_same(argument: ast.expr, default: object) -> bool:
    """An integer may stand for a float. A float for an integer could change the result's dtype."""
    value = literal_of(argument)
    return type(value) in (type(default), int if type(default) is float else None) and value == default


def without_inert_keywords(keywords: list[ast.keyword]) -> list[ast.keyword]:
    def is_inert(name: str | None, value: ast.expr) -> bool:
        return name in _WITHOUT_EFFECT or (name in _INERT and is_same(value, _INERT[name]))

    return [keyword for keyword in keywords if not is_inert(keyword.arg, keyword.value)]


def tidied(call: ast.Call) -> ast.Call:
    assert isinstance(call.func, ast.Name)
    function = call.func.id
    signatures = [overload.signature.parameters for overload in FUNCTIONS.get(function, ())]
    if not signatures:
        return call
    longest = max(signatures, key=len)
    by_position = [name for name, each in longest.items() if each.kind is not each.KEYWORD_ONLY]
    if len(call.args) > len(by_position) or any(
        keyword.arg in by_position[: len(call.args)] for keyword in call.keywords
    ):
        by_position = []

    def says_nothing(name: str | None, value: ast.expr) -> bool:
        defaults = [each[name].default for each in signatures if name and name in each]
        match name, value:
            case "training", ast.Name("training"):
                return bool(defaults)
            case "dtype", ast.Name("model_dtype"):
                return function in _IN_THE_MODEL_DTYPE
        return bool(defaults) and all(is_same(value, default) for default in defaults)

    positional: list[ast.expr] = [] if by_position else list(call.args)
    named: list[tuple[str | None, ast.expr]] = []
    for position, (name, given) in enumerate(zip(by_position, call.args, strict=False)):
        # After a gap, the rest go by name.
        if not says_nothing(name, value := _collapsed(name, given)):
            if len(positional) == position and not (position > 2 and name in _PER_AXIS):
                positional.append(value)
            else:
                named.append((name, value))
    named += [(keyword.arg, _collapsed(keyword.arg, keyword.value)) for keyword in call.keywords]
    keywords = [ast.keyword(name, value) for name, value in named if not says_nothing(name, value)]
    return ast.Call(call.func, positional, keywords)


def _collapsed(name: str | None, value: ast.expr) -> ast.expr:
    """`stride=[2, 2]` as `stride=2`."""
    match value:
        case ast.List([ast.Constant(int(first)) as one, *others]) if name in _PER_AXIS:
            return one if all(is_same(other, first) for other in others) else value
    return value
