"""One node of a graph: whether it runs, how often, what it is, and what it then gives."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from modelkiln_service.analysis.checks import contracts, yaml_words
from modelkiln_service.analysis.checks.hints import hint_for
from modelkiln_service.analysis.context import AnalysisContext
from modelkiln_service.analysis.errors import AlreadyReported
from modelkiln_service.analysis.expressions import FormulaScope
from modelkiln_service.analysis.graph.ports import Results, Wired, Wires, bind_ports
from modelkiln_service.analysis.graph.skipped_nodes import handed_on, ports_if_it_ran
from modelkiln_service.analysis.graph.weight_sharing import with_share_resolved
from modelkiln_service.analysis.graph.wiring import WiredNode, inputs_of
from modelkiln_service.analysis.layers import configure, use_layer
from modelkiln_service.analysis.resolve import definitions, roles
from modelkiln_service.analysis.resolve.initialisers import start_inits
from modelkiln_service.analysis.resolve.namespaces import Definition, Namespace
from modelkiln_service.analysis.resolve.params import Choice, read_choice, type_name
from modelkiln_service.analysis.resolve.path_rules import PathRules, Rule, arrived, descend
from modelkiln_service.analysis.resolve.scope import Scope
from modelkiln_service.catalog.builtin import Builtin
from modelkiln_service.catalog.component import Port
from modelkiln_service.diagnostics import Code, Problem, Problems
from modelkiln_service.formulas import names_within
from modelkiln_service.plan.model import (
    Graph,
    Layer,
    Operand,
    Operation,
    Ref,
    Repeat,
    Step,
    describe_contract,
    join,
    total,
)
from modelkiln_service.registry import ROLES
from modelkiln_service.shapes import TensorType
from modelkiln_service.spec.model import Value

UseBlock: TypeAlias = Callable[
    [AnalysisContext, Namespace, Mapping[str, Value], Mapping[str, Wired], PathRules, str], Graph
]


@dataclass(slots=True)
class Use:
    """A node, or one copy of a repeated node, while it is worked out."""

    wired: WiredNode
    path: str
    scope: Scope
    path_rules: PathRules = ()
    overrides: Sequence[Rule] = ()
    wires: Wires = ()
    previous: Results | None = None
    """The copy before, in a chain."""
    kind: str = "formula"
    inputs: Mapping[str, Wired] = field(default_factory=dict)
    operands: Mapping[str, Operand] | None = None


def _is_retyped(use: Use) -> bool:
    is_overridden = any(rule.target == "type" and not rule.sets_param for rule in use.overrides)
    return is_overridden or (use.wired.node.type or "").startswith("$")


def _as_written(use: Use) -> yaml_words.Given:
    node = use.wired.node
    own = {name: (value, node.origin.at("params", name)) for name, value in node.params.items()}
    return own | {rule.target: (rule.value, rule.origin) for rule in use.overrides if rule.sets_param}


class _Twin(NamedTuple):
    """A plain layer with one result, which passed without a word."""

    layer: Layer
    wire_of_port: Sequence[tuple[str, int]]
    output: str
    tensor: TensorType


@dataclass
class NodeAnalyser:
    """Adds the nodes of one graph, in running order."""

    context: AnalysisContext
    namespace: Namespace
    scope: Scope
    path: str
    path_rules: PathRules
    inputs: Sequence[Wired]
    values: dict[str, Results]
    use_block: UseBlock
    twins: dict[Hashable, _Twin] = field(default_factory=dict)

    def add(self, wired: WiredNode) -> Step | None:
        """The node's step, unless it only hands a value on.

        Most nodes of a large flat graph are the twin of an earlier one, and then cost a lookup.
        """
        node, values = wired.node, self.values
        if not wired.is_plain or wired.broken or self.path_rules:
            return self._work_out(wired)
        wires = []
        key: tuple[object, ...] = (node.type, node.id is None, repr(node.params), wired.wanted)
        for name, rest, port in wired.links:
            source = values[name].default
            if rest or source is None or source.type is None:
                return self._work_out(wired)
            wires.append(source.ref)
            key += (port, source.type)
        twin = self.twins.get(key)
        if twin is None:
            remarks = self.context.remarks
            step = self._work_out(wired)
            if step and isinstance(step.operation, Layer) and self.context.remarks == remarks:
                self._remember(key, step, step.operation, wires)
            return step
        layer, order, output, tensor = twin
        result = Wired(Ref(wired.id, output), tensor, join(self.path, wired.id))
        values[wired.id] = Results(wired.id, {output: result}, result)
        return Step(wired.id, wired.attribute, layer, {port: wires[position] for port, position in order}, node)

    def _remember(self, key: tuple[object, ...], step: Step, layer: Layer, wires: Sequence[Ref]) -> None:
        positions: dict[Operand, int] = {ref: position for position, ref in enumerate(wires)}
        # Where one value feeds two ports, nothing tells which wire went to which.
        if (
            len(positions) == len(wires)
            and len(layer.outputs) == 1
            and "$" not in f"{step.node.type}{step.node.params}"
        ):
            ((output, tensor),) = layer.outputs.items()
            self.twins[key] = _Twin(
                layer, [(port, positions[ref]) for port, ref in step.inputs.items()], output, tensor
            )

    def _work_out(self, wired: WiredNode) -> Step | None:
        node = wired.node
        use = Use(wired, join(self.path, wired.id), self.scope, kind=node.type or "formula")
        step: Step | None = None
        try:
            if wired.broken:
                raise AlreadyReported
            use.wires = [(port, each) for name, rest, port in wired.links for each in self.values[name].read_all(rest)]
            if self.path_rules:
                use.path_rules = descend(self.path_rules, wired.id, type_name(node.type, use.scope))
                use.overrides = arrived(use.path_rules, "override")
            count = self._setting(use, "repeat", node.repeat)
            step, results = self._once(use) if count is None else self._repeat(use, count)
            if node.expect:
                self._check_expectation(use, results)
        except (Problem, AlreadyReported) as error:
            self._report(use, error)
            results = Results.failed(wired.id, use.path)
            if step is None:
                step = Step(wired.id, wired.attribute, None, self._edges(use), node)
        self.values[wired.id] = results
        return step

    def _report(self, use: Use, error: Exception) -> None:
        if isinstance(error, Problem):
            for problem in error:
                problem.hint = hint_for(problem, use.wired.node, use.overrides, self.context, self.namespace, use.scope)
            overrides = {rule.target: rule.origin for rule in use.overrides}
            self.context.report_node(error, use.wired.node, use.path, use.kind, use.inputs, overrides)

    def _edges(self, use: Use) -> dict[str, Operand]:
        """What a failed node reads, so that it can still be drawn."""
        if use.inputs and not use.wired.formula:  # A formula stops gathering at its first failed operand.
            return {port: wired.ref for port, wired in use.inputs.items()}
        defaults = {name: self.values[name].default for name in use.wired.needs if name in self.values}
        return {name: wired.ref if (wired := defaults.get(name)) else Ref(name) for name in use.wired.needs}

    def _overridden(self, use: Use, name: str, value: Value) -> Value:
        for rule in use.overrides:
            if rule.target == name and not rule.sets_param:
                self.context.rules[rule] = True
                value = rule.value
        return value

    def _setting(self, use: Use, name: str, value: Value) -> Value:
        value = self._overridden(use, name, value)
        return use.scope.resolve_fixed(value, name) if isinstance(value, str | dict) else value

    def _once(self, use: Use, index: int | None = None) -> tuple[Step | None, Results]:
        wired = use.wired
        self.context.spend(wired.node.origin, use.path, 0 if index is None else 1)
        operation: Operation | None = None
        when = self._setting(use, "when", wired.node.when)
        if isinstance(when, str) and not use.scope.role_of(str(wired.node.when)):
            message = f"has when {when!r:.80}, which is not true or false"
            raise Problem(Code.INVALID_PARAM, message, "write true, false or a $ value", "when")
        written = self._setting(use, "type", wired.node.type) if when else None
        if wired.node.init and (written is not None or (when and wired.formula)):
            use.path_rules += start_inits(self.context, wired.node.init, wired.node.origin.at("init"), use.scope)
        if written is not None:
            operation = self._component(use, read_choice(written, "type"))
        elif when and wired.formula and not any(rule.target == "type" for rule in use.overrides):
            operation = self._formula(use)
            if operation is None and index is None:
                return None, Results(wired.id, {}, Wired(Ref(wired.id), None, use.path))
        if operation is None:
            return (None, self._handed_on(use)) if index is None else self._placeholder(use, index)
        operands = {port: each.ref for port, each in use.inputs.items()} if use.operands is None else use.operands
        name, attribute = (wired.id, wired.attribute) if index is None else (str(index), str(index))
        if wired.node.share:
            yaml_words.check_share(self.context, wired.node, use.path)
        step = Step(name, attribute, operation, operands, with_share_resolved(wired.node, use.scope))
        if isinstance(operation, Graph) and operation.failed:
            return step, Results.failed(wired.id, use.path)
        return step, Results.of(step, wired.id, use.path, index)

    def _placeholder(self, use: Use, index: int) -> tuple[Step, Results]:
        """Stands for a skipped copy, so that the copies after it keep their numbers."""
        wired, handed = use.wired, self._handed_on(use)
        use.wires, use.previous = [(None, handed.read(""))], None
        layer = self._layer(use, definitions.built_in(self.context, "Identity"), {})
        node = wired.node._replace(share=None, tie=None, outputs=())
        step = Step(str(index), str(index), layer, {port: each.ref for port, each in use.inputs.items()}, node)
        results = Results.of(step, wired.id, use.path, index)
        return step, replace(handed, ports=results.ports, default=results.default)

    def _repeat(self, use: Use, count: Value) -> tuple[Step | None, Results]:
        wired = use.wired
        if type(count) not in (int, float) or count < 0 or count % 1:
            message = f"has repeat {count!r:.80}, which should be a whole number, 0 or more"
            raise Problem(Code.INVALID_PARAM, message, param="repeat")
        if count > self.context.limits.max_nodes:
            raise self.context.too_many_nodes(wired.node.origin.at("repeat"), use.path)
        when = self._overridden(use, "when", wired.node.when)
        is_switched_whole = "index" not in names_within(when, self.context.limits)
        if count == 0 or (is_switched_whole and not self._setting(use, "when", when)):
            return None, replace(self._handed_on(use), copies=())
        path_rules = descend(self.path_rules, wired.id)
        copies: list[Step] = []
        results: list[Results] = []
        nodes = 0
        for index in range(int(count)):
            previous = results[-1] if results and wired.node.chain else None
            copy = Use(wired, f"{use.path}.{index}", use.scope.at(index), wires=use.wires, previous=previous)
            copy.kind = use.kind
            if self.path_rules:
                copy.path_rules = descend(path_rules, str(index), type_name(wired.node.type, copy.scope))
                inherited = (rule for rule in use.overrides if "@" not in rule.key)
                copy.overrides = list(dict.fromkeys([*inherited, *arrived(copy.path_rules, "override")]))
            try:
                step, result = self._once(copy, index)
            except (Problem, AlreadyReported) as error:
                self._report(copy, error)
                step = Step(str(index), str(index), None, self._edges(copy), wired.node)
                result = Results.failed(wired.id, copy.path)
            assert step is not None
            copies.append(step)
            results.append(result)
            if step.operation is None or not result.ports:
                break
            nodes += step.operation.totals.nodes
            if nodes > self.context.limits.max_nodes:
                raise self.context.too_many_nodes(wired.node.origin.at("repeat"), use.path)
        last = results[-1]
        outputs = {port: each.type for port, each in last.ports.items() if each.type}
        repeat = Repeat(tuple(copies), outputs, total(copies))
        step = Step(wired.id, wired.attribute, repeat, copies[0].inputs, wired.node)
        default = last.default and last.default._replace(producer=use.path)
        return step, replace(last, default=default, copies=results if last.ports else None)

    def _handed_on(self, use: Use) -> Results:
        ports = (
            ports_if_it_ran(self.context, self.namespace, use.scope, use.wired.node.type) if len(use.wires) > 1 else []
        )
        return handed_on(use.wired, use.path, use.wires, ports, use.previous, self.values)

    def _formula(self, use: Use) -> Operation | None:
        wired = use.wired
        assert wired.formula
        local = {port or "x": each for port, each in use.wires}
        if len(local) < len(use.wires):
            raise Problem(Code.WRONG_INPUTS, "has several inputs without names", "name them: inputs: {a: ..., b: ...}")
        scope = FormulaScope(self.context, use.scope, self.values, local, self.inputs, self._chained(use, local))
        use.inputs = scope.read
        expression, use.operands, warnings = scope.bind(wired.formula)
        for warning in warnings:
            self._report(use, warning)
        return expression

    def _chained(self, use: Use, local: Mapping[str, Wired]) -> dict[str, Wired]:
        """What a formula reads from the copy before: its first result, and any that is named like an operand."""
        wired, previous = use.wired, use.previous
        if previous is None:
            return {}
        if not local and wired.first_operand:
            self.values[wired.first_operand].read(wired.first_port)  # `parts[0]` must be written as a ref here.
        first = next(iter(local), "") or join(wired.first_operand, wired.first_port)
        named = {name: each for name, each in previous.other_names.items() if name in local or name in wired.needs}
        return {first: previous.default or next(iter(previous.ports.values()))} | named

    def _component(self, use: Use, choice: Choice) -> Operation:
        node = use.wired.node
        use.kind = choice.name
        slot_role = use.scope.role_of(node.type) if node.type and node.type.startswith("$") else None
        definition = definitions.find(self.context, self.namespace, choice.name, slot_role)
        if definition.role and not slot_role:
            definition = definitions.best_fit(self.context, definition, node.params)
        if definition.name != choice.name:
            use.kind = definition.name
            self._report(use, Problem(Code.TYPE_CASE, f"has its type written as {choice.name}", f"write {use.kind}"))
        params = self._params(use, definition)
        # A slot value's params beat the node's, but not an override, which would then do nothing.
        overridden = {rule.target for rule in use.overrides if rule.sets_param and rule.target in params}
        choice = choice._replace(params={key: item for key, item in choice.params.items() if key not in overridden})
        role = ROLES.get(definition.role or "")
        if role:
            use.inputs = self._bind(use, role.inputs) if len(use.wires) <= len(role.inputs) else {}
            params = roles.contract_params(self.context, role, params, choice.params, use.inputs.get("x"))
            if isinstance(definition.target, Namespace):
                params = roles.fit_block(role, definition.target.block, params, use.inputs)
        elif choice.params:
            params = {**params, **choice.params}
        operation: Operation
        if isinstance(definition.target, Namespace):
            yaml_words.check_given(self.context, definition.target.block, _as_written(use), use.path)
            operation = self._block(use, definition.target, params)
        else:
            operation = self._layer(use, definition, params)
            if not isinstance(operation.component, Builtin):
                yaml_words.check_given(self.context, None, _as_written(use), use.path)
        if role and operation.outputs and (x := next(iter(use.inputs.values())).type):
            roles.check_result(self.context, role, params, x, next(iter(operation.outputs.values())))
        if node.id is None and operation.totals.weight_bytes:
            hint = "give it an id: its weights are seeded by its name, which changes if a node is added before it"
            self._report(use, Problem(Code.UNNAMED_WEIGHTS, "has weights and no id", hint))
        return operation

    def _params(self, use: Use, definition: Definition) -> Mapping[str, Value]:
        params = use.wired.node.params
        if use.overrides:
            known = set(definition.param_names)
            retyped = {rule for rule in use.overrides if rule.target == "type" and not rule.sets_param}
            # A replacement may be built around what it replaces, and must not be replaced in turn.
            use.path_rules = tuple(path_rule for path_rule in use.path_rules if path_rule.rule not in retyped)
            params = {name: value for name, value in params.items() if name in known or not retyped}
            for rule in use.overrides:
                if rule.sets_param and (rule.target in known or not rule.is_pattern):
                    self.context.rules[rule] = True
                    params[rule.target] = rule.value
        if not params or "$" not in repr(params):
            return params
        resolved, problems = {}, []
        for name, value in params.items():
            try:
                resolved[name] = use.scope.resolve_fixed(value, name)
            except Problem as problem:
                problems.append(problem)
        if problems:
            raise Problems(problems)
        return resolved

    def _bind(self, use: Use, ports: Sequence[Port]) -> dict[str, Wired]:
        # Where a slot or an override makes the node a Parameter, its inputs were written for other types.
        if not ports and (use.wired.node.inputs is None or _is_retyped(use)):
            return {}
        bound = bind_ports(ports, use.wires)
        if use.previous and bound:
            bound[next(iter(bound))] = use.previous.read("")
            carried = use.previous.by_name
            bound |= {port.name: carried[port.name] for port in ports if port.name in carried}
            bound = bind_ports(ports, list(bound.items()))
        return bound

    def _layer(self, use: Use, definition: Definition, params: Mapping[str, Value]) -> Layer:
        assert not isinstance(definition.target, Namespace)
        component = configure(self.context, definition.target, params)
        use.inputs = self._bind(use, component.ports())
        wanted = use.wired.wanted
        if named := len(use.wired.node.outputs):
            wanted |= {*component.output_ports[:named], str(named - 1)}
        layer, warnings = use_layer(self.context, component, use.inputs, wanted, use.path_rules)
        for warning in warnings:
            self._report(use, warning)
        return layer

    def _block(self, use: Use, block: Namespace, params: Mapping[str, Value]) -> Graph:
        use.inputs = self._bind(use, [Port(each.name, each.optional) for each in inputs_of(block.block)])
        outer_site = self.context.borrowed_at
        if block.is_borrowed != self.namespace.is_borrowed:
            self.context.borrowed_at = use.wired.node.origin if block.is_borrowed else None
        try:
            return self.use_block(self.context, block, params, use.inputs, use.path_rules, use.path)
        finally:
            self.context.borrowed_at = outer_site

    def _check_expectation(self, use: Use, results: Results) -> None:
        contract, result = use.wired.node.expect, results.read("")
        assert contract
        if result.type is None:
            contracts.give_up(contract, self.scope)
        elif reason := contracts.check(contract, result.type, result.ref, self.scope):
            expected, actual = describe_contract(contract), str(self.context.plain(result.type))
            message = f"gives {actual}, where {expected} is expected: {reason}"
            raise Problem(Code.CONTRACT_BROKEN, message, expected=expected, actual=actual)
