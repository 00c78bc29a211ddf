"""`assign(x[index], value)`: a copy of a tensor with one part replaced.

Python has no expression for that, so each pattern of indices gets a helper of three lines, such as `_assign_all_at`.
"""

from __future__ import annotations

from typing import Any

from modelkiln_service import code
from modelkiln_service.code import Expr
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.formulas import subscripts, terms
from modelkiln_service.formulas.functions import apply
from modelkiln_service.formulas.numbers import as_float
from modelkiln_service.formulas.terms import Term, code_of, describe, is_tensor, number_kind, type_of
from modelkiln_service.shapes import DType, Shape, TensorType, format_shape
from modelkiln_service.shapes.checker import Checker

_ASSIGN = """
    def {name}(x: torch.Tensor, {parameters}value: torch.Tensor) -> torch.Tensor:
        x = x.clone()
        x[{index}] = value.to(x.dtype)
        return x
    """
_ASSIGN_WHERE = code.helper(
    "_assign_where",
    """
    def _assign_where(x: torch.Tensor, mask: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return torch.where(mask, value.to(x.dtype), x)
    """,
)
_ALL = slice(None)


def assign(whole: Any, keys: list[Any], value: Any, checker: Checker) -> Term:
    if not is_tensor(whole) or not (is_tensor(value) or number_kind(value)):
        message = f"assigns {describe(value)} to part of {describe(whole)}"
        raise Problem(Code.INVALID_FORMULA, message, hint="assign a tensor or a number to part of a tensor")
    tensor: TensorType = whole.type
    for each in type_of([whole, value, *keys]):
        if isinstance(each, TensorType):
            terms.require_present(each)
    filling = value if is_tensor(value) else _constant(value, tensor, checker)
    if any(map(_is_mask, keys)):
        written = _by_mask(whole, keys, filling, checker)
    else:
        part = subscripts.index_tensor(whole, tensor, keys, checker)
        written = _by_position(whole, keys, _fitted(filling, type_of(part).shape, checker), checker)
    target = subscripts.write_subscript(terms.source_of, whole, keys)
    source = code.call(code.name("assign"), [target, terms.source_of(value)])
    flow = terms.flow_of([whole, value]) if tensor.dtype.is_floating else frozenset()
    return Term(tensor.with_shape(tensor.shape), written, source, flow=flow)


def _constant(number: Any, like: TensorType, checker: Checker) -> Any:
    if like.follows(checker.dtype):
        return apply("full", [[], as_float(number)], {}, checker)
    return apply("full", [[], number], {"dtype": like.dtype}, checker)


def _is_mask(key: Any) -> bool:
    return is_tensor(key) and key.type.dtype is DType.BOOL


def _fitted(value: Term, shape: Shape, checker: Checker, hint: str = "") -> Expr:
    """The value's code, less the leading axes of 1 that torch drops. It must broadcast to the shape."""
    sizes = [checker.constraints.resolve(size) for size in type_of(value).shape]
    extra = max(len(sizes) - len(shape), 0)
    pairs = zip(sizes[extra:][::-1], shape[::-1], strict=False)
    if any(size != 1 for size in sizes[:extra]) or not all(
        n == 1 or checker.constraints.equal(n, to) for n, to in pairs
    ):
        message = f"cannot broadcast the value from {format_shape(sizes)} to {format_shape(shape)}"
        raise Problem(Code.SHAPE_MISMATCH, message, hint)
    return subscripts.write_subscript(code_of, value, [0] * extra) if extra else value.code


def _by_mask(whole: Term, keys: list[Any], value: Term, checker: Checker) -> Expr:
    shape, (mask, *others) = type_of(whole).shape, [key for key in keys if key is not ... and key != _ALL]
    used = len(keys) - keys.count(...) - 1 + (mask.type.rank if _is_mask(mask) else 0)
    if others or keys.count(...) > 1:
        raise Problem(
            Code.INVALID_FORMULA, "has a mask beside other indices", hint="give it only : and ..., or use where"
        )
    before = keys[: keys.index(mask)]
    start = len(before) + (len(shape) - used - 1) * before.count(...)
    stop = start + mask.type.rank
    if used > len(shape) or not all(map(checker.constraints.equal, mask.type.shape, shape[start:stop])):
        raise Problem(Code.SHAPE_MISMATCH, f"has {describe(mask)} as a mask for {describe(whole)}")
    hint = "every place that a mask picks gets the same value: otherwise use where or masked_scatter"
    filling = _fitted(value, shape[stop:], checker, hint)
    spread = subscripts.write_subscript(code_of, mask, [..., *[None] * (len(shape) - stop)])
    return code.call(_ASSIGN_WHERE, [whole.code, spread if stop < len(shape) else mask.code, filling])


def _by_position(whole: Term, keys: list[Any], value: Expr, checker: Checker) -> Expr:
    arguments: dict[str, Expr] = {}

    def parameter(name: str, given: Any) -> str:
        if given is None:
            return ""
        arguments[f"{name}: {'torch.Tensor' if is_tensor(given) else 'int'}"] = code_of(given)
        return name

    # TorchScript cannot have an index tensor after `...`.
    keys = subscripts.without_ellipsis(keys, type_of(whole))
    while keys and keys[-1] == _ALL:
        keys.pop()
    words, index = [], []
    for axis, key in enumerate(keys):
        if key is None:
            words.append("new")
            index.append("None")
        elif isinstance(key, slice):
            bounds = {"start": key.start, "stop": key.stop, "step": key.step}
            words.append("".join(name for name, bound in bounds.items() if bound is not None) or "all")
            index.append(
                ":".join(parameter(f"{name}{axis}", bound) for name, bound in bounds.items()).removesuffix(":")
            )
        else:
            key = apply("tensor", [key], {}, checker) if isinstance(key, list) else key
            words.append("lookup" if is_tensor(key) else "at")
            index.append(parameter(f"index{axis}", key))
    name = "_".join(["_assign", *words])
    parameters = "".join(f"{each}, " for each in arguments)
    source = _ASSIGN.format(name=name, parameters=parameters, index=", ".join(index) or "...")
    return code.call(code.helper(name, source), [whole.code, *arguments.values(), value])
