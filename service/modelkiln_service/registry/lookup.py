"""What a name means.

A name is `name`, `role/name` or either with `@version`. Built-ins are looked at first, so that a spec which uses
nothing else never waits for a library, and no library can change what it means.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from modelkiln_service.diagnostics import Code, Diagnostic, DiagnosticError, Problem, suggest
from modelkiln_service.registry import built_in
from modelkiln_service.registry.libraries.index import Library, LibraryStatus, spec_entries
from modelkiln_service.registry.plugin_manager import Host
from modelkiln_service.registry.records import ComponentRecord
from modelkiln_service.registry.settings import RegistrySettings
from modelkiln_service.spec.model import ModelSpec

if TYPE_CHECKING:
    from modelkiln_service.registry.python.adapters import Adapters


class Registry:
    """Unless `may_import`, whatever needs a library that has no index yet raises `NeedsTorch`: see `index`."""

    def __init__(self, settings: RegistrySettings | None = None, *, may_import: bool = False) -> None:
        self._host = Host(settings or RegistrySettings(), may_import=may_import, fill=self._fill)

    @property
    def generation(self) -> int:
        """Grows when a name may have changed its meaning, so that what was worked out before should be dropped."""
        return self._host.generation

    @property
    def stale(self) -> bool:
        """Whether this process has imported a plugin that has since changed. If so, it must build nothing more."""
        return self._host.stale

    def refresh(self) -> None:
        """Notices changes on disk. It imports nothing, and looks only at what has been asked about."""
        self._host.refresh()

    def is_indexed(self) -> bool:
        """Starts watching the libraries. If all have an index, `libraries` and the listings need no worker."""
        return self._host.is_indexed()

    def index(self) -> None:
        """Has each library that lacks an index imported, in a process of its own. It waits, so call it in a thread."""
        self._host.index()

    def find(self, name: str, role: str | None = None) -> ComponentRecord | None:
        """With a role, that role's entry is preferred; without one of that role, any other is still returned."""
        if role is None and (entry := built_in.layer(name)):
            return entry
        path, versioned, version = name.partition("@")
        written_role, qualified, bare = path.rpartition("/")
        role = written_role if qualified else role

        def fitting(entries: list[ComponentRecord]) -> list[ComponentRecord]:
            entries = [entry for entry in entries if not versioned or entry.version == version]
            return [entry for entry in entries if entry.role == role] or ([] if qualified else entries)

        found = fitting(built_in.named(bare, role) or self._adapters.named(bare, role))
        if not found or role not in (None, found[0].role):
            found = fitting(found + self._installed(bare))
        # A preset is never a node's type, so a layer may have its name, and then comes first.
        if layers := [entry for entry in found if entry.kind != "preset"]:
            return _choose(name, layers)
        if bare in built_in.preset_names():
            found = fitting([built_in.preset(bare)])
        if found:
            return _choose(name, found)
        self._explain_absence(bare, version if versioned else None)
        return None

    def names(self, role: str | None = None) -> list[str]:
        """What a node's type may be, or a slot of this role."""
        entries = [entry for entry in self._layers() if entry.kind != "preset" and role in (None, entry.role)]
        return list(dict.fromkeys(entry.name for entry in entries))

    def records(self) -> list[ComponentRecord]:
        return [*self._layers(), *map(built_in.preset, built_in.preset_names())]

    def preset(self, name: str) -> ModelSpec:
        is_built_in = name in built_in.preset_names()
        presets = [built_in.preset(name)] if is_built_in else [e for e in self._installed() if e.kind == "preset"]
        if found := [entry for entry in presets if entry.name == name]:
            try:
                spec = _choose(name, found).definition
            except Problem as problem:
                raise DiagnosticError(Diagnostic(problem.code, f"the request {problem}", hint=problem.hint)) from None
            assert isinstance(spec, ModelSpec)
            return spec
        hint = suggest(name, [*built_in.preset_names(), *(entry.name for entry in presets)])
        raise DiagnosticError(Diagnostic(Code.UNKNOWN_TYPE, f"there is no preset named {name:.200}", hint=hint))

    def libraries(self) -> list[LibraryStatus]:
        return [library.status for library in self._host.libraries()]

    @cached_property
    def _adapters(self) -> Adapters:
        from modelkiln_service.registry.python.adapters import Adapters

        return Adapters(self._host)

    def _layers(self) -> list[ComponentRecord]:
        return [*built_in.layers(), *self._adapters.records(), *self._installed()]

    def _installed(self, name: str | None = None) -> list[ComponentRecord]:
        working = [library for library in self._host.libraries() if not library.error]
        return [entry for library in working for entry in library.entries if name in (None, entry.name)]

    def _explain_absence(self, name: str, version: str | None) -> None:
        known = built_in.named(name, None) + self._adapters.named(name, None) + self._installed(name)
        versions = sorted({entry.version for entry in known}, key=_version_order)
        if version is not None and versions and version not in versions:
            message = f"asks for version {version:.80} of {name}, which is not installed"
            raise Problem(Code.UNKNOWN_TYPE, message, f"this server has {', '.join(versions)}")
        for library in self._host.libraries():
            if library.error and library.mentions(name):
                raise library.problem()

    def _fill(self, library: Library, index: Mapping[str, Any]) -> None:
        from modelkiln_service.registry.python.registered_layer import Registered

        try:
            if "error" in index:
                raise ValueError(index["error"])
            library.entries = [Registered.entry(self._host, library, record) for record in index["layers"]]
            library.entries += spec_entries(library.location)
            library.factories = frozenset(index["factories"])
            self._check_claims(library.entries)
        except ValueError as error:
            library.error = str(error)

    def _check_claims(self, entries: list[ComponentRecord]) -> None:
        for (identity, _), claims in Counter((entry.identity, entry.kind == "preset") for entry in entries).items():
            if claims > 1:
                raise ValueError(f"it defines {identity} more than once")
        for entry in entries:
            if entry.kind == "preset":
                is_taken = entry.name in built_in.preset_names()
            else:
                namesakes = built_in.named(entry.name, entry.role) + self._adapters.named(entry.name, entry.role)
                is_taken = any(entry.role in (None, other.role) for other in namesakes)
            if is_taken:
                raise ValueError(f"it defines {entry.name}, which is the name of a built-in")


def _choose(name: str, entries: list[ComponentRecord]) -> ComponentRecord:
    """The newest version, if they are all one layer."""
    if len(entries) == 1:
        return entries[0]
    if len(roles := dict.fromkeys(entry.role for entry in entries)) > 1:
        if None not in roles:
            hint = f"write {' or '.join(f'{role}/{name}' for role in roles)}"
            raise Problem(Code.UNKNOWN_TYPE, f"names {name}, which more than one role has", hint)
        entries = [entry for entry in entries if entry.role is None]
    newest = max(entries, key=lambda entry: _version_order(entry.version))
    if len(claimants := [entry.origin for entry in entries if entry.version == newest.version]) > 1:
        message = f"names {newest.identity}, which is defined by both {' and '.join(claimants)}"
        raise Problem(Code.PLUGIN_FAILED, message, "the operator must remove one of these libraries")
    return newest


def _version_order(version: str) -> list[tuple[int, str]]:
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.findall(r"\d+|[^\d.]+", version)]
