"""Other projects' own files, against the results that their own tools give."""

import json

import pytest
import safetensors.torch
import torch

from modelkiln import torch_compat
from modelkiln.loading.source import import_source
from modelkiln_service.plan.digest import plan_digest
from tests.spec.peer import assert_same_as_mlnode, example_inputs, our_key
from tests.spec.test_writing import converted
from tests.support import CORPUS, module_of, planned

pytestmark = pytest.mark.corpus

MLNODE = [
    "attention_is_all_you_need",
    "custom_layers",
    "gan_discriminator",
    "gan_generator",
    "house_prices_mlp",
    "mnist_cnn",
    "mnist_transformer",
    "resnet_block",
    "stacked_blocks",
]
NEXUML = [
    "nn-module-only",
    "synthetic-linear-ae-reconstruction",
    "synthetic-linear-ae-multiclass",
    "synthetic-conv-ae-anomaly",
    "synthetic-conv-cvae-anomaly",
]


def with_results(tool, name):
    return CORPUS / tool / name, json.loads((CORPUS / tool / "results.json").read_text())[name]


def shapes_by_key(plan):
    return {key: list(tensor.weight.shape) for tensor in plan.tensors for key in (tensor.name, *tensor.aliases)}


@pytest.mark.parametrize("name", MLNODE)
def test_an_mlnode_file_has_mlnodes_shapes_and_outputs(name):
    path, results = with_results("mlnode", f"{name}.mlnode.json")
    plan = planned(path)
    assert plan.parameter_count == results["parameters"]
    assert shapes_by_key(plan) == {our_key(key): shape for key, shape in results["state_dict"].items()}
    symbols = {str(size) for tensor in plan.inputs.values() for size in tensor.shape if not isinstance(size, int)}
    sized = planned(path, sizes={symbol: 2 if symbol == "B" else 5 for symbol in symbols})
    assert [list(output.shape) for output in sized.outputs.values()] == [results["forward"]]
    assert_same_as_mlnode(plan, json.loads(path.read_text(encoding="utf-8")))


@pytest.mark.parametrize("name", MLNODE)
def test_an_mlnode_file_comes_back_from_our_yaml(name):
    path = CORPUS / "mlnode" / f"{name}.mlnode.json"
    back = converted(converted(path, "yaml"), "mlnode")
    assert plan_digest(planned(back)) == plan_digest(planned(path))
    assert_same_as_mlnode(planned(path), json.loads(back))


@pytest.mark.parametrize("name", NEXUML)
def test_a_nexuml_file_has_nexumls_shapes_and_keys(name):
    path, results = with_results("nexuml", f"{name}.yaml")
    plan = planned(path)
    assert plan.parameter_count == results["parameters"]
    assert shapes_by_key(plan) == results["state_dict"]
    outputs = module_of(plan)(*example_inputs(plan))
    for key, output in zip(plan.outputs, outputs if isinstance(outputs, tuple) else [outputs], strict=True):
        assert list(output.shape) == [3, *results["key_shapes_without_batch"][key]]


@pytest.mark.integration
@pytest.mark.parametrize(
    "name",
    [
        *(f"mlnode/{name}.mlnode.json" for name in MLNODE),
        *(f"nexuml/{name}.yaml" for name in [*NEXUML, "mnist-resnet"]),
    ],
)
def test_a_file_compiles_to_three_formats_that_agree(name, kiln, tmp_path):
    kiln.compile(CORPUS / name, formats=["safetensors", "torchscript", "python"]).save(tmp_path)
    scripted = torch_compat.load(tmp_path / "model.pt").eval()
    module = import_source((tmp_path / "model.py").read_bytes()).Model().eval()
    safetensors.torch.load_model(module, tmp_path / "model.safetensors")
    inputs = example_inputs(planned(CORPUS / name))
    with torch.no_grad():
        torch.testing.assert_close(scripted(*inputs), module(*inputs), atol=1e-4, rtol=1e-4)
