"""The built-in role layers, against PyTorch Geometric and against attention written out in full."""

import math
import warnings

import pytest
import torch

from modelkiln import torch_compat
from tests.formulas.families.decoders import rope
from tests.support import analysed, built, planned

# Node 5 is isolated, 0 has a loop and 3 has two, 4 only sends, and 1 -> 2 comes twice.
EDGES = torch.tensor([[0, 0, 1, 1, 2, 3, 3, 4, 4], [0, 1, 2, 2, 0, 3, 3, 1, 3]])


def graph_spec(name, params):
    return {
        "modelkiln": 1,
        "inputs": {"x": {"shape": ["N", 5]}, "edge_index": {"shape": [2, "E"], "dtype": "int64"}},
        "nodes": [{"id": "conv", "type": name, "inputs": ["x", "edge_index"], "params": {"out_dim": 12, **params}}],
    }


@pytest.mark.parametrize(
    ("name", "params", "peer", "peer_arguments"),
    [
        ("gcn", {}, "GCNConv", (5, 12)),
        ("sage", {}, "SAGEConv", (5, 12)),
        ("gat", {}, "GATConv", (5, 12)),
        ("gat", {"heads": 4}, "GATConv", (5, 3, 4)),
        ("gat", {"heads": 5, "concat": False}, "GATConv", (5, 12, 5, False)),
    ],
)
def test_graph_layers_match_pytorch_geometric(name, params, peer, peer_arguments):
    with warnings.catch_warnings(action="ignore"), torch_compat.jit_script_exported():
        import torch_geometric.nn

    torch.manual_seed(0)
    theirs, ours = getattr(torch_geometric.nn, peer)(*peer_arguments), built(graph_spec(name, params))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.conv.load_state_dict(theirs.state_dict())
    x = torch.randn(6, 5, requires_grad=True)
    for edges in (EDGES, EDGES[:, :0], torch.randint(6, (2, 40))):
        expected = theirs(x, edges)
        for actual in (ours(x, edges), torch_compat.script(ours)(x, edges)):
            torch.testing.assert_close(actual, expected)
            slopes = (torch.autograd.grad(y.square().sum(), x, retain_graph=True) for y in (actual, expected))
            torch.testing.assert_close(*slopes, atol=1e-3, rtol=1e-4)


def attention_spec(**params):
    node = {"id": "attend", "type": "causal_self_attention", "inputs": ["x", "mask"]}
    return {
        "modelkiln": 1,
        "inputs": {"x": {"shape": ["B", "T", 24]}, "mask": {"shape": ["B", "T"], "dtype": "int64", "optional": True}},
        "nodes": [{**node, "params": {"n_heads": 4, "max_seq_len": 16, **params}}],
    }


@pytest.mark.parametrize("kv_heads", [None, 4, 2, 1])
def test_attention_matches_its_definition(kv_heads):
    torch.manual_seed(0)
    model = built(attention_spec(n_kv_heads=kv_heads))
    layer, x = model.attend, torch.randn(3, 5, 24)
    q, k, v = (part(x).unflatten(-1, (-1, 6)).transpose(1, 2) for part in (layer.q_proj, layer.k_proj, layer.v_proj))
    k, v = (part.repeat_interleave(4 // (kv_heads or 4), 1) for part in (k, v))
    scores = rope(q) @ rope(k).mT / math.sqrt(6)
    for mask in (None, torch.tensor([[1, 1, 1, 1, 1], [2, 1, 1, 0, 0], [0, 0, 1, 1, 1]])):
        seen = torch.ones(5, 5).tril().bool() & (True if mask is None else mask[:, None, None, :] != 0)
        weights = scores.masked_fill(~seen, -math.inf).softmax(-1).nan_to_num()
        expected = layer.o_proj((weights @ v).transpose(1, 2).flatten(2))
        torch.testing.assert_close(model(x, mask), expected)
        torch.testing.assert_close(torch_compat.script(model)(x, mask), expected)


def test_attention_dropout_follows_the_mode_when_scripted():
    model, x = torch_compat.script(built(attention_spec(dropout=0.5))), torch.randn(2, 8, 24)
    assert not torch.equal(model(x), model(x))
    assert torch.equal(model.eval()(x), model(x))


def test_max_seq_len_is_a_constraint():
    assert planned(attention_spec()).constraints.describe() == ["T <= 16"]


@pytest.mark.parametrize("params", [{"n_heads": 5}, {"n_heads": 8}, {"n_kv_heads": 3}, {"n_heads": 0}])
def test_heads_that_do_not_fit_are_refused(params):
    assert not analysed(attention_spec(**params)).valid
