"""Element types, and torch's rules for mixing them."""

from __future__ import annotations

from enum import IntEnum, StrEnum
from functools import reduce
from typing import Self


class Category(IntEnum):
    BOOLEAN = 0
    INTEGER = 1
    FLOATING = 2


class DType(StrEnum):
    category: Category
    size_bytes: int

    def __new__(cls, value: str, category: Category = Category.FLOATING, size_bytes: int = 0) -> Self:
        member = str.__new__(cls, value)
        member._value_ = value
        member.category = category
        member.size_bytes = size_bytes
        return member

    BOOL = "bool", Category.BOOLEAN, 1
    UINT8 = "uint8", Category.INTEGER, 1
    INT8 = "int8", Category.INTEGER, 1
    INT16 = "int16", Category.INTEGER, 2
    INT32 = "int32", Category.INTEGER, 4
    INT64 = "int64", Category.INTEGER, 8
    FLOAT16 = "float16", Category.FLOATING, 2
    BFLOAT16 = "bfloat16", Category.FLOATING, 2
    FLOAT32 = "float32", Category.FLOATING, 4
    FLOAT64 = "float64", Category.FLOATING, 8

    @property
    def is_floating(self) -> bool:
        return self.category is Category.FLOATING

    @property
    def is_integer(self) -> bool:
        return self.category is Category.INTEGER


WEIGHT_DTYPES = (DType.FLOAT32, DType.BFLOAT16, DType.FLOAT16, DType.FLOAT64)

DTYPE_NAMES = {dtype.value: dtype for dtype in DType} | {
    "half": DType.FLOAT16,
    "float": DType.FLOAT32,
    "double": DType.FLOAT64,
    "short": DType.INT16,
    "int": DType.INT32,
    "long": DType.INT64,
}

RANGES: dict[DType, tuple[float, float]] = {
    DType.UINT8: (0, 2**8 - 1),
    DType.INT8: (-(2**7), 2**7 - 1),
    DType.INT16: (-(2**15), 2**15 - 1),
    DType.INT32: (-(2**31), 2**31 - 1),
    DType.INT64: (-(2**63), 2**63 - 1),
    DType.FLOAT16: (-65504, 65504),
    DType.BFLOAT16: (-3.3895313892515355e38, 3.3895313892515355e38),
}
"""The finite values of the dtypes that a number in a spec can overflow."""

# Of equal width, and neither can hold the other.
_WIDENED = {Category.INTEGER: DType.INT16, Category.FLOATING: DType.FLOAT32}


def as_dtype(value: object) -> object:
    """The dtype that a string names. Any other value is returned as it is, for the caller to judge."""
    return DTYPE_NAMES.get(value, value) if isinstance(value, str) else value


def promote(*dtypes: DType) -> DType:
    """As `torch.promote_types`."""
    return reduce(_promote_pair, dtypes)


def _promote_pair(left: DType, right: DType) -> DType:
    if left is not right and (left.category, left.size_bytes) == (right.category, right.size_bytes):
        return _WIDENED[left.category]
    return max(left, right, key=lambda dtype: (dtype.category, dtype.size_bytes))
