"""Terminal output. Control characters from a spec or a server are escaped, so they cannot steer the terminal."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING

import typer

from modelkiln.cli.options import folder_error
from modelkiln.errors import FileError, ModelkilnError
from modelkiln.text import format_bytes, printable

if TYPE_CHECKING:
    from modelkiln.report_data import Diagnostic
    from modelkiln.transport.call_context import Progress, ProgressCallback

_COLOURS = {"error": "red", "warning": "yellow", "note": "cyan"}
_READER_LEFT = 141
"""What a shell reports of a command that SIGPIPE ended. 1 would call the spec invalid."""


def write(content: str | bytes, *, err: bool = False) -> None:
    try:
        typer.echo(content, nl=False, err=err)
    except OSError as error:
        # What is still buffered would fail again as Python exits, and change the exit code.
        os.dup2(os.open(os.devnull, os.O_WRONLY), (sys.stderr if err else sys.stdout).fileno())
        if err:
            return  # Nowhere is left to say so, and the result may still be wanted.
        if isinstance(error, BrokenPipeError):
            raise typer.Exit(_READER_LEFT) from None
        raise FileError(f"cannot write to standard output: {str(error.strerror).lower()}") from None


def print_line(text: str, *, err: bool = False) -> None:
    write(f"{printable(text)}\n", err=err)


def print_json(value: object) -> None:
    try:
        text = json.dumps(value, allow_nan=False)
    except ValueError:  # JSON has no such numbers, and a param may be -inf. They become "-Infinity" and so on.
        text = json.dumps(json.loads(json.dumps(value), parse_constant=str))
    write(f"{text}\n")


def print_diagnostics(diagnostics: Iterable[Diagnostic], *, err: bool = True) -> None:
    for diagnostic in diagnostics:
        _print_labelled(diagnostic.lines(), diagnostic.severity, err)


def print_error(error: ModelkilnError) -> None:
    if error.diagnostics:
        print_diagnostics(error.diagnostics)
    else:
        _print_labelled(f"error: {error.message}".split("\n"), "error", err=True)


@contextmanager
def reporting_failure(spec: str, as_json: bool) -> Iterator[None]:
    """With `as_json`, a failure still gets its line on stdout."""
    try:
        yield
    except ModelkilnError as error:
        cause = folder_error(spec, error.diagnostics) or error
        if as_json:
            diagnostics = list(map(asdict, cause.diagnostics))
            print_json({"file": spec, "ok": False, "error": cause.message, "diagnostics": diagnostics})
        raise cause from None


@contextmanager
def progress_bars() -> Iterator[ProgressCallback | None]:
    """A bar for each format and file, on a terminal only."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress as bars
    from rich.console import Console

    columns = bars.SpinnerColumn(), bars.TextColumn("{task.description}", markup=False), bars.BarColumn()
    display = bars.Progress(
        *columns, bars.TextColumn("{task.fields[size]}"), console=Console(stderr=True), transient=True
    )
    tasks: dict[str, bars.TaskID] = {}

    def show(event: Progress) -> None:
        if event.subject not in tasks:
            tasks[event.subject] = display.add_task("", total=None, size="")
        display.update(
            tasks[event.subject],
            description=printable(f"{event.stage} {event.subject}"),
            completed=event.done_bytes,
            total=event.total_bytes or None,
            size=f"{format_bytes(event.done_bytes)} of {format_bytes(event.total_bytes)}" if event.total_bytes else "",
        )

    with display:
        yield show


def _print_labelled(lines: list[str], severity: str, err: bool) -> None:
    label, colon, rest = "\n".join(map(printable, lines)).partition(":")
    write(f"{typer.style(label, fg=_COLOURS[severity], bold=True)}{colon}{rest}\n", err=err)
