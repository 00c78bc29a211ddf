"""CompileResult and Conversion, the results of `compile` and `convert`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from modelkiln.compile_calls import CompileCall
from modelkiln.manifest import Manifest
from modelkiln.report_data import Diagnostic
from modelkiln.settings import StrPath, user_path
from modelkiln.transport.builds import BuildFetcher, BuildInfo
from modelkiln.transport.call_context import ProgressCallback

_OpenFetcher = Callable[[float | None, ProgressCallback | None], AbstractContextManager[BuildFetcher]]


class CompileResult:
    """A build that the server holds. Its files stay there until they are saved."""

    def __init__(self, build: BuildInfo, order: CompileCall, begin: _OpenFetcher) -> None:
        self._build, self._call, self._begin = build, order, begin

    @property
    def manifest(self) -> Manifest:
        return self._build.manifest

    @property
    def cache_hit(self) -> bool:
        """Whether the server had every file already."""
        return self._build.cache_hit

    @property
    def shared(self) -> bool:
        """False while the server's other replicas may not find this build, since its object store does not have it."""
        return self._build.shared

    @property
    def failures(self) -> list[Diagnostic]:
        """Why formats that were asked for are not in the manifest."""
        return self._build.failures

    @property
    def warnings(self) -> list[Diagnostic]:
        """About the spec, and about the files."""
        return list(dict.fromkeys([*self._build.diagnostics, *self.manifest.warnings]))

    @property
    def paths(self) -> list[Path]:
        """The files that were last saved, if any were."""
        return self._build.paths

    def save(
        self, directory: StrPath, *, timeout: float | None = None, progress: ProgressCallback | None = None
    ) -> list[Path]:
        """Writes the files and manifest.json. Each is checked against its digest, and appears whole or not at all.

        If the server has lost a file since, it is built again, and `manifest` then describes the new build.
        """
        with self._begin(timeout, progress) as builds:
            self._build = builds.save(self._call, user_path(directory), self._build)
        return self.paths

    def __repr__(self) -> str:
        files = [file.name for file in self.manifest.files]
        return f"<CompileResult {self.manifest.digest} files={files} cache_hit={self.cache_hit}>"


@dataclass(frozen=True, slots=True)
class Conversion:
    text: str
    warnings: list[Diagnostic]

    def __str__(self) -> str:
        return self.text
