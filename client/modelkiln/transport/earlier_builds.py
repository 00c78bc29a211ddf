"""An earlier build as a checkpoint."""

from __future__ import annotations

from pathlib import Path

from modelkiln.checkpoints.file import CheckpointFile
from modelkiln.errors import InvalidRequestError
from modelkiln.manifest import Manifest
from modelkiln.transport.builds import BuildFetcher


def build_files(builds: BuildFetcher, weights: Manifest | str | Path) -> list[CheckpointFile]:
    raise InvalidRequestError("a manifest cannot be given as weights: save its build, and give that folder")
