"""Works out from an initialiser's steps whether its tensor has a named distribution, which a rank can draw by itself.

A step's result is known while its elements are independent: through scaling, shifting, rearranging, and filling slices.
"""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from modelkiln_service.capture.named_distributions import Named, Orthogonal, Unset, affine, clamped, inverse_erf
from modelkiln_service.capture.rewrites.matching import OPERATOR_NAMES
from modelkiln_service.capture.rewrites.tidying import literal_of
from modelkiln_service.catalog.initialisers import Constant, Eye, Normal, TruncatedNormal, Uniform
from modelkiln_service.shapes import TensorType

SOURCES: Mapping[str, type[Named]] = {
    "constant": Constant,
    "uniform": Uniform,
    "normal": Normal,
    "truncated_normal": TruncatedNormal,
    "eye": Eye,
    "orthogonal": Orthogonal,
    "empty": Unset,
}
"""By NAME, the steps `init.NAME(numbers)`, which read no tensor."""

_COPIES = {"detach", "clone", "contiguous", "data", "to", "type", "float", "double", "half", "bfloat16", "cpu", "cuda"}
_LAYOUTS = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "t", "T", "transpose", "permute"}
_LAYOUTS |= {"view_as", "reshape_as", "movedim", "narrow", "select", "chunk", "split", "unbind", "flip"}
_MOST_BANDS = 8


class Known(NamedTuple):
    """A tensor as bands along one axis, each with one distribution."""

    bands: tuple[tuple[int, Named], ...]
    """Each with the index at which it starts."""
    draws: range = range(0)
    """Covers the positions of the random steps that it comes from."""
    axis: int = 0

    @property
    def only(self) -> Named | None:
        return self.bands[0][1] if len(self.bands) == 1 else None

    @property
    def is_elementwise(self) -> bool:
        return not any(isinstance(named, Eye | Orthogonal) for _, named in self.bands)


def source(expr: ast.expr) -> Named | None:
    match expr:
        case ast.Call(ast.Attribute(ast.Name("init"), name), arguments) if name in SOURCES:
            numbers = list(map(_number, arguments))
            kind: Any = SOURCES[name]
            if None not in numbers and len(numbers) == len(kind.__slots__):
                return affine(kind(*numbers), 1, 0) or kind(*numbers)
    return None


class Distributions:
    """Follows steps in order."""

    def __init__(self, types: Mapping[str, TensorType]) -> None:
        self.types = types
        self.known: dict[str, Known] = {}

    def follow(self, position: int, results: Sequence[str], expr: ast.expr) -> None:
        if named := source(expr):
            is_random = not isinstance(named, Constant | Eye | Unset)
            self.known[results[0]] = Known(((0, named),), range(position, position + is_random))
            return
        for name in results:
            if self.types[name].dtype.is_floating and (known := self._result(expr, self.types[name])):
                self.known[name] = known

    def _of(self, expr: ast.expr) -> Known | None:
        if (number := _number(expr)) is not None:
            return Known(((0, Constant(number)),))
        is_float = isinstance(expr, ast.Name) and expr.id in self.types and self.types[expr.id].dtype.is_floating
        return self.known.get(expr.id) if isinstance(expr, ast.Name) and is_float else None

    def _fills(self, expr: ast.expr, shape: Sequence[Any]) -> Known | None:
        """The operand as it is broadcast to a shape, unless that repeats a draw."""
        known = self._of(expr)
        if known and isinstance(expr, ast.Name) and not isinstance(known.only, Constant):
            own = self.types[expr.id].shape
            is_same = own == tuple(shape) or (
                known.only and known.is_elementwise and math.prod(own) == math.prod(shape)
            )
            return known if is_same else None
        return known

    def _result(self, expr: ast.expr, result: TensorType) -> Known | None:
        match expr:
            case ast.Name():
                return self._fills(expr, result.shape)
            case ast.BinOp(left, op, right) if type(op) in OPERATOR_NAMES:
                return self._arithmetic(OPERATOR_NAMES[type(op)], left, right, result)
            case ast.UnaryOp(ast.USub(), operand):
                return self._arithmetic("mul", operand, ast.Constant(-1), result)
            case ast.Subscript(operand, index) if all(_is_basic(each) for each in _indices(index)):
                return self._rearranged(operand)
            case ast.Call(ast.Name("assign"), [ast.Subscript(base, index), value], []):
                return self._assigned(base, index, value, result)
            case ast.Call(ast.Attribute(attr=name), [first, *rest], keywords):
                return self._call(name, first, rest, {each.arg: each.value for each in keywords}, result)
        return None

    def _call(
        self, name: str, first: ast.expr, rest: list[ast.expr], keywords: Mapping[Any, ast.expr], result: TensorType
    ) -> Known | None:
        known = self._of(first)
        if name in _COPIES:
            return self._fills(first, result.shape)
        if name in _LAYOUTS and not any(isinstance(each, ast.Name) and each.id not in self.types for each in rest):
            return self._rearranged(first)
        if name in ("expand", "expand_as", "repeat"):
            return known if known and isinstance(known.only, Constant) else None
        if name == "copy" and len(rest) == 1:
            return self._fills(rest[0], result.shape)
        if name in OPERATOR_NAMES.values() and len(rest) == 1 and not keywords:
            return self._arithmetic(name, first, rest[0], result)
        if name in ("cat", "stack") and isinstance(first, ast.List):
            parts = list(map(self._rearranged, first.elts))
            joined = parts[0] if parts else None
            for part in parts[1:]:
                draws = joined and part and joined.only == part.only and _apart(joined.draws, part.draws)
                joined = joined._replace(draws=draws) if joined and isinstance(draws, range) else None
            return joined
        named = None
        if known and name == "erfinv" and isinstance(known.only, Uniform):
            named = inverse_erf(known.only)
        elif known and name in ("clamp", "clip") and isinstance(known.only, Normal | TruncatedNormal):
            given = dict(zip(("min", "max"), rest, strict=False)) | dict(keywords)
            low, high = (_number(given[end]) if end in given else None for end in ("min", "max"))
            named = None if low is None or high is None else clamped(known.only, low, high)
        return known._replace(bands=((0, named),)) if known and named else None

    def _rearranged(self, operand: ast.expr) -> Known | None:
        known = self._of(operand)
        return known if known and known.only and known.is_elementwise else None

    def _arithmetic(self, name: str, left: ast.expr, right: ast.expr, result: TensorType) -> Known | None:
        known, other = self._fills(left, result.shape), self._fills(right, result.shape)
        if not (known and other):
            return None
        if isinstance(number := other.only, Constant) and (name != "div" or number.value):
            by = float(number.value)
            scale, shift = {"add": (1, by), "sub": (1, -by), "mul": (by, 0), "div": (1 / (by or 1), 0)}[name]
        elif isinstance(number := known.only, Constant) and name != "div":
            by, known = float(number.value), other
            scale, shift = {"add": (1, by), "sub": (-1, by), "mul": (by, 0)}[name]
        else:
            return None
        bands = [(start, named) for start, old in known.bands if (named := affine(old, scale, shift))]
        return known._replace(bands=tuple(bands)) if len(bands) == len(known.bands) else None

    def _assigned(self, base: ast.expr, index: ast.expr, value: ast.expr, result: TensorType) -> Known | None:
        """`base[index] = value`, where the index cuts one axis."""
        shape: list[Any] = list(result.shape)
        if not (cut := _band(index, shape)):
            return None
        axis, band = cut
        length, shape[axis] = shape[axis], len(band)
        known, written = self._of(base), self._fills(value, shape)
        if written and len(band) == length:
            return written
        if not (known and written and written.only and known.is_elementwise and written.is_elementwise):
            return None
        if (draws := _apart(known.draws, written.draws)) is None or not (known.only or known.axis == axis):
            return None
        after = [named for start, named in known.bands if start <= band.stop][-1]
        starts = {start: named for start, named in known.bands if start not in band}
        starts |= {band.start: written.only} | ({band.stop: after} if band.stop < length else {})
        ordered = sorted(starts.items(), key=operator.itemgetter(0))
        bands = [each for at, each in enumerate(ordered) if not at or each[1] != ordered[at - 1][1]]
        return Known(tuple(bands), draws, axis) if len(bands) <= _MOST_BANDS else None


def _number(expr: ast.expr) -> float | None:
    match expr:
        case ast.Name("inf" | "nan" as name):
            return float(name)
        case ast.UnaryOp(ast.USub(), ast.Name("inf")):
            return -math.inf
    value = literal_of(expr)
    return value if isinstance(value, int | float) and (isinstance(value, float) or abs(value) < 2**63) else None


def _apart(first: range, second: range) -> range | None:
    """The draws of both, if they have none in common."""
    if not (first and second):
        return first or second
    is_apart = first.stop <= second.start or second.stop <= first.start
    return range(min(first.start, second.start), max(first.stop, second.stop)) if is_apart else None


def _indices(index: ast.expr) -> list[ast.expr]:
    return index.elts if isinstance(index, ast.Tuple) else [index]


def _is_basic(index: ast.expr) -> bool:
    """Whether it picks no element twice."""
    return isinstance(index, ast.Slice | ast.Constant) or _number(index) is not None


def _band(index: ast.expr, shape: Sequence[int]) -> tuple[int, range] | None:
    items = _indices(index)
    for at, item in enumerate(items):
        if isinstance(item, ast.Constant) and item.value is ...:
            items = [*items[:at], *[ast.Slice()] * (len(shape) - len(items) + 1), *items[at + 1 :]]
    cuts = []
    for axis, (item, size) in enumerate(zip(items, shape, strict=False)):
        if isinstance(item, ast.Slice):
            ends: list[Any] = [each and literal_of(each) for each in (item.lower, item.upper, item.step)]
            if not all(each is None or type(each) is int for each in ends) or ends[2] not in (None, 1):
                return None
            band = range(size)[slice(*ends)]
        elif type(row := literal_of(item)) is int and -size <= row < size:
            band = range(row % size, row % size + 1)
        else:
            return None
        cuts += [(axis, band)] if len(band) < size else []
    cuts = cuts or [(0, range(size)) for size in shape[:1]]
    return cuts[0] if len(cuts) == 1 and cuts[0][1] and len(items) <= len(shape) else None
