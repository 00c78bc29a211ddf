"""Functions that read a tensor's shape, or lay its elements out anew."""

from collections.abc import Sequence
from typing import Any

from modelkiln_service import code
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.formulas.functions import checks
from modelkiln_service.formulas.functions.declaration import Api, CallSite, Family
from modelkiln_service.formulas.functions.kinds import Detached, Dims, Int, Ints, Length, Lengths, Tensor
from modelkiln_service.formulas.subscripts import require_position
from modelkiln_service.formulas.terms import Term
from modelkiln_service.shapes import Size, TensorType, format_shape
from modelkiln_service.shapes.rules import layout

FAMILY = Family("Shapes")


def _measure(call: CallSite, size: Size, method: str, *arguments: int) -> int | Term:
    """A size of the input: the integer if it is fixed, and otherwise the code that reads it."""
    size, tensor = call.constraints.resolve(size), call.values["input"]
    if isinstance(size, int):
        return size
    source = code.call(code.name(method), [tensor.source, *arguments])
    return Term(size, code.call(code.attribute(tensor.code, method), arguments), source)


@FAMILY.declare(Api.METHOD)
def size(call: CallSite, input: Tensor, dim: Int | None = None) -> Any:
    if dim is None:
        return [_measure(call, length, "size", axis) for axis, length in enumerate(input.shape)]
    return _measure(call, input.shape[checks.axis_of(call, input, dim)], "size", dim)


@FAMILY.declare(Api.METHOD, "len")
def length(call: CallSite, input: Tensor) -> Any:
    return size(call, input, 0)


@FAMILY.declare(Api.METHOD)
def numel(call: CallSite, input: Tensor) -> int | Term:
    return _measure(call, input.numel, "numel")


@FAMILY.declare(Api.METHOD, "dim")
def rank(call: CallSite, input: Tensor) -> int:
    return input.rank


@FAMILY.declare(Api.METHOD, "reshape", "view")
def reshape(call: CallSite, input: Tensor, shape: Lengths) -> TensorType:
    # A view fails on some strides, which a spec cannot see.
    call.write("input.reshape(shape)")
    return input.with_shape(call.checker.reshape(input.shape, tuple(shape)))


@FAMILY.declare(Api.METHOD, "reshape_as", "view_as")
def reshape_as(call: CallSite, input: Tensor, other: Detached) -> TensorType:
    call.write("input.reshape_as(other)")
    return input.with_shape(call.checker.reshape(input.shape, other.shape))


@FAMILY.declare(Api.METHOD)
def flatten(call: CallSite, input: Tensor, start_dim: Int = 0, end_dim: Int = -1) -> TensorType:
    return layout.flatten(checks.ports(call, input), start_dim, end_dim)


@FAMILY.declare(Api.METHOD)
def unflatten(call: CallSite, input: Tensor, dim: Int, sizes: Lengths, *, split: Int | None = None) -> TensorType:
    axis = checks.axis_of(call, input, dim)
    if not sizes:
        raise checks.invalid("has no sizes to unflatten to")
    try:
        found = call.checker.reshape((input.shape[axis],), tuple(sizes), param="sizes")
    except Problem as problem:
        if problem.code is Code.SHAPE_MISMATCH:
            problem.message = f"cannot divide an axis of size {input.shape[axis]} into {format_shape(sizes)}"
            problem.hint = f"make that size {problem.expected}, or change what it is divided into"
        raise
    if split is not None:
        _leave_free(call, found, split)
    return checks.resized(input, axis, *found)


def _leave_free(call: CallSite, sizes: Sequence[Size], split: int) -> None:
    """The code has -1 for the size that tensor-parallel ranks divide, and so is right on a shard too."""
    if not 0 <= split < len(sizes):
        raise checks.invalid(f"has split={split}, and {len(sizes)} sizes", "give a position in sizes, from 0")
    fixed = list(map(call.constraints.resolve, sizes))
    if not all(isinstance(size, int) and size for size in fixed):
        raise checks.invalid("has a split, and sizes that vary or are 0", "write -1 for the size that is split")
    call.pass_on(sizes=[*fixed[:split], -1, *fixed[split + 1 :]])
    call.omit("split")


@FAMILY.declare(Api.METHOD)
def squeeze(call: CallSite, input: Tensor, dim: Dims | None = None) -> TensorType:
    named = range(input.rank) if dim is None else checks.axes_of(call, input, dim)
    axes = [axis for axis, size in enumerate(input.shape) if axis in named and call.constraints.resolve(size) == 1]
    # The axes are spelled out, so that a batch which happens to be 1 keeps its axis.
    if axes:
        call.write("input.squeeze(axes)", axes=axes[0] if len(axes) == 1 else axes)
    else:
        call.write("input")
    return input.with_shape(size for axis, size in enumerate(input.shape) if axis not in axes)


@FAMILY.declare(Api.METHOD)
def unsqueeze(call: CallSite, input: Tensor, dim: Int) -> TensorType:
    call.counts_to = input.counts_to
    return layout.unsqueeze(checks.ports(call, input), dim)


@FAMILY.declare(Api.METHOD, "transpose", "swapaxes")
def transpose(call: CallSite, input: Tensor, dim0: Int, dim1: Int) -> TensorType:
    return layout.transpose(checks.ports(call, input), dim0, dim1)


@FAMILY.declare(Api.METHOD)
def t(call: CallSite, input: Tensor) -> TensorType:
    checks.has_rank(input, "a tensor", 0, 2)
    return input.with_shape(reversed(input.shape))


@FAMILY.declare(Api.METHOD)
def permute(call: CallSite, input: Tensor, dims: Ints) -> TensorType:
    return layout.permute(checks.ports(call, input), dims)


@FAMILY.declare(Api.METHOD)
def movedim(call: CallSite, input: Tensor, source: Int, destination: Int) -> TensorType:
    shape = list(input.shape)
    moved = shape.pop(checks.axis_of(call, input, source))
    shape.insert(checks.axis_of(call, input, destination), moved)
    return input.with_shape(shape)


@FAMILY.declare(Api.METHOD, "expand", "broadcast_to")
def expand(call: CallSite, input: Tensor, size: Lengths) -> TensorType:
    added = len(size) - input.rank
    if added < 0:
        raise checks.shape_error(f"cannot expand {format_shape(input.shape)} to {format_shape(size)}, with fewer axes")
    shape = tuple(input.shape[axis - added] if to == -1 and axis >= added else to for axis, to in enumerate(size))
    for length in shape:
        checks.at_least(call, length, 0, "a size")
    checks.broadcasts_to(call, input, shape, "the tensor")
    call.counts_to = input.counts_to
    return input.with_shape(shape)


@FAMILY.declare(Api.METHOD)
def expand_as(call: CallSite, input: Tensor, other: Detached) -> TensorType:
    checks.broadcasts_to(call, input, other.shape, "the tensor")
    call.counts_to = input.counts_to
    return input.with_shape(other.shape)


@FAMILY.declare(Api.METHOD, "repeat", "tile")
def repeat(call: CallSite, input: Tensor, repeats: Lengths) -> TensorType:
    if call.name == "repeat" and len(repeats) < input.rank:
        raise checks.shape_error(f"has {len(repeats)} repeats for {input}", hint="give one for every axis")
    for count in repeats:
        checks.at_least(call, count, 0, "a count")
    added = len(repeats) - input.rank
    pairs = zip([*[1] * added, *input.shape], [*[1] * -added, *repeats], strict=True)
    return input.with_shape(length * count for length, count in pairs)


@FAMILY.declare(Api.METHOD)
def repeat_interleave(call: CallSite, input: Tensor, repeats: Length, dim: Int | None = None) -> TensorType:
    checks.at_least(call, repeats, 0, "repeats")
    if dim is None:
        return input.with_shape([input.numel * repeats])
    axis = checks.axis_of(call, input, dim)
    return checks.resized(input, axis, input.shape[axis] * repeats)


@FAMILY.declare(Api.METHOD)
def flip(call: CallSite, input: Tensor, dims: Ints) -> TensorType:
    checks.axes_of(call, input, dims)
    return input


@FAMILY.declare(Api.METHOD)
def roll(call: CallSite, input: Tensor, shifts: Lengths, dims: Dims | None = None) -> TensorType:
    axes = (
        [0] if dims is None else [checks.axis_of(call, input, d) for d in ([dims] if isinstance(dims, int) else dims)]
    )
    if len(shifts) != len(axes):
        raise checks.invalid(f"has {len(shifts)} shifts for {len(axes)} dims")
    return input


@FAMILY.declare(Api.METHOD)
def narrow(call: CallSite, input: Tensor, dim: Int, start: Length, length: Length) -> TensorType:
    axis = checks.axis_of(call, input, dim)
    first = start + input.shape[axis] if call.constraints.always_at_least(-start, 1) else start
    checks.at_least(call, first, 0, "the start")
    checks.at_least(call, length, 0, "the length")
    checks.at_least(call, input.shape[axis], first + length, f"the size of axis {dim}")
    return checks.resized(input, axis, length)


@FAMILY.declare(Api.METHOD)
def select(call: CallSite, input: Tensor, dim: Int, index: Length) -> TensorType:
    axis = checks.axis_of(call, input, dim)
    require_position(index, input.shape[axis], axis, call.constraints)
    return checks.resized(input, axis)


@FAMILY.declare(Api.METHOD)
def unfold(call: CallSite, input: Tensor, dimension: Int, size: Int, step: Int) -> TensorType:
    axis = checks.axis_of(call, input, dimension)
    checks.at_least(call, size, 1, "the window")
    checks.at_least(call, step, 1, "the step")
    checks.at_least(call, input.shape[axis], size, f"the size of axis {dimension}")
    return input.with_shape((*checks.resized(input, axis, (input.shape[axis] - size) // step + 1).shape, size))


@FAMILY.declare(Api.TORCH)
def diag_embed(call: CallSite, input: Tensor) -> TensorType:
    checks.has_rank(input, "a tensor", 1)
    return input.with_shape((*input.shape, input.shape[-1]))


@FAMILY.declare(Api.TORCH)
def diag(call: CallSite, input: Tensor) -> TensorType:
    checks.has_rank(input, "a tensor", 1, 2)
    return diag_embed(call, input) if input.rank == 1 else diagonal(call, input)


@FAMILY.declare(Api.METHOD)
def diagonal(call: CallSite, input: Tensor, offset: Int = 0, dim1: Int = 0, dim2: Int = 1) -> TensorType:
    checks.has_rank(input, "a tensor", 2)
    rows, columns = checks.axes_of(call, input, [dim1, dim2])
    length = call.constraints.minimum(input.shape[rows] + min(offset, 0), input.shape[columns] - max(offset, 0))
    others = (size for axis, size in enumerate(input.shape) if axis not in (rows, columns))
    return input.with_shape((*others, call.constraints.maximum(length, 0)))
