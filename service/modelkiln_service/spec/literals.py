"""For readers that bring other tools' names and values into a language where some of them would mean more."""

from collections.abc import Container
from itertools import count
from typing import Any


def escape(value: Any) -> Any:
    """A value that stands for itself, since no string in it can be taken for `$name`."""
    kind = type(value)
    if kind is str:
        return f"${value}" if value.startswith("$") else value
    if kind is dict:
        return {key: item if type(item) is int else escape(item) for key, item in value.items()}
    return [escape(item) for item in value] if kind is list else value


def unique_name(wanted: str, taken: Container[Any]) -> str:
    numbered = (f"{wanted}_{number}" for number in count(2))
    return wanted if wanted not in taken else next(name for name in numbered if name not in taken)


def unescape(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: unescape(item) for key, item in value.items()}
    if isinstance(value, list):
        return [unescape(item) for item in value]
    return value[1:] if isinstance(value, str) and value.startswith("$$") else value
