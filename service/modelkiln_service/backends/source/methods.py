"""The methods of a block's class: `forward`, and another for each call of one module that needs other code.

Nodes with one `attribute` call one module. Their formulas may still differ, as where only one has an optional input.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from modelkiln_service.backends.source.names import Namer
from modelkiln_service.plan.model import Graph, Repeat, Step, first_calls


class Methods:
    def __init__(self, write_forward: Callable[[Graph], ast.FunctionDef]) -> None:
        self._write_forward = write_forward
        self._written: dict[tuple[Graph, Graph], ast.FunctionDef] = {}
        self.others: defaultdict[Graph, dict[str, ast.FunctionDef]] = defaultdict(dict)
        """By a module's graph and then by their code. They are known once each caller's `forward` is written."""

    def forward(self, graph: Graph) -> ast.FunctionDef:
        return self._method(graph, graph)

    def _method(self, owner: Graph, graph: Graph) -> ast.FunctionDef:
        """What runs `graph` on a module that was made for `owner`."""
        if (owner, graph) not in self._written:
            members = {step.attribute: step for step in first_calls(owner.steps)}
            steps = tuple(self._routed(step, members.get(step.attribute, step)) for step in graph.steps)
            function = self._write_forward(replace(graph, steps=steps))
            self._written[owner, graph] = function if graph is owner else self._named(owner, function)
        return self._written[owner, graph]

    def _named(self, owner: Graph, function: ast.FunctionDef) -> ast.FunctionDef:
        others, text = self.others[owner], ast.dump(function)
        if text == ast.dump(self.forward(owner)):
            return self.forward(owner)
        if text not in others:
            members = (step.attribute.partition(".")[0] for step in owner.steps)
            function.name = Namer(["forward", *members, *(each.name for each in others.values())]).new("forward")
            others[text] = function
        return others[text]

    def _routed(self, step: Step, member: Step) -> Step:
        """The step, with the method by which it calls that member."""
        called, made = step.operation, member.operation
        if called is made:
            return step
        if isinstance(called, Repeat) and isinstance(made, Repeat):
            return step._replace(operation=replace(called, copies=tuple(map(self._routed, called.copies, made.copies))))
        if isinstance(called, Graph) and isinstance(made, Graph):
            return step._replace(operation=replace(called, method=self._method(made, called).name))
        return step
