"""Binds a block's params to values, and checks these against their declared types."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from modelkiln_service.analysis.context import AlreadyReported
from modelkiln_service.analysis.resolve.contracts import size_names
from modelkiln_service.analysis.resolve.scope import FAILED, Scope
from modelkiln_service.diagnostics import Code, Problem, suggest
from modelkiln_service.formulas import names_within
from modelkiln_service.limits import Limits
from modelkiln_service.registry import ROLES
from modelkiln_service.spec.model import Block, Param, Value
from modelkiln_service.spec.respelling import respelling_hint

_TYPES: Mapping[str, tuple[type, str]] = {
    "int": (int, "an integer"),
    "float": (float, "a number"),
    "bool": (bool, "true or false"),
    "str": (str, "a string"),
    "list": (list, "a list"),
    "dict": (dict, "a mapping"),
}


class Choice(NamedTuple):
    """The name and params that a `type`, or a slot's value, gives."""

    name: str
    params: Mapping[str, Value]


def read_choice(value: Value, what: str) -> Choice:
    if isinstance(value, str):
        return Choice(value, {})
    if isinstance(value, dict) and isinstance(value.get("name"), str):
        return Choice(value["name"], {key: item for key, item in value.items() if key != "name"})
    message = f"has {what} {value!r:.80}, which should name a layer"
    raise Problem(Code.INVALID_PARAM, message, "write a name, or {name: ..., param: value}", what)


def type_name(written: str | None, scope: Scope) -> str:
    """Empty if the type cannot be resolved. That is reported elsewhere, if the node runs."""
    try:
        return read_choice(scope.at(scope.index or 0).resolve(written), "type").name
    except (Problem, AlreadyReported):
        return ""


def bind_params(
    declared: Sequence[Param], given: Mapping[str, Value], scope: Scope, check_slot: Callable[[str, str], object]
) -> Iterator[Problem]:
    """Adds to `scope.params`, and yields each mistake. A default may use the params before it."""
    scope.declared = scope.declared or {param.name: param for param in declared}
    for name in given:
        if name not in scope.declared:
            yield Problem(Code.UNKNOWN_PARAM, f"has no param {name}", suggest(name, scope.declared), name)
    for param in declared:
        try:
            if param.name in given:
                value = given[param.name]
            elif param.default is not None or param.optional:
                value = scope.resolve_fixed(param.default, param.name)
            else:
                raise Problem(Code.MISSING_PARAM, f"needs the param {param.name}", "give it a value", param.name)
            scope.params[param.name] = value = _checked(param, value)
            if param.role and value is not None:
                if param.role not in ROLES:
                    message = f"declares {param.name} with the unknown role {param.role}"
                    raise Problem(Code.ROLE_MISMATCH, message, suggest(param.role, ROLES))
                check_slot(read_choice(value, param.name).name, param.role)
        except Problem as problem:
            scope.params[param.name] = FAILED
            problem.param = param.name
            yield problem
        except AlreadyReported:
            scope.params[param.name] = FAILED


def size_dependent(block: Block, given: Mapping[str, Value], limits: Limits) -> list[Param]:
    """The params whose defaults use a size of the block's inputs, and so are bound after these."""
    late = {size for each in block.inputs for size in size_names(each)} - {param.name for param in block.params}
    waiting = []
    for param in block.params:
        if param.name not in given and not late.isdisjoint(names_within(param.default, limits)):
            late.add(param.name)
            waiting.append(param)
    return waiting


def params_key(params: Mapping[str, Value]) -> str:
    """The `repr` of a dict. One call of `repr` on many long lists would hold the GIL, and could not be interrupted."""
    return "{" + ", ".join([f"{name!r}: {value!r}" for name, value in params.items()]) + "}"


def kind_of(param: Param) -> str:
    """Its declared type, or else the name of its default's."""
    is_computed = isinstance(param.default, str) and param.default.startswith("$")
    return param.type or ("any" if is_computed else type(param.default).__name__)


def _checked(param: Param, value: Any) -> Value:
    kind = kind_of(param)
    if value is None:
        # A computed default with no type may give anything.
        if param.optional or (kind == "any" and not param.type and not param.role):
            return None
        raise Problem(Code.INVALID_PARAM, f"has {param.name} null, and it is not optional", "give it a value")
    if param.role or kind not in _TYPES:
        return value
    expected, description = _TYPES[kind]
    if expected is int and type(value) is float and value.is_integer():
        return int(value)
    if expected is float and type(value) is int and abs(value) < 2**63:
        return float(value)
    if type(value) is not expected:
        hint = respelling_hint(value)
        if param.type is None and expected is int and type(value) in (float, list):
            wider = "float" if type(value) is float else "any"
            hint = f"its default is an integer; declare it as {{type: {wider}, default: {param.default}}}"
        message = f"has {param.name} {value!r:.80}, which should be {description}"
        raise Problem(Code.INVALID_PARAM, message, hint, expected=kind, actual=f"{value!r:.80}")
    return value
