"""The mapping of a place in a running model.py, a module's key and a line, to the node of the spec."""

from __future__ import annotations

import ast
from bisect import bisect_right
from collections.abc import Iterator
from functools import cache, cached_property
from operator import attrgetter

from modelkiln_service.backends.source import lower
from modelkiln_service.backends.source.forward import statement_owners
from modelkiln_service.plan.model import Graph, Operation, Plan, Repeat, join


class NodeLocator:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._nodes: dict[str, tuple[str, Operation | None]] = {}
        for key, path, operation in _nodes(plan.root, "", ""):
            self._nodes.setdefault(key, (path, operation))
        self._owners = cache(lambda graph: statement_owners(graph, plan.dtype))

    def path_of(self, key: str) -> str:
        """The node that is the module or tensor with this key, or that holds it."""
        return self._holder(key)[0]

    def path_at(self, key: str, line: int | None) -> str:
        """A formula or a plain function has no module. It is known by its block, and its line of `forward`."""
        path, operation = self._holder(key)
        return join(path, self._statement_owner(operation, line)) if isinstance(operation, Graph) and line else path

    def _holder(self, key: str) -> tuple[str, Operation | None]:
        while key not in self._nodes:
            key = key.rpartition(".")[0]
        return self._nodes[key]

    @cached_property
    def _functions(self) -> list[ast.FunctionDef]:
        classes = (each for each in ast.parse(lower(self._plan)).body if isinstance(each, ast.ClassDef))
        return [each for kind in classes for each in kind.body if isinstance(each, ast.FunctionDef)]

    def _statement_owner(self, graph: Graph, line: int) -> str:
        owners = self._owners(graph)
        body = next(each.body for each in self._functions if each.lineno <= line <= (each.end_lineno or 0))
        from_the_end = len(body) - bisect_right(body, line, key=attrgetter("lineno"))
        return owners[-1 - from_the_end] if from_the_end < len(owners) else ""


def _nodes(operation: Operation | None, key: str, path: str) -> Iterator[tuple[str, str, Operation | None]]:
    yield key, path, operation
    if isinstance(operation, Graph | Repeat):
        for step in operation.steps if isinstance(operation, Graph) else operation.copies:
            yield from _nodes(step.operation, join(key, step.attribute), join(path, step.id))
