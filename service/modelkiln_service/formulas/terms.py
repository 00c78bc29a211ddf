"""Terms: the values of a formula's subexpressions during binding.

A value is plain data if it is a constant, and otherwise a `Term`: a type, with the code that will compute it. A list
is always a Python list, and may hold both.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import Enum
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias, TypeVar

from modelkiln_service import code
from modelkiln_service.code import Expr
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.shapes import DType, Symbolic, TensorType


class Number(Enum):
    """A Python number that only the running model knows, and that is not a size."""

    BOOL = "a condition"
    INT = "an integer"
    FLOAT = "a float"


@dataclass(frozen=True, slots=True)
class Pieces:
    """Several tensors: the parts of a split, the copies of a repeat, or values and their indices."""

    types: tuple[TensorType, ...]
    names: tuple[str, ...] = ()
    """What torch calls them, if it does."""

    @property
    def by_port(self) -> dict[str, TensorType]:
        return dict(zip(self.names or map(str, range(len(self.types))), self.types, strict=True))


Type: TypeAlias = TensorType | Symbolic | Number | Pieces | DType

MOST_AXES = 64

DEVICE = "_device"
"""Stands in code for the device of the formula's tensors, until binding ends and one of them is picked."""
MODEL_DTYPE = "_model_dtype"
"""Likewise for the model's dtype, which is read from a tensor so that a module can be cast after it is built."""
WEIGHTS_DTYPE = "_weights_dtype"
"""The target of a cast to `model_dtype`. It is never read from the formula's tensors, which may need the cast."""

T = TypeVar("T")


class Gap(NamedTuple):
    """Why a derivative is missing or invalid."""

    reason: str
    hint: str


Flow: TypeAlias = frozenset[tuple[Hashable, Gap | None]]
"""The operands that a tensor's gradient goes back to, each alone and with every gap on the way there."""


@dataclass(frozen=True, slots=True, eq=False)
class Term:
    type: Type
    code: Expr
    source: Expr
    """The same in the formula language."""
    present_if_true: frozenset[str] = frozenset()
    """For a condition, the optional operands that are not None when it holds."""
    present_if_false: frozenset[str] = frozenset()
    ratio: tuple[Term, Fraction] | None = None
    """For a float that is a size times a fixed number, and that no rounding can move past an integer."""
    flow: Flow = frozenset()


def type_of(value: Any) -> Any:
    """What a shape rule sees: plain data as it is, a term as its type, and several tensors as a list."""
    if isinstance(value, list):
        return [type_of(item) for item in value]
    if not isinstance(value, Term):
        return value
    return list(value.type.types) if isinstance(value.type, Pieces) else value.type


def flow_of(value: Any) -> Flow:
    if isinstance(value, list):
        return frozenset().union(*map(flow_of, value))
    return value.flow if isinstance(value, Term) else frozenset()


def in_pairs(combine: Callable[[T, T], T], items: list[T]) -> T:
    """Like `reduce`, as a balanced tree."""
    while len(items) > 1:
        items = [combine(*items[n : n + 2]) if n + 1 < len(items) else items[n] for n in range(0, len(items), 2)]
    return items[0]


def is_known(value: Any) -> bool:
    if isinstance(value, slice):
        return is_known([value.start, value.stop, value.step])
    return all(map(is_known, value)) if isinstance(value, list) else not isinstance(value, Term)


def is_tensor(value: Any) -> bool:
    return isinstance(value, Term) and isinstance(value.type, TensorType)


def number_kind(value: Any) -> Number | None:
    """Which kind of number a value, or its type, is."""
    seen = type_of(value)
    if isinstance(seen, Number):
        return seen
    return {bool: Number.BOOL, int: Number.INT, Symbolic: Number.INT, float: Number.FLOAT}.get(type(seen))


def code_of(value: Any, *, as_source: bool = False) -> Expr:
    match value:
        case Term():
            return value.source if as_source else value.code
        case list():
            return ast.List([code_of(item, as_source=as_source) for item in value], ast.Load())
        case slice(start=start, stop=stop, step=step):
            return ast.Slice(*(None if p is None else code_of(p, as_source=as_source) for p in (start, stop, step)))
        case DType() if as_source:
            return code.name(value.value)
    return ast.Constant(...) if value is ... else code.literal(value)


def source_of(value: Any) -> Expr:
    return code_of(value, as_source=True)


def compose(result: Type, write: Any, *operands: Any) -> Term:
    """A term that is written alike in Python and in the formula language, by `write` from its operands' trees."""
    return Term(result, write(*map(code_of, operands)), write(*map(source_of, operands)))


def describe(value: Any) -> str:
    """A value or a type, for a message."""
    seen = type_of(value)
    match seen:
        case TensorType():
            return f"a tensor {seen}"
        case Symbolic():
            return f"the size {seen}"
        case Number():
            return f"{seen.value} that is known only at run time"
        case DType():
            return f"the dtype {seen}"
        case slice():
            return "a slice"
        case list() if any(isinstance(item, TensorType) for item in seen):
            return f"a list of {len(seen)} with tensors in it"
    text = repr(seen)
    return text if len(text) <= 60 else f"{text[:56]} ..."


def require_present(tensor: TensorType) -> None:
    if tensor.optional:
        hint = "test it first: `... if name is None else ...`"
        raise Problem(Code.WRONG_INPUTS, f"computes with {describe(tensor)}", hint)


def require_possible(tensor: TensorType) -> None:
    if tensor.rank > MOST_AXES or math.prod(size for size in tensor.shape if isinstance(size, int)) >= 2**63:
        message = f"makes a tensor of more than {MOST_AXES} axes or 2 ** 63 elements, which torch cannot hold"
        raise Problem(Code.LIMIT_EXCEEDED, message)
