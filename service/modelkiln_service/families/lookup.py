"""Finds a `model_type`'s family and all that it extends: in the request, built in, or in the server's libraries."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TypeAlias

from modelkiln_service.diagnostics import Code, DiagnosticError, Origin, suggest
from modelkiln_service.families.family import Family, read_family
from modelkiln_service.limits import Limits
from modelkiln_service.spec.document import Document
from modelkiln_service.spec.fields import Fields, describe
from modelkiln_service.spec.reading import parse_mapping

Installed: TypeAlias = Callable[[], Mapping[str, Document]]
"""Gives the libraries' family files by stem. It may have to wait for the libraries, so it is asked last."""

_FOLDER = Path(__file__).parent.parent / "catalog" / "library" / "families"
_COMMON = "common"


def find_family(
    model_type: object, origin: Origin, given: Sequence[Family], installed: Installed, fields: Fields
) -> Family:
    @cache
    def on_server(stem: str) -> Family | None:
        if stem in _stems():
            return _built_in(stem)
        return _read(installed()[stem]) if stem in installed() else None

    own = next((each for each in given if model_type and each.model_type == model_type), None)
    if own is None and isinstance(model_type, str):
        own = on_server(model_type)
    if own is None or own.model_type is None:
        known = [*filter(None, (each.model_type for each in given)), *built_in_model_types(), *installed()]
        hint = f"the families are {', '.join(known)}; pass one of your own with --library"
        message = f"there is no family for the model_type {describe(model_type)}"
        raise fields.fatal(origin, Code.UNKNOWN_FAMILY, message, hint=hint)
    by_stem = {Path(each.origin.source.name).stem: each for each in given}
    bases = {id(common := _built_in(_COMMON)): common}

    def visit(family: Family, within: tuple[Family, ...]) -> None:
        if len(within) > fields.limits.max_nesting:
            raise fields.too_deep(family.origin.at("extends"), "families")
        for name in family.extends:
            # A file may have the name of the built-in one that it extends.
            base = by_stem.get(name)
            if base is None or any(base is each for each in within):
                base = on_server(name)
            if base is None:
                message = f"the family extends {name:.80}, which is no family of the server, and no other library"
                hint = suggest(name, [*_stems(), *by_stem])
                raise fields.fatal(family.origin.at("extends"), Code.UNKNOWN_FAMILY, message, hint=hint)
            if id(base) not in bases:
                visit(base, (*within, base))
                bases[id(base)] = base

    visit(own, (own,))
    return own.extending(bases.values())


def built_in_model_types() -> list[str]:
    return [stem for stem in _stems() if _built_in(stem).model_type]


@cache
def _stems() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in _FOLDER.glob("*.yaml")))


@cache
def _built_in(stem: str) -> Family:
    return _read(Document(f"families/{stem}.yaml", (_FOLDER / f"{stem}.yaml").read_bytes()))


def _read(document: Document) -> Family:
    fields = Fields(Limits())
    family = read_family(*parse_mapping(document, fields), fields)
    if found := fields.finish():
        raise DiagnosticError(*found)
    return family
