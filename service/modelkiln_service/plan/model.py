"""The Plan: a fully resolved model, with all that later stages need. Nothing changes it after analysis.

It is a tree of graphs, in which equal uses of a block are one object: thirty equal layers are analysed, and written
out, once. `Plan.walk` and `Plan.tensors` give the expanded view.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

from modelkiln_service.catalog.component import Component, Plugin
from modelkiln_service.catalog.initialisers import Computed, Constructed, Weight
from modelkiln_service.catalog.schemes import Scheme
from modelkiln_service.formulas import Formula
from modelkiln_service.plan.tensor_parallel import Entry
from modelkiln_service.shapes import Constraints, DType, TensorType, format_shape
from modelkiln_service.shapes.conditions import Tree
from modelkiln_service.shapes.costs import Cost, add_up, rewrite
from modelkiln_service.spec.key_rules import KeyRule
from modelkiln_service.spec.model import Contract, Node, Value, WrittenRule

ANCHOR = "(device)"
"""The port of an operand that only lends its device and dtype."""

_SHARING = ("ties", "node.share", "node.attribute")


class Ref(NamedTuple):
    """A value within a graph."""

    node: str
    """A step's id, or an input's name."""
    port: str = ""
    """Empty for an input."""
    copy: int | None = None
    """Which copy, if the step is a repeat."""


class Copies(NamedTuple):
    """One output of every copy of a repeat, or every piece of one step, as a list."""

    refs: tuple[Ref, ...]


class SizeOf(NamedTuple):
    """A size that is only known at run time, and where to read it."""

    ref: Ref
    axis: int
    name: str


Operand: TypeAlias = Ref | Copies | SizeOf
Operands: TypeAlias = Mapping[str, Operand]
Outputs: TypeAlias = Mapping[str, TensorType]


def refs_in(operand: Operand) -> tuple[Ref, ...]:
    """The tensors that an operand is. A size is none."""
    return operand.refs if isinstance(operand, Copies) else (operand,) if isinstance(operand, Ref) else ()


class Totals(NamedTuple):
    """Sums over an operation and all within it, before anything is shared or tied."""

    nodes: int = 1
    parameters: int = 0
    weight_bytes: int = 0
    macs: Cost = 0
    has_gaps: bool = False
    """Whether anything within may break the backward pass."""
    has_frozen: bool = False
    """Whether any parameter within is frozen."""
    has_sharing: bool = False
    """Whether anything within is shared or tied."""
    depth: int = 0
    """How deep blocks nest within."""
    has_experts: bool = False
    """Whether any formula within reads a stack of experts' weights sparsely."""


@dataclass(slots=True, eq=False)
class Layer:
    """One component, for one set of input types. Only analysis sets its fields: a frozen class is slow to make."""

    component: Component
    inputs: Mapping[str, TensorType]
    wanted: frozenset[str]
    outputs: Outputs
    weights: tuple[Weight, ...]
    totals: Totals
    schemes: Mapping[str, Scheme]
    """The weights whose initialiser the spec chose, by name."""
    trainable: Mapping[str, bool]
    """The parameters that the spec froze, or thawed where a plugin had frozen them, by name."""


@dataclass(frozen=True, slots=True, eq=False)
class Expression:
    formula: Formula
    outputs: Outputs
    totals: Totals

    @property
    def has_pieces(self) -> bool:
        """Whether it gives a sequence of tensors, which may be a sequence of one."""
        return not isinstance(self.formula.type, TensorType)


@dataclass(frozen=True, slots=True, eq=False)
class Repeat:
    copies: tuple[Step, ...]
    """Their ids are "0", "1", ...; their inputs are values of the graph that holds the repeat."""
    outputs: Outputs
    totals: Totals


@dataclass(frozen=True, slots=True, eq=False)
class Graph:
    """One block, for one set of params and input types."""

    name: str
    params: Mapping[str, Any]
    inputs: Mapping[str, TensorType]
    """Without the optional inputs that are not wired."""
    steps: tuple[Step, ...]
    """In running order. A node that passes its input through has no step."""
    results: Mapping[str, Ref]
    outputs: Outputs
    totals: Totals
    contracts: Mapping[str, Contract] = field(default_factory=dict)
    """As written, by input or output name."""
    failed: bool = False
    ports: tuple[str, ...] = ()
    """The names of `outputs`, and of those that are left out of it because they are always None, in written order."""
    is_root: bool = False
    method: str = "forward"
    """Which method of its module runs it. Only the writer of source sets this, on its own copy."""
    tensor_parallel: tuple[Entry, ...] = ()
    skipped: frozenset[str] = frozenset()
    """If it has such entries, the ids of the nodes that have no step."""
    from_registry: bool = False


Operation: TypeAlias = Layer | Expression | Repeat | Graph


class Tie(NamedTuple):
    """Two keys, from the enclosing graph, that are one tensor."""

    alias: str
    target: str
    weight: Weight


class Step(NamedTuple):
    id: str
    attribute: str
    """Its part of a state-dict key, which has dots where it nests. Steps that have the same one call one module."""
    operation: Operation | None
    """None, or a failed graph, only in the plan of an invalid spec."""
    inputs: Operands
    """By port. A formula's ports are its `operands`."""
    node: Node
    ties: tuple[Tie, ...] = ()

    @property
    def contents(self) -> tuple[Step, ...]:
        if isinstance(self.operation, Graph):
            return self.operation.steps
        return self.operation.copies if isinstance(self.operation, Repeat) else ()


class Placed(NamedTuple):
    """One node of the expanded model."""

    path: str
    """By ids, as diagnostics name it."""
    key: str
    """By attributes, as the state dict names it."""
    operation: Layer | Expression
    step: Step


@dataclass(frozen=True, slots=True)
class Tensor:
    """A parameter or buffer of the model. It is one tensor, however many keys it has."""

    name: str
    dtype: DType
    weight: Weight
    aliases: tuple[str, ...]
    owner: Placed

    @property
    def size_bytes(self) -> int:
        return math.prod(self.weight.shape) * self.dtype.size_bytes


@dataclass(frozen=True, eq=False)
class Plan:
    name: str
    """For people; it must not reach any artifact."""
    root: Graph
    dtype: DType
    constraints: Constraints
    inputs: Mapping[str, TensorType]
    outputs: Outputs
    """Like `inputs`, simplified by the constraints."""
    parameter_count: int
    weight_bytes: int
    shared: Mapping[str, str]
    """Modules that are another module, by key."""
    aliases: Mapping[str, str]
    """State-dict keys that are another key's tensor, through `share` or `tie`."""
    check_inputs: bool
    sizes: Constraints
    """The constraints, with any values that the request gave for the symbols. `sizes.simplify` is for reports."""
    key_rules: tuple[KeyRule, ...] = ()
    written_rules: tuple[WrittenRule, ...] = ()
    """The same as data, with their `$` values resolved."""
    huggingface_config: Mapping[str, Value] | None = None
    edits: tuple[str, ...] = ()
    """The keys of the overrides that may have made it another model than that config describes."""
    requirements: tuple[Tree, ...] = ()
    """The conditions of every `require`, over the model's symbols, which the model checks as it runs."""
    later_calls: Mapping[str, str] = field(default_factory=dict)
    """By path, the keys of the layers that an earlier node with the same `attribute` owns."""
    weights_only: bool = False
    """Whether it has no forward. Then no graph or step has inputs or outputs."""
    has_tensor_parallel: bool = False
    """Whether any of its graphs has a `tensor_parallel`."""

    @property
    def macs(self) -> Cost:
        return rewrite(self.root.totals.macs, self.sizes.simplify, self.sizes)

    @property
    def frozen_parameter_count(self) -> int:
        frozen = (tensor for tensor in self.tensors if tensor.weight.frozen) if self.root.totals.has_frozen else ()
        return sum(math.prod(tensor.weight.shape) for tensor in frozen)

    def owner_of(self, key: str) -> str:
        """The key that a module has under its owner, if it or one around it is shared, and otherwise its own."""
        shared = next((prefix for prefix in prefixes(key) if prefix in self.shared), None) if self.shared else None
        return key if shared is None else self.owner_of(self.shared[shared] + key[len(shared) :])

    def walk(self) -> Iterator[Placed]:
        """Every layer and formula, in running order."""
        for step in self.root.steps:
            yield from place(step)

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        """Those of the state dict."""
        return tuple(tensor for tensor in self.all_tensors if tensor.weight.persistent)

    @cached_property
    def unstored(self) -> tuple[Tensor, ...]:
        """The spec's non-persistent buffers."""
        return tuple(tensor for tensor in self.all_tensors if not tensor.weight.persistent)

    @cached_property
    def all_tensors(self) -> tuple[Tensor, ...]:
        owned: dict[str, tuple[Weight, Placed]] = {}
        aliases: dict[str, list[str]] = {}
        for placed in self.walk():
            if not isinstance(placed.operation, Layer) or placed.path in self.later_calls:
                continue
            for weight in placed.operation.weights:
                key = join(placed.key, weight.name)
                owner = self.aliases.get(key, key)
                aliases.setdefault(owner, []).extend([key, *(join(placed.key, name) for name in weight.aliases)])
                if owner == key:
                    owned[key] = weight, placed
        return tuple(
            Tensor(key, weight.dtype or self.dtype, weight, tuple(k for k in aliases[key] if k != key), placed)
            for key, (weight, placed) in owned.items()
        )

    @cached_property
    def renamed(self) -> Mapping[str, str]:
        """The keys of nodes whose ids could not be attributes, by path."""
        keeping = (placed for placed in self.walk() if isinstance(placed.operation, Layer))
        return {p.path: p.key for p in keeping if p.path.replace("/", ".") != p.key or "." in p.step.id}

    @cached_property
    def plugins(self) -> tuple[Plugin, ...]:
        used = (p.operation.component.plugin() for p in self.walk() if isinstance(p.operation, Layer))
        return tuple(sorted({plugin for plugin in used if plugin}))

    @property
    def portable(self) -> bool:
        """Whether the stored tensors can be made without torch, and so have the same bytes on any CPU."""
        return not any(isinstance(tensor.weight.initialiser, Constructed | Computed) for tensor in self.tensors)


def place(step: Step, path: str = "", key: str = "") -> Iterator[Placed]:
    """The layers and formulas within a step whose parent has this path and key."""
    path, key = join(path, step.id), join(key, step.attribute)
    if isinstance(step.operation, Layer | Expression):
        yield Placed(path, key, step.operation, step)
    for inner in step.contents:
        yield from place(inner, path, key)


def first_calls(steps: Sequence[Step]) -> Iterable[Step]:
    """Without the steps that call the module of an earlier one."""
    owners: dict[str, Step] = {}
    return [step for step in steps if owners.setdefault(step.attribute, step) is step]


def total(steps: Sequence[Step]) -> Totals:
    parts = [step.operation.totals for step in steps if step.operation]
    # The first row is the graph or repeat itself.
    nodes, parameters, weight_bytes, macs, gaps, frozen, sharing, depths, experts = zip(Totals(), *parts, strict=True)
    has_sharing = any(sharing) or any(any(map(attrgetter(key), steps)) for key in _SHARING)
    sums = sum(nodes), sum(parameters), sum(weight_bytes), add_up(Counter(macs))
    return Totals(*sums, any(gaps), any(frozen), has_sharing, max(depths), any(experts))


def join(outer: str, inner: str) -> str:
    return f"{outer}.{inner}" if outer and inner else outer or inner


def prefixes(path: str) -> Iterator[str]:
    """`a`, `a.b` and `a.b.c`, for the last."""
    return accumulate(path.split("."), join)


def describe_contract(contract: Contract) -> str:
    shape = contract.shape
    return f"{contract.dtype or ''}{format_shape(shape) if isinstance(shape, tuple) else shape or ''}"
