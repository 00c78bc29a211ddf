"""A reader's input and output: a named file's bytes, and a spec with its diagnostics."""

from dataclasses import dataclass

from modelkiln_service.diagnostics import Diagnostic
from modelkiln_service.spec.model import ModelSpec


@dataclass(frozen=True, slots=True)
class Document:
    name: str
    """For diagnostics. No file of this name is ever opened."""
    content: bytes


@dataclass(frozen=True, slots=True)
class Reading:
    spec: ModelSpec
    diagnostics: tuple[Diagnostic, ...] = ()
    """Warnings, notes, and the errors that still leave a spec worth analysing, such as an unknown key."""
