"""Source expressions as the messages of recipe.proto."""

from __future__ import annotations

from collections.abc import Sequence

from modelkiln.v1 import recipe_pb2 as pb
from modelkiln.weights import expressions as ops
from modelkiln.weights.expressions import Expression, SourceFile, Stored


def write_stored(source: Stored, message: pb.StoredSource, files: dict[SourceFile, int]) -> None:
    """Adds its file to `files`, which numbers them."""
    message.file = files.setdefault(source.file, len(files))
    message.offset_bytes, message.dtype = source.offset_bytes, source.dtype


def read_stored(message: pb.StoredSource, files: Sequence[SourceFile]) -> Stored:
    return Stored(files[message.file], message.offset_bytes, message.dtype)


def write_expression(expression: Expression, message: pb.Expression, files: dict[SourceFile, int]) -> None:
    message.dtype = expression.dtype
    message.shape.extend(expression.shape)
    match source := expression.source:
        case Stored():
            write_stored(source, message.stored, files)
        case ops.Slice(_, axis, start, stop):
            message.slice.CopyFrom(pb.Expression.Slice(axis=axis, start=start, stop=stop))
        case ops.Concatenation(_, axis):
            message.concatenation_axis = axis
        case ops.Permutation(_, axes):
            message.permutation.axes.extend(axes)
        case ops.Conversion():
            message.conversion.SetInParent()
        case ops.Arithmetic(_, operator, value):
            setattr(message, operator, value)
        case ops.Float4Pairs():
            message.float4_pairs.SetInParent()
        case ops.BlockScaled(block=block):
            message.block_scaled.block.extend(block)
    for operand in expression.operands:
        write_expression(operand, message.operands.add(), files)


def read_expression(message: pb.Expression, files: Sequence[SourceFile]) -> Expression | None:
    """A message as an expression. None if it has a kind or a dtype that only a newer release knows."""
    operands = [known for each in message.operands if (known := read_expression(each, files))]
    if len(operands) < len(message.operands) or message.dtype not in ops.ELEMENT_BYTES:
        return None
    source: ops.Source
    match kind := message.WhichOneof("kind"):
        case "stored":
            source = read_stored(message.stored, files)
        case "slice":
            source = ops.Slice(operands[0], message.slice.axis, message.slice.start, message.slice.stop)
        case "concatenation_axis":
            source = ops.Concatenation(tuple(operands), message.concatenation_axis)
        case "permutation":
            source = ops.Permutation(operands[0], tuple(message.permutation.axes))
        case "conversion":
            source = ops.Conversion(operands[0], message.dtype)
        case "add" | "multiply" | "divide":
            source = ops.Arithmetic(operands[0], kind, getattr(message, kind))
        case "float4_pairs":
            source = ops.Float4Pairs(operands[0])
        case "block_scaled":
            source = ops.BlockScaled(operands[0], operands[1], tuple(message.block_scaled.block))
        case _:
            return None
    return Expression(message.dtype, tuple(message.shape), source)
