"""What one analysis keeps while it works: its findings, its memory of equal nodes, and its budget."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from time import thread_time
from typing import Any

from modelkiln_service.analysis.errors import TooCostly
from modelkiln_service.analysis.graph.ports import Wired
from modelkiln_service.analysis.graph.wiring import Wiring
from modelkiln_service.analysis.resolve.namespaces import Namespace
from modelkiln_service.analysis.resolve.path_rules import Rule
from modelkiln_service.diagnostics import Code, Diagnostic, DiagnosticError, Origin, Problem
from modelkiln_service.limits import Limits
from modelkiln_service.plan.model import Layer
from modelkiln_service.registry import Registry
from modelkiln_service.shapes import Constraints, DType, TensorType
from modelkiln_service.spec.model import Node

_MAX_DIAGNOSTICS = 1000
_SEARCH_BUDGET = 50_000

_COSTLY_SECONDS = 0.4
"""One step can be a formula of a thousand operations, so a caller that limits the steps limits their time too."""


@dataclass
class AnalysisContext:
    registry: Registry
    limits: Limits
    dtype: DType
    max_steps: int | None = None
    constraints: Constraints = field(default_factory=Constraints)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    is_trial: bool = False
    steps: int = 0
    began: float = field(default_factory=thread_time)
    remarks: int = 0
    """Counts findings, those too that were left out as repeats."""
    depth: int = 0
    borrowed_at: Origin | None = None
    """Within a block of the server's own, the user's node that led there: the only line that they can change."""
    model: Namespace | None = None
    wirings: dict[int, Wiring] = field(default_factory=dict)
    libraries: dict[int, Namespace] = field(default_factory=dict)
    memory: dict[Hashable, Any] = field(default_factory=dict)
    rules: dict[Rule, bool] = field(default_factory=dict)
    """Every override and initialiser pattern, and whether it has matched anything."""
    init_rules: dict[Layer, Mapping[str, Rule]] = field(default_factory=dict)
    """The rule that chose each of a layer's `schemes`."""
    _seen: set[Hashable] = field(default_factory=set)

    def trial(self) -> AnalysisContext:
        """A run for asking "what if", whose findings and constraints stay its own."""
        return replace(
            self, constraints=self.constraints.copy(), diagnostics=[], is_trial=True, memory={}, rules={}, _seen=set()
        )

    def report(self, origin: Origin, code: Code, message: str, *, about: str = "", **details: Any) -> None:
        """Records a finding, once, however many times its block is used. `about` opens the message."""
        self.remarks += 1
        identity = (origin, code, message)
        if identity in self._seen or (self.borrowed_at and code.severity != "error"):
            return
        self._seen.add(identity)
        if len(self.diagnostics) >= _MAX_DIAGNOSTICS and (code.severity != "error" or self.diagnostics[-1].is_error):
            return
        self.diagnostics.append(
            Diagnostic.at(self.borrowed_at or origin, code, f"{about} {message}".strip(), **details)
        )

    def report_node(
        self,
        problem: Problem,
        node: Node,
        path: str,
        kind: str,
        inputs: Mapping[str, Wired],
        overrides: Mapping[str, Origin],
    ) -> None:
        for each in problem:
            if each.param in overrides:
                origin = overrides[each.param]
            elif each.param in node.params:
                origin = node.origin.at("params", each.param)
            else:
                origin = node.origin.at("expr") if node.expr is not None else node.origin
            shown = [inputs[each.port]] if each.port in inputs else list(inputs.values())[:8]
            about_tensors = each.port or each.code in (Code.SHAPE_MISMATCH, Code.DTYPE_MISMATCH)
            notes = [f"{wire.producer}: {self.plain(wire.type)}" for wire in shown if wire.type and about_tensors]
            self.report(
                origin,
                each.code,
                each.message,
                about=f"node {path} ({kind})",
                node=path,
                hint=each.hint,
                producer=shown[-1].producer if notes else "",
                expected=each.expected,
                actual=each.actual,
                notes=tuple(dict.fromkeys(notes)),
            )

    def can_search(self, names: int) -> bool:
        """Whether a hint may look at so many names, which is too slow in a huge file with a mistake on every line."""
        return self.remarks * names <= _SEARCH_BUDGET

    def plain(self, tensor: TensorType) -> TensorType:
        return tensor._replace(shape=tuple(map(self.constraints.simplify, tensor.shape)))

    def spend(self, origin: Origin, path: str, steps: int = 1) -> None:
        self.steps += steps
        if self.max_steps is not None and (self.steps > self.max_steps or thread_time() - self.began > _COSTLY_SECONDS):
            raise TooCostly
        if self.steps > 2 * self.limits.max_nodes:
            raise self.too_many_nodes(origin, path)

    def too_many_nodes(self, origin: Origin, path: str) -> DiagnosticError:
        return self.past_limit(
            origin, path, f"expands the model to more than {self.limits.max_nodes:,} nodes", "max_nodes"
        )

    def past_limit(self, origin: Origin, path: str, message: str, setting: str, hint: str = "") -> DiagnosticError:
        """Ends the whole analysis: going on would cost what the limit is there to save."""
        text = f"{f'node {path}' if path else 'the model'} {message}, the limit {setting}"
        hint = hint or f"make the model smaller, or ask the server's operator to raise {setting}"
        return DiagnosticError(
            Diagnostic.at(self.borrowed_at or origin, Code.LIMIT_EXCEEDED, text, node=path, hint=hint)
        )
