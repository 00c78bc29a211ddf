"""The Registry, which looks components up by name.

A name is `name` or `role/name`, either with an optional `@version`. Built-ins are searched first, so a spec that uses
nothing else never waits for a library, and no library can change its meaning.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from modelkiln_service.diagnostics import Code, Diagnostic, DiagnosticError, Problem, suggest
from modelkiln_service.registry import built_in
from modelkiln_service.registry.libraries.index import Library, LibraryStatus, spec_records
from modelkiln_service.registry.plugin_manager import PluginManager
from modelkiln_service.registry.records import ComponentRecord
from modelkiln_service.spec.document import Document
from modelkiln_service.spec.model import ModelSpec

if TYPE_CHECKING:
    from modelkiln_service.registry.python.adapters import Adapters


class Registry(PluginManager):
    """Unless `may_import`, a call that needs an unindexed library raises `NeedsTorch`: see `is_indexed`."""

    def find(self, name: str, role: str | None = None) -> ComponentRecord | None:
        """A record of `role` is preferred. If there is none, one of another role is returned."""
        if role is None and (record := built_in.layer(name)):
            return record
        path, versioned, version = name.partition("@")
        written_role, qualified, bare = path.rpartition("/")
        role = written_role if qualified else role

        def fitting(records: list[ComponentRecord]) -> list[ComponentRecord]:
            records = [record for record in records if not versioned or record.version == version]
            return [record for record in records if record.role == role] or ([] if qualified else records)

        found = fitting(built_in.named(bare, role) or self._adapters.named(bare, role))
        if not found or role not in (None, found[0].role):
            found = fitting(found + self._installed(bare))
        # A preset is never a node's type, so a layer may have its name, and then comes first.
        if layers := [record for record in found if record.kind != "preset"]:
            return _choose(name, layers)
        if bare in built_in.preset_names():
            found = fitting([built_in.preset(bare)])
        if found:
            return _choose(name, found)
        self._raise_if_unavailable(bare, version if versioned else None)
        return None

    def names(self, role: str | None = None) -> list[str]:
        """The names that can be a node's type, or that can fill a slot of this role."""
        records = [record for record in self._layers() if record.kind != "preset" and role in (None, record.role)]
        return list(dict.fromkeys(record.name for record in records))

    def records(self) -> list[ComponentRecord]:
        return [*self._layers(), *map(built_in.preset, built_in.preset_names())]

    def preset(self, name: str) -> ModelSpec:
        is_built_in = name in built_in.preset_names()
        presets = [built_in.preset(name)] if is_built_in else [e for e in self._installed() if e.kind == "preset"]
        if found := [record for record in presets if record.name == name]:
            try:
                spec = _choose(name, found).definition
            except Problem as problem:
                raise DiagnosticError(Diagnostic(problem.code, f"the request {problem}", hint=problem.hint)) from None
            assert isinstance(spec, ModelSpec)
            return spec
        hint = suggest(name, [*built_in.preset_names(), *(record.name for record in presets)])
        raise DiagnosticError(Diagnostic(Code.UNKNOWN_TYPE, f"there is no preset named {name:.200}", hint=hint))

    def families(self) -> dict[str, Document]:
        """The libraries' family files, by stem. Of two with one name, the first library's counts."""
        working = [library for library in self.indexed_libraries() if not library.error]
        return {stem: file for library in reversed(working) for stem, file in library.families.items()}

    def libraries(self) -> list[LibraryStatus]:
        return [library.status for library in self.indexed_libraries()]

    @cached_property
    def _adapters(self) -> Adapters:
        from modelkiln_service.registry.python.adapters import Adapters

        return Adapters(self)

    def _layers(self) -> list[ComponentRecord]:
        return [*built_in.layers(), *self._adapters.records(), *self._installed()]

    def _installed(self, name: str | None = None) -> list[ComponentRecord]:
        working = [library for library in self.indexed_libraries() if not library.error]
        return [record for library in working for record in library.records if name in (None, record.name)]

    def _raise_if_unavailable(self, name: str, version: str | None) -> None:
        known = built_in.named(name, None) + self._adapters.named(name, None) + self._installed(name)
        versions = sorted({record.version for record in known}, key=_version_order)
        if version is not None and versions and version not in versions:
            message = f"asks for version {version:.80} of {name}, which is not installed"
            raise Problem(Code.UNKNOWN_TYPE, message, f"this server has {', '.join(versions)}")
        for library in self.indexed_libraries():
            if library.error and library.mentions(name):
                raise library.problem()

    def _load(self, library: Library, index: Mapping[str, Any]) -> None:
        from modelkiln_service.registry.python.registered_layer import RegisteredLayer

        try:
            if "error" in index:
                raise ValueError(index["error"])
            library.records = [RegisteredLayer.record(self, library, info) for info in index["layers"]]
            library.records += spec_records(library.location)
            library.factories = frozenset(index["factories"])
            self._check_name_conflicts(library.records)
        except ValueError as error:
            library.error = str(error)

    def _check_name_conflicts(self, records: list[ComponentRecord]) -> None:
        for (identity, _), count in Counter((record.identity, record.kind == "preset") for record in records).items():
            if count > 1:
                raise ValueError(f"it defines {identity} more than once")
        for record in records:
            if record.kind == "preset":
                is_taken = record.name in built_in.preset_names()
            else:
                same_name = built_in.named(record.name, record.role) + self._adapters.named(record.name, record.role)
                is_taken = any(record.role in (None, other.role) for other in same_name)
            if is_taken:
                raise ValueError(f"it defines {record.name}, which is the name of a built-in")


def _choose(name: str, records: list[ComponentRecord]) -> ComponentRecord:
    """The newest version. Raises if the name is ambiguous between roles or between libraries."""
    if len(records) == 1:
        return records[0]
    if len(roles := dict.fromkeys(record.role for record in records)) > 1:
        if None not in roles:
            hint = f"write {' or '.join(f'{role}/{name}' for role in roles)}"
            raise Problem(Code.UNKNOWN_TYPE, f"names {name}, which more than one role has", hint)
        records = [record for record in records if record.role is None]
    newest = max(records, key=lambda record: _version_order(record.version))
    if len(origins := [record.origin for record in records if record.version == newest.version]) > 1:
        message = f"names {newest.identity}, which is defined by both {' and '.join(origins)}"
        raise Problem(Code.PLUGIN_FAILED, message, "the operator must remove one of these libraries")
    return newest


def _version_order(version: str) -> list[tuple[int, str]]:
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.findall(r"\d+|[^\d.]+", version)]
