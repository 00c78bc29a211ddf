"""`modelkiln show`: prints a model's tree, or draws its graph."""

import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from modelkiln.cli import options
from modelkiln.cli.options import DtypeOption, ServerOptions, SizeOption, SpecArgument, SpecOptions
from modelkiln.cli.output import print_diagnostics, print_line, write
from modelkiln.files import write_file
from modelkiln.report import Report
from modelkiln.settings import user_path

_SUFFIXES = (".html", ".htm", ".svg")


def show(
    spec: SpecArgument,
    source: SpecOptions,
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
) -> None:
    """Show each node's shape, parameters and work, as a tree or a picture. An invalid spec is shown too."""
    output = options.only_one("--output", outputs, "draw once for each file")
    if output and output.suffix.lower() not in _SUFFIXES:
        raise typer.BadParameter(f"{output.name!r} must end with .html or .svg", param_hint="--output")
    if output:
        source.check_output(output, spec)
    sizes = options.parse_sizes(size)
    with server.connect() as kiln:
        report = kiln.validate(options.read_spec(spec), sizes=sizes, dtype=dtype, nodes=True, **source.arguments())
    if output:
        _draw(report, output)
    else:
        _print_tree(report, depth)
    print_diagnostics(report.diagnostics)
    if not report.valid:
        raise typer.Exit(1)


def _print_tree(report: Report, depth: int | None) -> None:
    from modelkiln.drawing.terminal import tree_lines

    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    write("".join(f"{line}\n" for line in tree_lines(report, width=width, depth=depth)))


def _draw(report: Report, path: Path) -> None:
    from modelkiln.drawing import to_html, to_svg

    markup = to_svg(report) if path.suffix.lower() == ".svg" else to_html(report)
    write_file(path, markup.encode())
    print_line(str(path))
