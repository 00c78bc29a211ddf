"""The `modelkiln` command. Results go to stdout; progress, warnings and failures go to stderr.

Every module here imports gRPC, protobuf and rich only within a command, after a private server has been started.
"""

from __future__ import annotations

import io
import signal
import sys
from typing import Annotated

import typer

from modelkiln import errors
from modelkiln.cli import registry, service
from modelkiln.cli.capture import capture
from modelkiln.cli.commands import Command, Group
from modelkiln.cli.compile import compile_spec
from modelkiln.cli.convert import convert
from modelkiln.cli.estimate import estimate
from modelkiln.cli.info import info
from modelkiln.cli.options import with_option_groups
from modelkiln.cli.output import print_error, print_line
from modelkiln.cli.show import show
from modelkiln.cli.validate import validate
from modelkiln.version import VERSION

_UNREACHABLE = (errors.UnavailableError, errors.AuthenticationError, errors.DeadlineError)

app = typer.Typer(
    name="modelkiln",
    cls=Group,
    help="Turn a description of a neural network into a checked, ready-to-train PyTorch model.",
    epilog="Exit codes: 0 done, 1 invalid spec or failed build, 2 wrong usage, 3 server unreachable.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)
app.command("validate", cls=Command)(with_option_groups(validate))
app.command("estimate", cls=Command)(with_option_groups(estimate))
app.command("compile", cls=Command)(with_option_groups(compile_spec))
app.command("show", cls=Command)(with_option_groups(show))
app.command("convert", cls=Command)(with_option_groups(convert))
app.command("capture", cls=Command)(with_option_groups(capture))
app.command("info", cls=Command)(with_option_groups(info))
app.add_typer(registry.app, name="registry")
app.command("serve", **service.PASS_THROUGH)(service.serve)
app.command("library", **service.PASS_THROUGH)(service.library)


def _print_version(wanted: bool) -> None:
    if wanted:
        print_line(f"modelkiln {VERSION}")
        raise typer.Exit


@app.callback()
def _common_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Declares the options that come before a command."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # An id may have letters that the terminal's encoding lacks.
    # Unwind as on Ctrl-C, so that no partial file is left.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        app()
    except errors.ModelkilnError as error:
        print_error(error)
        sys.exit(3 if isinstance(error, _UNREACHABLE) else 1)
