"""Specs that are legal and surely not meant: a causal mask that hides a cache, and an init that does nothing."""

import pytest

from tests.support import analysed

SEQUENCES = {"q": {"shape": ["B", "T", 8]}, "kv": {"shape": ["B", "P", 8]}}
ATTENTION = {"num_heads": 2, "batch_first": True, "is_causal": True}
DECODER = {"nhead": 2, "batch_first": True}


def codes(spec):
    return [each.code for each in analysed(spec).diagnostics]


@pytest.mark.parametrize(
    ("node", "is_warned"),
    [
        ({"expr": "scaled_dot_product_attention(q, kv, kv, is_causal=True)"}, True),
        ({"expr": "scaled_dot_product_attention(q[:, -1:], q, q, is_causal=True)"}, True),
        ({"expr": "scaled_dot_product_attention(q, q, q, is_causal=True)"}, False),
        ({"expr": "scaled_dot_product_attention(q, kv, kv, is_causal=T == P)"}, False),
        ({"expr": "scaled_dot_product_attention(q + kv, kv, kv, is_causal=True)"}, False),
        ({"type": "MultiheadAttention", "params": ATTENTION, "inputs": ["q", "kv"]}, True),
        ({"type": "MultiheadAttention", "params": ATTENTION, "inputs": ["q"]}, False),
        ({"type": "TransformerDecoder", "params": DECODER | {"memory_is_causal": True}, "inputs": ["q", "kv"]}, True),
        ({"type": "TransformerDecoder", "params": DECODER | {"tgt_is_causal": True}, "inputs": ["q", "kv"]}, False),
    ],
)
def test_a_causal_mask_between_unequal_lengths(node, is_warned):
    assert (
        codes({"modelkiln": 1, "inputs": SEQUENCES, "nodes": [{"id": "a"} | node]}) == ["suspicious-param"] * is_warned
    )


def language_model(init, **head):
    nodes = [
        {"id": "embed", "type": "Embedding", "params": {"num_embeddings": 9, "embedding_dim": 4}},
        {"id": "fc", "type": "Linear", "params": {"out_features": 4}},
        {"id": "head", "type": "Linear", "params": {"out_features": 9}, "tie": {"weight": "embed.weight"}, **head},
    ]
    return {"modelkiln": 1, "inputs": {"x": {"shape": ["B", "T"], "dtype": "int64"}}, "nodes": nodes, "init": init}


@pytest.mark.parametrize(
    ("init", "is_warned"),
    [
        ({"@Linear.weight": "zeros"}, True),
        ({"head.weight": "zeros"}, True),
        ({"@Linear.weight": "zeros", "embed.weight": "ones"}, True),
        ({"@Linear.weight": "zeros", "embed.weight": "zeros"}, False),
        ({"*.weight": "zeros"}, False),
        ({"@Embedding.weight": "zeros", "@Linear.bias": "ones"}, False),
    ],
)
def test_an_init_that_matches_a_tied_key(init, is_warned):
    assert codes(language_model(init)) == ["suspicious-init"] * is_warned


def test_the_message_names_the_owner():
    (warning,) = analysed(language_model({"@Linear.weight": "zeros"})).diagnostics
    assert (warning.message, warning.hint) == (
        "the init of @Linear.weight passes over head.weight, which is embed.weight and starts as that does",
        "give embed.weight the init, or keep head.weight out of this one",
    )


def test_an_init_beside_the_tie_is_warned_of_once():
    spec = language_model({})
    spec["nodes"][-1]["init"] = {"weight": "zeros"}
    assert codes(spec) == ["suspicious-param"]


@pytest.mark.parametrize(("pattern", "is_warned"), [("r.2.*", True), ("r.0.*", False), ("r.*", False)])
def test_an_init_that_matches_a_shared_copy(pattern, is_warned):
    blocks = {"Step": {"nodes": [{"id": "fc", "type": "Linear", "params": {"out_features": 4}}]}}
    nodes = [{"id": "r", "type": "Step", "repeat": 3, "share": "step"}]
    spec = {"modelkiln": 1, "inputs": {"x": {"shape": ["B", 4]}}, "blocks": blocks, "nodes": nodes}
    assert codes(spec | {"init": {pattern: "zeros"}}) == ["suspicious-init"] * is_warned
