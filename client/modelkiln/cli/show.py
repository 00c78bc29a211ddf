"""`modelkiln show`: prints a model's tree, or draws its graph."""

import shutil
import sys
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from modelkiln.cli import options
from modelkiln.cli.estimate_options import EstimateOptions
from modelkiln.cli.options import DtypeOption, ServerOptions, SizeOption, SpecArgument, SpecOptions
from modelkiln.cli.output import print_diagnostics, print_line, write
from modelkiln.errors import InvalidSpecError
from modelkiln.estimate import Estimate
from modelkiln.files import write_file
from modelkiln.report import Report
from modelkiln.settings import user_path

if TYPE_CHECKING:
    from modelkiln.client import Client
    from modelkiln.requests import Spec

_SUFFIXES = (".html", ".htm", ".svg")

Color = StrEnum("Color", ["KIND", "MEMORY"])


def show(
    spec: SpecArgument,
    source: SpecOptions,
    step: EstimateOptions,
    server: ServerOptions,
    outputs: Annotated[
        list[Path] | None,
        typer.Option(
            "--output", "-o", metavar="FILE", parser=user_path, help="Draw the graph in a .html or .svg file."
        ),
    ] = None,
    size: SizeOption = None,
    dtype: DtypeOption = None,
    depth: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Print only this many levels of blocks.")
    ] = None,
    color: Annotated[
        Color, typer.Option(help="Colour by kind of node, or by memory in training, which needs every --size.")
    ] = Color.KIND,
) -> None:
    """Show each node's shape, parameters and work, as a tree or a picture. An invalid spec is shown too."""
    output = options.only_one("--output", outputs, "draw once for each file")
    if output and output.suffix.lower() not in _SUFFIXES:
        raise typer.BadParameter(f"{output.name!r} must end with .html or .svg", param_hint="--output")
    if output:
        source.check_output(output, spec)
    if color is not Color.MEMORY and step != EstimateOptions():
        raise typer.BadParameter("the options of an estimate, such as --mesh, need --color memory")
    sizes, step_arguments = options.parse_sizes(size), step.arguments()
    subject: Report | Estimate
    with server.connect() as kiln:
        model = options.read_spec(spec)
        arguments: dict[str, Any] = {"sizes": sizes, "dtype": dtype, "nodes": True, **source.arguments()}
        if color is Color.MEMORY:
            subject = _estimate(kiln, model, arguments, step_arguments)
        else:
            subject = kiln.validate(model, **arguments)
    if output:
        _draw(subject, output)
    else:
        _print_tree(subject, depth)
    report = subject.report if isinstance(subject, Estimate) else subject
    print_diagnostics(report.diagnostics)
    if not report.valid:
        raise typer.Exit(1)


def _estimate(kiln: "Client", spec: "Spec", arguments: dict[str, Any], step: dict[str, Any]) -> Report | Estimate:
    """An invalid spec has no estimate, so it is shown by its report."""
    try:
        return kiln.estimate(spec, **arguments, **step)
    except InvalidSpecError as error:
        return replace(kiln.validate(spec, **arguments), valid=False, diagnostics=list(error.diagnostics))


def _print_tree(report: Report | Estimate, depth: int | None) -> None:
    from modelkiln.drawing.terminal import tree_lines

    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    write("".join(f"{line}\n" for line in tree_lines(report, width=width, depth=depth)))


def _draw(report: Report | Estimate, path: Path) -> None:
    from modelkiln.drawing import to_html, to_svg

    markup = to_svg(report) if path.suffix.lower() == ".svg" else to_html(report)
    write_file(path, markup.encode())
    print_line(str(path))
