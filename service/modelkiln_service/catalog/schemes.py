"""The initialisation schemes that a spec can name, with the arguments and distributions of torch.nn.init."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from modelkiln_service import code
from modelkiln_service.catalog.initialisers import (
    Computed,
    Constant,
    Eye,
    Initialiser,
    Normal,
    TruncatedNormal,
    Uniform,
    Values,
)

_GAINS = {"linear": 1.0, "sigmoid": 1.0, "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}
_GAINS |= {f"conv{kind}{axes}d": 1.0 for kind in ("", "_transpose") for axes in (1, 2, 3)}
CHOICES = {"mode": ("fan_in", "fan_out"), "nonlinearity": ("leaky_relu", *_GAINS)}


def fans(shape: tuple[int, ...]) -> dict[str, int]:
    """Of a tensor with two or more axes, as torch counts them."""
    field = math.prod(shape[2:])
    return {"fan_in": shape[1] * field, "fan_out": shape[0] * field}


def _xavier(shape: tuple[int, ...], gain: float) -> float:
    return gain * math.sqrt(2 / sum(fans(shape).values()))


def _kaiming(shape: tuple[int, ...], a: float, mode: str, nonlinearity: str) -> float:
    return _GAINS.get(nonlinearity, math.sqrt(2 / (1 + a * a))) / math.sqrt(fans(shape)[mode])


def _orthogonal(shape: tuple[int, ...], gain: float) -> Computed:
    """In float64, so that it is orthogonal to the last bit of any other dtype."""
    template = "nn.init.orthogonal_(torch.empty(shape, dtype=torch.float64, device='cpu'), gain)"
    return Computed(f"orthogonal({gain})", code.expr(template, shape=shape, gain=gain), is_random=True)


def _uniform_with(std: float) -> Uniform:
    return Uniform(-math.sqrt(3) * std, math.sqrt(3) * std)


class _Kind(NamedTuple):
    torch_name: str | None
    """The function of torch.nn.init that model.py calls. With none, model.py copies the values in."""
    defaults: Mapping[str, Any]
    """None is an argument that must be given."""
    distribution: Callable[..., Initialiser]
    needs_matrix: bool = False
    """Whether it takes the tensor's shape, which must have two or more axes."""


_KAIMING = {"a": 0.0, "mode": "fan_in", "nonlinearity": "leaky_relu"}
KINDS: Mapping[str, _Kind] = {
    "zeros": _Kind("zeros_", {}, lambda: Constant(0.0)),
    "ones": _Kind("ones_", {}, lambda: Constant(1.0)),
    "constant": _Kind("constant_", {"val": None}, lambda val: Constant(val)),
    "normal": _Kind("normal_", {"mean": 0.0, "std": 1.0}, Normal),
    "uniform": _Kind("uniform_", {"a": 0.0, "b": 1.0}, lambda a, b: Uniform(a, b)),
    "truncated_normal": _Kind(
        "trunc_normal_",
        {"mean": 0.0, "std": 1.0, "a": -2.0, "b": 2.0},
        lambda mean, std, a, b: TruncatedNormal(mean, std, a, b),
    ),
    "xavier_uniform": _Kind("xavier_uniform_", {"gain": 1.0}, lambda **a: _uniform_with(_xavier(**a)), True),
    "xavier_normal": _Kind("xavier_normal_", {"gain": 1.0}, lambda **a: Normal(0.0, _xavier(**a)), True),
    "kaiming_uniform": _Kind("kaiming_uniform_", _KAIMING, lambda **a: _uniform_with(_kaiming(**a)), True),
    "kaiming_normal": _Kind("kaiming_normal_", _KAIMING, lambda **a: Normal(0.0, _kaiming(**a)), True),
    "orthogonal": _Kind(None, {"gain": 1.0}, _orthogonal, True),
    "eye": _Kind(None, {}, lambda shape: Eye(shape[1]), True),
    "values": _Kind(None, {"values": None}, lambda values: Values(tuple(map(float, _flattened(values))))),
    "formula": _Kind(None, {"expr": None, "let": {}}, lambda computed: computed),
}


def _flattened(values: list[Any]) -> list[Any]:
    """The numbers in nested lists of equal depth."""
    while isinstance(values[0], list):
        values = [item for row in values for item in row]
    return values


@dataclass(frozen=True, slots=True)
class Scheme:
    name: str
    arguments: Mapping[str, Any]
    """Those that are not at their defaults."""
    computed: Computed | None = None
    """A formula, once it is bound to its tensor."""
    zero_row: int | Literal[False] | None = None
    """A row that starts as zeros. None leaves that to the layer, and False has none."""

    @property
    def torch_name(self) -> str | None:
        return KINDS[self.name].torch_name

    def written(self) -> dict[str, Any]:
        return {"name": self.name, **self.arguments, **({} if self.zero_row is None else {"zero_row": self.zero_row})}

    def misfit(self, shape: tuple[int, ...]) -> str | None:
        """Why it does not suit a tensor of this shape, if it does not."""
        if type(row := self.zero_row) is int and not (shape and -shape[0] <= row < shape[0]):
            return f"it has no row {row} for zero_row"
        if self.name == "eye" and len(shape) != 2:
            return "eye needs two axes"
        return f"{self.name} needs two or more axes" if KINDS[self.name].needs_matrix and len(shape) < 2 else None

    def initialiser(self, shape: tuple[int, ...]) -> Initialiser:
        kind = KINDS[self.name]
        arguments: dict[str, Any] = (
            {"computed": self.computed} if self.computed else {**kind.defaults, **self.arguments}
        )
        if kind.needs_matrix:
            arguments["shape"] = shape
        return kind.distribution(**arguments)
