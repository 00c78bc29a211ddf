"""Config: the data of a config.json, read and edited by the paths that a family knows."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Iterator
from typing import Any

from modelkiln_service.diagnostics import Origin
from modelkiln_service.families.family import Family, Field, Path
from modelkiln_service.spec.fields import Mapping
from modelkiln_service.spec.model import Override, Value

ABSENT: Any = object()
# JSON has no such numbers, so transformers 5 writes {"__float__": "Infinity"}.
_TAGGED_FLOATS = {"Infinity": math.inf, "-Infinity": -math.inf, "NaN": math.nan}


class Config:
    def __init__(self, data: Mapping, origin: Origin, family: Family) -> None:
        self.data = copy.deepcopy(data)
        self._origin = origin
        self._fields = family.fields
        self._known = frozenset(family.paths)
        self._parents = frozenset(path[:end] for path in self._known for end in range(1, len(path)))
        self._overridden: dict[Path, Origin] = {}

    def origin(self, path: Path) -> Origin:
        overrides = (self._overridden.get(path[:end]) for end in range(len(path), 0, -1))
        return next(filter(None, overrides), self._origin.at(*path))

    def get(self, path: Path) -> Any:
        """The value at a path, or ABSENT. A mapping lacks the keys that the family reads by themselves."""
        if path == ("num_labels",) and isinstance(labels := self.data.get("id2label"), dict):
            return len(labels)
        value = self._raw(path)
        if isinstance(value, dict) and path in self._parents:
            value = {key: item for key, item in value.items() if (*path, key) not in self._known}
        return _untagged(value)

    def given(self, field: Field) -> list[Path]:
        """The paths at which it has a value for a field."""
        return [path for path in field.paths if self.get(path) not in (ABSENT, None, {})]

    def empty(self, field: Field) -> list[Path]:
        """The paths at which it has an empty mapping for a field."""
        return [path for path in field.paths if self._raw(path) == {}]

    def unknown(self, within: Path = ()) -> Iterator[Path]:
        """The fields that the family does not list. One that is null says nothing."""
        for key, value in self._raw(within).items():
            # A name such as transformers.js_config is one key.
            if (*within, *key.split(".")) in self._known or value is None:
                continue
            path = (*within, key)
            yield from self.unknown(path) if path in self._parents and isinstance(value, dict) else [path]

    def remove(self, paths: Collection[Path]) -> None:
        for path in paths:
            if isinstance(parent := self._raw(path[:-1]), dict):
                parent.pop(path[-1], None)

    def target(self, key: str) -> list[Path]:
        """Where an override goes, if it is one of the config: wherever the config has that field now."""
        if (field := self._fields.get(key)) is not None:
            present = [path for path in field.paths if self._raw(path) not in (ABSENT, None)]
            return present or [min(field.paths, key=lambda path: (path != (key,), len(path)))]
        path = tuple(key.split("."))
        is_known = path in self._known or path in self._parents
        return [path] if is_known or (len(path) > 1 and isinstance(self._raw(path[:-1]), dict)) else []

    def apply(self, override: Override) -> None:
        if override.key == "num_labels":
            self.remove([("id2label",), ("label2id",)])
        value: Value = override.value
        if override.key == "architectures" and isinstance(value, str):
            value = [value]
        for path in self.target(override.key):
            parent = self.data
            for key in path[:-1]:
                if not isinstance(parent.get(key), dict):
                    parent[key] = {}
                parent = parent[key]
            kept: Mapping = {}
            if override.key in self._fields and isinstance(old := parent.get(path[-1]), dict):
                kept = {key: item for key, item in old.items() if (*path, key) in self._known}
            new = copy.deepcopy(value)
            parent[path[-1]] = kept | (new or {}) if kept and isinstance(new, dict | None) else new
            self._overridden[path] = override.origin

    def _raw(self, path: Path) -> Any:
        value: Any = self.data
        for key in path:
            value = value.get(key, ABSENT) if isinstance(value, dict) else ABSENT
        return value


def _untagged(value: Any) -> Any:
    match value:
        case {"__float__": str(tag)} if tag in _TAGGED_FLOATS:
            return _TAGGED_FLOATS[tag]
        case dict():
            return {key: _untagged(item) for key, item in value.items()}
        case list():
            return list(map(_untagged, value))
    return value
