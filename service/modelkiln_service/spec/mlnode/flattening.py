"""Inlining of Block nodes, as mlnode does it: one level a pass, with the edges regrouped on each.

The regrouping changes results in mlnode: inside a block, `x - relu(x)` is computed as `relu(x) - x`. We keep the order
that was written, which each edge's rank remembers, and follow mlnode's only to warn where the two differ.
"""

from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter

from modelkiln_service.diagnostics import Code
from modelkiln_service.spec.fields import Fields
from modelkiln_service.spec.mlnode.graph import PLACEHOLDER, RawEdge, RawGraph, Vertex
from modelkiln_service.spec.mlnode.vocabulary import JOINS

_rank = attrgetter("rank")


def flatten(graph: RawGraph, fields: Fields) -> RawGraph:
    """The same graph with no Block nodes, and its edges in mlnode's order."""
    if graph.blocks:
        fields.check_node_count(_count_nodes(graph, {}), graph.origin.at("nodes"))
    while graph.blocks:
        graph = _flatten_one_level(graph, fields)
    return graph


def in_written_order(graph: RawGraph) -> RawGraph:
    return RawGraph(graph.vertices, sorted(graph.edges, key=_rank), graph.output, graph.origin, graph.input)


def warn_of_reordering(flat: RawGraph, fields: Fields, has_ports: Callable[[Vertex], bool]) -> None:
    for name, edges in flat.incoming().items():
        if len(edges) < 2:
            continue
        vertex = flat.vertices[name]
        theirs, ours = _operands(edges), _operands(sorted(edges, key=_rank))
        if vertex.type in ("Subtract", "Divide"):
            differs = theirs[0] != ours[0]
        elif vertex.type in JOINS:
            differs = theirs != ours and vertex.type in ("Concat", "Stack")
        elif has_ports(vertex):
            differs = theirs != ours and edges[0].target_port is None
        else:
            differs = theirs != ours and vertex.data.get("reduction") in ("concat", "stack")
        if differs and fields.is_first("reordered", vertex.origin):
            orders = f"reads {', '.join(ours)} as written, and mlnode reads {', '.join(theirs)}"
            hint = "for weights that were trained in mlnode, write the edges in mlnode's order"
            fields.add(vertex.origin, Code.OPERAND_ORDER, f"node {name} ({vertex.type}) {orders}", node=name, hint=hint)


def _operands(edges: list[RawEdge]) -> list[str]:
    return [f"{edge.source}.{edge.source_port}" if edge.source_port else edge.source for edge in edges]


def _count_nodes(graph: RawGraph, counts: dict[RawGraph, int]) -> int:
    if graph not in counts:
        inner = sum(_count_nodes(body, counts) - 1 for body in graph.blocks.values())
        counts[graph] = len(graph.vertices) + inner
    return counts[graph]


def _flatten_one_level(graph: RawGraph, fields: Fields) -> RawGraph:
    blocks = graph.blocks
    feeds = {body: [edge for edge in body.edges if edge.source == body.input] for body in set(blocks.values())}
    _check_size(graph, feeds, fields)

    def result_of(name: str) -> str:
        return f"{name}/{blocks[name].output}" if name in blocks else name

    def copies(edge: RawEdge) -> list[RawEdge]:
        """An edge into a block goes to everything that reads the block's input."""
        source, port, block = result_of(edge.source), edge.source_port, edge.target
        return [
            RawEdge(source, f"{block}/{feed.target}", port, feed.target_port, feed.rank + edge.rank, feed.graph_origin)
            for feed in feeds[blocks[block]]
        ]

    edges: list[RawEdge] = []
    between: list[RawEdge] = []
    entering: defaultdict[str, list[RawEdge]] = defaultdict(list)
    leaving: defaultdict[str, list[RawEdge]] = defaultdict(list)
    for edge in graph.edges:
        if edge.target in blocks:
            (between if edge.source in blocks else entering[edge.target]).extend(copies(edge))
        elif edge.source in blocks:
            leaving[edge.source].append(edge.between(result_of(edge.source), edge.target))
        else:
            edges.append(edge)

    vertices = {name: vertex for name, vertex in graph.vertices.items() if name not in blocks}
    nested = {}
    for name, body in blocks.items():
        for vertex in body.vertices.values():
            if vertex.id == body.input:
                continue
            path = f"{name}/{vertex.id}"
            if path in blocks or (path in vertices and vertices[path].type != PLACEHOLDER):
                message = f"two nodes have the id {path} once blocks are written out"
                raise fields.fatal(vertex.origin.at("id"), Code.DUPLICATE_ID, message, node=path)
            vertices[path] = Vertex(path, vertex.type, vertex.data, vertex.origin)
            if vertex.id in body.blocks:
                nested[path] = body.blocks[vertex.id]
        inner = (edge for edge in body.edges if edge.source != body.input)
        edges += [edge.between(f"{name}/{edge.source}", f"{name}/{edge.target}") for edge in inner]
        edges += entering[name] + leaving[name]
    return RawGraph(vertices, edges + between, result_of(graph.output), graph.origin, graph.input, nested)


def _check_size(graph: RawGraph, feeds: dict[RawGraph, list[RawEdge]], fields: Fields) -> None:
    """Edges multiply from level to level, and ids grow, even where the nodes are few."""
    count = sum(len(feeds[graph.blocks[edge.target]]) for edge in graph.edges if edge.target in graph.blocks)
    count += sum(len(body.edges) - len(feeds[body]) for body in graph.blocks.values())
    if count > 2 * (allowed := fields.limits.max_nodes):
        message = f"the blocks hold {count:,} edges, which is more than twice max_nodes ({allowed:,})"
        raise fields.fatal(graph.origin.at("edges"), Code.LIMIT_EXCEEDED, message)
    longest = max(map(len, graph.blocks)) + max(len(name) for body in feeds for name in body.vertices)
    copies = len(graph.edges) + count + sum(len(body.vertices) for body in graph.blocks.values())
    message = "with its blocks written out, the file is larger than max_spec_bytes allows ({allowed})"
    fields.check_size(longest * copies, graph.origin.at("nodes"), message)
