"""Namespaces: the blocks that a block defines, and the definition that a type name resolves to."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from modelkiln_service.analysis.resolve.scope import Scope
from modelkiln_service.catalog.component import Component
from modelkiln_service.spec.model import Block


@dataclass(eq=False)
class Namespace:
    """The blocks that one block defines."""

    block: Block
    globals: Scope
    """The params of the model or library that it is in."""
    parent: Namespace | None = None
    libraries: Sequence[Namespace] = ()
    is_borrowed: bool = False
    """Whether it is the server's, rather than the request's."""
    is_refused: bool = False
    """Whether it breaks its role's contract, which has been reported."""
    least_nodes: int | None = None
    _meanings: dict[tuple[str, str | None], Definition] = field(default_factory=dict)
    _children: dict[str, Namespace] | None = None

    @property
    def children(self) -> dict[str, Namespace]:
        if self._children is None:
            blocks = self.block.blocks
            self._children = {b.name: Namespace(b, self.globals, self, is_borrowed=self.is_borrowed) for b in blocks}
        return self._children

    def reach(self) -> Iterator[Namespace]:
        yield self
        yield from self.libraries
        if self.parent:
            yield from self.parent.reach()


class Definition(NamedTuple):
    name: str
    role: str | None
    target: type[Component] | Namespace

    @property
    def param_names(self) -> Iterable[str]:
        if isinstance(self.target, Namespace):
            return [param.name for param in self.target.block.params]
        return self.target.param_names()
