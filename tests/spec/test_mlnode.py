import copy
import json

import pytest
import torch
from mlnode import MLnodeModel
from mlnode.blocks import BlockRegistry
from mlnode.schema.models import BlockDefinition

from modelkiln_service.spec.reading import Document
from tests.spec.helpers import SEEDS, block, graph, linear, mlnode_file, read, refused, shown
from tests.spec.peer import assert_same_as_mlnode, our_key
from tests.support import analysed, built, module_of, planned

SPLIT = "Split", {"split_size_or_sections": [1, 3], "dim": 1}
EMBEDDING = "Embedding", {"num_embeddings": 10, "embedding_dim": 4}
DENSE = block({"in": "Input", "fc": linear(), "act": "Tanh"}, "in>fc fc>act")
SHARING = block({"in": "Input", "fc": linear(shared_id="s")}, "in>fc")


def layer(name, params=None, **more):
    return "custom", params or {}, {"layer": name, **more}


FILES = {
    "everything": json.loads((SEEDS / "everything.mlnode.json").read_text()),
    "nested blocks": mlnode_file(
        {"x": "Input", "a": block({"in": "Input", "b": DENSE, "c": DENSE}, "in>b b>c"), "d": DENSE}, "x>a a>d"
    ),
    "two inputs": mlnode_file({"y": "Input", "x": "Input", "minus": "Subtract"}, "x>minus y>minus"),
    "an edge twice": mlnode_file({"x": "Input", "joined": "Concat"}, "x>joined x>joined"),
    **{
        f"reduction by {kind}": mlnode_file(
            {"x": "Input", "a": linear(), "b": ("Tanh", {}, {"reduction": kind})}, "x>a a>b x>b"
        )
        for kind in ("add", "concat", "stack")
    },
    "reduction of one edge": mlnode_file({"x": "Input", "a": linear(reduction="stack")}, "x>a"),
    "inputs inside blocks": mlnode_file(
        {
            "x": "Input",
            "a": block({"in": "Input", "more": "Input", "fc": linear(), "sum": "Add"}, "more>fc in>sum fc>sum"),
            "y": "Input",
            "minus": "Subtract",
        },
        "x>a y>minus a>minus",
    ),
    "two edges into a block": mlnode_file(
        {"x": "Input", "a": linear(), "b": block({"in": "Input", "joined": "Concat"}, "in>joined")}, "x>a a>b x>b"
    ),
    "a port of a block": mlnode_file(
        {"x": "Input", "b": block({"in": "Input", "s": (*SPLIT, {"outputs": ["p", "q"]})}, "in>s"), "t": "Tanh"},
        "x>b b.q>t",
    ),
    "an alias": mlnode_file({"x": "Input", "a": linear(outputs=["only"]), "t": "Tanh"}, "x>a a.only>t"),
    "a split as the result": mlnode_file({"x": "Input", "s": SPLIT}, "x>s"),
    "sharing across blocks": mlnode_file({"x": "Input", "a": SHARING, "b": SHARING}, "x>a a>b"),
    "sharing within one use of a layer": mlnode_file(
        {"x": "Input", "a": layer("L"), "b": layer("L"), "c": linear(shared_id="s")},
        "x>a a>b b>c",
        L=graph({"x": "Input", "p": SHARING, "q": linear(shared_id="s")}, "x>p p>q"),
    ),
    "a shared layer": mlnode_file(
        {"x": "Input", "a": layer("L", shared_id="s"), "b": layer("L", shared_id="s")},
        "x>a a>b",
        L=graph({"x": "Input", "fc": linear()}, "x>fc"),
    ),
    "a layer named like a torch layer": mlnode_file(
        {"x": "Input", "a": layer("Linear", {"n": 4}), "b": linear()},
        "x>a a>b",
        Linear={"params": {"n": {}}, **graph({"x": "Input", "fc": linear("$n", "${int(abs(-n) / 1)}")}, "x>fc")},
    ),
    "tokens through ops, a block and a layer": mlnode_file(
        {"x": "Input", "flat": "Flatten", "a": block({"in": "Input", "b": layer("L")}, "in>b")},
        "x>flat flat>a",
        shape=["B", 2, 2],
        L=graph({"x": "Input", "e": EMBEDDING}, "x>e"),
    ),
    "a node that leads nowhere": mlnode_file({"x": "Input", "dead": linear(), "a": linear()}, "x>dead x>a"),
    "only the sequence of an LSTM": mlnode_file(
        {"x": "Input", "r": ("LSTM", {"input_size": 4, "hidden_size": 5}), "t": "Tanh"}, "x>r r>t", ["Seq", "B", 4]
    ),
    "params that Identity passes over": mlnode_file({"x": "Input", "a": ("Identity", {"width": 4})}, "x>a"),
    "a device and a dtype": mlnode_file({"x": "Input", "a": ("PReLU", {"device": "cpu", "dtype": None})}, "x>a"),
    "a Python layer": mlnode_file({"x": "Input", "a": ("custom", linear()[1], {"path": "torch.nn.Linear"})}, "x>a"),
    "symbols that are not names": mlnode_file(
        {"x": "Input", "a": linear()}, "x>a", [-1, -1, "*", "*", "seq len", "in", 4]
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_means_what_it_means_in_mlnode(name):
    assert_same_as_mlnode(planned(FILES[name]), FILES[name])
    assert "operand-order" not in [diagnostic.code for diagnostic in read(FILES[name]).diagnostics]


def test_the_expanded_form_that_mlnode_saves(tmp_path):
    MLnodeModel.from_dict(FILES["everything"]).save(tmp_path / "flat.json", expanded=True)
    assert_same_as_mlnode(planned(tmp_path / "flat.json"), FILES["everything"])


def test_a_referenced_block_and_layers_come_from_libraries():
    body, layers = DENSE[2]["block"], FILES["a shared layer"]["custom_layers"]
    libraries = [
        Document("C:\\blocks\\dense.block.json", json.dumps(body).encode()),
        Document("layers.json", json.dumps({"custom_layers": layers}).encode()),
    ]
    reference = "Block", {}, {"block_ref": "dense"}
    file = mlnode_file({"x": "Input", "a": reference, "b": reference, "c": layer("L")}, "x>a a>b b>c")
    registry = BlockRegistry()
    registry.register("dense", BlockDefinition(**body))
    plan = planned(read(file, *libraries).spec)
    assert_same_as_mlnode(plan, {**file, "custom_layers": layers}, block_registry=registry)

    ours = "modelkiln: 1\ninputs: {x: [B, 4]}\nnodes: [{id: a, type: dense}, {id: b, type: dense}, {id: c, type: L}]"
    assert built(read(ours, *libraries).spec).state_dict().keys() == module_of(plan).state_dict().keys()
    assert refused(file) == [
        *2 * ["1: unknown-type: the block dense is in no library (pass dense.json with --library)"],
        "1: unknown-type: the layer L is not in custom_layers or in a library (pass its file with --library)",
    ]


def test_a_bare_layer_is_named_after_its_file():
    library = Document("Wide.json", json.dumps(graph({"x": "Input", "fc": linear(4, 6)}, "x>fc")).encode())
    ours = "modelkiln: 1\ninputs: {x: [B, 4]}\nnodes: [{id: a, type: Wide}]"
    for file in (mlnode_file({"x": "Input", "a": layer("Wide")}, "x>a"), ours):
        assert planned(read(file, library).spec).parameter_count == 30


def test_a_layer_may_be_a_block_of_our_own_notation():
    library = Document("ours.yaml", b"blocks: {Twice: {nodes: [{expr: 2 * x}]}}")
    file = mlnode_file({"x": "Input", "a": layer("Twice"), "b": ("Block", {}, {"block_ref": "Twice"})}, "x>a a>b")
    assert built(read(file, library).spec)(torch.ones(1, 4)).tolist() == [[4.0] * 4]


REORDERED = {
    "inside a block": (
        mlnode_file({"x": "Input", "b": block({"in": "Input", "t": "Tanh", "d": "Subtract"}, "in>t in>d t>d")}, "x>b"),
        "node b/d (Subtract) reads x, b/t as written, and mlnode reads b/t, x",
        lambda x: x - x.tanh(),
    ),
    "after a block": (
        mlnode_file({"x": "Input", "b": block({"in": "Input", "t": "Tanh"}, "in>t"), "c": "Concat"}, "x>b b>c x>c"),
        "node c (Concat) reads b/t, x as written, and mlnode reads x, b/t",
        lambda x: torch.cat([x.tanh(), x], -1),
    ),
}


@pytest.mark.parametrize("name", REORDERED)
def test_operands_keep_their_written_order_with_a_warning(name):
    file, message, written = REORDERED[name]
    x = torch.randn(2, 4)
    assert [(found.code, found.message) for found in read(file).diagnostics] == [("operand-order", message)]
    assert torch.equal(built(file)(x), written(x))
    assert not torch.equal(MLnodeModel.from_dict(file).build()(x), written(x))


def test_types_in_the_wrong_case_are_read_with_a_warning():
    reading = read(mlnode_file({"x": "input", "e": ("EMBEDDING", EMBEDDING[1])}, "x>e"))
    assert [(item.name, item.dtype) for item in reading.spec.inputs] == [("x", "int64")]
    assert shown(reading.diagnostics)[0] == "1: type-case: node x has the type input, read as Input"


def test_inputs_share_only_the_batch():
    file = mlnode_file({"a": "Input", "b": "Input", "e": EMBEDDING, "f": "Tanh"}, "a>e b>f", ["B", "Seq"])
    found = [(item.shape, item.dtype) for item in read(file).spec.inputs]
    assert found == [(("B", "Seq"), "int64"), (("B", "Seq_2"), None)]


def test_ids_that_mlnode_cannot_build_are_renamed():
    plan = planned(mlnode_file({"x": "Input", "forward": linear()}, "x>forward"))
    assert [our_key(tensor.name) for tensor in plan.tensors] == [
        f"{plan.renamed['forward']}.{n}" for n in ("weight", "bias")
    ]


def test_a_dollar_is_text_outside_a_layer():
    file = mlnode_file({"x": "Input", "a": ("custom", {"note": ["$n"]}, {"path": "a.b.C"})}, "x>a")
    assert read(file).spec.nodes[0].params == {"factory": "a.b:C", "kwargs": {"note": ["$$n"]}}


def test_hugging_face_nodes():
    file = mlnode_file({"x": "Input", "a": ("Any", {}, {"hf_model": "m", "hf_config": "c"})}, "x>a", ["B", "Seq"])
    spec = read(file).spec
    assert (spec.nodes[0].type, spec.nodes[0].params, spec.inputs[0].dtype) == ("hf_model", {"model": "m"}, "int64")


def test_what_mlnode_ignores_gets_a_warning_if_it_looks_meant():
    flatten = "Flatten", {"start": 2}, {"sharedid": "s", "position": [1, 2]}
    assert shown(read(mlnode_file({"x": "Input", "f": flatten}, "x>f")).diagnostics) == [
        "1: ignored-key: the key sharedid is ignored (did you mean shared_id?)",
        "1: ignored-key: node f (Flatten) has no param start, so it is ignored, as in mlnode (did you mean start_dim?)",
    ]


def edited(path, value):
    file = owner = copy.deepcopy(FILES["everything"])
    for key in path[:-1]:
        owner = owner[key]
    owner[path[-1]] = value
    return json.dumps(file, indent=1)


@pytest.mark.parametrize(
    ("path", "value", "line", "message"),
    [
        (["mlnode_schema_version"], "2.0", "2.0", 'the file is in version "2.0" of MLnode, and this server reads 1.0'),
        (["nodes"], [], "nodes", "the model has no nodes"),
        (["custom_layers", "Gate", "nodes"], [], "nodes", "layer Gate has no nodes"),
        (["output_node"], "haed", "haed", "output_node is haed, and no node has that id (did you mean head?)"),
        (["edges", 2, "source"], "rez", "rez", "source is rez, and no node has that id (did you mean res?)"),
        (["edges", 6, "source_port"], "c", '"c"', "node halves has no output c (choose from a, b)"),
        (["edges", 6, "source_port"], None, "null", "node halves has several outputs, and the edge to gate names none"),
        (["edges", 6, "target_port"], None, "{", "node gate (custom) has edges with a target_port, and edges without"),
        (["nodes", 7, "reduction"], None, "{", "node head (Linear) takes one input, and has 2 edges (add "),
        (["nodes", 7, "reduction"], "mean", "mean", 'reduction must be add, concat or stack, and is "mean"'),
        (
            ["nodes", 6, "layer"],
            "Gat",
            "Gat",
            "the layer Gat is not in custom_layers or in a library (did you mean Gate?)",
        ),
        (
            ["custom_layers", "Gate", "nodes", 4],
            {"id": "product", "type": "custom", "layer": "Gate"},
            "Gate",
            "layer Gate contains itself",
        ),
    ],
)
def test_a_structural_mistake_is_named_with_its_line(path, value, line, message):
    text = edited(path, value)
    (found,) = refused(text)
    number, _, said = found.split(": ", 2)
    assert said.startswith(message)
    assert line in text.splitlines()[int(number) - 1]


def test_a_mistake_in_a_layer_is_reported_at_its_line_in_the_file():
    text = edited(["custom_layers", "Gate", "nodes", 3, "params", "in_features"], 777)
    (found,) = [diagnostic for diagnostic in analysed(text).diagnostics if diagnostic.is_error]
    assert (found.code, found.node) == ("shape-mismatch", "gate.down")
    assert "777" in text.splitlines()[found.line - 1]


def test_mistakes_in_edges_and_in_shapes_come_in_one_pass():
    nodes = {"x": "Input", "a": linear(reduction="add"), "b": linear(9), "c": linear(5), "d": "Tanh"}
    found = analysed(mlnode_file(nodes, "x>a nothing>a a>b x>c b>d c>d")).diagnostics
    assert sorted(diagnostic.code for diagnostic in found) == ["shape-mismatch", "unknown-ref", "wrong-inputs"]


BESIDE_A_MISTAKE = {
    "an unknown layer": ("unknown-type", layer("Nowhere"), "x>a a>b"),
    "an unknown block": ("unknown-type", ("Block", {}, {"block_ref": "nowhere"}), "x>a a>b"),
    "a block without a body": ("missing-key", "Block", "x>a a>b"),
    "a block without its input": (
        "unknown-ref",
        ("Block", {}, {"block": {**DENSE[2]["block"], "input_node": "i"}}),
        "x>a a>b",
    ),
    "a block without its output": (
        "unknown-ref",
        ("Block", {}, {"block": {**DENSE[2]["block"], "output_node": "o"}}),
        "x>a a>b",
    ),
    "a layer without edges": ("missing-key", layer("Broken"), "x>a a>b"),
    "a layer and a path": ("invalid-value", layer("Fine", path="a.B"), "x>a a>b"),
    "no type": ("missing-key", (None,), "x>a a>b"),
    "no id": ("missing-key", ("Tanh", {}, {"id": None}), "x>a a>b"),
    "an id twice": ("duplicate-id", ("Tanh", {}, {"id": "b"}), "x>b b>b"),
    "no edge": ("wrong-inputs", "Tanh", "a>b"),
    "a port that a layer lacks": ("unknown-port", layer("Fine"), "x>a.y a>b"),
    "an edge from inside a block": ("unknown-ref", DENSE, "x>a a>d a/fc>b"),
    "an edge to nowhere": ("unknown-ref", "Tanh", "x>nowhere a>b"),
    "an edge that misses a join": ("unknown-ref", ("Concat", {}, {"id": "join"}), "x>join x>jion join>b"),
}


@pytest.mark.parametrize("name", BESIDE_A_MISTAKE)
def test_a_structural_mistake_hides_no_other_and_causes_none(name):
    code, node, edges = BESIDE_A_MISTAKE[name]
    nodes = {"x": "Input", "a": node, "b": linear(9), "c": linear(5), "d": "Add"}
    fine = graph({"x": "Input", "t": "Tanh"}, "x>t")
    file = mlnode_file(nodes, f"{edges} x>c b>d c>d", Fine=fine, Broken={**fine, "edges": None})
    first, second = analysed(file).diagnostics
    assert (first.code, second.code, second.node) == (code, "shape-mismatch", "c")


def test_an_unknown_output_hides_no_mistake():
    file = mlnode_file({"x": "Input", "a": linear(5)}, "x>a") | {"output_node": "b"}
    assert [found.code for found in analysed(file).diagnostics] == ["unknown-ref", "shape-mismatch"]


def test_a_duplicate_id_names_the_first():
    file = mlnode_file({"x": "Input", "a": "Tanh"}, "x>a")
    file["nodes"].append({"id": "a", "type": "ReLU"})
    assert refused(file) == ["1: duplicate-id: two nodes have the id a (the first is nodes[1], on line 1)"]


def test_blocks_that_multiply_are_refused_by_arithmetic():
    def doubling(level):
        inner = ("Block", {}, {"block_ref": f"b{level - 1}"}) if level else "Tanh"
        body = block({"in": "Input", "p": inner, "q": inner}, "in>p p>q")[2]["block"]
        return Document(f"b{level}.json", json.dumps(body).encode())

    file = mlnode_file({"x": "Input", "a": ("Block", {}, {"block_ref": "b29"})}, "x>a")
    assert "max_nodes allows 200,000" in refused(file, *map(doubling, range(30)))[0]


def test_ids_that_grow_with_flattening_are_refused_by_arithmetic():
    wide = block({"in": "Input", **{f"n{index}": "Tanh" for index in range(1000)}}, "in>n999")
    name = "a" * 100_000
    assert "max_spec_bytes" in refused(mlnode_file({"x": "Input", name: wide}, f"x>{name}"))[0]
