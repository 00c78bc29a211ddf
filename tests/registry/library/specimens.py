"""A library of modules that are awkward in one way each."""

from collections import namedtuple
from dataclasses import dataclass
from functools import cache

import numpy
import torch
from pydantic import PositiveInt
from torch import nn
from torch.nn import Linear as Reexported  # noqa: F401 - a name in this module that is not this library's

from modelkiln.plugins import Contract, LayerDefinition, layer


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@dataclass
class Pooled:
    mean: torch.Tensor
    note: str
    best: torch.Tensor


FUNCTIONS = {
    "stem": lambda x: torch.max_pool2d(torch.conv2d(x, x.new_ones(4, 3, 7, 7), stride=2), 2),
    "patches": lambda x: x.reshape(x.shape[0], -1, 4).mean(2),
    "upsampled": lambda x: nn.functional.interpolate(x, scale_factor=1.5),
    "clipped": lambda x: x[:, :40],
    "folded": lambda x: x.flatten(0, 1),
    "stepped": lambda x: torch.stack([x[:, step] for step in range(x.shape[1])], 1),
    "squeezed": lambda x: x.squeeze(),
    "through_numpy": lambda x: torch.from_numpy(numpy.repeat(x.numpy(), 2, axis=1)),
    "halved_in_numpy": lambda x: torch.from_numpy(x.numpy()[:, ::2]),
    "branching": lambda x: x if x.sum() > 0 else -x,
    "positives": lambda x: x[x > 0],
    "two_ways": lambda x: x[:, :2] if x.shape[1] > 100 else x,
    "pair": lambda x: (x, (x.sum(1), None)),
    "named": lambda x: {"mean": x.mean(1), "best": x.argmax(1), "note": "text"},
    "fields": lambda x: Pooled(x.mean(1), "text", x.argmax(1)),
    "named_tuple": lambda x: namedtuple("Pooled", "mean best")(x.mean(1), x.argmax(1)),
    "attended": lambda x: nn.functional.scaled_dot_product_attention(x, x, x),
    "squared_by_steps": lambda x: torch.stack([x[:, step] @ x.new_ones(2, 2) for step in range(x.shape[1])], 1),
    "strided": lambda x: torch.conv1d(x[:, None], x.new_ones(1, 1, 400), stride=320),
    "misspelt": lambda x: x.rellu(),
    "nothing": lambda x: None,
}


class Does(nn.Module):
    def __init__(self, what):
        super().__init__()
        self.what = what

    def forward(self, x):
        return FUNCTIONS[self.what](x)


class Projection(nn.Module):
    def __init__(self, in_dim, out_dim=3, *, bias=True, options=None):
        super().__init__()
        self.linear = nn.Linear(in_dim, out_dim, bias)

    def forward(self, features):
        return self.linear(features)


class Mismade(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(width, width), nn.Linear(width, -1))


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


class Sum(nn.Module):
    def forward(self, left, right, offset=None):
        return left + right if offset is None else left + right + offset


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.again = self.first
        self.rates = torch.linspace(0, 1, 4).tolist()
        self.register_buffer("steps", torch.tensor(7))
        self.register_buffer("noise", torch.from_numpy(numpy.random.rand(4)).float())
        self.register_buffer("ramp", torch.arange(4.0), persistent=False)

    def forward(self, x):
        return self.again(self.first(x)) + self.noise + self.ramp


class Gated(nn.Module):
    def __init__(self, window: tuple[int, int] | int, stride=(1, 1)):
        super().__init__()
        assert isinstance(window, tuple) and isinstance(stride, tuple)

    def forward(self, x, *, gate):
        return x * gate.sigmoid()


class RandomFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.frequencies = torch.randn(4)

    def forward(self, x):
        return (x * self.frequencies).sin()


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x) + numpy.random.default_rng().random()


class Auxiliary(nn.Module):
    def forward(self, x):
        return (x, x.mean()) if self.training else x


class Recurrent(nn.LSTM):
    pass


class Lazy(nn.LazyLinear):
    pass


@layer("gain", version="2", role="activation")
class GainTwo(Doubled):
    pass


@layer("gain", version="10", role="activation")
class GainTen(nn.Module):
    def forward(self, x):
        return 10 * x


@layer("masked", role="attention")
class Masked(nn.Module):
    def __init__(self, d_model: int, n_heads: int):
        super().__init__()
        self.out = nn.Linear(d_model, d_model)

    def forward(self, hidden, mask=None):
        return self.out(hidden if mask is None else hidden * mask[..., None])


@layer("narrowing", role="activation")
class Narrowing(nn.Module):
    def forward(self, x):
        return x[..., :1]


@layer(
    "score",
    inputs={"query": Contract(["B", "D"], "floating"), "keys": ["B", "N", "D"]},
    outputs={"scores": ["B", "N"], "best": Contract(["B"], "integer")},
)
class Score(LayerDefinition):
    def build(self, context):
        assert (context.input_ports, context.output_ports) == (("query", "keys"), ("scores", "best"))
        assert context.input_dtypes["keys"].is_floating_point
        return Applies(lambda query, keys: (scores := (keys @ query[..., None])[..., 0], scores.argmax(1)))


@layer("widen", output_shape=["...", "$width"])
class Widen(LayerDefinition):
    width: PositiveInt
    error: int = 0

    def build(self, context):
        return nn.Linear(context.input_width, self.width + self.error)


@layer("padded", output_shape="unchanged")
class Padded(LayerDefinition):
    amount: int = 0

    def build(self, context):
        return nn.ConstantPad1d((0, self.amount), 0.0)


@layer("thinned", output_shape=lambda params, x: [x[0], (x[1] + params.rounding) // 2])
class Thinned(LayerDefinition):
    rounding: int = 1

    def build(self, context):
        return Does("halved_in_numpy")


@cache
def offsets(width):
    return torch.arange(width, dtype=torch.float32)


class CachesATable(nn.Module):
    """Fails on the meta device, before it fills a cache that outlives it."""

    def __init__(self):
        super().__init__()
        self.scale = torch.tensor(2.0).item()
        self.register_buffer("offsets", offsets(4))

    def forward(self, x):
        return (x + self.offsets) * self.scale
