"""Pydantic types for layers' params. Each accepts the usual spellings, and normalises them to one.

A whole float is an integer, since some JSON writers have no other way to say one. A bool or a string is never a number.
"""

from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo
from pydantic_core import PydanticCustomError

MAX_SIZE = 2**62
MAX_WINDOW = 2**31 - 1
"""torch's pooling kernels hold a window's sizes in 32 bits."""
MAX_FLOAT32 = 3.4028234663852886e38
MAX_AXES = 64
MAX_PARTS = 1024
"""Of the layers in a stack, the pieces of a split, or the clusters of a softmax."""


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _single_precision(value: float) -> float:
    if abs(value) > MAX_FLOAT32:
        raise ValueError("should be small enough for float32")
    return value


def _flag(value: Any) -> Any:
    return bool(value) if type(value) is int and value in (0, 1) else value


Flag: TypeAlias = Annotated[bool, Field(strict=True), BeforeValidator(_flag)]
Integer: TypeAlias = Annotated[int, Field(strict=True, ge=-MAX_SIZE, le=MAX_SIZE), BeforeValidator(_whole)]
Natural: TypeAlias = Annotated[int, Field(strict=True, ge=0, le=MAX_SIZE), BeforeValidator(_whole)]
Count: TypeAlias = Annotated[int, Field(strict=True, ge=1, le=MAX_SIZE), BeforeValidator(_whole)]
Depth: TypeAlias = Annotated[int, Field(strict=True, ge=1, le=MAX_PARTS), BeforeValidator(_whole)]
Real: TypeAlias = Annotated[float, Field(strict=True), AfterValidator(_single_precision)]
NonNegative: TypeAlias = Annotated[float, Field(strict=True, ge=0), AfterValidator(_single_precision)]
Positive: TypeAlias = Annotated[float, Field(strict=True, gt=0), AfterValidator(_single_precision)]
Probability: TypeAlias = Annotated[float, Field(strict=True, ge=0, le=1)]


def integer(low: int, high: int = MAX_SIZE) -> Callable[[Any], int]:
    """A reader of one item, for the types below."""

    def read(value: Any) -> int:
        number = _whole(value)
        if type(number) is not int:
            raise PydanticCustomError("int_type", "should be an integer, or a list of them")
        if not low <= number <= high:
            raise ValueError(f"should be at least {low}" if number < low else f"should be at most {high}")
        return number

    return read


def number(above: float = -1e308, below: float = 1e308) -> Callable[[Any], float]:
    def read(value: Any) -> float:
        if type(value) not in (int, float) or not abs(value) < 1e308:
            raise PydanticCustomError("float_type", "should be a finite number, or a list of them")
        if not above < value < below:
            raise ValueError(f"should be above {above:g}" if value <= above else f"should be below {below:g}")
        return float(value)

    return read


def listed(read: Callable[[Any], object], *, most: int = MAX_AXES, bare: bool = False) -> BeforeValidator:
    """A list. If `bare`, one item stands for a list of one."""

    def validate(value: Any) -> object:
        if not isinstance(value, list | tuple):
            if not bare:
                raise ValueError("should be a list")
            value = [value]
        if len(value) > most:
            raise ValueError(f"should be a list of at most {most} items")
        return tuple(map(read, value))

    return BeforeValidator(validate, json_schema_input_type=float | list[float] if bare else list[float])


def one_or_listed(read: Callable[[Any], object], *, most: int = MAX_AXES) -> BeforeValidator:
    """An item or a list of them, where the two differ in meaning."""
    as_list: Any = listed(read, most=most).func
    return BeforeValidator(lambda value: as_list(value) if isinstance(value, list | tuple) else read(value))


def per_axis(
    read: Callable[[Any], object], *, each: int = 1, spreads: bool = False, words: tuple[str, ...] = ()
) -> BeforeValidator:
    """One item for all spatial axes, or a list with `each` for every axis. Equal items are kept as one.

    With `spreads`, a list of one item is that item, as it is in those of torch's kernels that take it unconverted.
    """

    def validate(value: Any, info: ValidationInfo) -> object:
        if words and isinstance(value, str):
            if value not in words:
                listing = {"words": ", ".join(words)}
                raise PydanticCustomError("int_type", "should be {words}, an integer or a list of them", listing)
            return value
        if not isinstance(value, list | tuple):
            return read(value)
        assert info.context is not None
        length = info.context.axes * each
        if len(value) != length and not (spreads and len(value) == 1):
            raise ValueError(f"should be one number, or a list of {length}")
        items = tuple(map(read, value))
        return items[0] if len(set(items)) == 1 and items[0] is not None else items

    return BeforeValidator(validate)


Sizes: TypeAlias = Annotated[int | tuple[int, ...], per_axis(integer(1, MAX_WINDOW))]
Steps: TypeAlias = Annotated[int | tuple[int, ...], per_axis(integer(1, MAX_WINDOW), spreads=True)]
Margins: TypeAlias = Annotated[int | tuple[int, ...], per_axis(integer(0, MAX_WINDOW), spreads=True)]
Axes: TypeAlias = Annotated[tuple[int, ...], listed(integer(-MAX_SIZE), bare=True)]
FixedShape: TypeAlias = Annotated[tuple[int, ...], listed(integer(1), bare=True)]
