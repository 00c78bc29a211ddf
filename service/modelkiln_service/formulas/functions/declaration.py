"""Declaration and overload resolution of formula functions. Each is a shape rule with torch's signature.

The rule's annotations are the kinds of its arguments. It is given their types, checks them, and returns the type of the
result. The code is a call to torch's function of the same name, unless the rule writes something else. Several rules
may share a name, and the first that fits the arguments is used.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from types import NoneType
from typing import Any, LiteralString, NamedTuple, TypeVar, get_args

from modelkiln_service import code
from modelkiln_service.code import Expr
from modelkiln_service.diagnostics import Code, Problem, suggest
from modelkiln_service.formulas import terms
from modelkiln_service.formulas.functions.kinds import MAY_BE_NONE, ArgumentKind
from modelkiln_service.formulas.terms import Gap, Number, Pieces, Term, code_of, source_of, type_of
from modelkiln_service.shapes import Constraints, Size, TensorType
from modelkiln_service.shapes.checker import Checker

Rule = TypeVar("Rule", bound=Callable[..., Any])

_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
"""torch takes these too."""


class Api(Enum):
    """The part of torch's API that has a function, which decides how a call is written."""

    TORCH = "torch"
    FUNCTIONAL = "F"
    METHOD = "method"
    CUSTOM = "ours"


class FormalParameter(NamedTuple):
    kind: ArgumentKind
    takes_none: bool
    declared: inspect.Parameter

    @property
    def required(self) -> bool:
        return self.declared.default is inspect.Parameter.empty


@dataclass(frozen=True)
class Overload:
    """One signature of a function, with its rule."""

    name: str
    api: Api
    rule: Callable[..., Any]

    @cached_property
    def signature(self) -> inspect.Signature:
        _, *parameters = inspect.signature(self.rule).parameters.values()
        return inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])

    @cached_property
    def parameters(self) -> Mapping[str, FormalParameter]:
        found = {}
        for name, declared in self.signature.parameters.items():
            annotation = self.rule.__annotations__[name]
            takes_none = NoneType in get_args(annotation)
            _, kind = get_args(get_args(annotation)[0] if takes_none else annotation)
            found[name] = FormalParameter(kind, takes_none, declared)
        return found

    def __str__(self) -> str:
        return f"{self.name}{self.signature}"

    def bind(self, arguments: list[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments by name, without those that are at their defaults."""
        positional = [p for p in self.parameters.values() if p.declared.kind is not p.declared.KEYWORD_ONLY]
        if len(arguments) > len(positional) and positional[-1].kind.gathers:
            arguments = [*arguments[: len(positional) - 1], arguments[len(positional) - 1 :]]
        keywords = self._normalised_keywords(keywords)
        if unknown := [name for name in keywords if name not in self.parameters]:
            message = f"gives {self.name} the unknown argument {unknown[0]}"
            raise SignatureMismatch(message, suggest(unknown[0], self.parameters), matched=-2)
        try:
            given = self.signature.bind(*arguments, **keywords).arguments
        except TypeError as error:
            raise SignatureMismatch(f"calls {self.name} wrongly: {error}", matched=-1) from None
        bound = {}
        for position, (name, value) in enumerate(given.items()):
            kind, takes_none, declared = self.parameters[name]
            value = kind.adapt(value)
            if not (takes_none if value is None else kind.accepts(type_of(value))):
                message = f"wants {kind.description} as {name} of {self.name}, and has {terms.describe(value)}"
                raise SignatureMismatch(message, _whole_number_hint(kind, value), matched=position)
            if type(value) is not type(declared.default) or value != declared.default:
                bound[name] = value
        return bound

    def _normalised_keywords(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """`inplace` is dropped, as in layers: it would overwrite a tensor that another node may still read."""
        known = {}
        for name, value in keywords.items():
            usual = _NUMPY_KEYWORDS.get(name)
            if not (name == "inplace" and self.api is Api.FUNCTIONAL and isinstance(value, bool)):
                known[usual if usual and usual in self.parameters and usual not in keywords else name] = value
        return known

    def spell(self, values: Mapping[str, Expr]) -> tuple[list[Expr], dict[str, Expr]]:
        """Required arguments go by position, and the others by name."""
        required = [
            n for n, p in self.parameters.items() if p.required and p.declared.kind is not p.declared.KEYWORD_ONLY
        ]
        return [values[name] for name in required], {name: v for name, v in values.items() if name not in required}


def _whole_number_hint(kind: ArgumentKind, value: Any) -> str:
    """For `d / 2` where `d // 2` would do."""
    items = type_of(value) if isinstance(value, list) else [type_of(value)]
    whole = [1 if terms.number_kind(item) is Number.FLOAT else item for item in items]
    would_fit = kind.accepts(whole if isinstance(value, list) else whole[0])
    return "write whole numbers: `/` gives a float, and `//` an integer" if would_fit else ""


class SignatureMismatch(Exception):
    """The arguments do not fit one signature."""

    def __init__(self, message: str, hint: str = "", *, matched: int) -> None:
        self.message, self.hint, self.matched = message, hint, matched


@dataclass
class Family:
    title: str
    functions: list[Overload] = field(default_factory=list)

    def declare(self, api: Api, *names: str) -> Callable[[Rule], Rule]:
        """Makes a rule the function of each name, or of its own."""

        def register(rule: Rule) -> Rule:
            self.functions += [Overload(name, api, rule) for name in names or [rule.__name__]]
            return rule

        return register


class CallSite:
    """One call of a function: what its rule may read, and how it changes the generated code."""

    def __init__(self, function: Overload, values: dict[str, Any], checker: Checker) -> None:
        self.name = function.name
        self.checker = checker
        self.constraints: Constraints = checker.constraints
        self.values = values
        """The arguments as terms or plain data, for a rule that must look past their types."""
        self.counts_to: Size | None = None
        """Of the result. Only a rule that makes positions, or keeps every one of them, sets it."""
        self.follows_model = _follows_model(values, checker)
        """Whether a result in the model's dtype changes with it when the module is cast."""
        self._gaps: dict[str, Gap] = {}
        self.function = function
        self._code = {name: code_of(value) for name, value in values.items()}
        self._written: Expr | None = None

    def pass_on(self, **arguments: object) -> None:
        """Changes or adds arguments in the code."""
        self._code |= {name: code.literal(value) for name, value in arguments.items()}

    def lacks_derivative(self, gap: Gap, *arguments: str) -> None:
        """Says that backward raises, or gives NaN, if any of these arguments needs a gradient."""
        self._gaps |= dict.fromkeys(arguments, gap)

    def omit(self, name: str) -> None:
        self._code.pop(name, None)

    def write(self, template: LiteralString, /, **holes: object) -> None:
        """Gives the code outright. The template may use the names of the parameters, each at most once."""
        defaults = {name: p.declared.default for name, p in self.function.parameters.items() if not p.required}
        self._written = code.expr(template, **{**defaults, **self._code, **holes})

    def write_call(self, helper: Expr) -> None:
        """Makes the code a call of a helper whose parameters are the rule's."""
        self._written = code.call(helper, *self.function.spell(self._code))

    def run(self) -> Any:
        for name, value in self.values.items():
            for tensor in () if self.function.parameters[name].kind is MAY_BE_NONE else _tensors_in(value):
                terms.require_present(tensor)
        result = self.function.rule(self, **{name: type_of(value) for name, value in self.values.items()})
        if not isinstance(result, TensorType | Pieces):
            return result
        if isinstance(result, TensorType):
            terms.require_possible(result)
            result = self._finished(result, self.counts_to)
        else:
            result = replace(result, types=tuple(self._finished(each, None) for each in result.types))
        sources = self.function.spell({name: source_of(value) for name, value in self.values.items()})
        written, source = self._written or self._torch_call(), code.call(code.name(self.name), *sources)
        if isinstance(result, TensorType) and not result.dtype.is_floating:
            return Term(result, written, source)
        return Term(result, written, source, flow=frozenset(self._flow()))

    def _finished(self, tensor: TensorType, counts_to: Size | None) -> TensorType:
        return tensor._replace(counts_to=counts_to).pinned_unless(self.follows_model, self.checker.dtype)

    def _flow(self) -> Iterator[tuple[Hashable, Gap | None]]:
        for name, value in self.values.items():
            for operand, gap in terms.flow_of(value) if self.function.parameters[name].kind.differentiable else ():
                yield operand, gap
                yield operand, self._gaps.get(name)

    def _torch_call(self) -> Expr:
        arguments, keywords = self.function.spell(self._code)
        owner = arguments.pop(0) if self.function.api is Api.METHOD else code.name(self.function.api.value)
        return code.call(code.attribute(owner, self.name), arguments, keywords)


def _tensors_in(argument: Any) -> list[TensorType]:
    seen = type_of(argument)
    return [each for each in (seen if isinstance(seen, list) else [seen]) if isinstance(each, TensorType)]


def _follows_model(values: Mapping[str, Any], checker: Checker) -> bool:
    if "dtype" in values:
        return isinstance(values["dtype"], Term)  # `model_dtype` is the only dtype that is not plain data.
    floats = [tensor for value in values.values() for tensor in _tensors_in(value) if tensor.dtype.is_floating]
    return bool(floats) and all(each.follows(checker.dtype) for each in floats)


def resolve(overloads: list[Overload], arguments: list[Any], keywords: Mapping[str, Any], checker: Checker) -> CallSite:
    mismatches = []
    for function in overloads:
        try:
            return CallSite(function, function.bind(arguments, keywords), checker)
        except SignatureMismatch as mismatch:
            mismatches.append(mismatch)
    nearest = max(mismatches, key=lambda mismatch: mismatch.matched)
    signatures = " or ".join(dict.fromkeys(map(str, overloads)))
    raise Problem(Code.INVALID_FORMULA, nearest.message, nearest.hint or f"write {signatures}")
