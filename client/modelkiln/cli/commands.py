"""Subclasses of typer's commands that keep Python types and validator jargon out of help and errors."""

from typing import Any

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup


def _without_types(params: list[Any]) -> list[Any]:
    """A flag takes no value, and an argument's name says what it is."""
    for param in params:
        if isinstance(param, TyperArgument) or param.is_flag:
            vars(param)["display_type_rich"] = lambda ctx: None
    return params


class Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_types(super().get_params(ctx))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except typer.BadParameter as error:
            error.message = error.message.removeprefix("Value error, ")
            raise


class Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_types(super().get_params(ctx))
