import json

import pytest

from modelkiln_service.diagnostics import DiagnosticError
from modelkiln_service.limits import Limits
from modelkiln_service.spec.model import Wire
from modelkiln_service.spec.native import NODE_KEYS
from modelkiln_service.spec.reading import Document, read_library
from tests.spec.helpers import SEEDS, read, refused, shown
from tests.support import analysed


def test_every_shorthand_has_its_long_meaning():
    spec = read(SEEDS / "everything.yaml").spec
    params = {param.name: (param.type, param.default, param.optional) for param in spec.params}
    assert params["width"] == (None, 8, False)
    assert params["extra"] == (None, None, True)
    assert params["table"] == (None, {"a": 1}, False)
    (residual,) = spec.blocks
    assert residual.inputs[0].shape == ("...", "D")
    assert [node.init for node in residual.nodes] == [
        {"weight": {"name": "normal", "std": 0.02}, "bias": "zeros"},
        {"": "ones"},
        None,
    ]
    nodes = {node.id: node for node in spec.nodes}
    assert nodes["attend"].inputs == (Wire("norm"), Wire("x", "key"), Wire("x", "value"))
    assert (nodes["norm"].expect.shape, nodes["c"].inputs) == (("B", "T", 8), None)
    assert analysed(spec).valid


def test_all_mistakes_come_in_one_pass():
    text = """
        modelkiln: 1
        params:
          a: {type: integer}
        inputs:
          x: {shape: [null, 8], optional: yes}
        nodes:
          - ReLU
          - {id: fc, type: Linear, out_features: 3}
          - {id: both, type: ReLU, expr: x}
          - {id: 1.5}
          - {type: Linear, params: {out_features: 99999999999999999999}}
        outputs: fc
    """
    assert refused(text) == [
        '3: invalid-value: type must be a param type, and is "integer" (did you mean int?)',
        "5: invalid-value: shape[0] must be a size or a size name, and is null (name a size that varies, such as B)",
        '5: invalid-value: optional must be true or false, and is "yes" (write true, without quotes)',
        '7: invalid-value: nodes[0] must be a mapping, and is "ReLU" (write {type: ReLU})',
        "8: unknown-key: out_features is not a key of a node (a layer's own settings go under params)",
        "9: invalid-value: node both has both a type and an expr (make them two nodes)",
        "10: invalid-value: id must be a name, and is 1.5 (put it in quotes)",
        "10: missing-key: node ? has neither a type nor an expr",
        "11: invalid-value: out_features must be an integer that fits in 64 bits, and is 99999999999999999999",
        '12: invalid-value: outputs must be a mapping, and is "fc" (name each output: write outputs: {logits: head})',
    ]


def test_a_misspelt_key_causes_no_more_errors_and_hides_none():
    text = """
        modelkiln: 1
        inputs: {x: [B, 4]}
        nodes:
          - {id: a, typ: Linear, parms: {out_features: 3}}
          - {id: b, type: Linear, params: {in_features: 5, out_features: 3}}
    """
    found = analysed(text).diagnostics
    assert shown(found[:2]) == [
        "4: unknown-key: typ is not a key of a node (did you mean type?)",
        "4: unknown-key: parms is not a key of a node (did you mean params?)",
    ]
    assert [(diagnostic.code, diagnostic.line) for diagnostic in found[2:]] == [("shape-mismatch", 5)]


@pytest.mark.parametrize(
    ("params", "inputs", "contract", "rest"),
    [
        ("{}", "[B, -1, D]", "[..., D]", ""),
        ("{}", "[B, 2, D]", "[null, 2, D]", ""),
        ("{}", "[B, 2, D]", "[..., D]", ", expect: [B, -1, D]"),
        ("{unused: {type: integer, default: 1}}", "[B, 2, D]", "[..., D]", ""),
        ("{}", "[B, 2, D]", "[..., D]", ", inputs: {x: null}"),
    ],
)
def test_a_malformed_size_type_or_wire_hides_no_mistake_elsewhere_and_causes_none_below(params, inputs, contract, rest):
    text = f"""
        modelkiln: 1
        params: {params}
        inputs: {{x: {inputs}, y: [B, 4]}}
        blocks:
          Scaled: {{inputs: {{x: {contract}}}, nodes: [{{expr: x / D}}]}}
        nodes:
          - {{id: a, type: Scaled{rest}}}
          - {{id: b, expr: a * D}}
          - {{id: c, type: Linear, inputs: y, params: {{in_features: 5, out_features: 3}}}}
        outputs: {{b: b, c: c}}
    """
    errors = [found for found in analysed(text).diagnostics if found.is_error]
    assert [(found.code, found.node == "c") for found in errors] == [("invalid-value", False), ("shape-mismatch", True)]


def test_a_malformed_node_hides_no_mistake_elsewhere_and_causes_none_below():
    text = """
        modelkiln: 1
        inputs: {x: [B, 4]}
        nodes:
          - {id: a, type: Linear, params: [3]}
          - {id: b, type: Linear, params: {in_features: 9, out_features: 3}}
          - {id: c, type: Linear, inputs: x, params: {in_features: 5, out_features: 3}}
    """
    assert [(found.code, found.line) for found in analysed(text).diagnostics] == [
        ("invalid-value", 4),
        ("shape-mismatch", 6),
    ]


def test_null_leaves_a_key_of_a_node_at_its_default():
    (bare,), (node,) = (
        read({"modelkiln": 1, "nodes": [{**nulls, "type": "ReLU"}]}).spec.nodes
        for nulls in ({}, dict.fromkeys(NODE_KEYS))
    )
    assert node._replace(origin=bare.origin) == bare


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("{expr: x, params: {k: 1}}", "invalid-value: a formula takes no params"),
        (
            "{name: a, type: ReLU}, {type: ReLU, inputs: a}",
            "unknown-key: name is not a key of a node (did you mean id?)",
        ),
        ("ReLU, {type: LayerNorm, params: {normalized_shape: 9}}", "invalid-value: nodes[0] must be a mapping"),
    ],
)
def test_a_slip_in_a_node_is_one_error(nodes, message):
    (found,) = shown(analysed(f"modelkiln: 1\ninputs: {{x: [B, 4]}}\nnodes: [{nodes}]").diagnostics)
    assert found.startswith(f"3: {message}")


def test_a_colon_without_its_space_is_named():
    assert refused("modelkiln: 1\nnodes: [{type: Linear, params: {out_features:2}}]") == [
        "2: syntax: out_features:2 is read as one word (put a space after the colon)"
    ]
    assert read("modelkiln: 1\nmetadata: {'a:b': }\nnodes: [{expr: x}]").spec.metadata == {"a:b": None}


def test_a_model_that_is_nested_under_its_version_is_told_so():
    assert refused("modelkiln:\n  nodes: []")[0].endswith(
        "is a mapping (write modelkiln: 1, and the other keys beside it)"
    )


def test_json_lines_are_those_of_the_longest_path_that_exists():
    data = {"modelkiln": 1, "doc": '}]"[', "nodes": [{"type": "ReLU"}, {"type": "Linear", "params": {"a": [1, {}]}}]}
    text = json.dumps(data, indent=1)
    origin = read(text).spec.nodes[1].origin
    lines = [origin.at(*path).line for path in [(), ("inputs",), ("params", "a"), ("params", "a", 1, "b"), ("type", 0)]]
    assert [text.splitlines()[line - 1].strip() for line in lines] == ["{", "{", '"a": [', "{}", '"type": "Linear",']
    assert (lines[0], origin.at("params", "a").field_path) == (8, "nodes[1].params.a")


def test_a_library_and_a_model_are_not_taken_for_each_other():
    library = "modelkiln: 1\nblocks: {A: {nodes: [{expr: x}]}}"
    assert refused(library) == [
        "1: not-a-spec: the file is a library of blocks, and has no nodes of its own (pass it with --library)"
    ]
    assert read_library(Document("a.yaml", library.encode()), Limits()).blocks[0].name == "A"
    with pytest.raises(DiagnosticError, match="the file is not a library"):
        read_library(Document("a.yaml", b"modelkiln: 1\nnodes: [{expr: x}]"), Limits())


def test_a_mistake_in_a_library_names_that_file():
    library = Document("mine.yaml", b"blocks:\n  A: {node: [{expr: x}]}")
    (found,) = read("modelkiln: 1\nnodes: [{type: A}]", library).diagnostics
    assert (found.file, found.line, found.field_path) == ("mine.yaml", 2, "blocks.A.node")
