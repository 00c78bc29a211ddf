"""Typed accessors for parsed data. A field of the wrong type is reported, and a harmless placeholder is returned."""

import json
from collections.abc import Collection, Iterator
from typing import Any

from modelkiln_service.diagnostics import Code, Origin, suggest
from modelkiln_service.spec.findings import Findings
from modelkiln_service.spec.model import UNREADABLE_SIZE, Value
from modelkiln_service.spec.respelling import WORDS
from modelkiln_service.spelling import same_names, typos

INT64_LIMIT = 2**63
UNREADABLE_NAME = "?"
Mapping = dict[str, Any]


def describe(value: Any) -> str:
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    written = json.dumps(value, ensure_ascii=False)
    return written if len(written) <= 60 else f"{written[:57]}..."


def _label(origin: Origin) -> str:
    """The end of a path, from its last key."""
    last_key = max((index for index, part in enumerate(origin.path) if isinstance(part, str)), default=0)
    return Origin(origin.source, origin.path[last_key:]).field_path or "the file"


class Fields(Findings):
    def wrong(self, value: Any, origin: Origin, expected: str, hint: str = "") -> None:
        actual = describe(value)
        message = f"{_label(origin)} must be {expected}, and is {actual}"
        self.add(origin, Code.INVALID_VALUE, message, hint=hint, expected=expected, actual=actual)

    def require(self, owner: Mapping, origin: Origin, what: str, *keys: str) -> bool:
        missing = [key for key in keys if owner.get(key) is None]
        for key in missing:
            self.add(origin, Code.MISSING_KEY, f"{what} has no {key}")
        return not missing

    def known_keys(
        self,
        owner: Mapping,
        origin: Origin,
        what: str,
        known: Collection[str],
        hint: str = "",
        synonyms: Mapping | None = None,
    ) -> Mapping:
        """Reports the other keys. An obvious typo is read as the key that was meant, to avoid further errors."""
        for key in [key for key in owner if key not in known]:
            meant = same_names(key[:40], known) or typos(key[:40], known)
            if synonyms and key in synonyms and synonyms[key] not in owner:
                meant = [synonyms[key]]
            advice = f"did you mean {meant[0]}?" if meant else hint or suggest(key, known)
            self.add(origin.at(key), Code.UNKNOWN_KEY, f"{key} is not a key of {what}", hint=advice)
            if meant:
                owner = {meant[0]: owner[key], **owner}
        return owner

    def as_mapping(self, value: Any, origin: Origin, hint: str = "") -> Mapping:
        if isinstance(value, dict):
            return value
        if value is not None:
            self.wrong(value, origin, "a mapping", hint)
        return {}

    def as_name(self, value: Any, origin: Origin) -> str:
        """A whole number serves too, since the children of a Sequential are named 0, 1, ..."""
        if isinstance(value, str) and value.strip():
            return value
        if type(value) is int:
            return str(value)
        self.wrong(value, origin, "a name", "put it in quotes" if isinstance(value, bool | float) else "")
        return UNREADABLE_NAME

    def as_key(self, name: str, owner: Origin) -> str:
        if not name.strip():
            self.add(owner.at(name), Code.INVALID_VALUE, f"{_label(owner)} has an entry with a blank name")
        return name

    def mapping(self, owner: Mapping, key: str, origin: Origin, hint: str = "") -> Mapping:
        value = owner.get(key)
        return {} if value is None else self.as_mapping(value, origin.at(key), hint)

    def entries(self, owner: Mapping, key: str, origin: Origin, hint: str = "") -> Iterator[tuple[str, Any, Origin]]:
        for name, value in self.mapping(owner, key, origin, hint).items():
            yield self.as_key(name, origin.at(key)), value, origin.at(key, name)

    def sequence(self, owner: Mapping, key: str, origin: Origin, hint: str = "") -> list[Any]:
        value = owner.get(key)
        if isinstance(value, list):
            return value
        if value is not None:
            self.wrong(value, origin.at(key), "a list", hint)
        return []

    def name(self, owner: Mapping, key: str, origin: Origin) -> str | None:
        value = owner.get(key)
        if value is None or (type(value) is str and value.strip()):
            return value
        return self.as_name(value, origin.at(key))

    def names(self, owner: Mapping, key: str, origin: Origin) -> tuple[str, ...]:
        items = self.sequence(owner, key, origin)
        return tuple(self.as_name(item, origin.at(key, index)) for index, item in enumerate(items)) if items else ()

    def text(self, owner: Mapping, key: str, origin: Origin) -> str:
        value = owner.get(key)
        if isinstance(value, (dict, list)):
            self.wrong(value, origin.at(key), "text")
            return ""
        return "" if value is None else str(value)

    def flag(self, owner: Mapping, key: str, origin: Origin, default: bool) -> bool:
        value = owner.get(key)
        if isinstance(value, bool):
            return value
        if value is not None:
            self.wrong(value, origin.at(key), "true or false", _flag_hint(value))
        return default

    def values(self, owner: Mapping, key: str, origin: Origin) -> dict[str, Value]:
        """A mapping of plain values."""
        values = owner.get(key)
        if type(values) is not dict:
            return self.mapping(owner, key, origin)
        for name, value in values.items():
            if not _is_plain(value, self.limits.max_nesting):
                self.value(value, origin.at(key, name))
        return values

    def value(self, value: Any, origin: Origin, depth: int = 0) -> Value:
        """Checks that protobuf can carry a value, and that later stages can recurse into it."""
        if _is_plain(value, self.limits.max_nesting - depth):
            return value
        if isinstance(value, int):
            self.wrong(value, origin, "an integer that fits in 64 bits")
        elif depth >= self.limits.max_nesting:
            raise self.too_deep(Origin(origin.source, origin.path[: len(origin.path) - depth]), "lists and mappings")
        else:
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                self.value(item, origin.at(key), depth + 1)
        return value

    def size(self, value: Any, origin: Origin) -> int | str:
        """One axis of a shape."""
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if (type(value) is int and 0 <= value < INT64_LIMIT) or (isinstance(value, str) and value.strip()):
            return value
        free = value is None or value == -1
        self.wrong(value, origin, "a size or a size name", "name a size that varies, such as B" if free else "")
        return UNREADABLE_SIZE

    def shape(self, sizes: list[Any], origin: Origin) -> tuple[int | str, ...]:
        """A wrong size spoils only what depends on this shape, so the rest of the spec is still analysed."""
        blocking = self.blocking
        shape = tuple(self.size(size, origin.at(axis)) for axis, size in enumerate(sizes))
        self.recover(blocking)
        return shape


def _flag_hint(value: Any) -> str:
    spelling = WORDS.get(value.lower()) if isinstance(value, str) else None
    return f"write {spelling}, without quotes" if spelling else ""


def _is_plain(value: Any, levels_left: int) -> bool:
    kind = type(value)
    if kind is int:
        return bool(-INT64_LIMIT <= value < INT64_LIMIT)
    if kind is list or kind is dict:
        items = value if kind is list else value.values()
        return levels_left > 0 and all(_is_plain(item, levels_left - 1) for item in items)
    return True
