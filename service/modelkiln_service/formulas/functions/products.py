"""Matrix products. Each adds its multiply-accumulates to the node's count."""

import re
from collections import Counter

from modelkiln_service.formulas.functions import checks
from modelkiln_service.formulas.functions.declaration import Api, CallSite, Family
from modelkiln_service.formulas.functions.kinds import FixedFloat, Flag, OptionalTensor, SpreadTensors, Tensor, Text
from modelkiln_service.shapes import DType, Size, TensorType, format_shape, promote

FAMILY = Family("Products")

_SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")

Label = str | int
"""A letter, or the place of one of the axes of `...`, counted from the last."""


@FAMILY.declare(Api.TORCH)
def matmul(call: CallSite, input: Tensor, other: Tensor) -> TensorType:
    for side in (input, other):
        checks.has_rank(side, "a tensor", 1)
        checks.has_dtype(side, "both sides of a product", checks.numeric(input.dtype))
    inner = other.shape[-min(other.rank, 2)]
    if not call.constraints.equal(input.shape[-1], inner):
        shapes = f"{format_shape(input.shape)} by {format_shape(other.shape)}"
        message = f"cannot multiply {shapes}: {input.shape[-1]} and {inner} differ"
        raise checks.shape_error(message, "transpose one side")
    batch = call.checker.broadcast(input.shape[:-2], other.shape[:-2])
    shape = (*batch, *input.shape[-2:-1], *(other.shape[-1:] if other.rank > 1 else ()))
    call.checker.count_macs(*shape, inner)
    call.write("input @ other")
    return input.with_shape(shape)


@FAMILY.declare(Api.TORCH, "mm", "bmm")
def strict_product(call: CallSite, input: Tensor, mat2: Tensor) -> TensorType:
    rank = 2 if call.name == "mm" else 3
    for side in (input, mat2):
        checks.has_rank(side, "a tensor", rank, rank)
    checks.same_shape(call, mat2.shape[:-2], input.shape[:-2], "a batch")
    call.pass_on(other=call.values["mat2"].code)
    return matmul(call, input, mat2)


@FAMILY.declare(Api.TORCH)
def dot(call: CallSite, input: Tensor, other: Tensor) -> TensorType:
    for side in (input, other):
        checks.has_rank(side, "a tensor", 1, 1)
    return matmul(call, input, other)


@FAMILY.declare(Api.TORCH)
def outer(call: CallSite, input: Tensor, vec2: Tensor) -> TensorType:
    for side in (input, vec2):
        checks.has_rank(side, "a tensor", 1, 1)
    return TensorType(input.shape + vec2.shape, promote(input.dtype, vec2.dtype))


@FAMILY.declare(Api.TORCH)
def cdist(call: CallSite, x1: Tensor, x2: Tensor, p: FixedFloat = 2.0) -> TensorType:
    for side in (x1, x2):
        checks.has_rank(side, "points", 2)
        checks.has_dtype(side, "points", DType.FLOAT32, DType.FLOAT64)
    checks.has_dtype(x2, "both sets of points", x1.dtype)
    checks.same_size(call, x1.shape[-1], x2.shape[-1], "the widths of the points")
    if not p >= 0:
        raise checks.invalid(f"has p {p}, which is negative")
    shape = (*call.checker.broadcast(x1.shape[:-2], x2.shape[:-2]), x1.shape[-2], x2.shape[-2])
    call.checker.count_macs(*shape, x1.shape[-1])
    return x1.with_shape(shape)


@FAMILY.declare(Api.TORCH)
def solve_triangular(
    call: CallSite, input: Tensor, B: Tensor, *, upper: Flag, left: Flag = True, unitriangular: Flag = False
) -> TensorType:
    for side in (input, B):
        checks.has_rank(side, "matrices", 2)
        checks.has_dtype(side, "matrices", DType.FLOAT32, DType.FLOAT64)
    checks.has_dtype(B, "both sides", input.dtype)
    checks.same_size(call, input.shape[-2], input.shape[-1], "the sides of the triangle")
    checks.same_size(call, input.shape[-1], B.shape[-2 if left else -1], "the sizes of the triangle and of B")
    call.write("torch.linalg.solve_triangular(input, B, upper=upper, left=left, unitriangular=unitriangular)")
    return input.with_shape((*call.checker.broadcast(input.shape[:-2], B.shape[:-2]), *B.shape[-2:]))


@FAMILY.declare(Api.FUNCTIONAL)
def linear(call: CallSite, input: Tensor, weight: Tensor, bias: OptionalTensor | None = None) -> TensorType:
    checks.has_rank(checks.floating(input), "an input", 1)
    checks.has_rank(weight, "a weight", 2, 2)
    checks.has_dtype(weight, "the weight", input.dtype)
    checks.same_size(call, input.shape[-1], weight.shape[1], "the last axes of input and weight")
    if bias is not None:
        checks.has_dtype(bias, "the bias", input.dtype)
        checks.same_shape(call, bias.shape, weight.shape[:1], "a bias")
    call.checker.count_macs(*input.shape, weight.shape[0])
    return checks.resized(input, input.rank - 1, weight.shape[0])


@FAMILY.declare(Api.TORCH)
def einsum(call: CallSite, equation: Text, operands: SpreadTensors) -> TensorType:
    left, arrow, right = equation.replace(" ", "").partition("->")
    if left.count(",") + 1 != len(operands):
        raise checks.invalid(f"has an equation for {left.count(',') + 1} tensors, and {len(operands)} are given")
    axes: list[dict[Label, Size]] = []
    uses: Counter[Label] = Counter()
    for subscripts, operand in zip(left.split(","), operands, strict=True):
        checks.has_dtype(operand, "every operand", operands[0].dtype if operands[0].dtype.is_floating else DType.INT64)
        labels = _labels(subscripts, operand.rank - len(subscripts.replace("...", "")))
        if len(labels) != operand.rank:
            raise checks.shape_error(f"has the subscripts {subscripts!r} for {operand}", hint="give one for every axis")
        uses.update(labels)
        axes.append({})
        for label, size in zip(labels, operand.shape, strict=True):
            checks.same_size(call, axes[-1].setdefault(label, size), size, f"the sizes of {label}")
    sizes = {label: _common_size(call, label, [each[label] for each in axes if label in each]) for label in uses}
    if not arrow:
        right = "..." + "".join(sorted(label for label, count in uses.items() if count == 1 and isinstance(label, str)))
    kept = _labels(right, sum(isinstance(label, int) for label in uses))
    if len(set(kept)) < len(kept) or not uses.keys() >= set(kept):
        raise checks.invalid(f"has the result {right!r}, whose subscripts must each be an operand's, and come once")
    _count_contractions(call, axes, sizes, set(kept))
    return operands[0].with_shape(sizes[label] for label in kept)


def _labels(subscripts: str, unnamed_axes: int) -> list[Label]:
    if not (parts := _SUBSCRIPTS.fullmatch(subscripts)):
        raise checks.invalid(f"has the subscripts {subscripts!r:.40}", hint="use letters, and ... at most once")
    return [*parts[1], *(range(-unnamed_axes, 0) if parts[2] else ()), *parts[3]]


def _common_size(call: CallSite, label: Label, sizes: list[Size]) -> Size:
    first, *others = [size for size in map(call.constraints.resolve, sizes) if size != 1] or [1]
    for other in others:
        checks.same_size(call, first, other, f"the sizes of {label if isinstance(label, str) else '...'}")
    return first


def _count_contractions(
    call: CallSite, axes: list[dict[Label, Size]], sizes: dict[Label, Size], kept: set[Label]
) -> None:
    """As torch contracts: left to right, with a matrix product wherever both sides have an axis that is summed."""
    spans = [{label for label, size in each.items() if size != 1} for each in axes]
    held = spans[0]
    for position, span in enumerate(spans[1:], 2):
        needed = kept.union(*spans[position:])
        summed, held = (held & span) - needed, (held | span) & needed
        if summed:
            call.checker.count_macs(*(size for label, size in sizes.items() if label in held | summed))
