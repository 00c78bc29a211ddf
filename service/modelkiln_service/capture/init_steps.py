"""The `init` of a tensor in a trace: its schema, and the formula that its steps amount to."""

from __future__ import annotations

import ast
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from statistics import NormalDist
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, StrictBool, StrictFloat, StrictInt

from modelkiln.syntax import MAX_INIT_STEPS
from modelkiln_service import code
from modelkiln_service.analysis.resolve.init_formulas import InitScope
from modelkiln_service.capture.distributions import source
from modelkiln_service.capture.named_distributions import Named, Unset
from modelkiln_service.capture.program import names_in
from modelkiln_service.capture.rewrites import spellings
from modelkiln_service.capture.rewrites.complex_numbers import ComplexValues
from modelkiln_service.capture.step_text import parse_step
from modelkiln_service.capture.trace import Record
from modelkiln_service.catalog.initialisers import Constant, Eye, Normal, TruncatedNormal, Uniform
from modelkiln_service.diagnostics import Problem
from modelkiln_service.formulas import UNDEFINED, Pieces, Variable, bind_formula, parse_formula
from modelkiln_service.formulas.grammar import quote
from modelkiln_service.limits import Limits
from modelkiln_service.shapes import Constraints, DType, TensorType
from modelkiln_service.shapes.checker import Checker
from modelkiln_service.spec.model import Value

_LONGEST_INLINED = 160

_Name = Annotated[str, Field(pattern=r"^t[0-9]{1,9}$")]
_Shape = Annotated[tuple[Annotated[StrictInt, Field(ge=0, lt=2**48)], ...], Field(max_length=64)]


class InitStep(Record):
    expr: str
    results: Annotated[tuple[_Name, ...], Field(min_length=1)]
    types: tuple[tuple[str, _Shape], ...]
    place: tuple[str, Annotated[StrictInt, Field(ge=0, lt=2**31)]] = ("", 0)


class Init(Record):
    steps: Annotated[tuple[InitStep, ...], Field(max_length=MAX_INIT_STEPS)] = ()
    value: str = ""
    """The result that is broadcast to the tensor."""
    values: list[StrictBool | StrictInt | StrictFloat | Literal["inf", "-inf", "nan"]] | None = None
    """Every element, in place of steps, or in case they cannot be written as a formula."""


class ParsedStep(NamedTuple):
    expr: ast.expr
    results: tuple[str, ...]
    place: tuple[str, int]


class UnwritableStep(Exception):
    def __init__(self, step: InitStep | ParsedStep | None, reason: str) -> None:
        self.place, self.reason = step.place if step else ("", 0), reason


def parsed(steps: Sequence[InitStep], limits: Limits) -> tuple[list[ParsedStep], dict[str, TensorType]]:
    found, complex_values = [], ComplexValues()
    types: dict[str, TensorType] = {}
    for step in steps:
        try:
            expr, recorded = complex_values.lowered(
                parse_step(step.expr, limits), step.results, step.types, lambda each: types.get(getattr(each, "id", ""))
            )
        except Problem as problem:
            raise UnwritableStep(step, problem.message) from None
        if len(step.results) != len(step.types) or not types.keys().isdisjoint(step.results):
            raise UnwritableStep(step, f"has the step {quote(step.expr)}, whose results are damaged")
        for name, (dtype, shape) in zip(step.results, recorded, strict=True):
            if dtype not in list(DType):
                raise UnwritableStep(step, f"computes in {dtype:.40}, which a spec does not have")
            types[name] = TensorType(tuple(shape), DType(dtype))
        found.append(ParsedStep(expr, step.results, step.place))
    return found, types


def formula(
    steps: Sequence[ParsedStep], types: Mapping[str, TensorType], value: str, tensor: TensorType, limits: Limits
) -> Value:
    """A result that is read once is written where it is read, and any other is named in `let`."""
    writer = _FormulaWriter(types, tensor, limits)
    spelled = {name: writer.spelled(step, at) for step in steps for at, name in enumerate(step.results)}
    uses = Counter([value])
    for name in reversed(spelled):
        uses.update(names_in(spelled[name]) if uses[name] else ())
    inlined: dict[str, ast.expr] = {}
    named: dict[str, Value] = {}
    for name in filter(uses.__getitem__, spelled):
        expr = inlined[name] = code.fill(
            spelled[name], {each: inlined[each] for each in names_in(spelled[name]) if each in inlined}
        )
        text = ast.unparse(expr)
        if name != value and not isinstance(expr, ast.Name) and (uses[name] > 1 or len(text) > _LONGEST_INLINED):
            inlined[name] = code.name(f"step{len(named) + 1}")
            named[f"step{len(named) + 1}"] = text
    if len(named) > limits.max_nesting:
        raise UnwritableStep(steps[-1], f"needs more than {limits.max_nesting} named steps (max_nesting)")
    return {"name": "formula", **({"let": named} if named else {}), "expr": ast.unparse(inlined[value])}


class _FormulaWriter:
    def __init__(self, types: Mapping[str, TensorType], tensor: TensorType, limits: Limits) -> None:
        self.types, self.tensor, self.limits = types, tensor, limits
        self.working = DType.FLOAT64 if tensor.dtype is DType.FLOAT64 else DType.FLOAT32
        self.scope = InitScope(lambda name: list(tensor.shape) if name == "shape" else UNDEFINED, ())
        self._type = cache(self._bound)

    def spelled(self, step: ParsedStep, position: int) -> ast.expr:
        """The first spelling that gives one result of a step the type that torch gave it."""
        wanted = self.types[name := step.results[position]]
        for expr in self._spellings(step, wanted):
            found = self._type(ast.unparse(expr))
            if isinstance(found, Pieces) and len(found.types) == len(step.results):
                found, expr = found.types[position], ast.Subscript(expr, ast.Constant(position), ast.Load())
            elif len(step.results) > 1:
                continue
            if isinstance(found, TensorType) and found.shape == wanted.shape:
                self.scope.local[name] = Variable(name, wanted)
                return expr if found.dtype is wanted.dtype else code.expr("to(x, y)", x=expr, y=code.name(wanted.dtype))
        raise UnwritableStep(step, f"has {quote(step.expr)}, which no formula can say")

    def _spellings(self, step: ParsedStep, result: TensorType) -> Iterator[ast.expr]:
        match step.expr:
            case _ if named := source(step.expr):
                shape = "shape" if result.shape == self.tensor.shape else str(list(result.shape))
                dtype = "" if result.dtype is self.working else f", dtype={result.dtype}"
                if text := _drawn(named, shape, dtype, result):
                    yield ast.parse(text, mode="eval").body
            case ast.Call(ast.Attribute(attr="to" | "detach" | "clone" | "contiguous"), [ast.Name() as operand, *_]):
                yield operand
            case ast.Call(ast.Attribute()):
                for expr in spellings(step.expr, lambda each: self.types.get(getattr(each, "id", ""))):
                    yield self._without_default_dtype(expr, result)
                    yield expr
            case _:
                yield step.expr

    def _without_default_dtype(self, expr: ast.expr, result: TensorType) -> ast.expr:
        if isinstance(expr, ast.Call) and result.dtype in (self.working, DType.INT64):
            bare = ast.Call(expr.func, expr.args, [each for each in expr.keywords if each.arg != "dtype"])
            is_factory = self.types.keys().isdisjoint(names_in(expr))
            return (
                bare if is_factory and getattr(self._type(ast.unparse(bare)), "dtype", None) is result.dtype else expr
            )
        return expr

    def _bound(self, text: str) -> object:
        with suppress(Problem):
            checker = Checker(constraints=Constraints(), dtype=self.working)
            return bind_formula(parse_formula(text, self.limits), self.scope, checker).type
        return None


def _drawn(named: Named, shape: str, dtype: str, result: TensorType) -> str | None:
    match named:
        case Unset():  # The build fails if a NaN is left.
            return f"full({shape}, {'nan' if result.dtype.is_floating else 0}{dtype})"
        case Constant(0 | 1 as value):
            return f"{'ones' if value else 'zeros'}({shape}{dtype})"
        case Constant(value):
            return f"full({shape}, {value}{dtype})"
        case Eye():
            return f"eye({', '.join(map(str, result.shape))}{dtype})"
        case Normal(mean, std):
            return _scaled(f"randn({shape})", std, mean)
        case Uniform(low, high):
            return _scaled(f"rand({shape})", high - low, low)
        case TruncatedNormal(mean, std, low, high) if std > 0:
            start, stop = (2 * NormalDist(mean, std).cdf(end) - 1 for end in (low, high))
            unit = f"erfinv({_scaled(f'rand({shape}, dtype=float64)', stop - start, start)})"
            return f"clamp({_scaled(unit, std * math.sqrt(2), mean)}, {low}, {high})" if start < stop else None
    return None


def _scaled(draw: str, scale: float, shift: float) -> str:
    return draw + (f" * {scale}" if scale != 1 else "") + (f" {'+-'[shift < 0]} {abs(shift)}" if shift else "")
