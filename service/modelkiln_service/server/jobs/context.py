"""Per-process job context: settings, the component registry, and the step from a request's source to a Plan."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from modelkiln.v1 import compiler_pb2
from modelkiln_service.analysis import Options, TooCostly, analyse
from modelkiln_service.capture import read_capture
from modelkiln_service.diagnostics import Diagnostic, DiagnosticError
from modelkiln_service.families.reader import config_spec
from modelkiln_service.plan.model import Plan
from modelkiln_service.registry import Registry, RegistrySettings
from modelkiln_service.registry.settings import user_library_list
from modelkiln_service.server.config.settings import Settings
from modelkiln_service.spec.document import Reading
from modelkiln_service.spec.findings import SpecTooLargeError
from modelkiln_service.spec.model import ModelSpec
from modelkiln_service.spec.protobuf import read_source
from modelkiln_service.spec.reading import OuterReaders

_SMALL_SPEC_BYTES = 256 << 10
_KEPT_NODES = 10_000


@dataclass(frozen=True, slots=True)
class AnalysedSpec:
    diagnostics: tuple[Diagnostic, ...]
    spec: ModelSpec | None = None
    plan: Plan | None = None
    """Partial if the spec is invalid, and None if it could not be read."""

    @property
    def valid(self) -> bool:
        return not any(diagnostic.is_error for diagnostic in self.diagnostics)


class JobContext:
    def __init__(
        self,
        settings: Settings,
        *,
        may_import: bool = False,
        max_steps: int | None = None,
        emit: Callable[[object], None] = lambda event: None,
    ) -> None:
        """With `max_steps`, a job that would take more steps raises `TooCostly`: see `placement`."""
        self.settings = settings
        self.registry = Registry(_registry_settings(settings), may_import=may_import)
        self.emit = emit
        self.may_import = may_import
        self._max_steps = max_steps
        self.retained: AnalysedSpec | None = None
        """In a worker, the job's spec and Plan. They are freed after the reply is sent, so the caller does not wait."""
        self._last: tuple[object, AnalysedSpec] | None = None

    def analyse_source(
        self, source: compiler_pb2.ModelSource, options: Options, *, expands: bool = True
    ) -> AnalysedSpec:
        """`expands` says that the caller goes on to visit every node, which analysis itself need not do."""
        try:
            reading = self._read(source)
        except DiagnosticError as error:
            return AnalysedSpec(error.diagnostics)
        analysis = analyse(reading.spec, self.registry, self.settings.limits, options, max_steps=self._max_steps)
        if expands and self._max_steps and analysis.plan and analysis.plan.root.totals.nodes > self._max_steps:
            raise TooCostly
        analysed = AnalysedSpec((*reading.diagnostics, *analysis.diagnostics), reading.spec, analysis.plan)
        if self._max_steps is None:
            self.retained = analysed
        return analysed

    def analyse_for_build(self, source: compiler_pb2.ModelSource, options: Options) -> AnalysedSpec:
        """Memoises the last Plan, and with it its source and digest: the next job is often another seed or format."""
        identity = (source.SerializeToString(deterministic=True), options, self.registry.generation)
        if self._last and self._last[0] == identity:
            return self._last[1]
        analysed = self.analyse_source(source, options)
        # A plugin's version can change unseen, as a model on a hub does.
        if analysed.valid and (plan := analysed.plan) and plan.root.totals.nodes <= _KEPT_NODES and not plan.plugins:
            self._last = identity, analysed
        return analysed

    def _read(self, source: compiler_pb2.ModelSource) -> Reading:
        limits, registry = self.settings.limits, self.registry
        outer = OuterReaders(partial(config_spec, registry.families), partial(read_capture, registry=registry))
        is_shared = self._max_steps is not None and self.settings.network is not None
        if not is_shared or limits.max_spec_bytes <= _SMALL_SPEC_BYTES:
            return read_source(source, limits, self.registry.preset, outer)
        try:
            return read_source(source, replace(limits, max_spec_bytes=_SMALL_SPEC_BYTES), self.registry.preset, outer)
        except SpecTooLargeError:
            # YAML aliases make a short file into a long spec, which would hold up everyone else.
            raise TooCostly from None

    def warm_up(self) -> None:
        """Imports now what the first job would otherwise wait for."""
        from modelkiln_service import backends

        importlib.import_module("modelkiln_service.server.jobs.build")
        if self.may_import:
            backends.warm_up()


def _registry_settings(settings: Settings) -> RegistrySettings:
    return RegistrySettings(
        cache_dir=settings.cache_dir,
        library_folders=settings.library_folder,
        library_list=user_library_list(),
        allowed_factories=settings.allow_factory,
        allowed_models=settings.allow_model,
        import_timeout_seconds=settings.import_timeout_seconds,
    )
