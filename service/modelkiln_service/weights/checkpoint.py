"""A checkpoint as a request describes it: its files, and the options for matching their keys."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from modelkiln.digests import digest_of
from modelkiln_service.plan.model import Plan
from modelkiln_service.spec.key_patterns import KeyPattern
from modelkiln_service.spec.key_rules import KeyRule
from modelkiln_service.weights.header import UNNAMED


class CheckpointFile(NamedTuple):
    """A safetensors file: either uploaded, with a digest, or known only by its header."""

    name: str
    size_bytes: int = 0
    """May be zero if it was uploaded."""
    digest: str = ""
    header: bytes = b""
    path: Path | None = None
    """Where the store has the upload. Only a build needs it."""


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """Like the message of this name, it has either one uploaded file, by `digest` and `path`, or `listed` files."""

    digest: str = ""
    path: Path | None = None
    renames: tuple[tuple[str, str], ...] = ()
    """A prefix of keys in the files, and what replaces it. The first that fits wins."""
    partial: bool = False
    listed: tuple[CheckpointFile, ...] = ()
    ignore: tuple[KeyPattern, ...] = ()
    rules: tuple[KeyRule, ...] = ()
    """The request's, which apply before the spec's own."""

    @property
    def files(self) -> tuple[CheckpointFile, ...]:
        return self.listed or (CheckpointFile(UNNAMED, digest=self.digest, path=self.path),)

    def cache_key(self, plan: Plan) -> object:
        """JSON data on which the match depends, besides the Plan's digest."""
        files = [(file.name, file.size_bytes, file.digest or digest_of(file.header)) for file in self.files]
        return files, self.renames, self.partial, dict(plan.renamed), repr((self.ignore, self.rules, plan.key_rules))

    def renamed(self, key: str) -> str:
        return next((new + key.removeprefix(old) for old, new in self.renames if key.startswith(old)), key)
