"""Where in the model the check is, and what it has found there."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from modelkiln_service.diagnostics import NOWHERE, Diagnostic, Origin, Problem
from modelkiln_service.plan.model import Graph, Layer, Step, join
from modelkiln_service.plan.tensor_parallel import Count

_MOST_ERRORS = 100


class Site(NamedTuple):
    path: str = ""
    origin: Origin = NOWHERE
    """Within a block from the registry, the user's node that led there: the only line that they can change."""
    step: Step | None = None
    is_pinned: bool = False
    """Whether no block is the user's, as with a config, so that the origin stays."""

    def at(self, graph: Graph, path: str, step: Step) -> Site:
        own = step.node.origin if step.node.expr is None else step.node.origin.at("expr")
        stays = self.is_pinned or (graph.from_registry and self.step)
        return Site(join(self.path, path), self.origin if stays else own, step, self.is_pinned)

    def __str__(self) -> str:
        return f"node {self.path} ({type_name(self.step) or 'formula'})" if self.step else "the model"


def type_name(step: Step) -> str:
    if isinstance(step.operation, Layer):
        return step.operation.component.type_name()
    return step.operation.name if isinstance(step.operation, Graph) else (step.contents and step.node.type) or ""


@dataclass
class Findings:
    counts: list[Count] = field(default_factory=list)
    errors: dict[Hashable, Diagnostic] = field(default_factory=dict)

    def report(self, site: Site, problem: Problem, notes: Sequence[str] = ()) -> None:
        """Once for each node as it is written, however many times its block is used."""
        identity = (site.step and site.step.node.origin, problem.message)
        if identity not in self.errors and len(self.errors) < _MOST_ERRORS:
            message = f"{site}{':' * problem.message.startswith('`')} {problem.message}"
            details = {"node": site.path, "hint": problem.hint, "notes": tuple(dict.fromkeys(notes))}
            self.errors[identity] = Diagnostic.at(site.origin, problem.code, message, **details)
