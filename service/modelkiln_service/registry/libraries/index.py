"""Library indexes: starting the indexer, caching what it found, and reading a library's YAML blocks and presets.

A library's Python is imported once for each fingerprint, by the indexer process. A library that raises, hangs or
crashes there is disabled ("set aside", in messages), and no other process imports it.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple

from modelkiln_service.diagnostics import Code, DiagnosticError, Problem
from modelkiln_service.limits import Limits
from modelkiln_service.registry import installed
from modelkiln_service.registry.libraries import discovery
from modelkiln_service.registry.libraries.discovery import Location
from modelkiln_service.registry.probe_cache import ProbeCache, digest
from modelkiln_service.registry.records import ComponentRecord
from modelkiln_service.registry.roles import ROLES
from modelkiln_service.spec.document import Document
from modelkiln_service.spec.model import ModelSpec
from modelkiln_service.spec.reading import read_library, read_model

# A hang or a crash may have been the machine's fault, so the library is tried again after this long.
_RETRY_SECONDS = 600


class LibraryStatus(NamedTuple):
    name: str
    fingerprint: str
    error: str
    """Why it is disabled; empty if it works."""
    component_count: int


@dataclass(eq=False)
class Library:
    location: Location
    fingerprint: str
    error: str = ""
    records: list[ComponentRecord] = field(default_factory=list)
    factories: frozenset[str] = frozenset()
    """Its nn.Module classes, as `module:name`."""

    @property
    def status(self) -> LibraryStatus:
        return LibraryStatus(self.location.name, self.fingerprint, self.error, 0 if self.error else len(self.records))

    def mentions(self, name: str) -> bool:
        """Whether a disabled library probably defines this name, judged by its source text."""
        if any(record.name == name for record in self.records):
            return True
        return bool(name) and any(quoted in self._text for quoted in (f'"{name}"', f"'{name}'", f"\n  {name}:"))

    @cached_property
    def families(self) -> dict[str, Document]:
        """The files of its `families` folders, by stem. Each is read as a family only when a config asks for it."""
        found = {}
        for path in filter(discovery.is_family, map(Path, discovery.files(self.location))):
            with suppress(OSError):
                found[path.stem] = Document(f"families/{path.name}", path.read_bytes())
        return found

    def problem(self) -> Problem:
        message = f"needs the library {self.location.name}, which is set aside: {self.error}"
        return Problem(Code.PLUGIN_FAILED, message, "it is picked up again as soon as the operator mends it")

    @cached_property
    def _text(self) -> str:
        texts = []
        for path in map(Path, discovery.files(self.location)):
            if path.suffix in (".py", *discovery.SPEC_SUFFIXES):
                with suppress(OSError):
                    texts.append(path.read_text(encoding="utf-8", errors="replace"))
        return "\n".join(texts)


def cached_index(cache: ProbeCache, library: Library, timeout_seconds: float) -> Mapping[str, Any] | None:
    """What the indexer found. A failure expires when packages change, since one of them may have been missing."""
    if not library.location.modules:
        return {"layers": [], "factories": []}
    index: Mapping[str, Any] | None = cache.get(_cache_key(library))
    if index and "error" in index and _is_expired(index, timeout_seconds):
        cache.forget(_cache_key(library))
        return None
    return index


def build_index(cache: ProbeCache, library: Library, timeout_seconds: float) -> None:
    location = library.location
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, (Path(scratch) / "log").open("w+b") as log:
        result = Path(scratch) / "index.json"
        task = {
            "path": [folder for folder in sys.path if folder],
            "modules": location.modules,
            "roots": [str(root) for root in location.roots],
            "is_folder": location.is_folder,
            "result": str(result),
            "timeout_seconds": timeout_seconds,
        }
        command = [sys.executable, "-P", "-m", "modelkiln_service.registry.indexer", json.dumps(task)]
        failure = _run_indexer(command, log, scratch, timeout_seconds)
        if result.exists():
            index = json.loads(result.read_bytes())
        else:
            log.seek(0)
            output_tail = log.read().decode(errors="replace").strip().rpartition("\n")[2][:300]
            index = {"error": f"{failure}: {output_tail}" if output_tail else failure}
            index |= {"retry_at": time.time() + _RETRY_SECONDS, "timeout_seconds": timeout_seconds}
    cache.put(_cache_key(library), index | {"environment": digest(installed.environment())})


def spec_records(location: Location) -> Iterator[ComponentRecord]:
    """A library's blocks and presets. Its other YAML files are ignored."""
    for path in map(Path, discovery.files(location)):
        if path.suffix not in discovery.SPEC_SUFFIXES:
            continue
        try:
            document = Document(path.name, path.read_bytes())
            if discovery.is_preset(path):
                yield ComponentRecord(path.stem, _read_preset(document), origin=location.name)
            elif not discovery.is_family(path) and discovery.is_block_library(path, document.content):
                yield from _blocks_in(document, location.name)
        except OSError as error:
            raise ValueError(f"{path.name} cannot be read: {error.strerror}") from None
        except DiagnosticError as error:
            first = error.diagnostics[0]
            raise ValueError(f"{first.file}:{first.line}: {first.message}") from None


def _read_preset(document: Document) -> ModelSpec:
    reading = read_model(document, Limits())
    if errors := [diagnostic for diagnostic in reading.diagnostics if diagnostic.is_error]:
        raise DiagnosticError(*errors)
    return reading.spec


def _blocks_in(document: Document, origin: str) -> Iterator[ComponentRecord]:
    library = read_library(document, Limits())
    for block in library.blocks:
        if block.role and block.role not in ROLES:
            raise ValueError(f"{document.name}: {block.name} has the role {block.role}, which does not exist")
        if not block.name.startswith("_"):
            yield ComponentRecord(block.name, block, block.role, origin=origin, library=library)


def _run_indexer(command: list[str], log: IO[bytes], scratch: str, timeout_seconds: float) -> str:
    """Returns the error to report if it wrote no index."""
    environment = os.environ | {"TMPDIR": scratch}  # So that no temporary file of the library's outlives it.
    try:
        status = subprocess.call(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, timeout=timeout_seconds
        )
    except subprocess.TimeoutExpired:
        return f"importing it took more than {timeout_seconds:g} seconds"
    how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return f"importing it ended the process ({how})"


def _is_expired(failure: Mapping[str, Any], timeout_seconds: float) -> bool:
    expired: bool = time.time() > failure.get("retry_at", float("inf"))
    has_more_time: bool = timeout_seconds > failure.get("timeout_seconds", float("inf"))
    return expired or has_more_time or failure["environment"] != digest(installed.environment())


def _cache_key(library: Library) -> object:
    return "index", library.location.name, library.fingerprint, installed.installed_version("modelkiln")
