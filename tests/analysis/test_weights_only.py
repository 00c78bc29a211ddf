"""A model of weights only: tensors, layers and blocks, with no forward."""

import pytest
import torch

from modelkiln import BuildError, Document, InvalidRequestError, InvalidSpecError
from modelkiln.builder import open_model
from tests.support import analysed, built, planned

SPEC = """
modelkiln: 1
weights_only: true
blocks:
  Layer:
    nodes:
      - {id: rnn, type: LSTM, params: {input_size: 4, hidden_size: 3}}
      - {id: gain, type: Parameter, params: {shape: [4]}, init: ones, trainable: false}
      - {id: table, type: Buffer, params: {shape: [2], persistent: false}, init: [1, 2]}
nodes:
  - {id: embed, type: Embedding, params: {num_embeddings: 5, embedding_dim: 4}}
  - {id: layers, type: Layer, repeat: 3, when: $(index != 1)}
  - {id: head, type: Linear, params: {in_features: 4, out_features: 5, bias: false}, tie: {weight: embed.weight}}
"""


def test_it_has_its_keys_ties_and_frozen_parameters_and_no_warning():
    analysis, module = analysed(SPEC), built(SPEC)

    assert not analysis.diagnostics
    assert not analysis.plan.inputs
    assert not analysis.plan.outputs
    inner = [*(f"rnn.{key}" for key in torch.nn.LSTM(4, 3).state_dict()), "gain"]
    layers = {f"layers.{n}.{key}" for n in (0, 2) for key in inner}
    assert module.state_dict().keys() == {"embed.weight", "head.weight", *layers}
    assert module.head.weight is module.embed.weight
    assert not module.layers[2].gain.requires_grad
    assert module.layers[2].table.tolist() == [1, 2]
    with pytest.raises(NotImplementedError, match="weights only"):
        module(torch.zeros(1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"inputs": {"x": [2]}}, "the model has `inputs`, and nothing runs in a model of weights only"),
        ({"outputs": {"y": "w"}}, "the model has `outputs`, and nothing runs in a model of weights only"),
        ({"nodes": [{"expr": "1"}]}, "the model has `expr`, and nothing runs in a model of weights only"),
        (
            {"blocks": {"A": {"nodes": [{"expr": "x"}]}}, "nodes": [{"id": "a", "type": "A", "repeat": 2}]},
            "the block A has `expr`, and nothing runs in a model of weights only",
        ),
        (
            {"nodes": [{"id": "norm", "type": "LayerNorm", "repeat": 2}]},
            "node norm.0 (LayerNorm) needs normalized_shape: a model of weights only has no input to take it from",
        ),
    ],
)
def test_what_needs_a_forward_is_refused(change, message):
    spec = {"modelkiln": 1, "weights_only": True, "nodes": [{"id": "w", "type": "Parameter", "params": {"shape": [2]}}]}

    assert [each.message for each in analysed(spec | change).diagnostics] == [message]


@pytest.mark.integration
def test_it_is_converted_loaded_and_refused_by_the_formats_that_run_it(kiln):
    spec = Document(SPEC)
    manifest = kiln.compile(spec, ["python", "recipe", "safetensors"]).manifest

    assert kiln.load(manifest).state_dict().keys() == built(SPEC).state_dict().keys()
    assert kiln.validate(spec, nodes=True).parameter_count == planned(SPEC).parameter_count
    for expanded in (False, True):
        converted = Document(kiln.convert(spec, "yaml", expanded=expanded).text)
        assert kiln.compile(converted, ["recipe"]).manifest.plan_digest == manifest.plan_digest
    for name in ("torchscript", "pt2", "onnx"):
        with pytest.raises((BuildError, InvalidSpecError), match=f"{name}.* holds weights only, and has no forward"):
            kiln.compile(spec, [name])
    with pytest.raises(InvalidSpecError, match="MLnode has no model without inputs"):
        kiln.convert(spec, "mlnode")
    with pytest.raises(InvalidRequestError, match="no graph to edit"):
        open_model(kiln, spec)
