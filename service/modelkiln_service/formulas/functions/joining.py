"""Functions that join tensors, or cut one into pieces. The number of pieces is always fixed."""

from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.formulas.functions import checks
from modelkiln_service.formulas.functions.declaration import Api, CallSite, Family
from modelkiln_service.formulas.functions.kinds import Int, Length, Sections, Tensor, Tensors
from modelkiln_service.formulas.terms import Pieces
from modelkiln_service.shapes import Size, TensorType
from modelkiln_service.shapes.rules import joining
from modelkiln_service.shapes.sizes import divide_exactly

FAMILY = Family("Joining and cutting")

_MOST_PIECES = 4096


@FAMILY.declare(Api.TORCH, "cat", "concat")
def cat(call: CallSite, tensors: Tensors, dim: Int = 0) -> TensorType:
    return joining.concatenate(checks.ports(call, tensors), dim)


@FAMILY.declare(Api.TORCH)
def stack(call: CallSite, tensors: Tensors, dim: Int = 0) -> TensorType:
    return joining.stack(checks.ports(call, tensors), dim)


def _countable(count: Size | None, size: Size) -> int:
    if not isinstance(count, int):
        message = f"cannot tell how many pieces an axis of size {size} makes"
        raise checks.shape_error(message, hint="give a list of sizes to split, or use slices")
    if count > _MOST_PIECES:
        raise Problem(Code.LIMIT_EXCEEDED, f"makes {count} pieces, and {_MOST_PIECES} is the most")
    return count


def _cut(call: CallSite, tensor: TensorType, axis: int, piece: Size) -> Pieces:
    """Into pieces of one size, and what is left over."""
    size = call.constraints.resolve(tensor.shape[axis])
    checks.at_least(call, size, 1, f"the size of axis {axis}")
    checks.at_least(call, piece, 1, "the size of a piece")
    count = _countable(divide_exactly(size, piece) or (size + piece - 1) // piece, size)
    sizes = [*[piece] * (count - 1), size - piece * (count - 1)]
    return Pieces(tuple(checks.resized(tensor, axis, size) for size in sizes))


@FAMILY.declare(Api.METHOD)
def split(call: CallSite, tensor: Tensor, split_size_or_sections: Length, dim: Int = 0) -> Pieces:
    return _cut(call, tensor, checks.axis_of(call, tensor, dim), split_size_or_sections)


@FAMILY.declare(Api.METHOD, "split")
def split_into_sections(call: CallSite, tensor: Tensor, split_size_or_sections: Sections, dim: Int = 0) -> Pieces:
    axis = checks.axis_of(call, tensor, dim)
    _countable(len(split_size_or_sections), tensor.shape[axis])
    for size in split_size_or_sections:
        checks.at_least(call, size, 0, "the size of a piece")
    checks.same_size(call, sum(split_size_or_sections), tensor.shape[axis], f"the sum of the pieces and axis {dim}")
    return Pieces(tuple(checks.resized(tensor, axis, size) for size in split_size_or_sections))


@FAMILY.declare(Api.METHOD)
def chunk(call: CallSite, input: Tensor, chunks: Int, dim: Int = 0) -> Pieces:
    axis = checks.axis_of(call, input, dim)
    size = call.constraints.resolve(input.shape[axis])
    checks.at_least(call, chunks, 1, "chunks")
    if isinstance(size, int):
        return _cut(call, input, axis, (size + chunks - 1) // chunks)
    # Otherwise torch may make fewer pieces than it was asked for.
    if not call.constraints.divisible(size, chunks):
        raise checks.shape_error(f"cannot cut an axis of size {size} into {chunks} equal chunks", hint="use split")
    return Pieces((checks.resized(input, axis, size // chunks),) * _countable(chunks, size))


@FAMILY.declare(Api.METHOD)
def unbind(call: CallSite, input: Tensor, dim: Int = 0) -> Pieces:
    axis = checks.axis_of(call, input, dim)
    size = call.constraints.resolve(input.shape[axis])
    return Pieces((checks.resized(input, axis),) * _countable(size, size))
