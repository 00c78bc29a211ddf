"""Helpers for writing values and names into a spec: escaping `$` in strings, and making names unique."""

from collections.abc import Callable, Container
from itertools import count
from typing import Any


def map_strings(change: Callable[[str], str], value: Any) -> Any:
    """A copy of plain data, with each string that is not a key changed."""
    kind = type(value)
    if kind is dict:
        return {key: item if type(item) is int else map_strings(change, item) for key, item in value.items()}
    if kind is list or kind is tuple:
        return [map_strings(change, item) for item in value]
    return change(value) if kind is str else value


def escape(value: Any) -> Any:
    """Doubles the leading `$` of each string, so that none is taken for `$name`."""
    return map_strings(lambda text: f"${text}" if text.startswith("$") else text, value)


def unescape(value: Any) -> Any:
    return map_strings(lambda text: text[1:] if text.startswith("$$") else text, value)


def unique_name(wanted: str, taken: Container[Any]) -> str:
    numbered = (f"{wanted}_{number}" for number in count(2))
    return wanted if wanted not in taken else next(name for name in numbered if name not in taken)
