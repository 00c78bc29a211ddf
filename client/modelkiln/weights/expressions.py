"""Source expressions: how a tensor is made from stored ones, and the operations that build them.

An expression holds no values, so the server can write one from headers alone. A source gives elements in row-major
order, whatever shape they are then read in, so a reshape costs nothing. recipe.proto specifies each source.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

QUANTISED = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"}
"""The dtypes that only a stored tensor can have, by their codes in safetensors."""
FLOATS = ("float16", "bfloat16", "float32", "float64")
PLAIN = ("bool", "uint8", "int8", "int16", "int32", "int64", *FLOATS)
"""The dtypes that a model's tensor can have."""
ELEMENT_BYTES = dict(zip(PLAIN, (1, 1, 1, 2, 4, 8, 2, 2, 4, 8), strict=True)) | dict.fromkeys(QUANTISED.values(), 1)

Shape: TypeAlias = tuple[int, ...]
Operator: TypeAlias = Literal["add", "multiply", "divide"]


class SourceFile(NamedTuple):
    name: str
    digest: str
    """Empty for a file that was not uploaded, which only ranks can read."""
    size_bytes: int


class Stored(NamedTuple):
    file: SourceFile
    offset_bytes: int
    dtype: str


class Slice(NamedTuple):
    operand: Expression
    axis: int
    start: int
    stop: int


class Concatenation(NamedTuple):
    operands: tuple[Expression, ...]
    axis: int


class Permutation(NamedTuple):
    operand: Expression
    axes: tuple[int, ...]


class Conversion(NamedTuple):
    operand: Expression
    dtype: str


class Arithmetic(NamedTuple):
    operand: Expression
    operator: Operator
    value: float


class Float4Pairs(NamedTuple):
    """Two E2M1 numbers from each byte, the low nibble first."""

    operand: Expression


class BlockScaled(NamedTuple):
    values: Expression
    scales: Expression
    """One for each block, in the rank of `values`. A uint8 is a power of two's exponent, plus 127."""
    block: Shape


Source: TypeAlias = Stored | Slice | Concatenation | Permutation | Conversion | Arithmetic | Float4Pairs | BlockScaled


class Expression(NamedTuple):
    dtype: str
    shape: Shape
    source: Source

    @property
    def operands(self) -> tuple[Expression, ...]:
        match source := self.source:
            case Stored():
                return ()
            case Concatenation():
                return source.operands
            case BlockScaled():
                return source.values, source.scales
        return (source.operand,)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype:.20}{list(self.shape)}"


class MisfitError(ValueError):
    """An operation does not suit its operands. The message starts "cannot"."""


def walk(expression: Expression) -> Iterator[Expression]:
    """The expression and all within it, from left to right."""
    waiting = [expression]
    while waiting:
        yield (each := waiting.pop())
        waiting += each.operands[::-1]


def leaves(expression: Expression) -> Iterator[Expression]:
    return (each for each in walk(expression) if isinstance(each.source, Stored))


def source_files(*expressions: Expression) -> tuple[SourceFile, ...]:
    """The files that are read, each once, in order."""
    sources = (each.source for expression in expressions for each in walk(expression))
    return tuple(dict.fromkeys(source.file for source in sources if isinstance(source, Stored)))


def reshape(operand: Expression, shape: Sequence[int]) -> Expression:
    """One size may be -1, for what the others leave."""
    others = math.prod(size for size in shape if size != -1)
    sizes = tuple(operand.size // others if size == -1 and others else size for size in shape)
    if -1 in sizes or math.prod(sizes) != operand.size:
        raise MisfitError(f"cannot reshape {operand} to {list(shape)}")
    return Expression(operand.dtype, sizes, operand.source)


def split(operand: Expression, axis: int, sizes: Sequence[int]) -> list[Expression]:
    """A part of a stored tensor whose elements lie end to end is a stored tensor itself."""
    dtype, shape, source = operand
    axis = axis_of(operand, axis)
    if sum(sizes) != shape[axis]:
        raise MisfitError(f"cannot split axis {axis} of {operand} into {list(sizes)}")
    before, after = shape[:axis], shape[axis + 1 :]
    parts, start = [], 0
    for size in sizes:
        part: Source = Slice(operand, axis, start, start + size)
        if isinstance(source, Stored) and math.prod(before) == 1 and dtype in ELEMENT_BYTES:
            part = Stored(source.file, source.offset_bytes + start * math.prod(after) * ELEMENT_BYTES[dtype], dtype)
        parts.append(Expression(dtype, (*before, size, *after), part))
        start += size
    return parts


def concatenate(operands: Sequence[Expression], axis: int) -> Expression:
    first = operands[0]
    axis = axis_of(first, axis)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for each in operands:
        if (len(each.shape), each.shape[:axis], each.shape[axis + 1 :]) != (len(first.shape), before, after):
            raise MisfitError(f"cannot concatenate {first} and {each} on axis {axis}")
    if len(operands) == 1:
        return first
    shape = (*before, sum(each.shape[axis] for each in operands), *after)
    return Expression(_promoted(operands), shape, Concatenation(tuple(operands), axis))


def stack(operands: Sequence[Expression]) -> Expression:
    """On a new first axis."""
    first = operands[0]
    if other := next((each for each in operands if each.shape != first.shape), None):
        raise MisfitError(f"cannot stack {first} and {other}")
    shape = (1, *first.shape)
    return concatenate([Expression(each.dtype, shape, each.source) for each in operands], 0)


def permute(operand: Expression, axes: Sequence[int]) -> Expression:
    if len(axes) != len(operand.shape):
        raise MisfitError(f"cannot permute {operand} by {list(axes)}")
    moved = [axis for axis in axes if operand.shape[axis] != 1]
    source = operand.source if moved == sorted(moved) else Permutation(operand, tuple(axes))
    return Expression(operand.dtype, tuple(operand.shape[axis] for axis in axes), source)


def cast(operand: Expression, dtype: str) -> Expression:
    if operand.dtype not in ELEMENT_BYTES:
        raise MisfitError(f"cannot cast {operand}, whose dtype cannot be read")
    return operand if dtype == operand.dtype else Expression(dtype, operand.shape, Conversion(operand, dtype))


def calculate(operand: Expression, operator: Operator, value: float) -> Expression:
    """In float32 at least, so that a half-precision result is rounded once, as torch's is."""
    if operand.dtype not in FLOATS:
        raise MisfitError(f"cannot do arithmetic on {operand}, which is not one of {', '.join(FLOATS)}")
    dtype = "float64" if operand.dtype == "float64" else "float32"
    return Expression(dtype, operand.shape, Arithmetic(operand, operator, value))


def axis_of(operand: Expression, axis: int) -> int:
    """A negative axis counts from the last."""
    if not -len(operand.shape) <= axis < len(operand.shape):
        raise MisfitError(f"cannot find axis {axis} in {operand}")
    return axis % len(operand.shape)


def _promoted(operands: Sequence[Expression]) -> str:
    """A dtype that holds every operand's values exactly."""
    dtypes = {each.dtype for each in operands}
    if len(dtypes) == 1:
        return operands[0].dtype
    if not dtypes.issubset(FLOATS):
        raise MisfitError(f"cannot join tensors of {' and '.join(f'{dtype:.20}' for dtype in sorted(dtypes)[:4])}")
    return "float64" if "float64" in dtypes else "float32"
