"""The shape rules of the ops that merge, split, add, halve or reorder axes."""

from collections.abc import Sequence

from modelkiln_service.shapes import checks
from modelkiln_service.shapes.checker import Checker
from modelkiln_service.shapes.sizes import product
from modelkiln_service.shapes.tensors import TensorType


def flatten(checker: Checker, start_dim: int, end_dim: int) -> TensorType:
    tensor = checker.inputs["input"]
    start = checker.axis(start_dim, tensor.rank, param="start_dim")
    stop = checker.axis(end_dim, tensor.rank, param="end_dim") + 1
    if stop <= start:
        raise checker.refuse("start_dim", start_dim, f"which comes after its end_dim {end_dim}", "swap them")
    return tensor.with_shape((*tensor.shape[:start], product(tensor.shape[start:stop]), *tensor.shape[stop:]))


def unsqueeze(checker: Checker, dim: int) -> TensorType:
    tensor = checker.inputs["input"]
    axis = checker.axis(dim, tensor.rank + 1)
    return tensor.with_shape((*tensor.shape[:axis], 1, *tensor.shape[axis:]))


def transpose(checker: Checker, dim0: int, dim1: int) -> TensorType:
    tensor = checker.inputs["input"]
    first, second = checker.axis(dim0, tensor.rank, param="dim0"), checker.axis(dim1, tensor.rank, param="dim1")
    swap = {first: second, second: first}
    return tensor.with_shape(tensor.shape[swap.get(axis, axis)] for axis in range(tensor.rank))


def permute(checker: Checker, dims: Sequence[int]) -> TensorType:
    tensor = checker.inputs["input"]
    if len(dims) != tensor.rank:
        wants, hint = f"{len(dims)} axes", "dims lists every axis, the batch included"
        raise checker.mismatch("input", wants, expected=len(dims), actual=tensor.rank, hint=hint, param="dims")
    order = [checker.axis(dim, tensor.rank, param="dims") for dim in dims]
    if len(set(order)) < len(order):
        raise checker.refuse("dims", dims, "which names an axis twice", "list each axis once")
    return tensor.with_shape(tensor.shape[axis] for axis in order)


def glu(checker: Checker, dim: int) -> TensorType:
    checks.of_dtype(checker, checks.FLOATING)
    tensor = checks.of_rank(checker, "..., features")
    shape, axis = list(tensor.shape), checker.axis(dim, tensor.rank)
    shape[axis] = checks.multiple_of(checker, axis, 2, param="dim", hint="it halves that axis, so make it even")
    return tensor.with_shape(shape)
