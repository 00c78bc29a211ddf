"""Finds the family of a `model_type`, among the request's files and the built-in ones, with all that it extends."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from modelkiln_service.diagnostics import Code, DiagnosticError, Origin, suggest
from modelkiln_service.families.family import Family, read_family
from modelkiln_service.limits import Limits
from modelkiln_service.spec.document import Document
from modelkiln_service.spec.fields import Fields, describe
from modelkiln_service.spec.syntax import parse

_FOLDER = Path(__file__).parent.parent / "catalog" / "library" / "families"
_COMMON = "common"


def find_family(model_type: object, origin: Origin, given: Sequence[Family], fields: Fields) -> Family:
    """A family of the request comes before a built-in one."""
    own = next((each for each in given if model_type and each.model_type == model_type), None)
    if own is None and isinstance(model_type, str) and model_type in _stems():
        own = _built_in(model_type)
    if own is None or own.model_type is None:
        known = [*filter(None, (each.model_type for each in given)), *built_in_model_types()]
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
                if name not in _stems():
                    message = f"the family extends {name:.80}, which is no built-in family, and no other library"
                    hint = suggest(name, [*_stems(), *by_stem])
                    raise fields.fatal(family.origin.at("extends"), Code.UNKNOWN_FAMILY, message, hint=hint)
                base = _built_in(name)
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
    fields = Fields(Limits())
    document = Document(f"families/{stem}.yaml", (_FOLDER / f"{stem}.yaml").read_bytes())
    family = read_family(*parse(document, fields), fields)
    if found := fields.finish():
        raise DiagnosticError(*found)
    return family
