"""Reads a config.json as a spec: its architecture's block becomes the model, and its fields become params."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from modelkiln_service.diagnostics import Code, Origin, either, suggest
from modelkiln_service.families.binding import check_config, config_params, repeated_defaults
from modelkiln_service.families.config import Config
from modelkiln_service.families.family import Family, read_family
from modelkiln_service.families.lookup import Installed, find_family
from modelkiln_service.spec.fields import Fields, describe
from modelkiln_service.spec.model import Block, ModelSpec, Override, Param
from modelkiln_service.spec.native_writer import write_block
from modelkiln_service.spec.reading import ParsedFile


def config_spec(
    installed: Installed,
    file: ParsedFile,
    family_files: Sequence[ParsedFile],
    overrides: Sequence[Override],
    fields: Fields,
) -> ModelSpec:
    """An override of one of the config's fields edits the config. The spec has the others."""
    data, origin = file
    families = [read_family(*each, fields) for each in family_files]
    fields.finish()
    model_type, place = data["model_type"], origin.at("model_type")
    for override in overrides:
        if override.key == "model_type":
            model_type, place = override.value, override.origin
    family = find_family(model_type, place, families, installed, fields)
    _check_nesting(data, origin, fields)
    config, others = Config(data, origin, family), []
    config.remove(list(repeated_defaults(family, config, fields)))
    for override in overrides:
        if config.target(override.key):
            config.apply(override)
        else:
            others.append(override)
    architecture, block = _architecture(family, config, fields)
    params = config_params(family, config, fields)
    fields.finish()
    check_config(family, config, params, architecture, fields)
    own = {param.name for param in block.params}
    params = [*(param for param in params if param.name not in own), *block.params]
    blocks = family.blocks | {inner.name: inner for inner in block.blocks}
    rules = [rule.data for rule in family.key_rules]
    used = _used([write_block(block), rules, [each.value for each in others]], params, blocks)
    kept = {
        "name": architecture,
        "params": tuple(param for param in params if param.name in used),
        "blocks": tuple(each for name, each in blocks.items() if name in used),
    }
    return ModelSpec(
        **dict(block.model_copy(update=kept)),
        overrides=tuple(others),
        config_origin=None if families else origin,
        key_rules=family.key_rules,
        huggingface_config=(data if len(others) == len(overrides) else config.data) | {"architectures": [architecture]},
    )


def _check_nesting(data: Mapping[str, object], origin: Origin, fields: Fields) -> None:
    level: list[object] = [data]
    for _ in range(fields.limits.max_nesting):
        groups = [each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)]
        level = [item for group in groups for item in group]
    if level:
        raise fields.too_deep(origin, "lists and mappings")


def _architecture(family: Family, config: Config, fields: Fields) -> tuple[str, Block]:
    known = {name: block for name, block in family.architectures.items() if block}
    if not known:
        raise fields.fatal(family.origin, Code.MISSING_KEY, "the family has no architectures")
    named = config.data.get("architectures") or list(known)
    name = named[0] if isinstance(named, list) else named
    if not isinstance(name, str) or name not in known:
        message = f"the family {family.model_type} has no architecture {describe(name)}"
        hint = f"it has {either(known)}; choose one with --set architectures=NAME"
        raise fields.fatal(config.origin(("architectures",)), Code.UNSUPPORTED_OPTION, message, hint=hint)
    block, origin = known[name]
    if block not in family.blocks:
        message = f"the architecture {name} names {block:.80}, which is no block of the family"
        raise fields.fatal(origin, Code.UNKNOWN_TYPE, message, hint=suggest(block, family.blocks))
    return name, family.blocks[block]


def _used(roots: object, params: Iterable[Param], blocks: Mapping[str, Block]) -> set[str]:
    """The names of the params and blocks that `roots` can reach. A type may be computed, so every word counts."""
    defaults = {param.name: param.default for param in params}
    # A name that is not one word cannot be searched for.
    pending: list[object] = [roots, *(write_block(each) for name, each in blocks.items() if not name.isidentifier())]
    used = {name for name in (*defaults, *blocks) if not name.isidentifier()}
    while pending:
        match pending.pop():
            case str(text):
                words = set(re.findall(r"\w+", text)) - used
                used |= words
                pending += [defaults.get(word) for word in words]
                pending += [write_block(blocks[word]) for word in words if word in blocks]
            case dict(mapping):
                pending += [value for key, value in mapping.items() if key != "doc"]
            case list(items):
                pending += items
    return used
