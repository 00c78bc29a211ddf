"""The signatures of a class's constructor and `forward`, as JSON that a process can use without importing it."""

from __future__ import annotations

import inspect
import json
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypedDict

from pydantic import TypeAdapter

from modelkiln_service.catalog.component import Port
from modelkiln_service.diagnostics import Code, Problem, Problems, suggest

_Parameter = inspect.Parameter
_VARIADIC = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)

ANY_INPUTS = (Port("inputs", variadic=True),)


class Signature(TypedDict):
    schema: dict[str, Any]
    """A JSON Schema of the arguments that can be given by name."""
    positional: list[str]
    takes_more_positional: bool
    tuples: list[str]
    """The arguments that are meant to be tuples, which a spec can only write as lists."""
    ports: Sequence[Sequence[Any]]
    keyword_only_ports: list[str]


def describe(factory: Callable[..., object]) -> Signature:
    """Imports torch, so only a build worker or the indexer calls it."""
    from torch import nn

    is_class = isinstance(factory, type) and issubclass(factory, nn.Module)
    constructor = factory.__init__ if is_class else factory
    parameters = [] if constructor is nn.Module.__init__ else _parameters(constructor, is_method=is_class)
    hints: dict[str, Any] = {}
    with suppress(NameError, TypeError):
        hints = typing.get_type_hints(constructor)
    named = [each for each in parameters if each.kind not in _VARIADIC]
    forward = _parameters(factory.forward, is_method=True) if is_class else []  # type: ignore[attr-defined]
    schema = {
        "type": "object",
        "properties": {each.name: _schema(each, hints) for each in named},
        "required": [each.name for each in named if each.default is each.empty],
        "additionalProperties": any(each.kind is each.VAR_KEYWORD for each in parameters),
    }
    return Signature(
        schema=schema,
        positional=[each.name for each in named if each.kind is not each.KEYWORD_ONLY],
        takes_more_positional=any(each.kind is each.VAR_POSITIONAL for each in parameters),
        tuples=[each.name for each in named if _wants_tuple(each, hints.get(each.name))],
        ports=_ports(forward) if is_class else ANY_INPUTS,
        keyword_only_ports=[each.name for each in forward if each.kind is each.KEYWORD_ONLY],
    )


def check_names(schema: Mapping[str, Any], given: Mapping[str, object]) -> None:
    """Reports unknown and missing params."""
    known = schema.get("properties", {})
    problems = [
        Problem(Code.UNKNOWN_PARAM, f"has no param {name:.80}", suggest(name, known), name)
        for name in given
        if name not in known and not schema.get("additionalProperties", True)
    ]
    problems += [
        Problem(Code.MISSING_PARAM, f"needs the param {name}", f"add {name} to its params")
        for name in schema.get("required", ())
        if name not in given
    ]
    if problems:
        raise Problems(problems)


def check_booleans(schema: Mapping[str, Any], given: Mapping[str, object]) -> None:
    """YAML's `no` and `off` are text, which a constructor would take for true. Other wrong types fail by themselves."""
    problems = [
        Problem(Code.INVALID_PARAM, f"has {name} {value!r:.80}, which is text", f"make {name} true or false", name)
        for name, value in given.items()
        if isinstance(value, str) and schema["properties"].get(name, {}).get("type") == "boolean"
    ]
    if problems:
        raise Problems(problems)


def tuple_if_declared(signature: Signature, name: str | None, value: object) -> object:
    """A class that tests `isinstance(size, tuple)` would take a list for one number."""
    return tuple(value) if isinstance(value, list) and name in signature["tuples"] else value


def _parameters(function: Callable[..., object], *, is_method: bool) -> list[inspect.Parameter]:
    return list(inspect.signature(function).parameters.values())[is_method:]


def _wants_tuple(parameter: inspect.Parameter, hint: object) -> bool:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    kinds = {typing.get_origin(each) or each for each in (typing.get_args(hint) if is_union else [hint])}
    return isinstance(parameter.default, tuple) or (tuple in kinds and list not in kinds)


def _ports(parameters: list[inspect.Parameter]) -> tuple[Port, ...]:
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return ANY_INPUTS
    return tuple(Port(each.name, each.default is not each.empty) for each in parameters if each.kind not in _VARIADIC)


def _schema(parameter: inspect.Parameter, hints: Mapping[str, Any]) -> dict[str, Any]:
    """The parameter's JSON Schema, as far as its annotation and its default can be expressed."""
    schema: dict[str, Any] = {}
    with suppress(Exception):
        whole = TypeAdapter(hints[parameter.name]).json_schema()
        schema = {} if "$defs" in whole else whole
    with suppress(TypeError, ValueError):
        schema["default"] = json.loads(json.dumps(parameter.default, allow_nan=False))
    return schema
