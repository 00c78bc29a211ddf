"""Analyses the nodes of a graph into steps, with their `when`, `repeat` and `expect`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from modelkiln.syntax import DEFAULT_INPUT
from modelkiln_service.analysis.checks import text_values
from modelkiln_service.analysis.components import ComponentAnalyser, NodeInstance
from modelkiln_service.analysis.context import AlreadyReported, AnalysisContext, TypedRef
from modelkiln_service.analysis.expressions import FormulaScope
from modelkiln_service.analysis.graph.ports import NodeOutputs
from modelkiln_service.analysis.graph.skipped_nodes import passed_through, ports_if_it_ran
from modelkiln_service.analysis.graph.weight_sharing import with_share_resolved
from modelkiln_service.analysis.graph.wiring import WiredNode
from modelkiln_service.analysis.layers import configure, use_layer
from modelkiln_service.analysis.resolve import contracts
from modelkiln_service.analysis.resolve.params import read_choice, type_name
from modelkiln_service.analysis.resolve.path_rules import PathRules, descend, matched
from modelkiln_service.analysis.resolve.scope import Scope
from modelkiln_service.analysis.resolve.weight_settings import overridden_tie, with_settings
from modelkiln_service.catalog import LAYERS
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.formulas import names_within
from modelkiln_service.plan.model import (
    Expression,
    Operands,
    Operation,
    Ref,
    Repeat,
    Step,
    describe_contract,
    join,
    total,
)
from modelkiln_service.spec.model import Value


@dataclass(slots=True)
class NodeAnalyser:
    """Adds the nodes of one graph, in running order."""

    context: AnalysisContext
    components: ComponentAnalyser
    scope: Scope
    path: str
    path_rules: PathRules
    inputs: Sequence[TypedRef]
    values: dict[str, NodeOutputs]

    def add(self, wired: WiredNode) -> Step | None:
        """The node's step, unless it only passes a value through.

        Most nodes of a large flat graph are a catalog layer with literal params, which leaves nothing to resolve.
        """
        node, name, context = wired.node, wired.id, self.context
        path = f"{self.path}.{name}" if self.path else name
        if not wired.plain or wired.broken or self.path_rules or "$" in (params_repr := repr(node.params)):
            return self._resolve_and_add(NodeInstance(wired, path, self.scope))
        kind, ports = wired.plain
        types, producers, operands = {}, {}, {}
        for port, need in zip(ports, wired.needs):  # noqa: B905 - the keyword would triple the cost of the call
            source = self.values[need].default
            if source is None or (tensor := source.type) is None or tensor.optional:
                return self._resolve_and_add(NodeInstance(wired, path, self.scope))
            types[port], producers[port], operands[port] = tensor, source.producer, source.ref
        component = None
        try:
            component = configure(context, kind, node.params, params_repr)
            layer, warnings = use_layer(context, component, types, producers, wired.wanted, ())
        except Problem as problem:
            step, self.values[name] = self._fail(self._plain_instance(wired, path, ports if component else ()), problem)
            return step
        if warnings or node.id is None:
            self.components.warn(self._plain_instance(wired, path, ports), layer, warnings)
        # `tuple.__new__` takes half the time of a named tuple's own constructor.
        step = tuple.__new__(Step, (name, wired.attribute, layer, operands, node, ()))
        if len(layer.outputs) == 1:
            (output,) = layer.outputs
            result = TypedRef(tuple.__new__(Ref, (name, output, None)), layer.outputs[output], path)
            self.values[name] = NodeOutputs(name, {output: result}, result)
        else:
            self.values[name] = NodeOutputs.of(step, name, path)
        return step

    def _plain_instance(self, wired: WiredNode, path: str, ports: Sequence[str]) -> NodeInstance:
        inputs = {port: self.values[need].read("") for port, need in zip(ports, wired.needs, strict=False)}
        return NodeInstance(wired, path, self.scope, inputs=inputs)

    def _resolve_and_add(self, use: NodeInstance) -> Step | None:
        wired, node = use.wired, use.wired.node
        step: Step | None = None
        try:
            if wired.broken:
                raise AlreadyReported
            use.wires = [(port, each) for name, rest, port in wired.links for each in self.values[name].read_all(rest)]
            if self.path_rules:
                use.path_rules = descend(self.path_rules, wired.id, type_name(node.type, use.scope))
                use.overrides = matched(use.path_rules, "override")
            count = self._setting(use, "repeat", node.repeat)
            step, self.values[wired.id] = self._once(use) if count is None else self._repeat(use, count)
            if node.expect:
                self._check_expectation(use, self.values[wired.id])
        except (Problem, AlreadyReported) as error:
            failed, self.values[wired.id] = self._fail(use, error)
            step = step or failed
        if node.expect and not self.values[wired.id].ports:
            contracts.mark_unbound(node.expect, self.scope)
        return step

    def _fail(self, use: NodeInstance, error: Exception, index: int | None = None) -> tuple[Step, NodeOutputs]:
        """Reports the error. The step has no operation, and keeps the node's edges so that it can still be drawn."""
        self.components.report(use, error)
        wired = use.wired
        edges = {port: each.ref for port, each in use.inputs.items()}
        if not edges or wired.formula:  # A formula stops gathering at its first failed operand.
            defaults = {name: self.values[name].default for name in wired.needs if name in self.values}
            edges = {name: found.ref if (found := defaults.get(name)) else Ref(name) for name in wired.needs}
        name, attribute = (wired.id, wired.attribute) if index is None else (str(index), str(index))
        return Step(name, attribute, None, edges, wired.node), NodeOutputs.failed(wired.id, use.path)

    def _overridden(self, use: NodeInstance, name: str, value: Value) -> Value:
        for rule in use.overrides:
            if rule.target == name and not rule.sets_param:
                self.context.rules[rule] = True
                value = rule.value
        return value

    def _setting(self, use: NodeInstance, name: str, value: Value) -> Value:
        value = self._overridden(use, name, value) if use.overrides else value
        return use.scope.resolve_fixed(value, name) if isinstance(value, str | dict) else value

    def _once(self, use: NodeInstance, index: int | None = None) -> tuple[Step | None, NodeOutputs]:
        wired = use.wired
        self.context.spend(wired.node.origin, use.path, 0 if index is None else 1)
        when = self._setting(use, "when", wired.node.when)
        if isinstance(when, str) and not use.scope.role_of(str(wired.node.when)):
            message = f"has when {when!r:.80}, which is not true or false"
            raise Problem(Code.INVALID_PARAM, message, "write true, false or a $ value", "when")
        written = self._setting(use, "type", wired.node.type) if when else None
        if written is not None:
            return self._step(use, self.components.operation(use, read_choice(written, "type")), index)
        if when and wired.formula and not any(rule.target == "type" for rule in use.overrides):
            # It has no weights, so these can only be reported as matching nothing.
            with_settings(self.context, (), wired.node, (), use.scope)
            expression, operands = self._formula(use)
            if expression:
                return self._step(use, expression, index, operands)
            if index is None:
                return None, NodeOutputs(wired.id, {}, TypedRef(Ref(wired.id), None, use.path))
        return (None, self._passed_through(use)) if index is None else self._placeholder(use, index)

    def _step(
        self, use: NodeInstance, operation: Operation, index: int | None = None, operands: Operands | None = None
    ) -> tuple[Step, NodeOutputs]:
        wired, node = use.wired, use.wired.node
        if use.weight_overrides:
            node = node._replace(tie=overridden_tie(self.context, node, use.weight_overrides))
        if node.share:
            text_values.check_share(self.context, node, use.path)
            node = with_share_resolved(node, use.scope)
        if operands is None:
            operands = {port: each.ref for port, each in use.inputs.items()}
        name, attribute = (wired.id, wired.attribute) if index is None else (str(index), str(index))
        step = Step(name, attribute, operation, operands, node)
        return step, NodeOutputs.of(step, wired.id, use.path, index)

    def _placeholder(self, use: NodeInstance, index: int) -> tuple[Step, NodeOutputs]:
        """An Identity that stands for a skipped copy, so that the copies after it keep their numbers."""
        wired, passed = use.wired, self._passed_through(use)
        use.wires, use.previous = [(None, passed.read(""))], None
        layer = self.components.layer(use, LAYERS["Identity"], {})
        node = wired.node._replace(share=None, tie=None, outputs=())
        step = Step(str(index), str(index), layer, {port: each.ref for port, each in use.inputs.items()}, node)
        results = NodeOutputs.of(step, wired.id, use.path, index)
        return step, replace(passed, ports=results.ports, default=results.default)

    def _repeat(self, use: NodeInstance, count: Value) -> tuple[Step | None, NodeOutputs]:
        wired = use.wired
        if type(count) not in (int, float) or count < 0 or count % 1:
            message = f"has repeat {count!r:.80}, which should be a whole number, 0 or more"
            raise Problem(Code.INVALID_PARAM, message, param="repeat")
        if count > self.context.limits.max_nodes:
            raise self.context.too_many_nodes(wired.node.origin.at("repeat"), use.path)
        when = self._overridden(use, "when", wired.node.when)
        is_switched_whole = "index" not in names_within(when, self.context.limits)
        if count == 0 or (is_switched_whole and not self._setting(use, "when", when)):
            return None, replace(self._passed_through(use), copies=())
        path_rules = descend(self.path_rules, wired.id)
        copies: list[Step] = []
        results: list[NodeOutputs] = []
        nodes = 0
        for index in range(int(count)):
            previous = results[-1] if results and wired.node.chain and results[-1].ports else None
            copy = NodeInstance(wired, f"{use.path}.{index}", use.scope.at(index), use.wires, previous=previous)
            if self.path_rules:
                copy.path_rules = descend(path_rules, str(index), type_name(wired.node.type, copy.scope))
                inherited = (rule for rule in use.overrides if "@" not in rule.key)
                copy.overrides = list(dict.fromkeys([*inherited, *matched(copy.path_rules, "override")]))
            try:
                step, result = self._once(copy, index)
            except (Problem, AlreadyReported) as error:
                step, result = self._fail(copy, error, index)
            assert step is not None
            copies.append(step)
            results.append(result)
            if step.operation is None or not (result.ports or self.context.weights_only):
                break
            nodes += step.operation.totals.nodes
            if nodes > self.context.limits.max_nodes:
                raise self.context.too_many_nodes(wired.node.origin.at("repeat"), use.path)
        last = results[-1]
        outputs = {port: each.type for port, each in last.ports.items() if each.type}
        repeat = Repeat(tuple(copies), outputs, total(copies))
        step = Step(wired.id, wired.attribute, repeat, copies[0].inputs, wired.node)
        if self.path_rules:  # Overrides may have changed the copies' ties.
            tie = {name: target for each in copies for name, target in (each.node.tie or {}).items()}
            step = step._replace(node=wired.node._replace(tie=tie or None))
        default = last.default and replace(last.default, producer=use.path)
        return step, replace(last, default=default, copies=results if last.ports else None)

    def _passed_through(self, use: NodeInstance) -> NodeOutputs:
        namespace = self.components.namespace
        ports = ports_if_it_ran(self.context, namespace, use.scope, use.wired.node.type) if len(use.wires) > 1 else []
        return passed_through(use.wired, use.path, use.wires, ports, use.previous, self.values)

    def _formula(self, use: NodeInstance) -> tuple[Expression | None, Operands]:
        wired = use.wired
        assert wired.formula
        local = {port or DEFAULT_INPUT: each for port, each in use.wires}
        if len(local) < len(use.wires):
            raise Problem(Code.WRONG_INPUTS, "has several inputs without names", "name them: inputs: {a: ..., b: ...}")
        scope = FormulaScope(self.context, use.scope, self.values, local, self.inputs, self._chained(use, local))
        use.inputs = scope.read
        expression, operands, warnings = scope.bind(wired.formula)
        for warning in warnings:
            self.components.report(use, warning)
        return expression, operands

    def _chained(self, use: NodeInstance, local: Mapping[str, TypedRef]) -> dict[str, TypedRef]:
        """What a formula reads from the copy before: its first result, and any that is named like an operand."""
        wired, previous = use.wired, use.previous
        if previous is None:
            return {}
        if not local and wired.first_operand:
            self.values[wired.first_operand].read(wired.first_port)  # `parts[0]` must be written as a ref here.
        first = next(iter(local), "") or join(wired.first_operand, wired.first_port)
        named = {name: each for name, each in previous.other_names.items() if name in local or name in wired.needs}
        return {first: previous.default or next(iter(previous.ports.values()))} | named

    def _check_expectation(self, use: NodeInstance, results: NodeOutputs) -> None:
        contract, result = use.wired.node.expect, results.read("")
        assert contract
        if result.type is None:
            contracts.mark_unbound(contract, self.scope)
        elif reason := contracts.check(contract, result.type, result.ref, self.scope):
            expected, actual = describe_contract(contract), str(self.context.simplified(result.type))
            message = f"gives {actual}, where {expected} is expected: {reason}"
            raise Problem(Code.CONTRACT_BROKEN, message, expected=expected, actual=actual)
