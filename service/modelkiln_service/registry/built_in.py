"""The built-in layers, role layers and presets. Each YAML file is read on first use, to keep start-up short."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from pathlib import Path

from modelkiln_service import catalog
from modelkiln_service.limits import Limits
from modelkiln_service.registry.records import ComponentRecord
from modelkiln_service.spec.document import Document
from modelkiln_service.spec.reading import read_library, read_model

NEXUML_PREFIX = "nexuml."

_FOLDER = Path(__file__).parent.parent / "catalog" / "library"


def named(name: str, role: str | None) -> list[ComponentRecord]:
    """The records with this name. If `role` has one, the other roles' files are not read."""
    if role in _stems("roles") and (record := _role_layers(role).get(name)):
        return [record]
    if record := layer(name):
        return [record]
    if name.startswith(NEXUML_PREFIX):
        return [record] if (record := _nexuml_layers().get(name)) else []
    return [record for each in _stems("roles") if (record := _role_layers(each).get(name))]


def layer(name: str) -> ComponentRecord | None:
    return _layer(name) if name in catalog.LAYERS else None


def layers() -> list[ComponentRecord]:
    """Everything but the presets."""
    groups = [*map(_role_layers, _stems("roles")), _nexuml_layers()]
    return [*map(_layer, catalog.LAYERS), *(record for group in groups for record in group.values())]


def preset_names() -> tuple[str, ...]:
    return _stems("presets")


@cache
def preset(name: str) -> ComponentRecord:
    return ComponentRecord(name, read_model(_document(f"presets/{name}.yaml"), Limits()).spec)


@cache
def _stems(folder: str) -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in (_FOLDER / folder).glob("*.yaml")))


@cache
def _layer(name: str) -> ComponentRecord:
    return ComponentRecord(name, catalog.LAYERS[name])


@cache
def _role_layers(role: str) -> Mapping[str, ComponentRecord]:
    library = read_library(_document(f"roles/{role}.yaml"), Limits())
    return {
        block.name: ComponentRecord(block.name, block, role, library=library) for block in library.blocks if block.role
    }


@cache
def _nexuml_layers() -> Mapping[str, ComponentRecord]:
    library = read_library(_document("nexuml.yaml"), Limits())
    public = {NEXUML_PREFIX + block.name: block for block in library.blocks if not block.name.startswith("_")}
    return {name: ComponentRecord(name, block, library=library) for name, block in public.items()}


def _document(name: str) -> Document:
    return Document(name, (_FOLDER / name).read_bytes())
