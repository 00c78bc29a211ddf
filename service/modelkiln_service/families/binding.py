"""The params that a config gives a family, and the checks that the family supports them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from modelkiln_service.analysis.context import AlreadyReported
from modelkiln_service.analysis.resolve.params import bind_params
from modelkiln_service.analysis.resolve.scope import Scope
from modelkiln_service.diagnostics import Code, Origin, Problem, either
from modelkiln_service.families.config import ABSENT, Config
from modelkiln_service.families.family import Family, Field, Path
from modelkiln_service.formulas import names_within
from modelkiln_service.shapes import Constraints
from modelkiln_service.spec.fields import Fields, describe
from modelkiln_service.spec.literals import escape
from modelkiln_service.spec.model import Param, Value


def config_params(family: Family, config: Config, fields: Fields) -> list[Param]:
    """The family's params and fields, each after those that it reads, with the config's values as defaults."""
    params = {
        name: _given(each, config, fields) if isinstance(each, Field) else each
        for name, each in family.names.items()
        if isinstance(each, Field | Param)
    }
    reads = {
        name: [other for other in names_within(param.default, fields.limits) if other in params]
        for name, param in params.items()
    }
    try:
        return [params[name] for name in TopologicalSorter(dict.fromkeys(params, ()) | reads).static_order()]
    except CycleError as error:
        circle = error.args[1]
        message = f"the defaults of {', '.join(circle[1:])} depend on each other in a circle"
        raise fields.fatal(params[circle[0]].origin, Code.CYCLE, message) from None


def _given(field: Field, config: Config, fields: Fields) -> Param:
    if paths := config.given(field):
        origin = config.origin(paths[0])
        value = fields.value(config.get(paths[0]), origin)
        return field.param.model_copy(update={"default": escape(value), "origin": origin})
    if any(config.get(path) is None for path in field.paths) and (field.if_null is not None or field.param.optional):
        return field.param.model_copy(update={"default": field.if_null})
    return field.param


def bind(params: list[Param], fields: Fields) -> tuple[Scope, list[Problem]]:
    scope = Scope(fields.limits, Constraints())
    return scope, list(bind_params(params, {}, scope, lambda name, role: None))


def repeated_defaults(family: Family, config: Config, fields: Fields) -> Iterator[Path]:
    """The paths of the derived fields for which the config has just what their defaults give."""
    derived = {name: field for name, field in family.fields.items() if field.derived and config.given(field)}
    scope = bind(config_params(family, config, Fields(fields.limits)), fields)[0] if derived else None
    for name, field in derived.items():
        with suppress(Problem, AlreadyReported):
            if scope and scope.resolve(field.param.default) == scope.find(name):
                yield from field.paths


def check_config(family: Family, config: Config, params: list[Param], architecture: str, fields: Fields) -> None:
    """Reports each field that would make transformers compute something else than the family does."""
    _check_unused_fields(family, config, fields)
    scope, problems = bind(params, fields)
    origins = {param.name: param.origin for param in params}
    scope.params.setdefault("architecture", architecture)

    def resolved(value: Value, origin: Origin) -> Value:
        try:
            return scope.resolve(value)
        except Problem as problem:
            fields.add(origin, problem.code, f"the family {problem}", hint=problem.hint)
        except AlreadyReported:
            pass
        return ABSENT

    for name, field in family.fields.items():
        _check_mappings(family, name, field, config, fields)
        allowed = resolved(field.values, field.param.origin.at("values"))
        if isinstance(allowed, list) and (value := resolved(f"${name}", origins[name])) not in (None, ABSENT):
            items = value if isinstance(value, list) else [value]
            if (item := next((each for each in items if each not in allowed), ABSENT)) is not ABSENT:
                _refuse(family, (config.given(field) or [(name,)])[0], item, allowed, config, fields)
    for formula, message in family.requires.items():
        if message and not fields.blocking and not resolved(f"$({formula})", message.origin):
            read = [name for name in names_within(f"$({formula})", fields.limits) if name in family.fields]
            values = ", ".join(f"{name} {describe(scope.params[name])}" for name in read)
            origin = next((origins[name] for name in read if config.given(family.fields[name])), config.origin(()))
            fields.add(origin, Code.UNSUPPORTED_OPTION, message.text, hint=values and f"the config has {values}")
    # What follows from a refused value would only repeat that error, in the family's terms.
    is_refused = bool(fields.blocking)
    for problem in problems:
        if problem.param in family.fields or not is_refused:
            fields.add(origins[problem.param], problem.code, f"the config {problem}", hint=problem.hint)


def _check_unused_fields(family: Family, config: Config, fields: Fields) -> None:
    for path, (allowed,) in family.fixed.items():
        if allowed is not None and (value := config.get(path)) not in (ABSENT, None, *allowed):
            _refuse(family, path, value, allowed, config, fields)
    for path in config.unknown():
        # transformers skips a field that its class lacks. Within a field that it reads, no key can be trusted so.
        if len(path) > 1 or any(known[0] == path[0] for known in family.paths):
            _refuse(family, path, config.get(path), [], config, fields)
        elif not path[0].startswith("_"):
            message = f"the family {family.model_type} has no field {describe(path[0])}, so it changes nothing"
            hint = "if this model needs it, in its own code or a newer transformers, the results will differ"
            fields.add(config.origin(path), Code.UNKNOWN_FIELD, message, hint=hint)


def _check_mappings(family: Family, name: str, field: Field, config: Config, fields: Fields) -> None:
    """Versions of transformers differ on which of two mappings counts, and on what the other still gives."""
    first, *others = config.given(field) or [()]
    if not first and field.param.default is not None:
        # They also differ on whether an empty one means the default.
        for path in config.empty(field):
            _refuse(family, path, {}, [], config, fields)
    for other in others:
        if isinstance(config.get(first), dict) and config.get(first) != config.get(other):
            message = f"the config gives {name} twice, as {'.'.join(first)} and as {'.'.join(other)}, and they differ"
            fields.add(config.origin(first), Code.UNSUPPORTED_OPTION, message, hint="keep one, with all its keys")


def _refuse(family: Family, path: Path, value: Value, allowed: list[Value], config: Config, fields: Fields) -> None:
    shown = "empty" if value == {} else describe(value)
    message = f"{'.'.join(path):.200} is {shown}, which the family {family.model_type} does not support"
    hint = f"it supports {either(map(describe, allowed))}" if allowed else ""
    fields.add(config.origin(path), Code.UNSUPPORTED_OPTION, message, hint=hint, actual=describe(value))
