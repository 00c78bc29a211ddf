"""`modelkiln registry`: the layers, blocks and presets that a server knows."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated, Any

import typer

from modelkiln.cli.commands import Command, Group
from modelkiln.cli.options import JsonOption, ServerOptions, with_option_groups
from modelkiln.cli.output import print_json, print_line

app = typer.Typer(cls=Group, help="Look up the layers, blocks and presets that a server knows.", no_args_is_help=True)


@app.command("list", cls=Command)
@with_option_groups
def list_components(
    server: ServerOptions,
    role: Annotated[str | None, typer.Argument(metavar="[ROLE]", help="Only those that fill this role.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List what a node's type or a slot's value may name."""
    with server.connect() as kiln:
        registry = kiln.list_components(role)
    if as_json:
        print_json(asdict(registry))
        return
    rows = [
        (each.name, each.version, each.kind, each.role, each.origin, each.doc.strip().partition("\n")[0])
        for each in registry.components
    ]
    _print_table([("NAME", "VERSION", "KIND", "ROLE", "ORIGIN", "DESCRIPTION"), *rows])
    for library in registry.libraries:
        if library.error:
            for line in f"warning: the library {library.name} was set aside: {library.error}".splitlines():
                print_line(line, err=True)


@app.command("show", cls=Command)
@with_option_groups
def show_component(
    name: Annotated[str, typer.Argument(metavar="NAME", help="name, role/name or name@version.")],
    server: ServerOptions,
    as_json: Annotated[bool, typer.Option("--json", help="Print it as JSON, with its JSON Schema.")] = False,
) -> None:
    """Describe one component: its ports and its params."""
    with server.connect() as kiln:
        component = kiln.get_component(name)
    if as_json:
        print_json(asdict(component))
        return
    facts = [component.kind, f"version {component.version}", component.role and f"role {component.role}"]
    print_line(f"{component.name}: {', '.join(filter(None, [*facts, component.origin]))}")
    for line in component.doc.strip().splitlines():
        print_line(f"  {line}")
    inputs = [f"{port.name}{'...' * port.variadic}{' (optional)' * port.optional}" for port in component.inputs]
    print_line(f"inputs:  {', '.join(inputs) or 'none'}")
    if component.outputs:
        print_line(f"outputs: {', '.join(component.outputs)}")
    schema = component.params_schema
    params = [
        (
            f"  {param}",
            _type_of(entry),
            _default_of(entry, param in schema.get("required", ())),
            entry.get("description", ""),
        )
        for param, entry in schema.get("properties", {}).items()
    ]
    print_line("params:" if params else "params:  none")
    _print_table(params)


def _type_of(schema: dict[str, Any]) -> str:
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return " | ".join(dict.fromkeys(map(_type_of, choices)))
    if values := schema.get("enum") or ([schema["const"]] if "const" in schema else ()):
        return " | ".join(map(json.dumps, values))
    if "$ref" in schema:
        return str(schema["$ref"]).rpartition("/")[2]
    kind = schema.get("type", "any")
    return " | ".join(kind) if isinstance(kind, list) else str(kind)


def _default_of(schema: dict[str, Any], required: bool) -> str:
    if "default" in schema:
        return f"= {json.dumps(schema['default'])}"
    return "required" if required else ""


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    """Plain columns, one line a row, so that grep and cut work."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print_line("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
