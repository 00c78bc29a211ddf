"""A spec's wiring with default ids, inputs and outputs filled in, for the builder to edit."""

from collections.abc import Iterator
from typing import NamedTuple

from modelkiln_service.analysis.context import AnalysisContext
from modelkiln_service.analysis.graph.skipped_nodes import ports_if_it_ran
from modelkiln_service.analysis.graph.wirer import wire
from modelkiln_service.analysis.graph.wiring import Link, WiredNode
from modelkiln_service.analysis.resolve.definitions import Namespace, model_namespace
from modelkiln_service.analysis.resolve.scope import Scope
from modelkiln_service.limits import Limits
from modelkiln_service.registry import Registry
from modelkiln_service.shapes import DType
from modelkiln_service.spec.literals import unique_name
from modelkiln_service.spec.model import ModelSpec


class BlockWiring(NamedTuple):
    block: str
    """Empty for the model."""
    nodes: dict[str, list[Link]]
    """By id, in written order."""
    outputs: list[Link]


def resolved_wiring(spec: ModelSpec, registry: Registry, limits: Limits) -> Iterator[BlockWiring]:
    """Of a valid model, and of each block at its top level. An unused block may be broken, and is then left out."""
    context = AnalysisContext(registry, limits, DType.FLOAT32)
    model = model_namespace(context, spec)
    for name, namespace in {"": model, **model.children}.items():
        wiring = wire(context, namespace, name)
        if not wiring.broken:
            nodes = {wired.id: _inputs(context, namespace, wired) for wired in wiring.nodes.values()}
            yield BlockWiring(name, nodes, [link._replace(port=output.name) for output, link in wiring.outputs])


def _inputs(context: AnalysisContext, namespace: Namespace, wired: WiredNode) -> list[Link]:
    if wired.formula:
        # A formula that names no tensor passes the node before it through when it is skipped.
        if wired.first_operand and wired.first_operand not in wired.formula.names:
            return [Link(wired.first_operand, port=unique_name("x", wired.formula.names))]
        return wired.links
    if len(wired.links) < 2:
        return wired.links
    params = {param.name: param for param in (*namespace.root.block.params, *namespace.block.params)}
    scope = Scope(context.limits, context.constraints, declared=params)
    ports = ports_if_it_ran(context, namespace, scope, wired.node.type)
    named = {link.port for link in wired.links}
    first_port = ports[0] if ports and ports[0] in named else None
    # Wires without a port keep their order, which says what they feed.
    return sorted(wired.links, key=lambda link: link.port != first_port) if named <= {None, *ports} else wired.links
