"""The forward pass: gives each value a placement, once for each distinct use of a block."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from modelkiln_service.analysis.resolve.path_rules import PathRules, descend
from modelkiln_service.analysis.tensor_parallel.entries import Entries
from modelkiln_service.analysis.tensor_parallel.formulas import place_formula, whole_flow
from modelkiln_service.analysis.tensor_parallel.layers import place_layer
from modelkiln_service.analysis.tensor_parallel.placement import Counts, Flow, Shard, Value, wrong
from modelkiln_service.analysis.tensor_parallel.sites import Findings, Site, type_name
from modelkiln_service.analysis.tensor_parallel.styles import apply_style
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.plan.model import (
    Copies,
    Expression,
    Graph,
    Layer,
    Operand,
    Operation,
    Ref,
    Repeat,
    SizeOf,
    Step,
    join,
    refs_in,
)
from modelkiln_service.plan.tensor_parallel import Count, Entry, Split, Style
from modelkiln_service.shapes import Constraints, DType
from modelkiln_service.shapes.budget import SearchBudget
from modelkiln_service.shapes.checker import Checker


@dataclass(slots=True)
class PlacedStep:
    """A step of a graph, or one copy of a repeat."""

    step: Step
    operation: Operation
    path: str
    key: str
    """Like `path`, from its graph."""
    results: Mapping[str, Ref]
    reaching: PathRules
    entry: Entry | None
    split: Split | None = None
    flow: Flow = field(default_factory=Flow)
    inner: PlacedGraph | None = None
    meets_shard: bool = False


class PlacedGraph(NamedTuple):
    graph: Graph
    steps: list[PlacedStep]
    values: dict[Ref, Value]
    """Without those that depend on a node with an error."""
    has_experts: bool


@dataclass
class Propagation:
    constraints: Constraints
    dtype: DType
    findings: Findings
    entries: Entries = field(default_factory=Entries)
    graphs: dict[Hashable, PlacedGraph] = field(default_factory=dict)
    searched: set[Hashable] = field(default_factory=set)

    def place_graph(self, graph: Graph, inputs: Mapping[str, Value], reaching: PathRules, site: Site) -> PlacedGraph:
        key = (graph, reaching, *((name, each.shard, each.has_gradient) for name, each in inputs.items()))
        if key not in self.graphs:
            steps = list(self._steps(graph, self.entries.within(graph, reaching), site))
            has_experts = any(each.entry and each.entry.style is Style.EXPERTS for each in steps)
            values = {Ref(name): value._replace(name=name) for name, value in inputs.items()}
            self.graphs[key] = placed = PlacedGraph(graph, steps, values, has_experts)
            for each in steps:
                self._add(each, placed, site.at(graph, each.path, each.step))
        return self.graphs[key]

    def match_entries(self, graph: Graph, reaching: PathRules) -> None:
        """Only finds which entries match a node."""
        if (graph, reaching) not in self.searched:
            self.searched.add((graph, reaching))
            for each in self._steps(graph, self.entries.within(graph, reaching), Site()):
                if isinstance(each.operation, Graph):
                    self.match_entries(each.operation, each.reaching)

    def _steps(self, graph: Graph, rules: PathRules, site: Site) -> Iterator[PlacedStep]:
        for outer in graph.steps:
            is_repeat = isinstance(outer.operation, Repeat)
            path, key, base = (outer.id, outer.attribute, descend(rules, outer.id)) if is_repeat else ("", "", rules)
            if outer.operation and is_repeat and (entry := self.entries.decide(base, outer.operation)):
                problem = Problem(Code.INVALID_PLAN, "is a repeat, and takes no style", f"write {entry.pattern}.*")
                self.findings.report(site.at(graph, path, outer), problem)
            for index, step in enumerate(outer.contents if is_repeat else [outer]):
                assert step.operation
                reaching = descend(base, step.id, type_name(step))
                results = {port: Ref(outer.id, port, index if is_repeat else None) for port in step.operation.outputs}
                entry = self.entries.decide(reaching, step.operation) if reaching else None
                place = join(path, step.id), join(key, step.attribute)
                yield PlacedStep(step, step.operation, *place, results, reaching, entry)

    def _add(self, each: PlacedStep, placed: PlacedGraph, site: Site) -> None:
        values, operands = placed.values, each.step.inputs
        read = [ref for operand in operands.values() for ref in _refs_read(operand)]
        if not all(ref in values for ref in read):
            return
        counts: Counts = []
        try:
            shards = self._place(each, placed, site, counts)
        except Problem as problem:
            self.findings.report(site, problem, [str(values[ref]) for ref in read if values[ref].shard][:8])
            return
        self.findings.counts += [Count(*count, site.path, site.origin) for count in counts]
        flowing = each.flow.inherited | each.flow.partial | each.flow.complete
        has_gradient = each.operation.totals.parameters > 0 or any(
            values[ref].has_gradient
            for port, operand in operands.items()
            for ref in refs_in(operand)
            if port in flowing or each.split or values[ref].shard
        )
        for port, shard in shards.items():
            tensor, ref = each.operation.outputs[port], each.results[port]
            if each.inner and not each.split:
                has_gradient = each.inner.values[each.inner.graph.results[port]].has_gradient
            name = each.path if len(shards) == 1 else f"{each.path}.{port}"
            values[ref] = Value(name, tensor, shard, has_gradient and tensor.dtype.is_floating)

    def _place(self, each: PlacedStep, placed: PlacedGraph, site: Site, counts: Counts) -> Mapping[str, Shard | None]:
        """By output port."""
        operation, values = each.operation, placed.values
        inputs = {port: values[ref] for port, ref in each.step.inputs.items() if isinstance(ref, Ref)}
        each.meets_shard = any(values[ref].shard for operand in each.step.inputs.values() for ref in refs_in(operand))
        if each.entry:
            each.split, shard = apply_style(each.entry, operation, inputs, counts)
            if each.entry.style is Style.GATHERED and isinstance(operation, Graph):
                whole = {port: value._replace(shard=None) for port, value in inputs.items()}
                if any(self._block(each, operation, whole, site).values()) or (each.inner and each.inner.has_experts):
                    raise wrong("is gathered, and has experts or gives a shard", "gather only what is whole within")
            return dict.fromkeys(operation.outputs, shard)
        if isinstance(operation, Expression):
            return self._formula(each, operation, placed, counts)
        if opaque := next((value for value in inputs.values() if value.shard and value.shard.is_opaque), None):
            raise wrong(f"is given {opaque.shard}", "keep dispatch, grouped_mm and combine in one block")
        if isinstance(operation, Graph):
            return self._block(each, operation, inputs, site)
        assert isinstance(operation, Layer)
        whole_ports = frozenset(port for port, value in inputs.items() if value.shard is None)
        each.flow = Flow(partial=whole_ports) if each.meets_shard else Flow(whole_ports)
        return dict.fromkeys(operation.outputs, place_layer(operation, inputs, counts) if each.meets_shard else None)

    def _block(
        self, each: PlacedStep, graph: Graph, inputs: Mapping[str, Value], site: Site
    ) -> dict[str, Shard | None]:
        each.inner = inner = self.place_graph(graph, inputs, each.reaching, site)
        shards = {port: inner.values[ref].shard for port, ref in graph.results.items() if ref in inner.values}
        if inner.has_experts and any(shard and shard.routing for shard in shards.values()):
            raise wrong("gives out the rows of this rank's experts", "combine them within the block")
        return shards

    def _formula(
        self, each: PlacedStep, expression: Expression, placed: PlacedGraph, counts: Counts
    ) -> dict[str, Shard | None]:
        operands = {port: _operand(operand, placed.values) for port, operand in each.step.inputs.items()}
        if not (each.meets_shard or placed.has_experts):
            each.flow = whole_flow(expression.formula)
            return dict.fromkeys(expression.outputs)
        checker = Checker(constraints=self.constraints, dtype=self.dtype)
        with self.constraints.trial(SearchBudget()):
            shards, each.flow = place_formula(
                expression.formula, operands, checker, counts, has_experts=placed.has_experts
            )
        return dict(zip(expression.outputs, shards, strict=True))


def _operand(operand: Operand, values: Mapping[Ref, Value]) -> Any:
    if not isinstance(operand, SizeOf):
        return [values[ref] for ref in operand.refs] if isinstance(operand, Copies) else values[operand]
    source = values[operand.ref]
    if source.shard and source.shard.axis == operand.axis % source.type.rank:
        message = f"reads {operand.name} from the split axis of {source.name}, where it is only this rank's share"
        raise wrong(message, "take the size from a tensor that is whole")
    return source.type.shape[operand.axis]


def _refs_read(operand: Operand) -> tuple[Ref, ...]:
    return (operand.ref,) if isinstance(operand, SizeOf) else refs_in(operand)
