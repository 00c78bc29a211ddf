"""Analyses one use of a block into a Graph: binds its params, checks its contracts, and adds its nodes in order."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from modelkiln.syntax import ALL_COPIES
from modelkiln_service.analysis.components import ComponentAnalyser
from modelkiln_service.analysis.context import AlreadyReported, AnalysisContext, Inputs, Params, PathRule, TypedRef
from modelkiln_service.analysis.graph.ports import NodeOutputs
from modelkiln_service.analysis.graph.weight_index import WeightIndex
from modelkiln_service.analysis.graph.weight_sharing import resolve_ties, tie_targets
from modelkiln_service.analysis.graph.wirer import wire
from modelkiln_service.analysis.graph.wiring import Wiring
from modelkiln_service.analysis.nodes import NodeAnalyser
from modelkiln_service.analysis.requirements import meet_requirements
from modelkiln_service.analysis.resolve import contracts, definitions
from modelkiln_service.analysis.resolve.contracts import inputs_of
from modelkiln_service.analysis.resolve.definitions import Namespace
from modelkiln_service.analysis.resolve.params import bind_params, params_key, size_dependent
from modelkiln_service.analysis.resolve.path_rules import PathRules
from modelkiln_service.analysis.resolve.plan_entries import read_entries
from modelkiln_service.analysis.resolve.scope import FAILED, Scope
from modelkiln_service.analysis.resolve.weight_settings import with_settings
from modelkiln_service.catalog import LAYERS
from modelkiln_service.diagnostics import Code, DiagnosticError, Problem, Problems
from modelkiln_service.plan.model import Graph, Ref, Step, describe_contract, join, total
from modelkiln_service.spec.model import Block, Input, Output, Param

_SHAPE_ERRORS = (Code.SHAPE_MISMATCH, Code.CONTRACT_BROKEN)
_MOST_OPEN_AXES = 4


@dataclass
class BlockAnalyser:
    """Memoises each block's wiring, and its graph for each set of params, input types and path rules."""

    context: AnalysisContext
    wirings: dict[Namespace, Wiring] = field(default_factory=dict)
    graphs: dict[Hashable, Graph] = field(default_factory=dict)

    @contextmanager
    def trial(self) -> Iterator[BlockAnalyser]:
        with self.context.trial() as context:
            yield BlockAnalyser(context, self.wirings)

    def use_block(
        self, namespace: Namespace, params: Params, inputs: Inputs, path_rules: PathRules, path: str
    ) -> Graph:
        """Raises `Problem` for what is the caller's fault. Mistakes within the block are reported where they are."""
        context = self.context
        key = (namespace, params_key(params), tuple((port, wired.type) for port, wired in inputs.items()), path_rules)
        graph = self.graphs.get(key)
        if context.depth + (graph.totals.depth if graph else 1) > context.limits.max_nesting:
            message = f"nests blocks more than {context.limits.max_nesting} deep"
            hint = "a block that contains itself needs a `when` that ends the recursion"
            if namespace.block.name in LAYERS:
                hint = f"the block {namespace.block.name} hides the layer of that name, even within itself: rename it"
            raise context.past_limit(namespace.block.origin, path, message, "max_nesting", hint)
        if graph is None:
            is_as_written = all(each.kind != "override" for each in path_rules)
            if is_as_written and definitions.min_nodes(context, namespace) > context.limits.max_nodes:
                raise context.too_many_nodes(namespace.block.origin, path)
            scope = _scope_for(context, namespace, params)
            meet_input_contracts(context, namespace.block, inputs, scope)
            _bind(
                context,
                namespace,
                [each for each in namespace.block.params if each.name not in scope.params],
                {},
                scope,
            )
            first_new = len(context.diagnostics)
            context.depth += 1
            graph = self.build_graph(namespace, scope, inputs, path_rules, path)
            context.depth -= 1
            graph = self.graphs[key] = replace(graph, totals=graph.totals._replace(depth=graph.totals.depth + 1))
            if not context.is_trial and any(each.code in _SHAPE_ERRORS for each in context.diagnostics[first_new:]):
                self._blame_params(namespace, params, inputs, path_rules, path, first_new)
        return graph

    def build_graph(
        self,
        namespace: Namespace,
        scope: Scope,
        inputs: Inputs,
        path_rules: PathRules,
        path: str,
        overrides: Sequence[PathRule] = (),
    ) -> Graph:
        """`overrides` are those of the model's own `init`, `trainable` and `tensor_parallel`."""
        context, block = self.context, namespace.block
        context.spend(block.origin, path, len(block.nodes))
        wiring = self.wirings.get(namespace) or wire(context, namespace, path)
        # A trial's diagnostics are thrown away, so the real run must come upon them again.
        if not context.is_trial:
            self.wirings[namespace] = wiring
        own: dict[str, TypedRef] = {}
        for name in (each.name for each in wiring.inputs):
            own[name] = (
                replace(inputs[name], ref=Ref(name)) if name in inputs else TypedRef(Ref(name), None, join(path, name))
            )
        values = {name: NodeOutputs(name, {}, wired) for name, wired in own.items()}
        path_rules = with_settings(context, path_rules, block, overrides, scope)
        components = ComponentAnalyser(context, namespace, self.use_block)
        analyser = NodeAnalyser(context, components, scope, path, path_rules, list(own.values()), values)
        late_requirements = meet_requirements(context, block, scope, path) if block.require else []
        steps: list[Step] = []
        nodes, max_nodes = 0, context.limits.max_nodes
        for wired_node in wiring.order:
            if step := analyser.add(wired_node):
                steps.append(step)
                nodes += step.operation.totals.nodes if step.operation else 1
                if nodes > max_nodes:
                    raise context.too_many_nodes(step.node.origin, join(path, step.id))
        if any(step.node.tie for step in steps):
            weights = WeightIndex(steps)
            steps = [_with_ties(context, step, weights, scope, path) if step.node.tie else step for step in steps]
        results: dict[str, TypedRef] = {}
        failed = wiring.broken if context.weights_only else len(wiring.outputs) < max(len(block.outputs), 1)
        for position, (output, link) in enumerate(wiring.outputs):
            try:
                may_be_none = bool(path) and position > 0
                named = _output(context, output, values[link.name], link.rest, scope, may_be_none=may_be_none)
                if taken := [name for name in named if name in results]:
                    hint = "the items of an output that is a list are numbered: rename one of them"
                    raise Problem(Code.DUPLICATE_ID, f"needs the name {taken[0]}, which another output has", hint)
                results |= named
            except Problem as problem:
                about = f"the output {output.name}{f' of {path} ({block.name})' if path else ''}"
                details = {"expected": problem.expected, "actual": problem.actual}
                context.report_problem(output.origin, problem, about, node=path, **details)
                failed = True
            except AlreadyReported:
                failed = True
        for meet in late_requirements:
            meet()
        _warn_of_hidden_params(context, block, scope, path)
        entries = read_entries(context, block, overrides, scope)
        if entries and not namespace.from_registry:
            context.has_plan_to_search |= any(each.pattern not in values.keys() - own.keys() for each in entries)
        declared: list[Input | Output] = [*block.inputs, *block.outputs]
        return Graph(
            name=block.name,
            params={name: value for name, value in scope.params.items() if value is not FAILED},
            inputs={name: wired.type for name, wired in own.items() if wired.type},
            steps=tuple(steps),
            results={name: wired.ref for name, wired in results.items() if wired.type},
            outputs={name: wired.type for name, wired in results.items() if wired.type},
            totals=total(steps),
            contracts={each.name: each for each in declared if describe_contract(each)},
            failed=failed,
            ports=tuple(results),
            tensor_parallel=entries,
            skipped=frozenset(values.keys() - own.keys() - {step.id for step in steps} if entries else ()),
            from_registry=namespace.from_registry,
        )

    def _blame_params(
        self, namespace: Namespace, params: Params, inputs: Inputs, path_rules: PathRules, path: str, first_new: int
    ) -> None:
        """Recodes the shape errors that the most general input gives too: the block's params are at fault."""
        context = self.context
        declared = [each for each in inputs_of(namespace.block) if each.name in inputs]
        if any(each.shape is None for each in declared):
            return
        inescapable = {
            (each.node, each.field_path) for each in context.diagnostics[first_new:] if each.code in _SHAPE_ERRORS
        }
        for extra_axes in range(_MOST_OPEN_AXES + 1):
            with self.trial() as trial:
                general: dict[str, TypedRef] = {}
                try:
                    scope = _scope_for(trial.context, namespace, params)
                    for each in declared:
                        actual = inputs[each.name].type
                        dtype = actual.dtype if actual else context.dtype
                        tensor = contracts.most_general(each, each.name, scope, dtype, extra_axes)
                        general[each.name] = replace(inputs[each.name], type=tensor, known=True)
                    trial.use_block(namespace, params, general, path_rules, path)
                except (Problem, AlreadyReported, DiagnosticError):
                    return
                inescapable &= {
                    (each.node, each.field_path) for each in trial.context.diagnostics if each.code in _SHAPE_ERRORS
                }
                if not inescapable or all(contracts.has_fixed_rank(each, scope) for each in declared):
                    break
        note = f"no input that {namespace.block.name} accepts can fit: its own params are at fault"
        for index, diagnostic in enumerate(context.diagnostics[first_new:], first_new):
            if diagnostic.code in _SHAPE_ERRORS and (diagnostic.node, diagnostic.field_path) in inescapable:
                notes = (*diagnostic.notes, note)
                context.diagnostics[index] = replace(diagnostic, code=Code.BLOCK_MISCONFIGURED, notes=notes)


def _scope_for(context: AnalysisContext, namespace: Namespace, params: Params) -> Scope:
    """With the params that do not depend on the inputs."""
    block = namespace.block
    scope = Scope(context.limits, context.constraints, namespace.globals, {param.name: param for param in block.params})
    waiting = {param.name for param in size_dependent(block, params, context.limits)}
    _bind(context, namespace, [param for param in block.params if param.name not in waiting], params, scope)
    return scope


def _bind(context: AnalysisContext, namespace: Namespace, declared: list[Param], given: Params, scope: Scope) -> None:
    if problems := list(bind_params(declared, given, scope, partial(definitions.find, context, namespace))):
        raise Problems(problems)


def meet_input_contracts(context: AnalysisContext, block: Block, inputs: Inputs, scope: Scope) -> None:
    for contract in block.inputs:
        wired = inputs.get(contract.name)
        if wired and wired.type is None:
            contracts.mark_unbound(contract, scope)
        elif wired and wired.type and (reason := contracts.check(contract, wired.type, Ref(contract.name), scope)):
            expected, actual = describe_contract(contract), str(context.simplified(wired.type))
            message = f"wants {expected} for {contract.name}, and {wired.producer} gives {actual}: {reason}"
            hint = contracts.conversion_hint(contract, wired.type, scope)
            raise Problem(Code.CONTRACT_BROKEN, message, hint, port=contract.name, expected=expected, actual=actual)


def _with_ties(context: AnalysisContext, step: Step, weights: WeightIndex, scope: Scope, path: str) -> Step:
    problems = []
    try:
        targets = tie_targets(step.node, scope)
        step = step._replace(ties=resolve_ties(context, step, scope, weights))
        for name in filter(targets.__contains__, step.node.init or ()):
            tensor = name or "its tensor"
            message = f"has an init for {tensor}, which is tied to {targets[name]} and starts as that does"
            problems.append(Problem(Code.SUSPICIOUS_PARAM, message, "move the init to the tie's target"))
    except Problem as problem:
        problems.append(problem)
    except AlreadyReported:
        pass
    for each in problems:
        context.report_node(each, step.node, join(path, step.id), step.node.type or "formula", {}, {})
    return step


def _warn_of_hidden_params(context: AnalysisContext, block: Block, scope: Scope, path: str) -> None:
    """`[B, width]` binds a size of that name, where the model's param was probably meant."""
    for name, size in scope.sizes.items():
        value = scope.outer.params.get(name) if scope.outer and name not in scope.params else None
        if type(value) is int and type(size) is int and size != value:
            message = f"binds the size name {name} to {size}, which hides the model's param {name}, {value}"
            hint = f"write ${name} in the shape to demand the param's value, or choose another name"
            context.report_at(block.origin, path, Code.SUSPICIOUS_SHAPE, message, hint, block.name)


def _output(
    context: AnalysisContext, output: Output, source: NodeOutputs, rest: str, scope: Scope, *, may_be_none: bool
) -> dict[str, TypedRef]:
    wires = source.read_all(rest or ("" if source.default else ALL_COPIES))
    for wired in wires:
        if not wired.known:
            raise AlreadyReported
        if wired.type is None:
            if not may_be_none:
                hint = "only a block's outputs after its first may be"
                raise Problem(Code.WRONG_INPUTS, f"is {wired.producer}, which is always None", hint)
        elif reason := contracts.check(output, wired.type, wired.ref, scope):
            expected, actual = describe_contract(output), str(context.simplified(wired.type))
            message = f"is {actual}, where {expected} is promised: {reason}"
            raise Problem(Code.CONTRACT_BROKEN, message, expected=expected, actual=actual)
    if not wires:
        raise Problem(Code.WRONG_INPUTS, "is an empty list")
    return {output.name: wires[0]} if len(wires) == 1 else {f"{output.name}_{n}": w for n, w in enumerate(wires)}
