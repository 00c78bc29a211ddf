"""`modelkiln convert`: writes a spec in another notation."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from modelkiln.cli.options import ServerOptions, SpecArgument, SpecOptions, folder_error, only_one, read_spec
from modelkiln.cli.output import print_diagnostics, write
from modelkiln.errors import ModelkilnError
from modelkiln.files import write_file
from modelkiln.settings import user_path

Notation = StrEnum("Notation", ["YAML", "JSON", "MLNODE"])


def convert(
    spec: SpecArgument,
    source: SpecOptions,
    server: ServerOptions,
    to: Annotated[
        Notation | None,
        typer.Option(case_sensitive=False, help="The notation to write; by default the output's, or else yaml."),
    ] = None,
    expanded: Annotated[bool, typer.Option("--expanded", help="One flat graph: no blocks or repeats.")] = False,
    outputs: Annotated[
        list[Path] | None,
        typer.Option("--output", "-o", metavar="FILE", parser=user_path, help="Standard output by default."),
    ] = None,
) -> None:
    """Write a spec in another notation."""
    output = only_one("--output", outputs, "convert once for each file")
    file = None if str(output) == "-" else output
    if file:
        source.check_output(file, spec)
    try:
        with server.connect() as kiln:
            notation = to or notation_of(output)
            conversion = kiln.convert(read_spec(spec), notation, expanded=expanded, **source.arguments())
    except ModelkilnError as error:
        raise folder_error(spec, error.diagnostics) or error from None
    print_diagnostics(conversion.warnings)
    content = conversion.text.encode()
    if file:
        write_file(file, content)
    else:
        write(content)


def notation_of(output: Path | None) -> Notation:
    name = output.name.lower() if output else ""
    if name.endswith((".mlnode.json", ".mlnode")):
        return Notation.MLNODE
    return Notation.JSON if name.endswith(".json") else Notation.YAML
