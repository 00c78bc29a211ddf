"""Indexing: of a tensor, by torch's rules, and of the several tensors that a function or a repeat gives."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.formulas import terms
from modelkiln_service.formulas.terms import Pieces, Term, code_of, describe, source_of, type_of
from modelkiln_service.shapes import Constraints, DType, Shape, Size, Symbolic, TensorType
from modelkiln_service.shapes.checker import Checker


def index_pieces(value: Term, pieces: Pieces, keys: list[Any]) -> Any:
    match keys:
        case [int(position)] if -len(pieces.types) <= position < len(pieces.types):
            return _subscript(pieces.types[position], value, [int(position)])
        case [slice(start=int() | None, stop=int() | None, step=int() | None) as part] if part.step != 0:
            if isinstance(value.code, ast.Name):
                # An expanded spec has a list in place of `layers[:]`, and must come to the same formula.
                return [index_pieces(value, pieces, [position]) for position in range(len(pieces.types))[part]]
            return _subscript(Pieces(pieces.types[part]), value, keys)
    message = f"cannot pick {' and '.join(map(describe, keys))} from {len(pieces.types)} tensors"
    raise Problem(Code.INVALID_FORMULA, message, hint=f"use an index from 0 to {len(pieces.types) - 1}, or a slice")


def index_tensor(value: Term, tensor: TensorType, keys: list[Any], checker: Checker) -> Term:
    terms.require_present(tensor)
    spelled_out = without_ellipsis(keys, tensor)
    axes = iter(enumerate(tensor.shape))
    shape: list[Size] = []
    lookups: dict[int, Shape] = {}
    for key in spelled_out:
        if key is None:
            shape.append(1)
            continue
        axis, size = next(axes)
        if isinstance(key, slice):
            shape.append(_slice_length(key, size, checker.constraints))
        elif _is_size(seen := type_of(key)):
            require_position(seen, size, axis, checker.constraints)
        else:
            lookups[len(shape)] = _lookup_shape(seen, size, axis, checker.constraints)
            shape.append(size)
    shape += [size for _, size in axes]
    if not lookups:
        only_adds_axes = all(key is None or key == slice(None) for key in spelled_out)
        counts_to = tensor.counts_to if only_adds_axes else None
        return _subscript(tensor.with_shape(shape)._replace(counts_to=counts_to), value, keys)
    if len(lookups) > 1 and () in lookups.values():
        raise Problem(Code.INVALID_FORMULA, "mixes an index tensor that has no axes with others", "give it an axis")
    # The axes that tensors index become one group, which stays in their place only if they are side by side.
    place = min(lookups) if max(lookups) - min(lookups) < len(lookups) else 0
    shape = [size for position, size in enumerate(shape) if position not in lookups]
    shape[place:place] = checker.broadcast(*lookups.values())
    # TorchScript cannot have an index tensor after `...`.
    return _subscript(tensor.with_shape(shape), value, spelled_out)


def require_position(position: Size, size: Size, axis: int, constraints: Constraints) -> None:
    if not (constraints.at_least(size, position + 1) and constraints.at_least(size, -position)):
        raise Problem(Code.SHAPE_MISMATCH, f"has index {position}, and axis {axis} has size {size}")


def require_positions(index: TensorType, size: Size, axis: int, constraints: Constraints) -> None:
    """What is known of an index tensor before it has values: where `arange` ends, and that it points at something."""
    if index.counts_to is not None and not constraints.at_least(size, index.counts_to):
        message = f"has positions up to {index.counts_to - 1}, and axis {axis} has size {size}"
        raise Problem(Code.SHAPE_MISMATCH, message)
    if constraints.may_be_empty(size) and not any(map(constraints.may_be_empty, index.shape)):
        require_position(0, size, axis, constraints)


def write_subscript(tree_of: Callable[[Any], ast.expr], value: Term, keys: list[Any]) -> ast.expr:
    key = tree_of(keys[0]) if len(keys) == 1 else ast.Tuple([tree_of(key) for key in keys], ast.Load())
    return ast.Subscript(tree_of(value), key, ast.Load())


def _subscript(result: TensorType | Pieces, value: Term, keys: list[Any]) -> Term:
    if isinstance(result, TensorType):
        terms.require_possible(result)
    flow = frozenset() if isinstance(result, TensorType) and not result.dtype.is_floating else value.flow
    written, source = (write_subscript(tree_of, value, keys) for tree_of in (code_of, source_of))
    return Term(result, written, source, flow=flow) if keys else value


def without_ellipsis(keys: list[Any], tensor: TensorType) -> list[Any]:
    used = sum(key is not None and key is not ... for key in keys)
    if used > tensor.rank:
        raise Problem(Code.SHAPE_MISMATCH, f"has {used} indices for {describe(tensor)}")
    if keys.count(...) > 1:
        raise Problem(Code.INVALID_FORMULA, "has ... twice in one index")
    return [each for key in keys for each in ([slice(None)] * (tensor.rank - used) if key is ... else [key])]


def _slice_length(part: slice, size: Size, constraints: Constraints) -> Size:
    start, stop, step = type_of([part.start, part.stop, 1 if part.step is None else part.step])
    if type(step) is not int or step < 1:
        hint = "a step is a fixed, positive integer; reverse an axis with flip"
        raise Problem(Code.INVALID_FORMULA, f"has a slice whose step is {describe(step)}", hint)
    # Each bound is clamped only where it must be, so that `x[2:]` and `x[:-2]` get one length and not two equal ones.
    if stop is None:
        length = size
    elif _counts_back(stop, constraints):
        length = size + stop
    else:
        length = constraints.minimum(stop, size)
    if start is not None and _counts_back(start, constraints):
        length = constraints.minimum(length, length - size - start)
    elif start is not None:
        length -= start
    return (constraints.maximum(length, 0) + step - 1) // step


def _counts_back(bound: Any, constraints: Constraints) -> bool:
    if not _is_size(bound):
        raise Problem(Code.INVALID_FORMULA, f"has a slice that ends at {describe(bound)}", hint="use integers or sizes")
    if constraints.always_at_least(bound, 0):
        return False
    if constraints.always_at_least(-bound, 0):
        return constraints.at_least(-bound, 1)
    return not constraints.at_least(bound, 0)


def _lookup_shape(key: Any, size: Size, axis: int, constraints: Constraints) -> Shape:
    if isinstance(key, list) and key and all(type(position) is int for position in key):
        for position in (min(key), max(key)):
            require_position(position, size, axis, constraints)
        return (len(key),)
    if not isinstance(key, TensorType):
        raise Problem(Code.INVALID_FORMULA, f"cannot index a tensor with {describe(key)}")
    terms.require_present(key)
    if key.dtype not in (DType.INT64, DType.INT32):
        masks = "a mask would make the shape depend on the data: use where or masked_fill"
        hint = masks if key.dtype is DType.BOOL else "convert it with to(index, int64)"
        raise Problem(Code.DTYPE_MISMATCH, f"cannot index a tensor with {describe(key)}", hint)
    require_positions(key, size, axis, constraints)
    return key.shape


def _is_size(value: Any) -> bool:
    return type(value) in (int, Symbolic)
