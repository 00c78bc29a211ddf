"""`modelkiln serve` and `modelkiln library`. Each execs the service's own command, which parses the flags."""

import os
import sys
from typing import Any

import typer

from modelkiln.private_server import service_command

PASS_THROUGH: dict[str, Any] = {
    "add_help_option": False,
    "context_settings": {"allow_extra_args": True, "ignore_unknown_options": True},
}


def serve(context: typer.Context) -> None:
    """Run a server."""
    os.execv(sys.executable, service_command("server", *context.args))


def library(context: typer.Context) -> None:
    """Add, remove or list the plugin libraries of servers on this machine."""
    os.execv(sys.executable, service_command("registry", *context.args))
