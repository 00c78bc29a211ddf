"""Reads one initialiser into a checked scheme: at once, or for each tensor if it depends on the tensor."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from modelkiln_service.analysis.resolve.init_formulas import bind_init_formula, formula_names
from modelkiln_service.analysis.resolve.params import read_choice
from modelkiln_service.analysis.resolve.scope import Scope
from modelkiln_service.catalog.schemes import CHOICES, KINDS, Scheme, fans
from modelkiln_service.diagnostics import Code, Problem, suggest
from modelkiln_service.formulas import UNDEFINED, names_within, resolve_value
from modelkiln_service.limits import Limits
from modelkiln_service.shapes import DType, Symbolic, TensorType
from modelkiln_service.spec.model import Value

_OTHER_NAMES = {"trunc_normal": "truncated_normal", "value": "val", "low": "a", "high": "b"}
_FANS = ("fan_in", "fan_out")
_TENSOR_NAMES = ("shape", *_FANS)
_REQUIRED = {"constant": ("value", "0.5"), "values": ("values", "[0.5, 2]"), "formula": ("expr", '"log(arange(1, 9))"')}
"""The argument that each must have, and an example of it."""


class NoFans(Exception):
    """An initialiser reads `fan_in` or `fan_out`, and its tensor has none."""


@dataclass(frozen=True, slots=True)
class OpenScheme:
    """A formula, or an initialiser whose `$` values read the tensor's sizes, with the names from its block."""

    written: Value
    names: Mapping[str, object]
    in_scope: Sequence[str] = field(repr=False)
    """For hints."""

    def bind(self, shape: tuple[int, ...], dtype: DType, fan_shape: tuple[int, ...], limits: Limits) -> Scheme:
        """`fan_shape` is that of the matrix whose fans this tensor has."""
        own: dict[str, object] = {"shape": list(shape), **(fans(fan_shape) if len(fan_shape) > 1 else {})}

        def find(name: str) -> object:
            value = self.names.get(name, own.get(name, UNDEFINED))
            if value is UNDEFINED and name in _FANS:
                raise NoFans
            if isinstance(value, Symbolic):
                hint = "fix that size in the model's inputs, or compute with it in a node's formula (`expr`)"
                raise Problem(Code.INVALID_INIT, f"depends on {name}, which is not fixed", hint)
            return value

        def require(name: str) -> object:
            if (value := find(name)) is UNDEFINED:
                hint = suggest(name, [*self.in_scope, *_TENSOR_NAMES])
                raise Problem(Code.UNKNOWN_NAME, f"uses the name {name}, which is no param or size here", hint)
            return value

        scheme = read_scheme(resolve_value(self.written, require, limits), limits)
        if scheme.name != "formula":
            return scheme
        return bind_init_formula(scheme, TensorType(shape, dtype), find, [*self.in_scope, *_TENSOR_NAMES], limits)


def read_init(written: Value, scope: Scope) -> Scheme | OpenScheme:
    names = {name: scope.find(name) for name in names_within(written, scope.limits)}
    if any(names.get(name) is UNDEFINED for name in _TENSOR_NAMES):
        resolved = [written, *names.values()]
    else:
        resolved = scope.resolve_fixed(written, "init")
        if (scheme := read_scheme(resolved, scope.limits)).name != "formula":
            return scheme
    names |= {name: scope.find(name) for name in formula_names(resolved, scope.limits)}
    return OpenScheme(written, {name: value for name, value in names.items() if value is not UNDEFINED}, scope.names())


def read_scheme(value: Value, limits: Limits) -> Scheme:
    if type(value) in (int, float):
        value = {"name": "constant", "val": value}
    elif isinstance(value, list):
        value = {"name": "values", "values": value}
    try:
        written, given = read_choice(value, "init")
    except Problem:
        hint = "write a name, or {name: normal, std: 0.02}"
        hint = "add `name: formula`" if isinstance(value, dict) and "expr" in value else hint
        raise _invalid(f"{value!r:.80}, which is not an initialiser", hint) from None
    name = _OTHER_NAMES.get(written.removesuffix("_"), written.removesuffix("_"))
    if name not in KINDS:
        hint = 'for a formula, write {name: formula, expr: "..."}' if "(" in written else suggest(written, KINDS)
        raise _invalid(f"the unknown initialiser {written:.80}", hint)
    defaults = KINDS[name].defaults
    arguments = dict(defaults)
    if (row := given.get("zero_row")) is not None and row is not False and type(row) is not int:
        raise _invalid(f"{name} with zero_row {row!r:.80}, which should be a row's number, or false")
    for written_key, item in given.items():
        if written_key == "zero_row":
            continue
        key = _OTHER_NAMES.get(written_key, written_key)
        if key not in defaults:
            raise _invalid(f"{name} with {written_key}, which it does not take", suggest(key, defaults))
        arguments[key] = _argument(name, key, item, limits)
    if None in arguments.values():
        key, example = _REQUIRED[name]
        raise _invalid(f"{name} without its {key}", f"write {{name: {name}, {key}: {example}}}")
    if arguments.get("std", 1) <= 0 or arguments.get("gain", 1) <= 0:
        raise _invalid(f"{name} with a spread that is not positive")
    if "b" in arguments and arguments["a"] >= arguments["b"]:
        raise _invalid(f"{name} whose lower end, a, is not below its upper end, b")
    return Scheme(name, {key: item for key, item in arguments.items() if item != defaults[key]}, zero_row=row)


def literal_shape(values: Value, limits: Limits) -> tuple[int, ...]:
    """The shape of nested lists of numbers."""
    shape, level = [], [values]
    while all(isinstance(row, list) and row and len(row) == len(level[0]) for row in level):
        shape.append(len(level[0]))
        if math.prod(shape) > limits.max_value_items:
            message = f"has more than {limits.max_value_items} values (max_value_items)"
            raise Problem(Code.LIMIT_EXCEEDED, message, "use a formula, or load the tensor from a checkpoint")
        level = [item for row in level for item in row]
    if not shape or any(isinstance(item, list) for item in level):
        raise _invalid(f"the values {values!r:.80}, which should be numbers in lists of equal lengths")
    for item in level:
        if type(item) not in (bool, int, float) or not abs(item) < 1e38:
            hint = "a formula can give an infinity" if isinstance(item, float) else ""
            raise _invalid(f"values with {item!r:.80}, which is not a finite number", hint)
        if float(item) != item:
            raise _invalid(f"values with {item}, which would be rounded", "a formula can give it: tensor([...])")
    return tuple(shape)


def _argument(name: str, key: str, item: Value, limits: Limits) -> Value:
    if key in CHOICES:
        if item not in CHOICES[key]:
            raise _invalid(f"{name} with the unknown {key} {item!r:.80}", suggest(str(item), CHOICES[key]))
    elif key == "values":
        literal_shape(item, limits)
    elif key == "expr":
        if not isinstance(item, str):
            raise _invalid(f"a formula whose expr is {item!r:.80}, which is not text", "put it in quotes")
    elif key == "let":
        if not (isinstance(item, dict) and all(n.isidentifier() and isinstance(text, str) for n, text in item.items())):
            raise _invalid(f"a formula whose let is {item!r:.80}, which should map names to formulas")
    elif type(item) in (int, float) and abs(item) < 1e38:
        return float(item)
    else:
        raise _invalid(f"{name} with {key} {item!r:.80}, which is not a finite number")
    return item


def _invalid(what: str, hint: str = "") -> Problem:
    return Problem(Code.INVALID_INIT, f"asks for {what}", hint)
