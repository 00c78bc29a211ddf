"""The names that users' programs rely on, one to a line, and the rule for when a change breaks one.

A released line must still be among the current ones. The exception is a line that ends in a signature, which may gain
whatever leaves every released call working.
"""

import argparse
import dataclasses
import dis
import inspect
from enum import EnumType
from importlib import import_module
from inspect import Parameter
from pathlib import Path
from typing import get_args

import typer

from modelkiln import cli, requests
from modelkiln.settings import Settings
from modelkiln_service.diagnostics import Code
from modelkiln_service.registry import __main__ as library_command
from modelkiln_service.server.config import settings as server_settings
from tests.server.metrics import declared_metrics

RELEASED_NAMES = Path(__file__).with_name("names.txt")
PUBLIC_MODULES = [
    "modelkiln",
    "modelkiln.aio",
    "modelkiln.builder",
    "modelkiln.client",
    "modelkiln.components",
    "modelkiln.drawing",
    "modelkiln.errors",
    "modelkiln.manifest",
    "modelkiln.plugins",
    "modelkiln.report",
    "modelkiln.result",
]
_NOT_OPERATORS = ("__init__", "__post_init__", "__getstate__", "__repr__")


def current_names():
    return sorted(
        {
            *(line for name in PUBLIC_MODULES for line in module_names(import_module(name))),
            *_typer_names("modelkiln", typer.main.get_command(cli.app)),
            *_argparse_names(server_settings._parser()),
            *_argparse_names(library_command._parser()),
            *(f"variable client MODELKILN_{field.name.upper()}" for field in dataclasses.fields(Settings)),
            *(f"variable server {option.variable}" for option in server_settings.OPTIONS),
            *(f"diagnostic {code}" for code in Code),
            *_metric_names(),
        }
    )


def breaks(released, current):
    """Why a program that uses the `released` lines may fail with the `current` ones."""
    signatures = dict(line.partition("(")[::2] for line in current)
    found = []
    for name, _, signature in (line.partition("(") for line in released):
        if name not in signatures:
            found.append(f"{name} is gone")
        elif signature and not signatures[name]:
            found.append(f"{name} can no longer be called")
        elif signature:
            found += [f"{name}: {why}" for why in _signature_breaks(_parse(signature), _parse(signatures[name]))]
    return found


def _parse(signature):
    """The parameters by name, from the text after the opening bracket."""
    return inspect.signature(eval(f"lambda {signature.removesuffix(')')}: None", {})).parameters


def _signature_breaks(old, new):
    positions = [each.name for each in new.values() if each.kind < Parameter.VAR_POSITIONAL]
    for position, before in enumerate(old.values()):
        name, after = before.name, new.get(before.name)
        if before.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            if all(each.kind != before.kind for each in new.values()):
                yield f"{before} is gone"
            elif before.kind == Parameter.VAR_POSITIONAL and len(positions) > position:
                yield f"{positions[position]} takes the first of {before}"
        elif after is None:
            yield f"the argument {name} is gone"
        elif before.kind < Parameter.VAR_POSITIONAL and positions[position : position + 1] != [name]:
            yield f"{name} is no longer argument {position + 1}"
        elif after.kind not in (before.kind, Parameter.POSITIONAL_OR_KEYWORD):
            yield f"{name} can no longer be given by name"
        elif before.default is not Parameter.empty and after.default is Parameter.empty:
            yield f"{name} is now required"
        elif before.default not in (Parameter.empty, after.default):
            yield f"the default of {name} was {before.default!r}, and is {after.default!r}"
    for name, each in new.items():
        variadic = each.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        if name not in old and not variadic and each.default is Parameter.empty:
            yield f"the new argument {name} is required"


def module_names(module):
    """What `__all__` lists, or else the module's own classes and functions."""
    own = [name for name, value in vars(module).items() if callable(value) and value.__module__ == module.__name__]
    for name in filter(_is_public, getattr(module, "__all__", own)):
        path, value = f"python {module.__name__}.{name}", getattr(module, name)
        yield from _class_names(path, value) if inspect.isclass(value) else _function_names(path, value)


def _class_names(path, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("modelkiln")]
    yield path + _signature(cls)
    if issubclass(cls, Exception):
        yield from (f"{path} is caught as {base.__name__}" for base in cls.__mro__[1:-2])
    for base in ours:
        assigned = dis.get_instructions(base.__init__) if inspect.isfunction(vars(base).get("__init__")) else ()
        attributes = [
            *inspect.get_annotations(base),
            *(each.argval for each in assigned if each.opname == "STORE_ATTR"),
        ]
        yield from (f"{path}.{name}" for name in filter(_is_public, attributes))
        for name, member in vars(base).items():
            if _is_public(name) or name.startswith("_repr_") or _is_operator(name, member):
                yield from _function_names(f"{path}.{name}", getattr(cls, name))


def _is_public(name):
    return not name.startswith("_")


def _is_operator(name, member):
    """A special method that is written in our source. Those that dataclasses make differ between Pythons."""
    if not (name.endswith("__") and inspect.isfunction(member)) or name in _NOT_OPERATORS:
        return False
    return member.__module__.startswith("modelkiln") and member.__code__.co_filename.endswith(".py")


def _function_names(path, value):
    yield path + _signature(value) if callable(value) else path
    if inspect.iscoroutinefunction(value):
        yield f"{path} is awaited"


def _signature(function):
    """With no annotations, and with the keys of `**options: Unpack[...]` as keyword arguments."""
    parameters = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is Parameter.VAR_KEYWORD and str(each.annotation).startswith("Unpack["):
            options = getattr(requests, each.annotation.removeprefix("Unpack[").removesuffix("]"))
            parameters += [Parameter(key, Parameter.KEYWORD_ONLY, default=...) for key in options.__annotations__]
        elif _is_public(each.name):
            is_plain = each.default is Parameter.empty or isinstance(each.default, str | int | float | tuple | None)
            parameters.append(Parameter(each.name, each.kind, default=each.default if is_plain else ...))
    return str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")


def _command(path, arguments, required_flags):
    """As a signature, so that one rule holds for both. `arguments` says of each, in order, whether it is required."""
    positional = [f"argument{place}{'' if required else '=...'}" for place, required in enumerate(arguments, 1)]
    return f"command {path}({', '.join([*positional, *(['*', *required_flags] if required_flags else [])])})"


def _typer_names(path, command):
    flags = [param for param in command.params if param.param_type_name == "option"]
    arguments = [param.required for param in command.params if param not in flags]
    yield _command(path, arguments, [flag.name for flag in flags if flag.required])
    for flag in flags:
        for spelling in (*flag.opts, *flag.secondary_opts):
            yield f"flag {path} {spelling}{'' if flag.is_flag else ' VALUE'}"
        if flag.multiple:
            yield f"flag {path} {flag.opts[0]} can be repeated"
        if flag.envvar:
            yield f"flag {path} {flag.opts[0]} reads {flag.envvar}"
        annotation = inspect.get_annotations(command.callback, eval_str=True)[flag.name]
        yield from (f"flag {path} {flag.opts[0]} takes {choice}" for choice in _choices(annotation))
    for name, subcommand in getattr(command, "commands", {}).items():
        if name in ("serve", "library"):  # They pass their arguments on to the service's own parsers.
            yield f"command {path} {name} is offered"
        else:
            yield from _typer_names(f"{path} {name}", subcommand)


def _choices(annotation):
    if isinstance(annotation, EnumType):
        return list(annotation)
    return [choice for part in get_args(annotation) for choice in _choices(part)]


def _argparse_names(parser):
    flags = [action for action in parser._actions if action.option_strings]
    arguments = [action for action in parser._actions if not action.option_strings]
    yield _command(parser.prog, [each.required for each in arguments], [flag.dest for flag in flags if flag.required])
    for flag in flags:
        for spelling in flag.option_strings:
            yield f"flag {parser.prog} {spelling}{'' if flag.nargs == 0 else ' VALUE'}"
        if isinstance(flag, argparse._AppendAction):
            yield f"flag {parser.prog} {flag.option_strings[0]} can be repeated"
    for subcommands in (each.choices for each in arguments if isinstance(each.choices, dict)):
        for subparser in subcommands.values():
            yield from _argparse_names(subparser)


def _metric_names():
    for metric in declared_metrics():
        yield f"metric {metric.name} is a {metric.type}"
        yield from (f"metric {metric.name} has the label {label}" for label in metric.labels)


if __name__ == "__main__":
    names = current_names()
    if broken := breaks(RELEASED_NAMES.read_text().splitlines(), names):
        raise SystemExit("\n".join(broken))
    RELEASED_NAMES.write_text("".join(f"{name}\n" for name in names))
