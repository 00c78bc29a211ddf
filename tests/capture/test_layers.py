"""Each of torch's layers, in a user's module, comes out as the catalog's. Where it cannot, its inner steps do."""

import os
import warnings
from itertools import islice

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.overrides import handle_torch_function, has_torch_function

import modelkiln
from modelkiln_service.catalog import LAYERS
from tests.capture.support import Net, assert_same, captured, round_trip
from tests.catalog.examples import examples
from tests.catalog.judge import Judge

pytestmark = pytest.mark.integration

CASES = max(1, int(os.environ.get("MODELKILN_TEST_CASES", "10")) // 10)
NO_LAYERS = ("Parameter", "Buffer", "Identity")


class Drawn(Judge):
    def forward(self, *args, **inputs):
        return super().forward(inputs or dict(zip(self.case.shapes, args, strict=True)))


def is_torchs_own_call(case):
    """The catalog also takes lengths and the like, for which a user calls other functions around the layer."""
    ours = {"lengths", "output_size", "log_prob"} & {*case.shapes, *case.reads}
    return not ours and case.params.get("weight") is None and case.params.get("pos_weight") is None


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("name", [name for name in LAYERS if hasattr(nn, name) and name not in NO_LAYERS])
def test_a_drawn_use_of_each_layer_is_that_layer(name):
    for case in islice(filter(is_torchs_own_call, examples(name)), CASES):
        print(case)
        model, tensors = Drawn(case), case.tensors()
        with torch.no_grad():
            model.eval()(**tensors)  # A lazy layer gets its weights.
        inputs = {port: {"shape": shape, "dtype": case.dtype_of(port)} for port, shape in case.shapes.items()}
        result = captured(model, inputs)
        assert [each for each in result.types if each != "Buffer"] == [name.removeprefix("Lazy")], result.text
        assert_same(model, result.text, tensors)


def causal(x):
    return torch.ones(x.size(1), x.size(1), dtype=torch.bool).triu(1)


def attention(**params):
    return nn.MultiheadAttention(4, 2, batch_first=True, **params)


def encoder_layer(**params):
    return nn.TransformerEncoderLayer(4, 2, 8, batch_first=True, **params)


def changed(layer, path, value):
    owner, _, name = path.rpartition(".")
    setattr(layer.get_submodule(owner), name, value)
    return layer


def with_plain_bias(layer):
    del layer.bias
    layer.bias = torch.arange(3.0)
    return layer


def hooked(layer):
    layer.register_forward_hook(lambda module, inputs, output: output[0] * 2)
    return layer


def old_weight_norm(layer):
    with warnings.catch_warnings(action="ignore"):
        layer = nn.utils.weight_norm(layer)
    layer.weight = layer.weight.detach()  # Otherwise it cannot be copied.
    return layer


class Initialised(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)

    def scale(self):
        return 2


class Doubled(nn.Conv1d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, 2 * weight, bias)


def alone(self, x):
    return self.layer(x)


def attend(**options):
    return lambda self, x: self.layer(x, x, x, **{name: f(x) if callable(f) else f for name, f in options.items()})


def padding(x):
    return (torch.arange(x.size(1)) > 2).expand(x.size(0), -1)


def slopes(x):
    return torch.arange(x.size(1)).float().expand(x.size(1), -1)


def stack_of_one_layer():
    stack = nn.TransformerEncoder(encoder_layer(), 2)
    stack.layers[1] = stack.layers[0]
    return stack


def along_two_axes(self, x):
    self.layer.dim = 1
    first = self.layer(x)
    self.layer.dim = 2
    return first + self.layer(x)


# What builds the layer, how it is called, and whether the catalog's stands for it.
USES = {
    "attention": (attention, attend(), True),
    "attention's weights alone": (attention, lambda self, x: self.layer(x, x, x)[1], True),
    "attention's weights by head": (attention, attend(average_attn_weights=False), True),
    "causal attention": (attention, attend(attn_mask=causal, is_causal=True, need_weights=False), True),
    "a hint that torch follows": (attention, attend(attn_mask=slopes, is_causal=True, need_weights=False), True),
    "a hint that torch ignores": (attention, attend(attn_mask=slopes, is_causal=True), True),
    "padded causal attention": (attention, attend(attn_mask=causal, key_padding_mask=padding, is_causal=True), True),
    "attention with another value": (attention, lambda self, x: self.layer(x, x, x * 2), True),
    "attention with a hook": (lambda: hooked(attention()), attend(attn_mask=causal), False),
    "a stack with a mask": (
        lambda: nn.TransformerEncoder(encoder_layer(), 2),
        lambda self, x: self.layer(x, causal(x), padding(x)),
        True,
    ),
    "an encoder layer with another norm": (lambda: changed(encoder_layer(), "norm2", nn.RMSNorm(4)), alone, False),
    "an encoder layer with another dropout": (lambda: changed(encoder_layer(), "dropout1.p", 0.5), alone, False),
    "an encoder layer with another activation": (lambda: encoder_layer(activation=torch.tanh), alone, False),
    "an LSTM's last cell": (lambda: nn.LSTM(4, 4), lambda self, x: self.layer(x[0])[1][1], True),
    "an LSTM run twice": (lambda: nn.LSTM(4, 4), lambda self, x: self.layer(x, self.layer(x)[1]), True),
    "a pool's indices alone": (lambda: nn.MaxPool1d(2, return_indices=True), lambda self, x: self.layer(x)[1], True),
    "an output_size": (
        lambda: nn.ConvTranspose1d(4, 4, 3, 2, 1),
        lambda self, x: self.layer(x.mT[..., ::2], output_size=x.mT.size()),
        True,
    ),
    "a stack whose layers are one": (stack_of_one_layer, alone, False),
    "a param that changes as it runs": (lambda: nn.Softmax(2), along_two_axes, False),
    "weights that are swapped for a call": (
        lambda: nn.Linear(4, 3),
        lambda self, x: torch.func.functional_call(self.layer, {"bias": self.layer.bias * 2}, x),
        False,
    ),
    "weight norm": (lambda: parametrizations.weight_norm(nn.Linear(4, 3), dim=None), alone, True),
    "weight norm by a hook": (lambda: old_weight_norm(nn.Linear(4, 3)), alone, False),
    "weight norm of a bias": (lambda: parametrizations.weight_norm(nn.Linear(4, 3), "bias"), alone, False),
    "a subclass that computes the same": (Initialised, alone, True),
    "a subclass that does not": (lambda: Doubled(4, 2, 1), lambda self, x: self.layer(x.mT), False),
    "a bias that is in no state dict": (lambda: with_plain_bias(nn.Linear(4, 3)), alone, False),
    "a hook": (lambda: hooked(nn.Linear(4, 3)), alone, False),
}


@pytest.mark.parametrize("use", USES)
def test_a_layer_is_the_catalogs_only_where_it_computes_the_same(use):
    build, run, is_catalogs = USES[use]
    layer = build()
    kind = next(each.__name__ for each in type(layer).__mro__ if each.__name__ in LAYERS)
    assert (kind in round_trip(Net(run, layer=layer)).types) == is_catalogs


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Linear(4, 3),
        lambda: nn.LocalResponseNorm(3),
        lambda: nn.LPPool1d(2, 2),
        lambda: nn.Sequential(nn.Linear(4, 3), nn.Dropout()),
        encoder_layer,
    ],
)
def test_a_layer_may_be_the_root(build):
    model = build()
    name = "src" if isinstance(model, nn.TransformerEncoderLayer) else "x"
    assert_same(model, captured(model, {name: {"shape": ["B", "T", 4]}}).text, {name: torch.randn(1, 3, 4)})


FUNCTIONS = {
    "HuberLoss": lambda x, y: F.huber_loss(x, y, delta=0.3),
    "KLDivLoss": lambda x, y: F.kl_div(x, y, reduction="batchmean", log_target=True),
    "BCELoss": lambda x, y: F.binary_cross_entropy(x.sigmoid(), y.sigmoid(), reduction="none"),
    "MaxUnpool1d": lambda x, y: F.max_unpool1d(*F.max_pool1d(x + y, 2, return_indices=True), 2),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_with_no_formula_is_the_layer_that_calls_it(name):
    round_trip(Net(lambda self, x, y: FUNCTIONS[name](x, y)), ["B", "T", 4], ["B", "T", 4])


def squashed(x):
    return handle_torch_function(squashed, [x], x) if has_torch_function([x]) else x.tanh() * 3


def test_a_python_function_that_dispatches_as_torchs_do_is_entered():
    assert "tanh(x) * 3" in round_trip(Net(lambda self, x: squashed(x))).text


def test_a_lazy_layer_that_has_not_run_is_named():
    with pytest.raises(modelkiln.InvalidRequestError, match=r"layer\.weight is in a lazy layer.*call the module once"):
        modelkiln.capture(Net(alone, layer=nn.LazyLinear(3)), {"x": {"shape": ["B", 4]}})
