"""A spec's wiring from a server of release 0.1.0, whose Convert does not send it.

Validate lists ids and edges, but in running order, and only for the nodes that run. So each graph is validated as a
probe: a flat spec whose nodes only read backwards, and are therefore all listed in written order.
"""

from collections.abc import Callable, Iterator

from modelkiln.builder.spec_json import Data, input_names, output_refs, read_wires
from modelkiln.errors import ServerError
from modelkiln.report import Edge, Report
from modelkiln.v1.compiler_pb2 import BlockWiring, Link

_TOO_OLD = "the server is too old to open this spec in the builder: upgrade the server"


def probe_wiring(validate: Callable[[Data], Report], model: Data, original: Report) -> Iterator[BlockWiring]:
    """As in ConvertResponse.wiring, an unused block that cannot be wired is left out."""
    # Only the real model shows that a layer takes no input, as when a slot holds a Parameter.
    types = {"": ""} | {row.path: row.type for row in original.nodes}
    leaves = [row for row in original.nodes if row.kind == "layer" and not row.inputs]
    unwired = {(types[row.parent], row.path.removeprefix(f"{row.parent}.")) for row in leaves}
    blocks = model.get("blocks", {})
    for name, graph in {"": model, **blocks}.items():
        nodes, outputs = graph.get("nodes", []), output_refs(graph)
        stated = [read_wires(node.get("inputs", [])) for node in nodes]
        refs = sorted({*outputs.values(), *(ref for wires in stated for _, ref in wires)})
        # One extra node reads each ref. An invalid `repeat` stops a node from being expanded, and it is still listed.
        probes = [*map(_id_and_type, nodes), *({"expr": "0", "inputs": ref} for ref in refs)]
        base = {"modelkiln": 1, "inputs": {each: {"shape": [1]} for each in input_names(graph)}}
        scope = {"blocks": blocks | graph.get("blocks", {}), "libraries": model.get("libraries", [])}
        report = validate(base | scope | {"nodes": [{**each, "repeat": -1} for each in probes]})
        if name and any(error.code in ("duplicate-id", "unknown-ref") for error in report.errors):
            continue
        if len(report.nodes) != len(probes):
            raise ServerError(_TOO_OLD)
        sources = {ref: _source(row.inputs[0]) for ref, row in zip(refs, report.nodes[len(nodes) :], strict=True)}
        wiring = BlockWiring(block=name, outputs=[_link(port, ref, sources[ref]) for port, ref in outputs.items()])
        for node, wires, row in zip(nodes, stated, report.nodes, strict=False):
            links = [_link(port, ref, sources[ref]) for port, ref in wires]
            default = [Link(source=_source(edge)) for edge in row.inputs if (name, row.path) not in unwired]
            wiring.nodes.add(id=row.path, inputs=links if "inputs" in node else default)
        if not outputs:  # A report has results only if their nodes run.
            report = validate(base | {"nodes": [{"id": node.id, "type": "Identity"} for node in wiring.nodes]})
            wiring.outputs.extend(Link(port=edge.port, source=_source(edge)) for edge in report.results)
        yield wiring


def check_same_graph(original: Report, opened: Report) -> None:
    """That release's messages cannot say everything: they lack `Node.unwired`, for one."""
    before, after = ([(row.path, row.inputs, row.results) for row in each.nodes] for each in (original, opened))
    if not opened.valid or (before, original.results) != (after, opened.results):
        raise ServerError(_TOO_OLD)


def _id_and_type(node: Data) -> Data:
    return {key: node[key] for key in ("id", "type") if key in node} | ({"expr": "0"} if "expr" in node else {})


def _source(edge: Edge) -> str:
    return edge.source or edge.source_port


def _link(port: str, ref: str, source: str) -> Link:
    return Link(port=port, source=source, selector=ref.removeprefix(source))
