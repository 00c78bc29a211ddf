"""A model is warned of just where its backward pass fails."""

import pytest
import torch

from tests.support import analysed, module_of


def linear(name, **more):
    return {"id": name, "type": "Linear", "params": {"out_features": 4}, **more}


def model(*nodes, **more):
    nodes = [{"expr": node} if isinstance(node, str) else node for node in nodes]
    return {"modelkiln": 1, "inputs": {"x": {"shape": ["B", 4]}}, "nodes": nodes, **more}


TABLE = {"id": "table", "type": "Embedding", "params": {"num_embeddings": 4, "embedding_dim": 4, "max_norm": 0.1}}
TIED = {"tie": {"weight": "table.weight"}}
BOTH = {"Both": {"nodes": [{"id": "coarse", "expr": "x // 2"}], "outputs": {"same": "x", "coarse": "coarse"}}}
MODELS = {
    "after weights": (model(linear("a"), "a + a // 2"), ["expr"]),
    "before weights": (model("x // 2", linear("a")), []),
    "behind detach": (model(linear("a"), {"id": "q", "expr": "a // 2"}, "a + detach(q - a)"), []),
    "behind integers": (model(linear("a"), {"id": "q", "expr": "a // 2"}, "long(q)", linear("b", inputs="a")), []),
    "rounded by div": (model(linear("a"), "a + div(a, 2, rounding_mode='floor')"), []),
    "in evaluation only": (model(linear("a"), "a if training else a // 2"), []),
    "a buffer": (model({"id": "b", "type": "Buffer", "params": {"shape": [4]}}, "x + b // 2", linear("a")), []),
    "a parameter": (model({"id": "p", "type": "Parameter", "params": {"shape": [4]}}, "x + p // 2"), ["expr"]),
    "a block's other output": (model(linear("a"), {"id": "b", "type": "Both"}, "b.same", blocks=BOTH), []),
    "in a block": (model(linear("a"), {"id": "b", "type": "Both"}, "b.coarse", blocks=BOTH), ["b.coarse"]),
    "the second copy": (
        model({"id": "r", "type": "Step", "repeat": 2}, blocks={"Step": {"nodes": [{"expr": "x // 2"}, linear("a")]}}),
        ["r.1.expr"],
    ),
    "among copies": (
        model(linear("a"), {"id": "r", "expr": "a // (index + 1)", "repeat": 1, "chain": False}, "sum(r[:])"),
        ["r.0"],
    ),
    "a long source": (model(linear("a"), "scatter_add(x, 1, zeros([B, 2], dtype=int64), a)"), ["expr"]),
    "a lender of sizes": (
        model(
            linear("a"),
            {"id": "like", "expr": "a[:, None] // 2"},
            {"id": "row", "expr": "x[:, None]"},
            {"id": "up", "type": "ConvTranspose1d", "params": {"out_channels": 1, "kernel_size": 1}}
            | {"inputs": ["row", "like"]},
        ),
        [],
    ),
    "renormalised after use": (
        model(linear("a"), linear("head", **TIED), "argmax(head, 1)", TABLE, "table + head"),
        ["head"],
    ),
    "renormalised before use": (model("argmax(x, 1)", TABLE, linear("head", **TIED)), []),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_warning_is_autograds_verdict(name):
    spec, places = MODELS[name]
    analysis = analysed(spec)
    assert analysis.valid
    warned = [each.node for each in analysis.diagnostics if each.code == "no-derivative"]
    assert len(warned) == len(places)
    assert all(node.startswith(place) for node, place in zip(warned, places, strict=True)), warned
    loss = module_of(analysis.plan)(torch.randn(3, 4)).sum()
    if places:
        with pytest.raises(RuntimeError, match=r"not implemented|invalid gradient|inplace operation"):
            loss.backward()
    else:
        loss.backward()


def test_the_message():
    (warning,) = analysed(model(linear("a"), {"id": "q", "expr": "a // 2"})).diagnostics
    assert (warning.message, warning.hint, warning.field_path) == (
        "node q (formula) cannot be trained through: torch has no derivative for // of floats",
        "write floor(a / b), whose derivative is zero, or detach(...) the result",
        "nodes[1].expr",
    )
