"""The Python builder: specs written by chaining layers, as in Keras's functional API. It needs no torch.

    features = Input("features", ["B", 8])
    hidden = Layer("ReLU")(Layer("Linear", "hidden", out_features=16)(features))
    model = Model(features, {"logits": Layer("Linear", "head", out_features=2)(hidden)})

Everything is immutable. Types, params and shapes are checked by the server, when the model is validated or compiled.
"""

from modelkiln.builder.blocks import Block, Model, Output, Param, Selection
from modelkiln.builder.layers import Input, Layer, Tensor, formula
from modelkiln.builder.modules import nn_module
from modelkiln.builder.reader import open_model

__all__ = [
    "Block",
    "Input",
    "Layer",
    "Model",
    "Output",
    "Param",
    "Selection",
    "Tensor",
    "formula",
    "nn_module",
    "open_model",
]
