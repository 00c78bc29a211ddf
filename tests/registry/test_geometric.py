import pytest
import torch

from modelkiln.torch_compat import jit_script_exported
from modelkiln_service.diagnostics import Code
from modelkiln_service.registry.python import layer
from modelkiln_service.registry.python.integrations import geometric
from tests.backends.support import LOADERS, assert_agrees, build, eager
from tests.registry.helpers import error_of, in_slot, shapes_of
from tests.support import REGISTRY, planned

NETWORKS = ["GCN", "GraphSAGE", "GAT", "GIN", "PNA", "EdgeCNN"]
REQUIRED = {"ChebConv": {"K": 2}, "SSGConv": {"alpha": 0.1}}
EDGES = torch.tensor([[0, 1, 2, 3, 4, 0], [1, 2, 3, 4, 0, 2]])


def convolution(value):
    spec = in_slot("graph_conv", value, {"out_dim": 8}, ["N", 6])
    spec["inputs"]["edge_index"] = {"shape": [2, "E"], "dtype": "int64"}
    spec["nodes"][0]["inputs"] = ["x", "edge_index"]
    return spec


def assert_trains(plan, folder):
    torch.manual_seed(0)
    model = eager(plan, folder)
    x, optimiser = torch.randn(5, plan.inputs["x"].shape[-1]), torch.optim.SGD(model.parameters(), lr=1e-3)
    before = model(x, EDGES).square().mean()
    before.backward()
    optimiser.step()
    assert model(x, EDGES).square().mean() < before
    assert sum(parameter.numel() for parameter in model.parameters()) == plan.parameter_count


@pytest.mark.integration
@pytest.mark.parametrize("conv", [*geometric.NAMED_CONVOLUTIONS, {"name": "pyg", "layer": "GraphConv"}])
def test_every_layer_fills_a_presets_slot_and_trains(worker, tmp_path, conv):
    assert_trains(planned(worker.preset("gnn_node_classifier"), overrides={"conv": conv}, registry=worker), tmp_path)


@pytest.mark.integration
@pytest.mark.parametrize(
    "value",
    [{"name": "pyg_model", "model": model, "hidden_dim": 4, "num_layers": 3} for model in NETWORKS]
    + [{"name": "pyg", "layer": name, **REQUIRED.get(name, {})} for name in geometric.CONVOLUTIONS],
    ids=lambda value: value.get("model") or value["layer"],
)
def test_every_class_on_offer_trains(worker, tmp_path, value):
    plan = planned(convolution(value), registry=worker)
    assert (shapes_of(plan), plan.constraints.describe()) == ({"output": "float32[N, 8]"}, [])
    assert_trains(plan, tmp_path)


@pytest.mark.integration
def test_heads_share_the_width_and_the_layer_is_pygs_own(worker, tmp_path):
    with jit_script_exported():
        from torch_geometric.nn import GATConv

    model = eager(planned(convolution({"name": "pyg_gat", "heads": 4}), registry=worker), tmp_path)
    theirs, x = GATConv(6, 2, heads=4), torch.randn(5, 6)
    theirs.load_state_dict(model.n.state_dict())
    torch.testing.assert_close(model(x, EDGES), theirs(x, EDGES))


@pytest.mark.integration
def test_attention_over_added_loops_exports(worker, tmp_path):
    plan = planned(convolution({"name": "pyg_gat", "heads": 2}), registry=worker)
    assert_agrees(
        LOADERS["onnx"](build(plan, "onnx", tmp_path).path), eager(plan, tmp_path), [torch.randn(5, 6), EDGES]
    )


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"name": "pyg_gat", "heads": 3}, "has out_dim 8, which 3 heads cannot share equally"),
        ({"name": "pyg_gcn", "heads": 3}, "has no param heads"),
        ({"name": "pyg", "layer": "torch.load"}, "which is not one of the convolutions that this server offers"),
        ({"name": "pyg_model", "model": "GCN", "norm_kwargs": {"device": 0}}, "a request may not choose a device"),
    ],
)
def test_mistakes_are_found_without_importing_it(value, message):
    assert error_of(convolution(value), REGISTRY).message.endswith(message)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(layer, "installed_version", lambda distribution: None)
    error = error_of(convolution("pyg_gcn"), REGISTRY)
    assert (error.code, error.hint) == (Code.MISSING_EXTRA, "install the `pyg` extra on the server: modelkiln[pyg]")
