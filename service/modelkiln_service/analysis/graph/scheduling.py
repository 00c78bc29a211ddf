"""Sorts a block's nodes topologically, and reports cycles and dead nodes."""

import ast
from collections.abc import Iterator, Mapping
from itertools import chain
from operator import attrgetter

from modelkiln_service.analysis.context import AnalysisContext
from modelkiln_service.analysis.graph.wiring import WiredNode, Wiring
from modelkiln_service.analysis.resolve.contracts import size_names
from modelkiln_service.analysis.resolve.init_formulas import formula_names
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.formulas import names_within, parse_formula
from modelkiln_service.limits import Limits
from modelkiln_service.plan.model import join
from modelkiln_service.spec.model import Block


def schedule(context: AnalysisContext, block: Block, wiring: Wiring, path: str) -> None:
    """Sets `wiring.order`: the written order, as far as the edges allow."""
    wiring.order = list(wiring.nodes.values())
    waits_for = dict(zip(wiring.nodes, map(attrgetter("needs"), wiring.order), strict=True))
    read = set(chain.from_iterable(waits_for.values()))
    sizes = list(_size_edges(block, wiring, context.limits)) if any(map(attrgetter("expect"), block.nodes)) else []
    for binder, user in sizes:
        waits_for[user] = [*waits_for[user], binder]
    pending = set(wiring.nodes)
    for name, needs in waits_for.items():
        if not pending.isdisjoint(needs):
            wiring.order = _sorted(context, wiring, sizes, path)
            break
        pending.remove(name)
    if not wiring.broken and wiring.nodes.keys() - read - {link.name for _, link in wiring.outputs}:
        _warn_of_dead_nodes(context, wiring, waits_for, path)


def _sorted(context: AnalysisContext, wiring: Wiring, sizes: list[tuple[str, str]], path: str) -> list[WiredNode]:
    import networkx

    nodes, position = wiring.nodes, {name: index for index, name in enumerate(wiring.nodes)}
    graph: networkx.DiGraph[str] = networkx.DiGraph()
    graph.add_nodes_from(nodes)
    graph.add_edges_from((need, name) for name, wired in nodes.items() for need in wired.needs if need in nodes)
    for component in list(networkx.strongly_connected_components(graph)):
        first = min(component, key=position.__getitem__)
        if len(component) > 1 or graph.has_edge(first, first):
            cycle = [source for source, _ in networkx.find_cycle(graph.subgraph(component), first)]
            start = cycle.index(min(cycle, key=position.__getitem__))
            _report_cycle(context, cycle[start:] + cycle[: start + 1], nodes[cycle[start]], path)
            graph.remove_edges_from(list(graph.in_edges(component)))
            for name in component:
                nodes[name].broken = wiring.broken = True
    if sizes := [edge for edge in sizes if not graph.has_edge(*edge)]:
        # A node cannot wait for a size that is bound by what it feeds. It may mean a param of the model.
        graph.add_edges_from(sizes)
        groups = {name: n for n, each in enumerate(networkx.strongly_connected_components(graph)) for name in each}
        graph.remove_edges_from([(binder, user) for binder, user in sizes if groups[binder] == groups[user]])
    return [nodes[name] for name in networkx.lexicographical_topological_sort(graph, position.__getitem__)]


def _size_edges(block: Block, wiring: Wiring, limits: Limits) -> Iterator[tuple[str, str]]:
    """From the first node whose `expect` binds a size name, to each node that uses the name."""
    expecting = [(name, wired.node.expect) for name, wired in wiring.nodes.items() if wired.node.expect]
    binders = {size: name for name, contract in reversed(expecting) for size in size_names(contract)}
    known = {size for each in wiring.inputs for size in size_names(each)}
    for size in known.union(param.name for param in block.params):
        binders.pop(size, None)
    tensors = {*wiring.nodes, *(each.name for each in wiring.inputs)}
    for name, wired in wiring.nodes.items() if binders else ():
        node = wired.node
        values = [node.type, node.params, node.repeat, node.when, node.init, node.expect and node.expect.shape]
        used = [*names_within([*values, node.trainable], limits), *formula_names(node.init, limits)]
        used += [each for each in wired.formula.names if each not in tensors] if wired.formula else []
        yield from ((binders[size], name) for size in used if binders.get(size, name) != name)


def _report_cycle(context: AnalysisContext, cycle: list[str], first: WiredNode, path: str) -> None:
    shown = cycle if len(cycle) <= 24 else [*cycle[:12], "...", *cycle[-12:]]
    hint = "remove one of these edges; a node with no inputs reads the node written before it"
    if len(cycle) == 2 and first.formula:
        hint = "in a formula, a node's id hides a param or size of the same name: give this node another id"
    context.report_at(first.node.origin, join(path, first.id), Code.CYCLE, f"is on a cycle: {' -> '.join(shown)}", hint)


def _warn_of_dead_nodes(
    context: AnalysisContext, wiring: Wiring, waits_for: Mapping[str, list[str]], path: str
) -> None:
    live = {link.name for _, link in wiring.outputs}
    read_by_dead: set[str] = set()
    targets = (target for wired in wiring.order if wired.node.tie for target in wired.node.tie.values())
    paths = [each.split(".") for target in targets for each in _paths_in(target, context.limits)]
    tied_to = {".".join(parts[:end]) for parts in paths for end in range(1, min(len(parts), 32) + 1)}
    for wired in reversed(wiring.order):
        if wired.id in live:
            live.update(waits_for[wired.id])
            continue
        read_by_dead.update(wired.needs)
        if wired.id not in read_by_dead and wired.id not in tied_to:
            hint = "wire it into another node or an output, or remove it; it is built, and never run"
            context.report_at(wired.node.origin, join(path, wired.id), Code.UNUSED_NODE, "reaches no output", hint)


def _paths_in(target: str, limits: Limits) -> list[str]:
    """The paths that a tie's target may evaluate to, so far as its text tells."""
    if not target.startswith("$("):
        return [target]
    try:
        nodes = ast.walk(parse_formula(target[1:], limits).tree)
    except Problem:
        return []
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
