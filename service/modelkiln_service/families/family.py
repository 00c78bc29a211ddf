"""Family: the blocks, config fields and key rules of one `model_type`, and the reader of its file."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from modelkiln_service.analysis.resolve.params import kind_of
from modelkiln_service.diagnostics import NOWHERE, Origin
from modelkiln_service.spec.fields import Fields, Mapping
from modelkiln_service.spec.model import Block, Param, Value, WrittenRule
from modelkiln_service.spec.native import (
    PARAM_KEYS,
    PARAM_TYPES,
    read_native_library,
    read_param,
    read_written_rules,
)

FAMILY_KEYS = ("model_type", "extends", "architectures", "fields", "fixed", "ignored", "requires")
_FIELD_KEYS = ("from", "values", "if_null", "derived")

Path: TypeAlias = tuple[str, ...]
"""Of a key in a config: `rope_parameters.rope_theta` has two parts."""


class Field(NamedTuple):
    """A field of the config that becomes a param of the model."""

    param: Param
    paths: tuple[Path, ...]
    """The first that the config has, and that is not null, gives the value."""
    values: Value = None
    """The values that are supported, if not all are."""
    if_null: Value = None
    derived: bool = False
    """Whether a config that only repeats the default is read as leaving it out."""


class Fixed(NamedTuple):
    """A field that sets no param. With no `values` it has no effect, and otherwise it must have one of them."""

    values: list[Value] | None = None


class Located(NamedTuple):
    text: str
    origin: Origin


@dataclass(frozen=True)
class Family:
    model_type: str | None = None
    """None in a file that only holds what several families share."""
    extends: tuple[str, ...] = ()
    origin: Origin = NOWHERE
    names: dict[str, Field | Fixed | Param] = field(default_factory=dict)
    """The config's fields, and the params that a config cannot set."""
    architectures: dict[str, Located | None] = field(default_factory=dict)
    """The block of each class of transformers. None removes an inherited entry, here and in `requires`."""
    requires: dict[str, Located | None] = field(default_factory=dict)
    """The message for each formula that must hold."""
    blocks: dict[str, Block] = field(default_factory=dict)
    key_rules: tuple[WrittenRule, ...] = ()

    @cached_property
    def fields(self) -> dict[str, Field]:
        return {name: each for name, each in self.names.items() if isinstance(each, Field)}

    @cached_property
    def fixed(self) -> dict[Path, Fixed]:
        return {_path(name): each for name, each in self.names.items() if isinstance(each, Fixed)}

    @cached_property
    def paths(self) -> list[Path]:
        """Every path in a config that the family knows."""
        return [*(path for each in self.fields.values() for path in each.paths), *self.fixed]

    def extending(self, bases: Iterable[Family]) -> Family:
        """This family with the entries of `bases`, of which later ones win. Its own architectures come first."""
        files = [*bases, self]
        architectures = {name: block for file in files for name, block in file.architectures.items()}
        return Family(
            self.model_type,
            origin=self.origin,
            names={name: each for file in files for name, each in file.names.items()},
            architectures=self.architectures | architectures,
            requires={formula: message for file in files for formula, message in file.requires.items()},
            blocks={name: block for file in files for name, block in file.blocks.items()},
            key_rules=tuple(rule for file in files for rule in file.key_rules),
        )


def read_family(data: Mapping, origin: Origin, fields: Fields) -> Family:
    """A library with the keys `family` and `key_rules`."""
    rest = {key: value for key, value in data.items() if key not in ("family", "key_rules")}
    library, place = read_native_library(rest, origin, fields), origin.at("family")
    own = fields.known_keys(fields.mapping(data, "family", origin), place, "a family", FAMILY_KEYS)
    names: dict[str, Field | Fixed | Param] = dict.fromkeys(fields.names(own, "ignored", place), Fixed())
    fixed = fields.values(own, "fixed", place)
    names |= {name: Fixed(fields.sequence(fixed, name, place.at("fixed"))) for name in fixed}
    names |= {entry[0]: _field(*entry, fields) for entry in fields.entries(own, "fields", place)}
    names |= {param.name: param for param in library.params}

    def texts(key: str) -> dict[str, Located | None]:
        return {
            name: None if value is None else Located(fields.as_name(value, at), at)
            for name, value, at in fields.entries(own, key, place)
        }

    return Family(
        fields.name(own, "model_type", place),
        fields.names(own, "extends", place),
        place,
        names,
        texts("architectures"),
        texts("requires"),
        {block.name: block for block in library.blocks},
        read_written_rules(data, origin, fields),
    )


def _field(name: str, value: Any, origin: Origin, fields: Fields) -> Field:
    more: Mapping = {}
    if isinstance(value, dict):
        more = fields.known_keys(value, origin, "a field", (*PARAM_KEYS, *_FIELD_KEYS))
        value = {key: item for key, item in more.items() if key in PARAM_KEYS}
    param = read_param(name, value, origin, fields)
    # The config's value takes the default's place, and must not decide the type.
    param = param.model_copy(update={"type": kind if (kind := kind_of(param)) in PARAM_TYPES else "any"})
    return Field(
        param,
        tuple(map(_path, fields.names(more, "from", origin) or [name])),
        fields.value(more.get("values"), origin.at("values")),
        # transformers tests a flag by its truth, so null is false, and not the default.
        fields.value(more.get("if_null", False if param.default is True else None), origin.at("if_null")),
        fields.flag(more, "derived", origin, False),
    )


def _path(name: str) -> Path:
    return tuple(name.split("."))
