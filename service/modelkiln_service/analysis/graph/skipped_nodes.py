"""The outputs of a skipped node: one whose `when` is false, whose slot is null, or whose `repeat` is 0."""

from collections.abc import Sequence

from modelkiln_service.analysis.context import AlreadyReported, AnalysisContext, TypedRef
from modelkiln_service.analysis.graph.ports import NodeOutputs, Values, Wires
from modelkiln_service.analysis.graph.wiring import WiredNode
from modelkiln_service.analysis.resolve import definitions
from modelkiln_service.analysis.resolve.contracts import inputs_of
from modelkiln_service.analysis.resolve.definitions import Namespace
from modelkiln_service.analysis.resolve.params import type_name
from modelkiln_service.analysis.resolve.scope import Scope
from modelkiln_service.diagnostics import Problem
from modelkiln_service.plan.model import Ref
from modelkiln_service.registry import ROLES


def passed_through(
    node: WiredNode, path: str, wires: Wires, ports: Sequence[str], previous: NodeOutputs | None, values: Values
) -> NodeOutputs:
    """Its first input, and each other input under its port's name. In a chain, what the copy before gave."""
    named = {port: each for port, each in wires if port}
    unnamed = (each for port, each in wires if not port)
    named |= dict(zip([port for port in ports if port not in named], unnamed, strict=False))
    first_port = next((port for port in ports if port in named), wires[0][0] if wires else None)
    if previous:
        first = previous.read("")
        named |= ({first_port: first} if first_port else {}) | previous.by_name
    elif wires:
        first = named[first_port] if first_port else wires[0][1]
    elif node.first_operand:
        first = values[node.first_operand].read(node.first_port)
    else:
        first = TypedRef(Ref(node.id), None, path)
    return NodeOutputs(node.id, {}, first, answers_any_port=True, other_names=named)


def ports_if_it_ran(context: AnalysisContext, namespace: Namespace, scope: Scope, written: str | None) -> list[str]:
    """The inputs of a type, in order. Empty if they cannot be told: what is wrong with a skipped node is no mistake."""
    if written is None:
        return []
    if role := ROLES.get(scope.role_of(written) or ""):
        return [port.name for port in role.inputs]
    try:
        target = definitions.find(context, namespace, type_name(written, scope)).target
    except (Problem, AlreadyReported):
        return []
    return [each.name for each in (inputs_of(target.block) if isinstance(target, Namespace) else target.input_ports)]
