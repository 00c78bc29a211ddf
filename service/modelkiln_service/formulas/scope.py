"""The interface through which a formula looks up the names of its block."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import NamedTuple, Protocol

from modelkiln_service.shapes import Symbolic, TensorType

UNDEFINED = object()


class Variable(NamedTuple):
    """A value that exists only at run time: a tensor, a size, or the outputs of a repeat's copies."""

    key: Hashable
    type: TensorType | Symbolic | tuple[TensorType, ...]


class FormulaScope(Protocol):
    def lookup(self, name: str, port: str | None = None) -> object:
        """A `Variable`, plain data, or `UNDEFINED`. An optional input that is not wired is None."""

    def copies(self, name: str, port: str | None = None) -> Variable | None:
        """What `name[:]` or `name[:].port` lists, if the name is that of a repeat or of a node with pieces."""

    def pieces(self, name: str) -> Iterable[str]:
        """The ports of a node whose results are equals, so that `name[0]` picks one. Other names have none."""

    def siblings(self, name: str) -> str:
        """How to pick among a node's copies or outputs, if it has several and its name stands for one."""

    def anchor(self) -> Variable | None:
        """Some tensor that is never None, on whose device new tensors are made."""

    def carrier(self, size: Symbolic) -> Variable | None:
        """Some tensor that is never None, and has an axis of this size."""

    def names(self) -> Iterable[str]:
        """What to suggest for a name that is not known."""


class FlatScope:
    """The base of a `FormulaScope` that has no graph, and so no repeats, ports or device."""

    def copies(self, name: str, port: str | None = None) -> None:
        return None

    def pieces(self, name: str) -> Iterable[str]:
        return ()

    def siblings(self, name: str) -> str:
        return ""

    def anchor(self) -> None:
        return None
