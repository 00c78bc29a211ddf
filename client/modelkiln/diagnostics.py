"""Diagnostic: an error, warning or note about a spec or a build."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from modelkiln.v1 import report_pb2

_SEVERITIES = {2: "warning", 3: "note"}


@dataclass(frozen=True, slots=True)
class Diagnostic:
    """Match on `code`, which is stable, and never on `message`."""

    severity: str
    """One of "error", "warning" and "note"."""
    code: str
    message: str
    node: str = ""
    file: str = ""
    line: int = 0
    field_path: str = ""
    hint: str = ""
    producer: str = ""
    expected: str = ""
    actual: str = ""
    notes: tuple[str, ...] = ()

    @classmethod
    def from_proto(cls, message: report_pb2.Diagnostic) -> Self:
        values = {each.name: getattr(message, each.name) for each in dataclasses.fields(cls)}
        values.update(severity=_SEVERITIES.get(message.severity, "error"), notes=tuple(message.notes))
        return cls(**values)

    @property
    def is_error(self) -> bool:
        return self.severity == "error"

    @property
    def place(self) -> str:
        """The file and line, or the field's path for a spec that is not from a file."""
        if self.file and self.line:
            return f"{self.file}:{self.line}"
        return ": ".join(filter(None, [self.file, self.field_path]))

    def lines(self) -> list[str]:
        head = ": ".join(filter(None, [f"{self.severity}[{self.code}]", self.place, self.message]))
        details = [*self.notes, f"hint: {self.hint}"] if self.hint else self.notes
        return [head, *(f"  {detail}" for detail in details)]

    def __str__(self) -> str:
        return "\n".join(self.lines())
