from modelkiln_service.diagnostics import DiagnosticError
from modelkiln_service.limits import Limits
from modelkiln_service.spec.reading import Document, read_model
from tests.support import ROOT, document

SEEDS = ROOT / "fuzz" / "seeds"


def read(content, *libraries, **limits):
    given = Document("model.yaml", content) if isinstance(content, bytes) else document(content)
    return read_model(given, Limits(**limits), libraries)


def refused(content, *libraries, **limits):
    """The messages of a file that is invalid, whether or not the reader leaves a spec to analyse."""
    try:
        found = read(content, *libraries, **limits).diagnostics
    except DiagnosticError as error:
        found = error.diagnostics
    assert any(diagnostic.is_error for diagnostic in found)
    return shown(found)


def shown(diagnostics):
    return [f"{d.line}: {d.code}: {d.message}" + (f" ({d.hint})" if d.hint else "") for d in diagnostics]


def graph(nodes, edges, output=None):
    """MLnode's lists, from `id: type` or `id: (type, params, more keys)`, and edges such as `a.port>b.port`."""
    written = []
    for name, node in nodes.items():
        kind, params, more = (*((node,) if isinstance(node, str) else node), {}, {})[:3]
        written.append({"id": name, "type": kind, "params": params, **more})
    joined = []
    for edge in edges.split():
        (source, _, source_port), (target, _, target_port) = (end.partition(".") for end in edge.split(">"))
        ports = {"source_port": source_port or None, "target_port": target_port or None}
        joined.append({"source": source, "target": target, **ports})
    return {"nodes": written, "edges": joined, "output_node": output or written[-1]["id"]}


def mlnode_file(nodes, edges, shape=("B", 4), **layers):
    header = {"mlnode_schema_version": "1.1", "input_shape": list(shape), "custom_layers": layers}
    return header | graph(nodes, edges)


def block(nodes, edges):
    return "Block", {}, {"block": {"input_node": next(iter(nodes)), **graph(nodes, edges)}}


def linear(width_in=4, width_out=4, **more):
    return "Linear", {"in_features": width_in, "out_features": width_out}, more
