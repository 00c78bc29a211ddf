"""Commands that belong to the service. This process becomes the service's, which defines their flags and help."""

import os
from typing import Any

import typer

from modelkiln.private_server import service_command

PASS_THROUGH: dict[str, Any] = {
    "add_help_option": False,
    "context_settings": {"allow_extra_args": True, "ignore_unknown_options": True},
}


def serve(context: typer.Context) -> None:
    """Run a server."""
    _become(service_command("server", *context.args))


def library(context: typer.Context) -> None:
    """Add, remove or list the plugin libraries of servers on this machine."""
    _become(service_command("registry", *context.args))


def _become(command: list[str]) -> None:
    os.execv(command[0], command)
