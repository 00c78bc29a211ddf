"""Three layers that a modelkiln server offers to its clients once this package is installed."""

import torch
from pydantic import Field, PositiveInt
from torch import nn

from modelkiln.plugins import BuildContext, Contract, LayerDefinition, layer


class ScaledReluModule(nn.Module):
    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.scale * torch.relu(x)


@layer("scaled_relu", version="1", role="activation", output_shape="unchanged")
class ScaledRelu(LayerDefinition):
    """ReLU, times a constant."""

    scale: float = Field(2.0, gt=0, description="What the result is multiplied by.")

    def build(self, context: BuildContext) -> nn.Module:
        return ScaledReluModule(self.scale)


@layer("geglu", role="feedforward")
class Geglu(nn.Module):
    """A feed-forward layer that is gated by GELU."""

    def __init__(self, d_model: int, hidden_dim: int, bias: bool = False) -> None:
        super().__init__()
        self.gate = nn.Linear(d_model, hidden_dim, bias=bias)
        self.up = nn.Linear(d_model, hidden_dim, bias=bias)
        self.down = nn.Linear(hidden_dim, d_model, bias=bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(nn.functional.gelu(self.gate(x)) * self.up(x))


class SqueezeExciteModule(nn.Module):
    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, channels), nn.Sigmoid())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.gate(x.mean((2, 3)))[:, :, None, None]


@layer("squeeze_excite", inputs={"x": Contract(["B", "C", "H", "W"], "floating")}, output_shape=["B", "C", "H", "W"])
class SqueezeExcite(LayerDefinition):
    """Rescales each channel of an image by a gate that sees the means of them all."""

    reduction: PositiveInt = Field(4, description="How much narrower than the input the gate's hidden layer is.")

    def build(self, context: BuildContext) -> nn.Module:
        channels = context.input_shape[1]
        if channels is None:
            raise ValueError("the number of channels must be fixed")
        return SqueezeExciteModule(channels, max(channels // self.reduction, 1))
