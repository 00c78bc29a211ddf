"""Resolves a node's type and params, binds its ports, and analyses it as a layer or a block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from modelkiln_service.analysis.checks import text_values
from modelkiln_service.analysis.checks.hints import hint_for
from modelkiln_service.analysis.context import AlreadyReported, AnalysisContext, Inputs, Params, PathRule, TypedRef
from modelkiln_service.analysis.graph.ports import NodeOutputs, Wires, bind_ports
from modelkiln_service.analysis.graph.wiring import WiredNode
from modelkiln_service.analysis.layers import configure, use_layer
from modelkiln_service.analysis.resolve import definitions, roles
from modelkiln_service.analysis.resolve.contracts import inputs_of
from modelkiln_service.analysis.resolve.definitions import Definition, Namespace
from modelkiln_service.analysis.resolve.params import Choice, params_key
from modelkiln_service.analysis.resolve.path_rules import PathRules, without
from modelkiln_service.analysis.resolve.scope import Scope
from modelkiln_service.analysis.resolve.weight_settings import with_settings
from modelkiln_service.catalog.builtin import Builtin
from modelkiln_service.catalog.component import Component, Port
from modelkiln_service.diagnostics import Code, Problem, Problems
from modelkiln_service.plan.model import (
    Graph,
    Layer,
)
from modelkiln_service.registry import ROLES

UseBlock: TypeAlias = Callable[[Namespace, Params, Inputs, PathRules, str], Graph]


@dataclass(slots=True)
class NodeInstance:
    """A node, or one copy of a repeated node, while it is analysed."""

    wired: WiredNode
    path: str
    scope: Scope
    wires: Wires = ()
    path_rules: PathRules = ()
    overrides: Sequence[PathRule] = ()
    weight_overrides: Sequence[PathRule] = ()
    """Those that set its `init`, `tie` or `trainable`, which are moved here once its params are known."""
    previous: NodeOutputs | None = None
    """The copy before, in a chain."""
    inputs: Inputs = field(default_factory=dict)
    kind: str | None = None
    """The name that its type resolved to."""


@dataclass(slots=True)
class ComponentAnalyser:
    """For the nodes of one block that have a `type`."""

    context: AnalysisContext
    namespace: Namespace
    use_block: UseBlock

    def report(self, use: NodeInstance, error: Exception) -> None:
        """Reports each problem, with the best hint that the block around the node allows."""
        node = use.wired.node
        if isinstance(error, Problem):
            values = {rule.target: rule.value for rule in use.overrides}
            for problem in error:
                problem.hint = hint_for(problem, node, values, self.context, self.namespace, use.scope)
            overrides = {rule.target: rule.origin for rule in (*use.overrides, *use.weight_overrides)}
            kind = (node.type or "formula") if use.kind is None else use.kind
            self.context.report_node(error, node, use.path, kind, use.inputs, overrides)

    def warn(self, use: NodeInstance, operation: Layer | Graph, warnings: Sequence[Problem] = ()) -> None:
        """Reports the warnings, and then weights that have no id to be seeded by."""
        for warning in warnings:
            self.report(use, warning)
        if use.wired.node.id is None and operation.totals.weight_bytes:
            hint = "give it an id: its weights are seeded by its name, which changes if a node is added before it"
            self.report(use, Problem(Code.UNNAMED_WEIGHTS, "has weights and no id", hint))

    def operation(self, use: NodeInstance, choice: Choice) -> Layer | Graph:
        node = use.wired.node
        use.kind = choice.name
        slot_role = use.scope.role_of(node.type) if node.type and node.type.startswith("$") else None
        namespace = self.namespace
        is_retyped = bool(use.overrides and not slot_role and _type_overrides(use))
        if is_retyped and not definitions.find_quietly(self.context, namespace, choice.name):
            namespace = namespace.root  # An override may name a block of the request, which the server's cannot see.
        definition = definitions.find(self.context, namespace, choice.name, slot_role)
        if definition.role and not slot_role:
            definition = definitions.best_fit(definition, node.params)
        if definition.name != choice.name:
            use.kind = definition.name
            self.report(use, Problem(Code.TYPE_CASE, f"has its type written as {choice.name}", f"write {use.kind}"))
        if use.overrides:
            names = {*definition.param_names, *node.params}
            use.weight_overrides = [rule for rule in use.overrides if rule.sets_weights(names)]
            use.overrides = [rule for rule in use.overrides if not rule.sets_weights(names)]
            self.context.weight_overrides.update(use.weight_overrides)
            self.context.param_overrides.update(use.overrides)
        use.path_rules = with_settings(self.context, use.path_rules, node, use.weight_overrides, use.scope)
        params, target = self._params(use, definition), definition.target
        if chosen := choice.params:
            # A slot value's params beat the node's, but not an override, which would then do nothing.
            overridden = {rule.target for rule in use.overrides if rule.sets_param and rule.target in params}
            chosen = {key: item for key, item in chosen.items() if key not in overridden}
        role = ROLES.get(definition.role or "")
        if role and not self.context.weights_only:
            use.inputs = _bind(use, role.inputs) if len(use.wires) <= len(role.inputs) else {}
            params = roles.contract_params(self.context, role, params, chosen, use.inputs.get("x"))
            if isinstance(target, Namespace):
                params = roles.fit_block(role, target.block, params, use.inputs)
        elif chosen:
            params = {**params, **chosen}
        operation: Layer | Graph
        if isinstance(target, Namespace):
            text_values.check_given(self.context, target.block, _as_written(use), use.path)
            operation = self._block(use, target, params)
        else:
            operation = self.layer(use, target, params)
            if not isinstance(operation.component, Builtin):
                text_values.check_given(self.context, None, _as_written(use), use.path)
        has_result = operation.outputs and not (isinstance(operation, Graph) and operation.failed)
        if role and has_result and (x := next(iter(use.inputs.values())).type):
            roles.check_result(self.context, role, params, x, operation.outputs)
        self.warn(use, operation)
        return operation

    def layer(self, use: NodeInstance, kind: type[Component], params: Params) -> Layer:
        component = configure(self.context, kind, params, params_key(params))
        use.inputs = {} if self.context.weights_only else _bind(use, component.ports())
        wanted = use.wired.wanted
        if names := use.wired.node.outputs:
            wanted |= {*component.output_ports[: len(names)], str(len(names) - 1)}
        types, producers = {}, {}
        for port, each in use.inputs.items():
            if each.type is None:
                raise AlreadyReported
            types[port], producers[port] = each.type, each.producer
        layer, warnings = use_layer(self.context, component, types, producers, wanted, use.path_rules)
        for warning in warnings:
            self.report(use, warning)
        return layer

    def _block(self, use: NodeInstance, block: Namespace, params: Params) -> Graph:
        if not self.context.weights_only:
            use.inputs = _bind(use, [Port(each.name, each.optional) for each in inputs_of(block.block)])
        outer_site = self.context.call_site
        if block.from_registry != self.namespace.from_registry:
            self.context.call_site = use.wired.node.origin if block.from_registry else None
        try:
            return self.use_block(block, params, use.inputs, use.path_rules, use.path)
        finally:
            self.context.call_site = outer_site

    def _params(self, use: NodeInstance, definition: Definition) -> Params:
        params = use.wired.node.params
        if use.overrides:
            known = set(definition.param_names)
            retyped = _type_overrides(use)
            # A replacement may be built around what it replaces, and must not be replaced in turn.
            use.path_rules = without(use.path_rules, retyped)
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


def _bind(use: NodeInstance, ports: Sequence[Port]) -> dict[str, TypedRef]:
    node = use.wired.node
    # Where a slot or an override makes the node a Parameter, its inputs were written for other types.
    if not ports and (node.inputs is None or _type_overrides(use) or (node.type or "").startswith("$")):
        return {}
    bound = bind_ports(ports, use.wires)
    if use.previous and bound:
        bound[next(iter(bound))] = use.previous.read("")
        carried = use.previous.by_name
        bound |= {port.name: carried[port.name] for port in ports if port.name in carried}
        bound = bind_ports(ports, list(bound.items()))
    return bound


def _type_overrides(use: NodeInstance) -> set[PathRule]:
    return {rule for rule in use.overrides if rule.target == "type" and not rule.sets_param}


def _as_written(use: NodeInstance) -> text_values.Given:
    node = use.wired.node
    own = {name: (value, node.origin.at("params", name)) for name, value in node.params.items()}
    return own | {rule.target: (rule.value, rule.origin) for rule in use.overrides if rule.sets_param}
