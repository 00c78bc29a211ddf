"""The state of one analysis: its diagnostics, constraints, memo tables and step budget."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

from modelkiln_service.catalog.component import Component
from modelkiln_service.diagnostics import Code, Diagnostic, DiagnosticError, Origin, Problem
from modelkiln_service.limits import Limits
from modelkiln_service.plan.model import Layer, Ref
from modelkiln_service.registry import Registry
from modelkiln_service.shapes import Constraints, DType, TensorType
from modelkiln_service.shapes.budget import SearchBudget
from modelkiln_service.shapes.conditions import Tree
from modelkiln_service.spec.model import Node, Value

_MAX_DIAGNOSTICS = 1000
_SEARCH_BUDGET = 50_000
_FULL_TRIALS = 5
"""Trials in an invalid spec that get a search budget each: enough to explain its first error. Later ones share one."""


class TooCostly(Exception):
    """The analysis exceeded the step budget that its caller set."""


class AlreadyReported(Exception):
    """Suppresses a cascading error: the value that this depends on failed, and has its own diagnostic."""


@dataclass(slots=True)
class TypedRef:
    """A ref to a value of the graph, with its type and its producer."""

    ref: Ref
    type: TensorType | None
    """None where the value is None, or is not known."""
    producer: str
    """The path of the node that made it, seen through the inputs of blocks."""
    known: bool = True


Inputs: TypeAlias = Mapping[str, TypedRef]
Params: TypeAlias = Mapping[str, Value]


@dataclass(frozen=True, slots=True)
class PathRule:
    """An override, or an entry of an `init`, `trainable` or `tensor_parallel`, which finds nodes by a path pattern."""

    kind: Literal["override", "init", "trainable", "caller", "tensor_parallel"]
    """A `caller` tells a block that the node which uses it has set `trainable` for the whole of it."""
    key: str
    origin: Origin
    value: Value = field(compare=False)
    """For an init, its Scheme or OpenScheme."""
    value_text: str = ""
    """Stands in for `value`, which cannot be hashed."""
    from_registry: bool = False
    override: PathRule | None = None
    """The override that gave this entry, if one did."""

    @property
    def is_pattern(self) -> bool:
        return any(mark in self.key for mark in "*?@")

    @property
    def target(self) -> str:
        """What an override sets: a param, or a key of the node."""
        return self.key.rpartition(".")[2]

    @property
    def sets_param(self) -> bool:
        return self.target not in ("type", "repeat", "when") or self.key.endswith(f".params.{self.target}")

    def sets_weights(self, params: Container[str]) -> bool:
        """Whether it sets the node's `init`, `tie` or `trainable`. A param of that name, as in PReLU, comes first."""
        is_param = self.target in params or self.key.endswith(f".params.{self.target}")
        return self.target in ("init", "tie", "trainable") and not is_param


class Requirement(NamedTuple):
    """Where a condition of the model came from."""

    about: str
    """Opens a message."""
    origin: Origin
    path: str
    is_held: bool = False
    """Whether the solver has it as a constraint."""


@dataclass
class AnalysisContext:
    registry: Registry
    limits: Limits
    dtype: DType
    max_steps: int | None = None
    weights_only: bool = False
    constraints: Constraints = field(default_factory=Constraints)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    is_trial: bool = False
    steps: int = 0
    report_count: int = 0
    """Calls of `report`, including those that were dropped as duplicates."""
    depth: int = 0
    call_site: Origin | None = None
    """Within a block from the registry, the user's node that led there: the only line that they can change."""
    rules: dict[PathRule, bool] = field(default_factory=dict)
    """Every path rule, and whether it has matched anything."""
    weight_overrides: set[PathRule] = field(default_factory=set)
    """The overrides that have set a node's `init`, `tie` or `trainable`."""
    param_overrides: set[PathRule] = field(default_factory=set)
    """Those that have been taken for anything else, as one is where the node has a param of that name."""
    trie_nodes: dict[Hashable, Any] = field(default_factory=dict)
    """Interns the nodes of `path_rules`."""
    init_rules: dict[Layer, Mapping[str, PathRule]] = field(default_factory=dict)
    """The rule that chose each of a layer's `schemes`."""
    trainable_rules: dict[Layer, Mapping[str, Sequence[PathRule]]] = field(default_factory=dict)
    """The `trainable` rules that match each of a layer's parameters. The last decides."""
    components: dict[tuple[type[Component], str], Component] = field(default_factory=dict)
    """By class and the repr of the params, so that equal components are one object."""
    layers: dict[Hashable, tuple[Layer, list[Problem]]] = field(default_factory=dict)
    """Each distinct use of a component, with its warnings."""
    tested_names: dict[int, set[str]] = field(default_factory=dict)
    """By the `id` of a block, the names that it uses as conditions."""
    requirements: dict[Tree, Requirement] = field(default_factory=dict)
    """The conditions of every `require`, over the model's symbols."""
    has_tensor_parallel: bool = False
    has_plan_to_search: bool = False
    """Whether an entry of a user's `tensor_parallel` is more than the id of a node beside it, and may match nothing."""
    _seen: set[Hashable] = field(default_factory=set)
    _may_cut_short: bool = True
    """Whether an error here shows that the spec is invalid."""
    _trials_since_error: int = 0
    _shared_budget: SearchBudget = field(default_factory=lambda: SearchBudget(is_enforced=True))

    @contextmanager
    def trial(self) -> Iterator[AnalysisContext]:
        """A context for a speculative analysis, whose diagnostics and constraints do not outlast it."""
        is_invalid = self.constraints.budget.is_enforced
        self._trials_since_error += is_invalid
        with self.constraints.trial(self._shared_budget if self._trials_since_error > _FULL_TRIALS else SearchBudget()):
            yield replace(
                self,
                diagnostics=[],
                is_trial=True,
                layers={},
                rules={},
                requirements={},
                _seen=set(),
                _may_cut_short=is_invalid,
            )

    def report(self, origin: Origin, code: Code, message: str, *, about: str = "", **details: Any) -> None:
        """Records a diagnostic, once, however many times its block is used. `about` opens the message."""
        self.report_count += 1
        identity = (origin, code, message)
        if identity in self._seen or (self.call_site and code.severity != "error"):
            return
        self._seen.add(identity)
        if code.severity == "error" and self._may_cut_short:
            self.constraints.budget.is_enforced = True
        if len(self.diagnostics) < _MAX_DIAGNOSTICS or (code.severity == "error" and not self.diagnostics[-1].is_error):
            text = f"{about} {message}".strip()
            self.diagnostics.append(Diagnostic.at(self.call_site or origin, code, text, **details))

    def report_at(self, origin: Origin, path: str, code: Code, message: str, hint: str, kind: str = "") -> None:
        """A diagnostic about the node at a path, with its type if `kind` gives that."""
        about = f"node {path} ({kind})" if kind else f"node {path}"
        self.report(origin, code, message, about=about, node=path, hint=hint)

    def report_problem(self, origin: Origin, problem: Problem, about: str, **details: Any) -> None:
        self.report(origin, problem.code, problem.message, about=about, hint=problem.hint, **details)

    def report_node(
        self, problem: Problem, node: Node, path: str, kind: str, inputs: Inputs, overrides: Mapping[str, Origin]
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
            notes = [f"{wire.producer}: {self.simplified(wire.type)}" for wire in shown if wire.type and about_tensors]
            self.report_problem(
                origin,
                each,
                f"node {path} ({kind})",
                node=path,
                producer=shown[-1].producer if notes else "",
                expected=each.expected,
                actual=each.actual,
                notes=tuple(dict.fromkeys(notes)),
            )

    def can_search(self, names: int) -> bool:
        """Whether a hint may search so many names, which is too slow in a huge file with a mistake on every line."""
        return self.report_count * names <= _SEARCH_BUDGET

    def simplified(self, tensor: TensorType) -> TensorType:
        return tensor.map_sizes(self.constraints.simplify)

    def substituted(self, tensor: TensorType) -> TensorType:
        """As a shape rule should see it: simplified, once any symbol has a definition."""
        return self.simplified(tensor) if self.constraints.definitions else tensor

    def spend(self, origin: Origin, path: str, steps: int = 1) -> None:
        self.steps += steps
        if self.max_steps is not None and self.steps > self.max_steps:
            raise TooCostly
        if self.steps > 2 * self.limits.max_nodes:
            raise self.too_many_nodes(origin, path)

    def too_many_nodes(self, origin: Origin, path: str) -> DiagnosticError:
        message = f"expands the model to more than {self.limits.max_nodes:,} nodes"
        return self.past_limit(origin, path, message, "max_nodes")

    def past_limit(self, origin: Origin, path: str, message: str, setting: str, hint: str = "") -> DiagnosticError:
        """Ends the whole analysis: going on would cost what the limit is there to save."""
        text = f"{f'node {path}' if path else 'the model'} {message}, the limit {setting}"
        hint = hint or f"make the model smaller, or ask the server's operator to raise {setting}"
        return DiagnosticError(Diagnostic.at(self.call_site or origin, Code.LIMIT_EXCEEDED, text, node=path, hint=hint))
