"""The argument types that a formula function can declare, each with the check of what is passed for it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import NoneType
from typing import Annotated, Any, TypeAlias

from modelkiln_service.formulas.numbers import as_arithmetic, as_float
from modelkiln_service.formulas.terms import MOST_AXES, Number, number_kind, type_of
from modelkiln_service.shapes import DType, Size, Symbolic, TensorType
from modelkiln_service.shapes.dtypes import as_dtype


@dataclass(frozen=True)
class ArgumentKind:
    description: str
    accepts: Callable[[Any], object]
    """Judges a value's type, after `adapt`."""
    adapt: Callable[[Any], Any] = lambda value: value
    gathers: bool = False
    """Whether, as the last parameter, it takes a list or the items one by one: `zeros([2, 3])`, `zeros(2, 3)`."""
    differentiable: bool = True
    """Whether the result's gradient goes back to it."""


def _is(*types: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in types


def _list_of(*types: type, least: int = 0, most: float = math.inf) -> Callable[[Any], bool]:
    return lambda value: type(value) is list and least <= len(value) <= most and set(map(type, value)) <= set(types)


def _as_list(value: Any) -> Any:
    return value if value is None or isinstance(type_of(value), list) else [value]


def _is_dims(value: Any) -> bool:
    return type(value) is int or _list_of(int, least=1)(value)


def _is_operand(value: Any) -> bool:
    return isinstance(value, TensorType) or number_kind(value) is not None


_some_tensors = _list_of(TensorType, least=1)
_per_axis = partial(_list_of, most=2 * MOST_AXES)

NumberType: TypeAlias = bool | int | float | Symbolic | Number

Tensor = Annotated[TensorType, ArgumentKind("a tensor", _is(TensorType))]
Detached = Annotated[TensorType, ArgumentKind("a tensor", _is(TensorType), differentiable=False)]
MAY_BE_NONE = ArgumentKind("a tensor", _is(TensorType))
OptionalTensor = Annotated[TensorType, MAY_BE_NONE]
Tensors = Annotated[list[TensorType], ArgumentKind("a list of tensors", _some_tensors)]
SpreadTensors = Annotated[list[TensorType], ArgumentKind("tensors", _some_tensors, _as_list, gathers=True)]
Operand = Annotated[TensorType | NumberType, ArgumentKind("a tensor or a number", _is_operand)]
Scalar = Annotated[NumberType, ArgumentKind("a number", number_kind)]
Real = Annotated[NumberType, ArgumentKind("a number", number_kind, as_arithmetic)]
Float = Annotated[float | Number, ArgumentKind("a number", number_kind, as_float)]
FixedFloat = Annotated[float, ArgumentKind("a fixed number", _is(float), as_float)]
FixedFloats = Annotated[
    float | list[float],
    ArgumentKind(
        "a fixed number or a list of them",
        lambda value: type(value) is float or _list_of(float)(value),
        lambda value: [as_float(item) for item in value] if isinstance(value, list) else as_float(value),
    ),
]
Int = Annotated[int, ArgumentKind("a fixed integer", _is(int))]
Ints = Annotated[list[int], ArgumentKind("a short list of fixed integers", _per_axis(int), _as_list, gathers=True)]
PerAxis = Annotated[int | list[int], ArgumentKind("a fixed integer or a list of them", _is_dims)]
Padding = Annotated[
    int | list[int] | str,
    ArgumentKind(
        "a fixed integer, a list of them, 'same' or 'valid'",
        lambda value: _is_dims(value) or value in ("same", "valid"),
    ),
]
Dims = Annotated[int | list[int], ArgumentKind("an axis or a list of axes", _is_dims)]
Length = Annotated[Size, ArgumentKind("an integer or a size", _is(int, Symbolic))]
Lengths = Annotated[
    list[Size], ArgumentKind("a short list of integers or sizes", _per_axis(int, Symbolic), _as_list, gathers=True)
]
AxisLengths = Annotated[list[Size], ArgumentKind("a size or a short list of them", _per_axis(int, Symbolic), _as_list)]
PooledSizes = Annotated[
    Size | list[Size | None],
    ArgumentKind(
        "an integer, a size, or a short list of those or None",
        lambda value: _is(int, Symbolic)(value) or _per_axis(int, Symbolic, NoneType)(value),
    ),
]
Sections = Annotated[list[Size], ArgumentKind("a list of integers or sizes", _list_of(int, Symbolic))]
Flag = Annotated[bool, ArgumentKind("True or False", _is(bool))]
Condition = Annotated[bool | Number, ArgumentKind("a condition", lambda value: number_kind(value) is Number.BOOL)]
Text = Annotated[str, ArgumentKind("a string", _is(str))]
Dtype = Annotated[DType, ArgumentKind("a dtype", _is(DType), as_dtype)]
Data = Annotated[Any, ArgumentKind("a number or a list", lambda value: type(value) is list or number_kind(value))]
