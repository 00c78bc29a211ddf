"""BuildMemo: the last build that a client used, so that the next call on it asks the server nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING

from modelkiln.compile_calls import pinned_call
from modelkiln.manifest import Manifest

if TYPE_CHECKING:
    from modelkiln.loading.sources import WeightSources
    from modelkiln.transport.builds import BuildFetcher


class BuildMemo:
    def __init__(self) -> None:
        self.last_manifest: Manifest | None = None
        self._last_sources: WeightSources | None = None

    def manifest(self, builds: BuildFetcher, manifest: Manifest | str) -> Manifest:
        """Memoises the last manifest, since a rank passes one digest to `load` and then to `fill`."""
        if isinstance(manifest, Manifest):
            return manifest
        known = self.last_manifest
        if known is None or known.digest != manifest:
            known = self.last_manifest = builds.compile(pinned_call(manifest)).manifest
        return known

    def sources(self, builds: BuildFetcher, manifest: Manifest | str) -> WeightSources:
        """Memoises the last recipe, since a program may read a build's tensors one call at a time."""
        from modelkiln.loading.sources import find_sources

        pinned, known = self.manifest(builds, manifest), self._last_sources
        # Not one that downloads from a companion, which the server may have evicted since.
        if known is None or known.served.digest != pinned.digest:
            known = self._last_sources = find_sources(builds, pinned)
        return known
