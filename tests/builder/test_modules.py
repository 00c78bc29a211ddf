import numpy
import pytest
import torch
from torch import nn

from modelkiln.builder import Input, Layer, Model, nn_module
from tests.builder.helpers import spec_of
from tests.support import built


def node_of(layer):
    x = Input("x", ["B", 4])
    return spec_of(Model(x, layer(x))).nodes[0]


def test_a_direct_module_is_stored_by_name_with_plain_arguments():
    node = node_of(nn_module(nn.Conv2d, 1, numpy.int64(8), kernel_size=(3, 3)))
    assert node.type == "NnModule@1"
    assert node.params == {"factory": "torch.nn.modules.conv:Conv2d", "args": [1, 8], "kwargs": {"kernel_size": [3, 3]}}


def test_a_direct_module_builds():
    x, expected = Input("x", ["B", 4]), nn.Linear(4, 2, bias=False)
    model = built(spec_of(Model(x, nn_module(nn.Linear, 4, 2, bias=False).named("fc")(x))))
    model.load_state_dict(expected.state_dict(prefix="fc."))
    assert torch.equal(model(torch.ones(1, 4)), expected(torch.ones(1, 4)))


def test_a_definition_is_a_layer():
    class ScaledReLU:
        def to_component(self):
            return "scaled_relu@1", {"scale": 2.0}

    node = node_of(Layer(ScaledReLU(), "act"))
    assert (node.id, node.type, node.params) == ("act", "scaled_relu@1", {"scale": 2.0})


def local_class():
    class Local(nn.Module):
        pass

    return Local


def circular():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn_module(lambda: nn.ReLU()), "cannot take a lambda"),
        (lambda: nn_module(local_class()), "Local is local to a function or class"),
        (lambda: nn_module(nn.ReLU()), "this is a live ReLU"),
        (lambda: nn_module(nn.Sequential, nn.ReLU()), "argument 1 of Sequential is a live module"),
        (lambda: nn_module(nn.NLLLoss, weight=torch.ones(2)), "argument weight of NLLLoss is a tensor"),
        (lambda: nn_module(nn.Linear, 1, 1, dtype=torch.half), "argument dtype of Linear is a dtype"),
        (lambda: nn_module(nn.Linear, 1, 1, device=torch.device("cpu")), "argument device of Linear is a device"),
        (
            lambda: nn_module(nn.Linear, 1, 1, True, "cpu"),
            "argument device of Linear is chosen when the model is loaded",
        ),
        (lambda: nn_module(nn.Identity, a={"b": [len]}), r"argument a of Identity\['b'\]\[0\] is a function"),
        (lambda: nn_module(nn.Dropout, p=float("nan")), "argument p of Dropout is nan, and must be finite"),
        (lambda: nn_module(nn.Dropout, q=0.5), "Dropout got an unexpected keyword argument 'q'"),
        (lambda: nn_module(nn.Identity, circular()), "argument 1 of Identity contains itself"),
    ],
)
def test_what_is_not_plain_data_is_refused_with_the_reason(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
