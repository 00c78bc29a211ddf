"""Names for what a module takes and returns in mappings, dataclasses, tuples and lists."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

_DEEPEST_RESULT = 6


def named_leaves(result: Any) -> Iterator[tuple[str, Any]]:
    """What mappings, dataclasses, tuples and lists hold, each by the names and positions that lead to it."""
    taken: set[str] = set()
    for name, leaf in _leaves(result):
        while name in taken:
            name += "_2"
        taken.add(name)
        yield name, leaf


def _leaves(result: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    parts: Any
    if isinstance(result, Mapping):
        parts = result.items()
    elif dataclasses.is_dataclass(result) and not isinstance(result, type):
        parts = [(each.name, getattr(result, each.name)) for each in dataclasses.fields(result)]
    elif isinstance(result, tuple) and hasattr(result, "_fields"):
        parts = zip(result._fields, result, strict=True)
    elif isinstance(result, list | tuple):
        parts, name = enumerate(result), name or "output"
    else:
        parts = None
    if parts is None or depth > _DEEPEST_RESULT:
        yield name or "output", result
        return
    for key, part in parts:
        yield from _leaves(part, f"{name}_{key}" if name else str(key), depth + 1)
